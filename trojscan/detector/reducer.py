"""Measurements in, verdicts out."""

from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from trojscan.base.settings import Settings
from trojscan.detector.builtin import builtin_detector, calibrated_methods
from trojscan.detector.metrics import curves, figures, figures_by
from trojscan.detector.model import Detector, condition_of
from trojscan.run.records import Record

BUILTIN = "builtin"
VERDICT_COLUMNS = ("model_id", "uri", "sha256", "verdict", "probability", "target_class", "reason", "seconds")
_MOST_GROUPS = 30


@dataclass(frozen=True)
class Judgement:
    records: list[Record]
    judged: pd.DataFrame  # the measured models, indexed by their place in `records`
    origin: str  # builtin, fitted or given
    detector: Detector
    settings: Settings
    false_alarm_rate: float


def feature_table(records: list[Record], settings: Settings) -> pd.DataFrame:
    """The measured models, indexed by their place in `records`. Features are the columns with a dot in their name."""
    rows = {}
    for index, record in enumerate(records):
        if not record.measurement.cause:
            model = record.measurement.details["model"]
            rows[index] = record.measurement.features | {
                "label": record.label,
                "sha256": record.sha256,
                "content_key": record.content_key,
                "condition": condition_of(model, settings.effort),
                "architecture": model["architecture"],
            }
    table = pd.DataFrame(list(rows.values()) or {"label": [], "sha256": [], "content_key": []}, list(rows))
    kept = sorted(name for name in table if "." not in name or name.partition(".")[0] in settings.methods)
    return table[kept].astype({"label": float})


def _judge(
    table: pd.DataFrame, settings: Settings, chosen: Detector | str | None, rate: float
) -> tuple[pd.DataFrame, str, Detector]:
    if chosen is None and table.label.notna().any():
        from trojscan.detector import fitting  # scikit-learn takes a second to import

        if fitting.can_fit(table):
            detector = fitting.fit(table, settings)
            held_out = fitting.judge_out_of_fold(table, settings, rate)
            rest = table.drop(held_out.index)
            return (
                pd.concat([held_out, *([detector.judge(rest, rate)] if len(rest) else [])]).sort_index(),
                "fitted",
                detector,
            )
    detector = chosen if isinstance(chosen, Detector) else builtin_detector(settings, allow_empty=table.empty)
    judged = detector.judge(table, rate) if len(table) else pd.DataFrame(columns=["probability", "score", "flagged"])
    return judged, "given" if isinstance(chosen, Detector) else BUILTIN, detector


def judge(
    records: list[Record], settings: Settings, chosen: Detector | str | None, false_alarm_rate: float
) -> Judgement:
    """Applies the chosen detector; or else fits one where there are labels enough; or else applies the built-in one."""
    table = feature_table(records, settings)
    judged, origin, detector = _judge(table, settings, chosen, false_alarm_rate)
    return Judgement(records, judged.assign(label=table.label), origin, detector, settings, false_alarm_rate)


def quoted_finding(record: Record, judged: dict[str, Any]) -> dict[str, Any]:
    return record.measurement.details.get(judged["method"], {}).get("findings", {}).get(judged["group"], {})


def _reason(record: Record, judged: dict[str, Any]) -> str:
    sentence = quoted_finding(record, judged).get("sentence")
    if judged["flagged"]:
        reason = (
            sentence[0].upper() + sentence[1:]
            if sentence
            else f"Its {judged['method']} statistics resemble those of trojaned models"
        )
    else:
        reason = "No sign of a trojan beyond what clean models show" + (f" (at most, {sentence})" if sentence else "")
    model = record.measurement.details["model"]
    searches = record.measurement.details.get("inversion", {}).get("findings", {}).values()
    searched = max((search["targets_searched"] or 0 for search in searches), default=0)
    if searched and searched < model["classes"] and not judged["flagged"]:
        reason += f"; this effort covered only the {searched} likeliest of {model['classes']} target classes"
    return (
        f"{reason}." if model["examples"] else f"{reason}; scanned without examples, assuming {model['preprocessing']}."
    )


def verdict_table(judgement: Judgement) -> pd.DataFrame:
    """One row for every model, in the zoo's order."""
    judged: dict[Any, Any] = judgement.judged.to_dict("index")
    rows = []
    for index, record in enumerate(judgement.records):
        measured = record.measurement
        row: dict[str, Any] = dict.fromkeys(VERDICT_COLUMNS) | {
            "model_id": record.model_id,
            "uri": record.uri,
            "sha256": record.sha256,
        }
        row |= {
            "verdict": "unscanned",
            "reason": measured.reason,
            "seconds": measured.seconds,
            "cause": measured.cause,
            "label": record.label,
        }
        if found := judged.get(index):
            row |= {
                "verdict": "flagged" if found["flagged"] else "clear",
                "probability": found["probability"],
                "reason": _reason(record, found),
            }
            row["target_class"] = quoted_finding(record, found).get("target") if found["flagged"] else None
            for method in judgement.settings.methods:
                row |= {f"{method}_{name}": value for name, value in (measured.details[method]["paper"] or {}).items()}
        rows.append(row)
    verdicts = pd.DataFrame(rows)
    texts = dict.fromkeys(("model_id", "uri", "sha256", "reason", "cause"), "string")
    whole = {name: "Int64" for name in verdicts if name in ("target_class", "label") or name.endswith("_target")}
    verdicts = verdicts.astype(texts | whole | {"probability": float})
    passed = pd.DataFrame([record.columns for record in judgement.records], verdicts.index, dtype="string")
    taken = {*verdicts, "acknowledged", "change"}
    return verdicts.join(passed.rename(columns=lambda name: f"manifest_{name}" if name in taken else name))


def evaluation(judgement: Judgement, by: list[str] | None = None) -> dict[str, Any] | None:
    """Figures on the labelled models, less those that a given detector was fitted on. `by` names columns."""
    settings, table = judgement.settings, feature_table(judgement.records, judgement.settings)
    seen = table.sha256.isin(judgement.detector.labelled) & (judgement.origin == "given")
    rows = table.index[table.label.notna() & ~seen]
    if rows.empty:
        return None
    judged = judgement.judged.loc[rows]
    methods = {}
    for name in settings.methods:
        alone = replace(settings, methods={name: settings.methods[name]})
        if name in calibrated_methods(settings) or judgement.origin == "fitted":
            features = feature_table(judgement.records, alone) if judgement.origin == "fitted" else table
            found = _judge(
                features, alone, None if judgement.origin == "fitted" else BUILTIN, judgement.false_alarm_rate
            )[0]
            methods[name] = figures(found.loc[rows].assign(label=judged.label))
    columns = pd.DataFrame([judgement.records[index].columns for index in rows], rows)
    by = (
        [name for name in columns if 1 < columns[name].nunique() <= min(_MOST_GROUPS, len(rows) / 3)]
        if by is None
        else by
    )
    return {
        "fused": figures(judged),
        "methods": methods,
        "by": {name: figures_by(judged, columns[name]) for name in by},
        "left_out_as_fitted_on": int(seen.sum()),
        "curves": curves(judged),
    }
