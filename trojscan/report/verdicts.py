"""The table of verdicts: one row for every model, in the zoo's order."""

from typing import Any

import pandas as pd

from trojscan.base.errors import Cause
from trojscan.base.secrets import redact
from trojscan.detector.judging import Judgement
from trojscan.methods.readings import MeasuredNetwork
from trojscan.methods.table import INVERSION
from trojscan.report import reasons

VERDICT_COLUMNS = ("model_id", "uri", "sha256", "verdict", "probability", "target_class", "reason", "seconds")
_TEXTS = ("model_id", "uri", "sha256", "reason", "cause", "coverage", "network")


def _decision(
    judgement: Judgement, place: int, judged: dict[str, Any] | None, network: MeasuredNetwork
) -> dict[str, Any]:
    if judged and judged["flagged"]:
        finding = (judgement.quoted(place) or (None, None, None))[2]
        parts = judged["contributions"] if isinstance(judged["contributions"], dict) else {}
        reason = reasons.flagged_reason(network, finding, max(parts, key=parts.__getitem__, default=""))
        target = finding.target if finding else None
        return {"verdict": "flagged", "probability": judged["probability"], "target_class": target, "reason": reason}
    if judged and judged["can_clear"]:
        return {"verdict": "clear", "probability": judged["probability"], "reason": reasons.clear_reason(network)}
    methods = list(judgement.settings.methods)
    return {"cause": Cause.NO_EVIDENCE, "reason": reasons.no_evidence_reason(network, methods, INVERSION in methods)}


def _row(judgement: Judgement, place: int, judged: dict[str, Any] | None) -> dict[str, Any]:
    record = judgement.records[place]
    measurement, networks = record.measurement, record.measurement.networks
    row: dict[str, Any] = dict.fromkeys((*VERDICT_COLUMNS, "cause", "coverage", "network"))
    row |= {"model_id": record.model_id, "uri": record.uri, "sha256": record.sha256, "verdict": "unscanned"}
    row |= {"reason": measurement.reason, "seconds": measurement.seconds, "cause": measurement.cause}
    row["label"] = record.label
    if network := judgement.network(place):
        row |= _decision(judgement, place, judged, network) | {"coverage": reasons.coverage_line(network)}
        row["network"] = network.description + f" (the worst of {len(networks)} networks)" * (len(networks) > 1)
        row["seconds"] += networks[0].testimony.seconds if networks[0].testimony else 0
        for reading in network.planned:
            if reading.paper and reading.method in judgement.settings.methods:
                row |= {
                    f"{reading.method}_{name}": getattr(reading.paper, name)
                    for name in ("statistic", "flagged", "target")
                }
    return row | {name: redact(row[name]) for name in ("reason", "network") if row[name]}


def verdict_table(judgement: Judgement) -> pd.DataFrame:
    judged: dict[Any, Any] = judgement.judged.to_dict("index")
    verdicts = pd.DataFrame([_row(judgement, place, judged.get(place)) for place in range(len(judgement.records))])
    targets = {f"{method}_target" for method in judgement.settings.methods} & set(verdicts)
    whole = dict.fromkeys(("target_class", "label", *targets), "Int64")
    verdicts = verdicts.astype(dict.fromkeys(_TEXTS, "string") | whole | {"probability": float})
    passed = pd.DataFrame([record.columns for record in judgement.records], verdicts.index, dtype="string")
    taken = {*verdicts, "acknowledged", "change"}
    return verdicts.join(passed.rename(columns=lambda name: f"manifest_{name}" if name in taken else name))
