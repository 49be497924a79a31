"""Writes the verdicts, the summaries and the page into a run folder. All of them lose their secrets here."""

import json

import pandas as pd
import pyarrow as pa

from trojscan.base import storage
from trojscan.base.settings import FORMAT_VERSION
from trojscan.base.text import spreadsheet_cell
from trojscan.detector.judging import Judgement
from trojscan.report import confirmations, history
from trojscan.report.acknowledgements import Reviews
from trojscan.report.findings import collect_evidence, stored_inside
from trojscan.report.html import render
from trojscan.report.redacting import without_secrets
from trojscan.report.rows import details_of, page_rows
from trojscan.report.sarif import sarif
from trojscan.report.summary import markdown, summarise
from trojscan.report.verdicts import gated, verdict_table
from trojscan.run.description import RunDescription
from trojscan.run.store import parquet_bytes


def _csv(verdicts: pd.DataFrame) -> str:
    safe = verdicts.assign(format_version=FORMAT_VERSION)
    for name in safe.select_dtypes(["string", "object"]):
        safe[name] = safe[name].map(lambda cell: spreadsheet_cell(cell) if isinstance(cell, str) else cell)
    return safe.rename(columns=spreadsheet_cell).to_csv(index=False, lineterminator="\r\n")


def write_outputs(run: str, judgement: Judgement, description: RunDescription) -> pd.DataFrame:
    """Returns the verdicts, with the summary in their `attrs`."""
    verdicts = confirmations.with_confirmations(verdict_table(judgement), confirmations.stored_in(run))
    verdicts = without_secrets(gated(verdicts, Reviews(run), description.fail_on))
    audited = verdicts.assign(evidence_key=[history.evidence_key(record) for record in judgement.records])
    changes = history.changes_since_last(run, description.audit, audited)
    summary = without_secrets(summarise(judgement, verdicts, description, changes))
    details = without_secrets(details_of(judgement))
    page = page_rows(verdicts, details, summary, collect_evidence(run, judgement, verdicts)) | {
        "inside": stored_inside(run, judgement),
        "run": without_secrets(run) if storage.is_url(run) else None,
        "canReplay": bool(description.zoo),
        "trustCode": description.settings.trust_code,
    }
    texts = {
        "verdicts.csv": _csv(verdicts),
        "verdicts.sarif": sarif(verdicts, summary),
        "summary.json": json.dumps(summary, indent=1),
        "summary.md": markdown(summary, verdicts),
        "report.html": render(verdicts, summary, page),
    }
    table = parquet_bytes(pa.Table.from_pandas(verdicts, preserve_index=False))
    storage.write_bytes(storage.join(run, "verdicts.parquet"), table)
    for name, text in texts.items():
        storage.write_bytes(storage.join(run, name), text.encode())
    # Last, so that the next audit is compared only with one whose findings someone could see.
    history.save_audit(run, description.audit, audited)
    verdicts.attrs["summary"] = summary
    return verdicts
