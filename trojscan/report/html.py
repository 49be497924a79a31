"""`report.html`: one page that needs nothing else."""

import base64
import hashlib
from importlib import resources
from typing import Any
from urllib.parse import urlencode

import jinja2
import pandas as pd
from markupsafe import Markup

from trojscan.base.text import printable
from trojscan.report.causes import CAUSES
from trojscan.report.history import worded_changes
from trojscan.report.rows import short
from trojscan.report.summary import auc_text, headline

_SCRIPTS = ("charts.js", "finding.js", "inside.js", "evaluation.js", "page.js")
_LISTED_PER_CAUSE = 8


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("page", name).read_text("utf-8")


def _unscanned(verdicts: pd.DataFrame) -> list[dict[str, Any]]:
    groups = []
    for cause, (title, fix) in CAUSES.items():
        if len(rows := verdicts[(verdicts.cause == cause).fillna(False)]):
            listed = rows.sort_values("acknowledged", kind="stable").head(_LISTED_PER_CAUSE).to_dict("records")
            counts = {"count": len(rows), "open": int((~rows.acknowledged).sum())}
            groups.append({"cause": cause.value, "title": title, "fix": fix, "listed": listed, **counts})
    return groups


def render(verdicts: pd.DataFrame, summary: dict[str, Any], page: dict[str, Any]) -> str:
    """`page` is the data of its scripts."""
    script, evaluation = "\n".join(map(_asset, _SCRIPTS)), summary["evaluation"]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {
        "printable": short,
        "auc": auc_text,
        "address": lambda name: "#" + urlencode({"model": printable(name)}),
    }
    unscanned = _unscanned(verdicts)
    known = {
        "evaluation": evaluation and {name: evaluation[name] for name in ("curves", "fused")},
        "falseAlarmRate": summary["detector"]["false_alarm_rate"],
        "remedies": {group["cause"]: group["fix"] for group in unscanned},
    }
    return environment.from_string(_asset("report.html")).render(
        summary=summary,
        sentences=headline(summary)[1:],
        changes=worded_changes(summary["changes"]),
        unscanned=unscanned,
        labelled=verdicts.label.notna().any(),
        flagged=verdicts[verdicts.verdict == "flagged"].nlargest(100, "probability").to_dict("records"),
        data=page | known,
        style=Markup(_asset("report.css")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
