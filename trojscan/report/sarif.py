"""`verdicts.sarif`: SARIF 2.1.0, with one result for each flagged or unscanned model."""

import json
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pandas as pd

from trojscan import __version__
from trojscan.base import registry, storage
from trojscan.base.errors import Cause
from trojscan.base.settings import FORMAT_VERSION, digest
from trojscan.base.text import printable
from trojscan.report import confirmations
from trojscan.report.causes import CAUSES
from trojscan.report.gate import FLAGGED, outcomes

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_RULES = {
    FLAGGED: (
        "Suspected trojan",
        "Read the finding in report.html and run `trojscan confirm`; then reject, repair or acknowledge the model.",
    ),
    **{cause.value: (f"Unscanned: {title[0].lower()}{title[1:]}", fix) for cause, (title, fix) in CAUSES.items()},
}
_SEVERITIES = {FLAGGED: "8.0", Cause.UNSAFE.value: "9.0"}  # GitHub's high and critical
_PROPERTIES = (
    "model_id",
    "uri",
    "sha256",
    "verdict",
    "probability",
    "threshold",
    "target_class",
    "coverage",
    "repaired_from",
    *confirmations.COLUMNS,
)


def _rule(outcome: str) -> dict[str, Any]:
    title, fix = _RULES[outcome]
    rule: dict[str, Any] = {"id": outcome, "shortDescription": {"text": title}}
    rule |= {"fullDescription": {"text": f"{title}. {fix}"}, "help": {"text": fix}}
    if outcome in _SEVERITIES:
        rule["properties"] = {"tags": ["security"], "security-severity": _SEVERITIES[outcome]}
    return rule


def _plain(text: str) -> str:
    """SARIF reads braces as placeholders, and Markdown's links even in plain text."""
    return printable(text).replace("{", "{{").replace("}", "}}").replace("](", "] (")


def _artifact(uri: str, bases: dict[str, dict[str, str]]) -> dict[str, str]:
    """Relative wherever it can be, since code hosts place results by their path in the checkout."""
    if registry.is_registered(uri):
        base, start, path = "models", f"{registry.ROOT}/", quote(storage.without_scheme(uri))
    elif storage.is_url(uri):
        scheme, _, rest = uri.partition("://")
        host, _, path = rest.partition("/")
        base, start = f"{scheme}:{host}", f"{scheme}://{quote(host, ':[]')}/"
        path = quote(path.lstrip("/"), "/%" if scheme.startswith("http") else "/")
    else:
        file = Path(uri).absolute()
        if not file.is_relative_to(Path.cwd()):
            return {"uri": file.as_uri()}
        base, start = "%SRCROOT%", Path.cwd().as_uri().removesuffix("/") + "/"
        path = quote(file.relative_to(Path.cwd()).as_posix())
    bases[base] = {"uri": start}
    return {"uri": path or ".", "uriBaseId": base}


def _result(row: dict[Any, Any], bases: dict[str, dict[str, str]]) -> dict[str, Any]:
    location = {
        "physicalLocation": {"artifactLocation": _artifact(row["uri"], bases), "region": {"startLine": 1}},
        "logicalLocations": [{"name": row["model_id"], "kind": "resource"}],
    }
    review = {"kind": "external", "status": "accepted", "justification": row["acknowledgement"]}
    looked = "" if pd.isna(row["confirmation_reason"]) else f" {row['confirmation_reason']}"
    return {
        "ruleId": row["outcome"],
        "level": "error" if row["fails"] else "note" if row["acknowledged"] else "warning",
        "message": {"text": _plain(f"{row['model_id']} is {row['verdict']}. {row['reason']}{looked}")},
        "locations": [location],
        "partialFingerprints": {"model/v1": digest(row["model_id"], row["sha256"], row["outcome"])},
        "suppressions": [review] if row["acknowledged"] else [],
        "properties": {name: row[name] for name in _PROPERTIES if not pd.isna(row[name])},
    }


def sarif(verdicts: pd.DataFrame, summary: dict[str, Any]) -> str:
    rows = verdicts.assign(outcome=outcomes(verdicts))[verdicts.verdict != "clear"]
    bases: dict[str, dict[str, str]] = {}
    results = [_result(row, bases) for row in rows.to_dict("records")]
    driver = {"name": "trojscan", "version": __version__, "rules": [_rule(name) for name in rows.outcome.unique()]}
    run = {
        "tool": {"driver": driver},
        "invocations": [{"executionSuccessful": True, "exitCode": summary["exit_status"]}],
        "originalUriBaseIds": bases,
        "results": results,
        "properties": {"format_version": FORMAT_VERSION, "audit": summary["audit"]},
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]})
