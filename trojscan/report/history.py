"""Earlier audits, and what has changed since the last one."""

from datetime import UTC, datetime
from typing import Any

import pandas as pd
import pyarrow as pa

from trojscan.base import storage
from trojscan.base.settings import digest
from trojscan.run.records import ModelRecord
from trojscan.run.store import DamagedFileError, parquet_bytes, read_parquet

_CHANGES = ("newly_flagged", "newly_cleared", "newly_unscanned", "changed", "added", "gone")
_REJUDGED = {"newly_flagged": "flagged by a moved threshold", "newly_cleared": "cleared by a moved threshold"}
_COMPARED = ["model_id", "verdict", "sha256", "evidence_key"]


def new_audit_name() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H-%M-%S.%fZ")


def _location(run: str, audit: str) -> str:
    return storage.join(run, "audits", f"{audit}.parquet")


def evidence_key(record: ModelRecord) -> str:
    """While it stands, only the detector or its threshold can change a verdict."""
    networks = record.measurement.networks
    heard = [(of.testimony.key, sorted(of.testimony.witnesses)) for of in networks if of.testimony]
    return digest(record.content_key, [step.key for of in networks for step in of.plan.steps], heard)


def save_audit(run: str, audit: str, verdicts: pd.DataFrame) -> None:
    storage.write_bytes(_location(run, audit), parquet_bytes(pa.Table.from_pandas(verdicts, preserve_index=False)))


def _by_model(verdicts: pd.DataFrame) -> pd.DataFrame:
    compared = verdicts.reindex(columns=_COMPARED).astype("string").fillna("")
    return compared.drop_duplicates("model_id").set_index("model_id")


def changes_since_last(run: str, audit: str, verdicts: pd.DataFrame) -> dict[str, Any] | None:
    """Model ids by kind of change, or None for a first audit. `verdicts` has the column `evidence_key`."""
    names = [
        file.removesuffix(".parquet") for file in storage.find(storage.join(run, "audits")) if file.endswith(".parquet")
    ]
    if not (earlier := [name for name in names if name < audit]):
        return None
    try:
        before = _by_model(read_parquet(_location(run, earlier[-1])).to_pandas())
    except DamagedFileError:
        return changes_since_last(run, earlier[-1], verdicts)
    now = _by_model(verdicts)
    was = before.reindex(now.index).fillna("")
    changed = (was.sha256 != now.sha256) & (was.sha256 != "") & (now.sha256 != "")
    crossed = (was.verdict + now.verdict).isin(["flaggedclear", "clearflagged"])
    kinds = {
        "newly_flagged": (now.verdict == "flagged") & ((was.verdict != "flagged") | changed),
        "newly_cleared": (now.verdict == "clear") & was.verdict.isin(["flagged", "unscanned"]),
        "newly_unscanned": (now.verdict == "unscanned") & (was.verdict != "unscanned"),
        "changed": changed,
        "added": was.verdict == "",
        "rejudged": crossed & (was.evidence_key == now.evidence_key),
    }
    listed = {kind: now.index[chosen.to_numpy(bool)].tolist() for kind, chosen in kinds.items()}
    return {"since": earlier[-1], **listed, "gone": before.index.difference(now.index).tolist()}


def worded_changes(changes: dict[str, Any] | None) -> dict[str, list[str]]:
    """Model ids under the words for their change. A verdict that moved on the same evidence is no news of the model."""
    if not changes:
        return {}
    rejudged = set(changes["rejudged"])
    worded = {kind.replace("_", " "): changes[kind] for kind in _CHANGES}
    for kind, words in _REJUDGED.items():
        worded[kind.replace("_", " ")] = [name for name in changes[kind] if name not in rejudged]
        worded[words] = [name for name in changes[kind] if name in rejudged]
    return {words: names for words, names in worded.items() if names}
