"""`report.html`: one page that needs nothing else."""

import base64
import hashlib
from dataclasses import asdict
from importlib import resources
from typing import Any

import jinja2
import pandas as pd
from markupsafe import Markup

from trojscan.base.errors import Cause
from trojscan.base.text import printable
from trojscan.detector.judging import Judgement
from trojscan.report.history import CHANGES
from trojscan.report.summary import headline

_CAUSES = {
    Cause.UNSAFE: (
        "Unsafe files",
        "Nothing in them was run. Do not load them elsewhere; ask their authors for safetensors.",
    ),
    Cause.NEEDS_TRUST: ("Files that carry code", "Scan again with --trust-code if you trust where they came from."),
    Cause.MISSING: ("Missing files or packages", "Correct the path or install the package, then scan again."),
    Cause.CORRUPT: ("Damaged or unknown files", "Fetch them again, or save them as PyTorch, safetensors or ONNX."),
    Cause.TOO_LARGE: ("Past a size limit", "Save the model's weights alone, or check why the file is so large."),
    Cause.ARCHITECTURE: ("Architecture unknown", "Name it in the manifest's architecture column."),
    Cause.EXAMPLES: ("Unusable examples", "Mend the folder of examples, or scan without it."),
    Cause.INPUT: ("Input size or channels", "Give input_shape, mean and std in the manifest."),
    Cause.ACCURACY: (
        "Wrong preprocessing or images",
        "Give the preprocessing that the model was trained with, and its own images.",
    ),
    Cause.NUMERIC: ("NaN or infinite values", "The weights are damaged; get a sound copy."),
    Cause.UNSUPPORTED: ("Models that cannot be analysed", "Review their code by hand."),
    Cause.OUT_OF_SCOPE: ("Not image classifiers", "They are sound files of a task that trojscan does not cover."),
    Cause.NO_EVIDENCE: ("Nothing to judge by", "Add the method inversion, or give examples, then scan again."),
    Cause.STORAGE: ("Storage errors", "Check access, then scan again; only these are retried."),
    Cause.TIMEOUT: ("Out of time", "Raise --timeout or lower --effort, then scan again."),
    Cause.CRASH: ("Crashed", "Scan again with fewer workers or more memory."),
}
_LISTED_PER_CAUSE = 8
_MOST_CHARACTERS = 500
_MOST_COLUMNS = 12


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("page", name).read_text("utf-8")


def _short(text: Any, most: int = _MOST_CHARACTERS) -> str:
    return "" if pd.isna(text) else printable(text if len(text) <= most else f"{text[:most]}…")


def _rows(
    judgement: Judgement, verdicts: pd.DataFrame, summary: dict[str, Any], evidence: dict[int, dict[str, Any]]
) -> list[dict[str, Any]]:
    judged: dict[Any, Any] = judgement.judged.to_dict("index")
    changes = {
        name: kind.replace("_", " ") for kind in reversed(CHANGES) for name in (summary["changes"] or {}).get(kind, [])
    }
    rows = []
    for index, (record, verdict) in enumerate(zip(judgement.records, verdicts.to_dict("records"), strict=True)):
        row: dict[str, Any] = {
            "id": _short(record.model_id),
            "uri": _short(record.uri),
            "sha": record.sha256,
            "label": record.label,
        }
        row |= {
            "verdict": verdict["verdict"],
            "reason": _short(verdict["reason"]),
            "cause": _short(verdict["cause"]) or None,
        }
        row |= {"seconds": round(record.measurement.seconds, 1), "change": changes.get(record.model_id)}
        row["columns"] = {
            _short(name, 40): _short(value, 80) for name, value in list(record.columns.items())[:_MOST_COLUMNS] if value
        }
        if (found := judged.get(index)) and verdict["verdict"] != "unscanned":
            row |= {
                "probability": round(found["probability"], 4),
                "score": round(found["score"], 2),
                "parts": found["contributions"] if isinstance(found["contributions"], dict) else None,
            }
            row["target"] = None if pd.isna(verdict["target_class"]) else verdict["target_class"]
        if index in evidence and (network := judgement.network(index)):
            row |= {
                "evidence": evidence[index],
                "model": asdict(network.facts) | {"preprocessing": network.preprocessing, "accuracy": network.accuracy},
                "acknowledged": verdict["acknowledged"],
            }
            if quoted := judgement.quoted(index):
                row["classScores"] = list(quoted[2].class_scores.items())[:20]
        rows.append({key: value for key, value in row.items() if value is not None and value != {}})
    return rows


def _unscanned(verdicts: pd.DataFrame) -> list[dict[str, Any]]:
    groups = []
    for cause, (title, fix) in _CAUSES.items():
        if len(rows := verdicts[(verdicts.cause == cause).fillna(False)]):
            listed = [
                (_short(name), _short(reason))
                for name, reason in rows[["model_id", "reason"]].head(_LISTED_PER_CAUSE).to_numpy()
            ]
            groups.append({"cause": cause.value, "title": title, "fix": fix, "count": len(rows), "listed": listed})
    return groups


def render(
    judgement: Judgement,
    verdicts: pd.DataFrame,
    summary: dict[str, Any],
    evidence: dict[int, dict[str, Any]],
    depth: Any = None,
) -> str:
    """`depth` is what `explain` adds for its one model."""
    script = "\n".join(map(_asset, ("charts.js", "finding.js", "page.js")))
    rows = _rows(judgement, verdicts, summary, evidence)
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters["printable"] = _short
    return environment.from_string(_asset("report.html")).render(
        summary=summary,
        sentences=headline(summary)[1:],
        unscanned=_unscanned(verdicts),
        flagged=sorted((row for row in rows if row["verdict"] == "flagged"), key=lambda row: -row["score"])[:100],
        data={"rows": rows, "curves": summary["evaluation"] and summary["evaluation"]["curves"], "depth": depth},
        style=Markup(_asset("report.css")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
