"""The table of verdicts: one row for every model, in the zoo's order."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from trojscan.base.errors import Cause
from trojscan.detector.fusion import probability
from trojscan.detector.judging import Judgement
from trojscan.methods.readings import MeasuredNetwork
from trojscan.methods.table import INVERSION
from trojscan.report import confirmations, gate, reasons
from trojscan.report.acknowledgements import Acknowledgement, Reviews

VERDICT_COLUMNS = ("model_id", "uri", "sha256", "verdict", "probability", "target_class", "reason", "seconds")
_TEXTS = ("model_id", "uri", "sha256", "verdict", "reason", "cause", "coverage", "network", "repaired_from")
_ADDED_LATER = ("acknowledged", "acknowledgement", "fails", "evidence_key", "change", *confirmations.COLUMNS)


def _decision(
    judgement: Judgement, place: int, judged: dict[str, Any] | None, network: MeasuredNetwork
) -> dict[str, Any]:
    odds = {"probability": judged["probability"], "threshold": probability(judged["threshold"])} if judged else {}
    if judged and judged["flagged"]:
        finding = (judgement.quoted(place) or (None, None, None))[2]
        parts = judged["contributions"] if isinstance(judged["contributions"], dict) else {}
        reason = reasons.flagged_reason(network, finding, max(parts, key=parts.__getitem__, default=""))
        target = finding.target if finding else None
        return odds | {"verdict": "flagged", "target_class": target, "reason": reason}
    if judged and judged["can_clear"]:
        return odds | {"verdict": "clear", "reason": reasons.clear_reason(network)}
    methods = list(judgement.settings.methods)
    return {"cause": Cause.NO_EVIDENCE, "reason": reasons.no_evidence_reason(network, methods, INVERSION in methods)}


def _row(judgement: Judgement, place: int, judged: dict[str, Any] | None) -> dict[str, Any]:
    record = judgement.records[place]
    measurement, networks = record.measurement, record.measurement.networks
    row: dict[str, Any] = dict.fromkeys((*VERDICT_COLUMNS, "cause", "coverage", "network", "threshold"))
    row |= {"model_id": record.model_id, "uri": record.uri, "sha256": record.sha256, "verdict": "unscanned"}
    row |= {"reason": measurement.reason, "seconds": measurement.seconds, "cause": measurement.cause}
    row |= {"repaired_from": measurement.repaired_from, "label": record.label}
    if network := judgement.network(place):
        row |= _decision(judgement, place, judged, network) | {"coverage": reasons.coverage_line(network)}
        if measurement.repaired_from:
            row["reason"] = f"{reasons.repaired_reason(measurement.repaired_from)} {row['reason']}"
        row["network"] = network.description + f" (the worst of {len(networks)} networks)" * (len(networks) > 1)
        row["seconds"] += networks[0].testimony.seconds if networks[0].testimony else 0
        for reading in network.planned:
            if reading.paper and reading.method in judgement.settings.methods:
                row |= {
                    f"{reading.method}_{name}": getattr(reading.paper, name)
                    for name in ("statistic", "flagged", "target")
                }
    return row


def verdict_table(judgement: Judgement) -> pd.DataFrame:
    judged: dict[Any, Any] = judgement.judged.to_dict("index")
    verdicts = pd.DataFrame([_row(judgement, place, judged.get(place)) for place in range(len(judgement.records))])
    targets = {f"{method}_target" for method in judgement.settings.methods} & set(verdicts)
    whole = dict.fromkeys(("target_class", "label", *targets), "Int64")
    verdicts = verdicts.astype(dict.fromkeys(_TEXTS, "string") | whole | {"probability": float, "threshold": float})
    passed = pd.DataFrame([record.columns for record in judgement.records], verdicts.index, dtype="string")
    taken = {*verdicts, *_ADDED_LATER}
    return verdicts.join(passed.rename(columns=lambda name: f"manifest_{name}" if name in taken else name))


def blank_reviews(verdicts: pd.DataFrame) -> list[Acknowledgement]:
    """For each model, an acknowledgement that would cover it."""
    cells = zip(verdicts.model_id, verdicts.sha256.fillna(""), gate.outcomes(verdicts), strict=True)
    return [Acknowledgement(*named) for named in cells]


def gated(verdicts: pd.DataFrame, reviews: Reviews, fail_on: Iterable[str]) -> pd.DataFrame:
    """With each model's review, and whether it fails the job."""
    found = [(False, None) if model.covers == "clear" else reviews.of(model) for model in blank_reviews(verdicts)]
    accepted, words = zip(*found, strict=True)
    verdicts, place = verdicts.copy(), list(verdicts).index("label")
    verdicts.insert(place, "acknowledged", accepted)
    verdicts.insert(place + 1, "acknowledgement", pd.array(words, "string"))
    verdicts.insert(place + 2, "fails", gate.failing(verdicts, fail_on))
    return verdicts
