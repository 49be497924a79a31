"""What the page knows about each model."""

import json
from collections import defaultdict
from typing import Any

import pandas as pd

from trojscan.base.text import printable
from trojscan.detector.judging import Judgement
from trojscan.methods.plan import Images, Witnessed
from trojscan.methods.readings import MeasuredNetwork
from trojscan.report import reasons
from trojscan.report.history import worded_changes

_MOST_CHARACTERS = 1000
_MOST_COLUMNS = 12
_CLASS_SCORES = 6
Row = dict[str, Any]


def short(text: Any, most: int = _MOST_CHARACTERS) -> str:
    return "" if pd.isna(text) else printable(text if len(text) <= most else f"{text[:most]}…")


def _scope(network: MeasuredNetwork) -> list[tuple[bool, str, str, list[str]]]:
    """Whether it was searched, the aim, how far or why not, and the kinds of trigger."""
    alike = defaultdict(list)
    for part in reasons.coverage_of(network):
        alike[bool(part.covered), str(part.aim), reasons.extent(part)].append(part.triggers)
    return [(*key, kinds) for key, kinds in alike.items()]


def _examples(network: MeasuredNetwork) -> str:
    parts = [f"{network.facts.examples:,} images" if network.facts.examples else "none"]
    if network.accuracy is not None:
        parts.append(f"{network.accuracy:.0%} classified correctly")
    if network.plan.images is not Images.EXAMPLES:
        parts.append(f"so triggers were tried on {network.plan.images}")
    return ", ".join(parts)


def _witnesses(network: MeasuredNetwork) -> str:
    testimony = network.testimony
    if not testimony or not testimony.by:
        return f"none: {testimony.problem}" if testimony and testimony.problem else "none"
    kind = "vouched for" if testimony.by is Witnessed.VOUCHED else "siblings in the zoo"
    return f"{', '.join(testimony.witnesses.values())} ({kind})"


def details_of(judgement: Judgement) -> list[Row]:
    """For each model, what the table of verdicts does not hold."""
    judged: dict[Any, Any] = judgement.judged.to_dict("index")
    rows = []
    for place, record in enumerate(judgement.records):
        row: Row = {"columns": dict([cell for cell in record.columns.items() if cell[1]][:_MOST_COLUMNS])}
        if network := judgement.network(place):
            facts = network.facts
            outputs = f"{facts.classes:,} {'labels' if facts.multi_label else 'classes'}"
            row["scope"] = _scope(network)
            row["setting"] = {
                "input": f"{'×'.join(map(str, facts.input_shape))}, to {outputs}",
                "preprocessing": network.preprocessing,
                "examples": _examples(network),
                "witnesses": _witnesses(network),
            }
        if found := judged.get(place):
            row["score"] = round(found["score"], 2)
            row["parts"] = found["contributions"] if isinstance(found["contributions"], dict) else None
            if found["flagged"] and (quoted := judgement.quoted(place)):
                row["classScores"] = list(quoted[2].class_scores.items())[:_CLASS_SCORES]
                row["proven"] = quoted[2].proven
        rows.append(row)
    return rows


def page_rows(verdicts: pd.DataFrame, details: list[Row], summary: Row, evidence: dict[int, Row]) -> Row:
    """Models mostly have the same scope and setting, so a row names those by their place in `shared`."""
    changes, shared, rows = defaultdict(list), dict[str, int](), []
    for words, names in worded_changes(summary["changes"]).items():
        for name in names:
            changes[name].append(words)
    for place, (verdict, detail) in enumerate(zip(verdicts.to_dict("records"), details, strict=True)):
        row: Row = detail | {
            "id": printable(verdict["model_id"]),
            "sha": verdict["sha256"],
            "target": verdict["target_class"],
            "seconds": round(verdict["seconds"], 1),
            "changes": changes.get(verdict["model_id"]),
            "columns": {short(name, 40): short(value, 80) for name, value in detail["columns"].items()},
            "evidence": evidence.get(place),
        }
        row |= {name: verdict[name] for name in ("verdict", "cause", "label", "acknowledged", "fails")}
        row |= {name: short(verdict[name]) for name in ("uri", "reason", "acknowledgement", "confirmation")}
        row |= {"look": short(verdict["confirmation_reason"]), "original": short(verdict["repaired_from"])}
        if verdict["verdict"] == "unscanned":
            row |= {"score": None, "parts": None}
        else:
            row |= {name: round(verdict[name], 4) for name in ("probability", "threshold")}
        if "setting" in detail:
            setting = {name: short(text) for name, text in ({"network": verdict["network"]} | row["setting"]).items()}
            for name, value in (("setting", list(setting.items())), ("scope", row["scope"])):
                row[name] = shared.setdefault(json.dumps(value), len(shared))
        rows.append({key: value for key, value in row.items() if value is not False and value not in (None, "", {})})
    return {"rows": rows, "shared": [json.loads(value) for value in shared]}
