"""A run folder's feature table: Parquet files, each written whole, that read as one dataset."""

import io
import json
import time
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from trojscan.base import storage
from trojscan.base.errors import TrojscanError, describe
from trojscan.base.settings import FORMAT_VERSION, check_format_version
from trojscan.run.records import Measurement, Record

_TEXT, _NUMBER = pa.string(), pa.float64()
_FIXED_COLUMNS = {
    "model_id": _TEXT,
    "uri": _TEXT,
    "label": pa.int8(),
    "sha256": _TEXT,
    "seconds": _NUMBER,
    "passes": _NUMBER,
    "cause": _TEXT,
    "reason": _TEXT,
    "source_key": _TEXT,
    "content_key": _TEXT,
    "method_keys": _TEXT,
    "columns": _TEXT,
    "details": _TEXT,
}
_JSON_COLUMNS = ("method_keys", "columns", "details")
_MEASURED = [field.name for field in fields(Measurement) if field.name != "features"]
_VERSION_KEY = b"trojscan_format_version"
_ROWS_PER_FILE = 20_000


def parquet_bytes(table: pa.Table) -> bytes:
    sink = io.BytesIO()
    metadata = (table.schema.metadata or {}) | {_VERSION_KEY: str(FORMAT_VERSION).encode()}
    pq.write_table(table.replace_schema_metadata(metadata), sink, compression="zstd")
    return sink.getvalue()


def pack_arrays(arrays: Mapping[str, np.ndarray]) -> bytes:
    sink = io.BytesIO()
    np.savez_compressed(sink, allow_pickle=False, format_version=FORMAT_VERSION, **arrays)
    return sink.getvalue()


def read_parquet(location: str) -> pa.Table:
    try:
        table = pq.ParquetFile(io.BytesIO(storage.read_bytes(location))).read()
    except (pa.ArrowException, OSError) as error:
        raise TrojscanError(
            f"{storage.redact(location)} cannot be read ({describe(error)}); remove it and scan again"
        ) from None
    if _VERSION_KEY not in (table.schema.metadata or {}):
        raise TrojscanError(f"{storage.redact(location)} was not written by trojscan; choose another run folder")
    check_format_version(table.schema.metadata[_VERSION_KEY].decode(), location)
    return table


def _table(records: list[Record], feature_names: Iterable[str]) -> pa.Table:
    columns = {}
    for name, kind in _FIXED_COLUMNS.items():
        values = [getattr(record.measurement if name in _MEASURED else record, name) for record in records]
        columns[name] = pa.array([json.dumps(value) for value in values] if name in _JSON_COLUMNS else values, kind)
    for name in sorted(feature_names):
        columns[name] = pa.array([record.measurement.features.get(name) for record in records], _NUMBER)
    return pa.table(columns)


def _record(row: dict[str, Any]) -> Record:
    fixed: dict[str, Any] = {
        name: json.loads(row.pop(name)) if name in _JSON_COLUMNS else row.pop(name) for name in _FIXED_COLUMNS
    }
    features = {name: value for name, value in row.items() if value is not None}
    measurement = Measurement(features=features, **{name: fixed.pop(name) for name in _MEASURED})
    return Record(**fixed, measurement=measurement)


class FeatureStore:
    """Files are numbered, and a later row replaces an earlier one of the same model."""

    def __init__(self, run: str, folder: str = "features") -> None:
        self._folder = storage.join(run, folder)
        self._files = [name for name in storage.find(self._folder, depth=1) if name.endswith(".parquet")]
        self._feature_names: set[str] = set()
        self._unsaved: list[Record] = []
        self._saved_at = time.monotonic()

    def read(self) -> list[Record]:
        records: dict[str, Record] = {}
        for name in self._files:
            table = read_parquet(storage.join(self._folder, name))
            self._feature_names |= set(table.column_names) - set(_FIXED_COLUMNS)
            for batch in table.to_batches(1000):
                records |= {row["model_id"]: _record(row) for row in batch.to_pylist()}
        return list(records.values())

    def add(self, record: Record) -> None:
        self._unsaved.append(record)

    def flush(self, after_seconds: float = 0.0) -> None:
        if self._unsaved and time.monotonic() - self._saved_at >= after_seconds:
            self._write(self._unsaved)
            self._unsaved, self._saved_at = [], time.monotonic()

    def compact(self, records: list[Record]) -> None:
        """Leave exactly these rows. The old files go only when the new ones are whole."""
        old, self._unsaved = list(self._files), []
        self._feature_names = {name for record in records for name in record.measurement.features}
        for start in range(0, len(records), _ROWS_PER_FILE):
            self._write(records[start : start + _ROWS_PER_FILE])
        storage.remove([storage.join(self._folder, name) for name in old])
        self._files = self._files[len(old) :]

    def _write(self, records: list[Record]) -> None:
        self._feature_names.update(name for record in records for name in record.measurement.features)
        number = int(self._files[-1].partition("-")[0]) + 1 if self._files else 0
        name = f"{number:010}-{uuid.uuid4().hex[:8]}.parquet"
        storage.write_bytes(storage.join(self._folder, name), parquet_bytes(_table(records, self._feature_names)))
        self._files.append(name)


def evidence_path(content_key: str, method: str, method_key: str) -> str:
    """Relative to the run folder."""
    return f"evidence/{content_key}/{method}-{method_key[:8]}.npz"
