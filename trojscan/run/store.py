"""A run folder's feature table: Parquet files, each written whole, that read as one dataset."""

import io
import logging
import time
import uuid

import pyarrow as pa
import pyarrow.parquet as pq

from trojscan.base import storage
from trojscan.base.errors import TrojscanError, describe
from trojscan.base.secrets import redact
from trojscan.base.settings import FORMAT_VERSION, check_format_version
from trojscan.run import format_1
from trojscan.run.records import ModelRecord
from trojscan.run.rows import FIXED_COLUMNS, from_row, to_row

log = logging.getLogger(__name__)
_VERSION_KEY = b"trojscan_format_version"
_ROWS_PER_FILE = 5_000


class DamagedFileError(TrojscanError):
    """A file of a run folder was cut or overwritten."""


def parquet_bytes(table: pa.Table) -> bytes:
    sink = io.BytesIO()
    metadata = (table.schema.metadata or {}) | {_VERSION_KEY: str(FORMAT_VERSION).encode()}
    pq.write_table(table.replace_schema_metadata(metadata), sink, compression="zstd")
    return sink.getvalue()


def _format_version(table: pa.Table, location: str) -> int:
    if _VERSION_KEY not in (table.schema.metadata or {}):
        raise TrojscanError(f"{redact(location)} was not written by trojscan; choose another run folder")
    return check_format_version(table.schema.metadata[_VERSION_KEY].decode(), location)


def read_parquet(location: str) -> pa.Table:
    content = storage.read_bytes(location)
    try:
        table = pq.ParquetFile(io.BytesIO(content)).read()
    except (pa.ArrowException, OSError) as error:
        raise DamagedFileError(f"{redact(location)} is damaged ({describe(error)}); scan again") from None
    _format_version(table, location)
    return table


class FeatureStore:
    """Files are numbered, and a later row replaces an earlier one of the same model."""

    def __init__(self, run: str, folder: str = "features") -> None:
        self._folder = storage.join(run, folder)
        self._files = [name for name in storage.find(self._folder, depth=1) if name.endswith(".parquet")]
        self._feature_names: set[str] = set()
        self._unsaved: list[ModelRecord] = []
        self._saved_at = time.monotonic()

    def read(self, effort: str = "standard", skip_damaged: bool = False) -> list[ModelRecord]:
        """`effort` is the run's. Only rows of format version 1 depend on it."""
        records: dict[str, ModelRecord] = {}
        for name in self._files:
            try:
                table = read_parquet(location := storage.join(self._folder, name))
            except DamagedFileError:
                if not skip_damaged:
                    raise
                log.warning("%s is damaged, so its models are measured again", name)
                continue
            current = _format_version(table, location) > 1
            if current:
                self._feature_names |= set(table.column_names) - set(FIXED_COLUMNS)
            for batch in table.to_batches(1000):
                for row in batch.to_pylist():
                    records[row["model_id"]] = from_row(row) if current else format_1.from_row(row, effort)
        return list(records.values())

    def add(self, record: ModelRecord) -> None:
        self._unsaved.append(record)

    def flush(self, after_seconds: float = 0.0) -> None:
        if self._unsaved and time.monotonic() - self._saved_at >= after_seconds:
            self._write(self._unsaved)
            self._unsaved, self._saved_at = [], time.monotonic()

    def compact(self, records: list[ModelRecord]) -> None:
        """Leave exactly these rows. The old files go only when the new ones are whole."""
        old, self._unsaved = list(self._files), []
        networks = (network for record in records for network in record.measurement.networks[:1])
        self._feature_names = {
            name for of in networks for reading in of.readings.values() for name in reading.columns()
        }
        for start in range(0, len(records), _ROWS_PER_FILE):
            self._write(records[start : start + _ROWS_PER_FILE])
        storage.remove([storage.join(self._folder, name) for name in old])
        self._files = self._files[len(old) :]

    def _write(self, records: list[ModelRecord]) -> None:
        rows = [to_row(record) for record in records]
        self._feature_names.update(*(row.keys() - FIXED_COLUMNS.keys() for row in rows))
        schema = pa.schema(FIXED_COLUMNS | dict.fromkeys(sorted(self._feature_names), pa.float64()))
        number = int(self._files[-1].partition("-")[0]) + 1 if self._files else 0
        name = f"{number:010}-{uuid.uuid4().hex[:8]}.parquet"
        storage.write_bytes(storage.join(self._folder, name), parquet_bytes(pa.Table.from_pylist(rows, schema)))
        self._files.append(name)
