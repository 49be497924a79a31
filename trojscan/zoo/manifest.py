"""Reads and writes manifest files: CSV, JSON Lines, Parquet and YAML."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow.parquet
import yaml

from trojscan.base import storage
from trojscan.base.errors import TrojscanError, describe
from trojscan.zoo.columns import check_header, column_name

MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".parquet", ".yaml", ".yml")
MAX_MANIFEST_BYTES = 256 << 20
_SEPARATORS = ",;\t|"
_HEADER_SEARCH_LINES = 50

Rows = dict[str, dict[str, str]]  # by the place that messages name


def cell_text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return " ".join("..." if isinstance(item, list | dict) else str(item) for item in value)
    return "" if value is None or value != value else "..." if isinstance(value, dict) else str(value).strip()


def text_cells(record: Mapping[Any, Any]) -> dict[str, str]:
    named = {column_name(str(key)): value for key, value in record.items()}
    if isinstance(named.get("witness"), list):
        named["witness"] = "\n".join(map(cell_text, named["witness"]))
    return {column: cell_text(value) for column, value in named.items()}


def _records(records: Iterable[tuple[str, Any]], source: str, defaults: Any = None) -> Rows:
    rows = {}
    for place, record in records:
        if not isinstance(record, dict):
            raise TrojscanError(f"{source}, {place}: expected named fields, such as uri")
        cells = text_cells(record)
        if any(cells.values()):
            shared = text_cells(defaults or {})
            rows[f"{source}, {place}"] = shared | {
                key: text for key, text in cells.items() if text or key not in shared
            }
    for header in {tuple(row) for row in rows.values()}:
        check_header(
            list(dict.fromkeys([*header, "uri"] if any("uri" in row for row in rows.values()) else header)), source
        )
    return rows


def _find_header(lines: list[str]) -> tuple[int, str]:
    """The header's line and separator. Titles and comments may stand above it."""
    for number, line in enumerate(lines[:_HEADER_SEARCH_LINES]):
        for separator in _SEPARATORS:
            if "uri" in map(column_name, next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])):
                return number, separator
    return 0, max(_SEPARATORS, key="".join(lines[:1]).count)


def _csv(text: str, source: str) -> Rows:
    lines = list(io.StringIO(text, newline=""))
    start, separator = _find_header(lines)
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=separator != "\t", strict=True)
    header = [column_name(name) for name in next(reader, [])]
    check_header([name for name in header if name], source)
    rows = {}
    for raw in reader:
        cells = [cell.strip() for cell in raw]
        place = f"{source}, row {start + reader.line_num}"
        is_comment = "".join(cells[:1]).startswith("#") and not any(cells[1:])
        if not any(cells) or is_comment or [column_name(cell) for cell in cells] == header:
            continue
        if any(cells[len(header) :]):
            raise TrojscanError(
                f"{place}: {len(cells)} cells under {len(header)} columns; quote values that hold {separator!r}"
            )
        cells += [""] * len(header)
        rows[place] = {name: cell for name, cell in zip(header, cells, strict=False) if name}
    return rows


def _json_lines(text: str, source: str) -> Iterable[tuple[str, Any]]:
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        if line.strip():
            try:
                yield f"row {number}", json.loads(line)
            except ValueError as error:
                raise TrojscanError(f"{source}, row {number}: not a JSON object on one line ({error})") from None


def _yaml(text: str, source: str) -> Rows:
    # The base loader keeps every scalar as text, so an id such as 007 stays as written.
    document = yaml.load(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
    blocks = (
        {str(key).lower(): value for key, value in document.items()}
        if isinstance(document, dict)
        else {"models": document}
    )
    models, defaults = blocks.get("models"), blocks.get("defaults") or {}
    if set(blocks) - {"defaults", "models"} or not isinstance(models, list) or not isinstance(defaults, dict):
        raise TrojscanError(
            f"{source}: expected a `models:` list and an optional `defaults:` block; found {', '.join(blocks)}"
        )
    records = [{"uri": model} if isinstance(model, str) else model for model in models]
    return _records(((f"row {number}", record) for number, record in enumerate(records, 1)), source, defaults)


def read_manifest(location: str) -> Rows:
    source = storage.name(location)
    if storage.info(location).size > MAX_MANIFEST_BYTES:
        raise TrojscanError(f"{source} is larger than the limit of {MAX_MANIFEST_BYTES >> 20} MB for a manifest")
    content = storage.read_bytes(location)
    try:
        if source.lower().endswith(".parquet"):
            records = pyarrow.parquet.read_table(io.BytesIO(content)).to_pylist()
            return _records(((f"row {number}", record) for number, record in enumerate(records, 1)), source)
        text = content.decode("utf-8-sig")
        if "\0" in text:
            raise UnicodeError("it holds NUL characters, as UTF-16 does")
        if source.lower().endswith((".yaml", ".yml")):
            return _yaml(text, source)
        if source.lower().endswith((".jsonl", ".ndjson")):
            return _records(_json_lines(text, source), source)
        return _csv(text, source)
    except UnicodeError as error:
        raise TrojscanError(f"{source} is not UTF-8 text ({error}); save it as UTF-8") from None
    except (csv.Error, yaml.YAMLError, pyarrow.ArrowException, RecursionError) as error:
        raise TrojscanError(f"{source} cannot be read: {describe(error)}") from None


def format_manifest(rows: Iterable[Mapping[str, Any]]) -> str:
    rows = list(rows)
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(column for row in rows for column in row)), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
