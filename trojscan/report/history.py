"""Earlier audits, and the findings that someone has reviewed."""

import json
from datetime import UTC, datetime
from typing import Any

import pandas as pd

from trojscan.base import storage
from trojscan.base.errors import TrojscanError
from trojscan.base.settings import FORMAT_VERSION
from trojscan.run.store import DamagedFileError, read_parquet

CHANGES = ("newly_flagged", "newly_cleared", "newly_unscanned", "changed", "added", "gone")


def new_audit_name() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H-%M-%S.%fZ")


def audit_location(run: str, audit: str) -> str:
    return storage.join(run, "audits", f"{audit}.parquet")


def changes_since_last(run: str, audit: str, verdicts: pd.DataFrame) -> dict[str, Any] | None:
    """Model ids by kind of change, or None for a first audit."""
    names = [
        file.removesuffix(".parquet") for file in storage.find(storage.join(run, "audits")) if file.endswith(".parquet")
    ]
    if not (earlier := [name for name in names if name < audit]):
        return None
    try:
        last = read_parquet(audit_location(run, earlier[-1]))
    except DamagedFileError:
        return changes_since_last(run, earlier[-1], verdicts)
    before = last.select(["model_id", "verdict", "sha256"]).to_pandas().set_index("model_id")
    now = verdicts.set_index("model_id")[["verdict", "sha256"]].fillna("")
    was = before.reindex(now.index).fillna("")
    changed = (was.sha256 != now.sha256) & (was.sha256 != "") & (now.sha256 != "")
    kinds = {
        "newly_flagged": (now.verdict == "flagged") & ((was.verdict != "flagged") | changed),
        "newly_cleared": (now.verdict == "clear") & was.verdict.isin(["flagged", "unscanned"]),
        "newly_unscanned": (now.verdict == "unscanned") & (was.verdict != "unscanned"),
        "changed": changed,
        "added": was.verdict == "",
    }
    listed = {kind: now.index[chosen.to_numpy(bool)].tolist() for kind, chosen in kinds.items()}
    return {"since": earlier[-1], **listed, "gone": before.index.difference(now.index).tolist()}


def acknowledged_hashes(run: str) -> set[str]:
    return {file.removesuffix(".json") for file in storage.find(storage.join(run, "acknowledged"))}


def acknowledge(run: str, model_id: str, note: str) -> None:
    verdicts = read_parquet(storage.join(run, "verdicts.parquet")).to_pandas().set_index("model_id")
    if model_id not in verdicts.index:
        raise TrojscanError(f"this run has no model named {model_id!r}")
    if verdicts.verdict[model_id] != "flagged":
        raise TrojscanError(f"{model_id!r} is {verdicts.verdict[model_id]}; only a flagged model can be acknowledged")
    record = {
        "format_version": FORMAT_VERSION,
        "model_id": model_id,
        "note": note,
        "time": datetime.now(UTC).isoformat(),
    }
    storage.write_bytes(
        storage.join(run, "acknowledged", f"{verdicts.sha256[model_id]}.json"), json.dumps(record).encode()
    )
