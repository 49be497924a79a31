"""Writes the verdicts, the summaries and the page into a run folder."""

import json
from typing import Any

import pandas as pd
import pyarrow as pa

from trojscan.base import storage
from trojscan.base.settings import FORMAT_VERSION
from trojscan.base.text import spreadsheet_cell
from trojscan.detector.judging import Judgement
from trojscan.report import history
from trojscan.report.findings import collect_evidence
from trojscan.report.html import render
from trojscan.report.summary import markdown, summarise
from trojscan.report.verdicts import verdict_table
from trojscan.run.description import RunDescription
from trojscan.run.store import parquet_bytes


def _csv(verdicts: pd.DataFrame) -> str:
    safe = verdicts.assign(format_version=FORMAT_VERSION)
    for name in safe.select_dtypes(["string", "object"]):
        safe[name] = safe[name].map(lambda cell: spreadsheet_cell(cell) if isinstance(cell, str) else cell)
    return safe.rename(columns=spreadsheet_cell).to_csv(index=False, lineterminator="\r\n")


def write_outputs(run: str, judgement: Judgement, description: RunDescription, depth: Any = None) -> pd.DataFrame:
    """Returns the verdicts, with the summary in their `attrs`."""
    verdicts, audit = verdict_table(judgement), description.audit
    reviewed = verdicts.sha256.isin(history.acknowledged_hashes(run)) & (verdicts.verdict == "flagged")
    verdicts.insert(list(verdicts).index("label"), "acknowledged", reviewed.astype(bool))
    summary = summarise(judgement, verdicts, description, history.changes_since_last(run, audit, verdicts))
    shown = judgement.judged if depth else judgement.judged[judgement.judged.flagged.astype(bool)]
    evidence = collect_evidence(run, judgement, shown.sort_values("score", ascending=False).index)
    table = parquet_bytes(pa.Table.from_pandas(verdicts, preserve_index=False))
    texts = {
        "verdicts.csv": _csv(verdicts),
        "summary.json": json.dumps(summary, indent=1),
        "summary.md": markdown(summary, verdicts),
        "report.html": render(judgement, verdicts, summary, evidence, depth),
    }
    storage.write_bytes(storage.join(run, "verdicts.parquet"), table)
    for name, text in texts.items():
        storage.write_bytes(storage.join(run, name), text.encode())
    # Last, so that the next audit is compared only with one whose findings someone could see.
    storage.write_bytes(history.audit_location(run, audit), table)
    verdicts.attrs["summary"] = summary
    return verdicts
