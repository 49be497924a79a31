"""Reads and writes manifest files: CSV, JSON, JSON Lines, Parquet and YAML."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import pyarrow.parquet
import yaml

from trojscan.base import storage
from trojscan.base.errors import TrojscanError, describe
from trojscan.zoo.columns import COLUMNS, PREPROCESSING_COLUMNS
from trojscan.zoo.documents import parse_json, parse_yaml
from trojscan.zoo.headers import check_header, column_name, is_block
from trojscan.zoo.rows import Rows

MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".parquet", ".yaml", ".yml")
MAX_MANIFEST_BYTES = 256 << 20
MAX_FIELDS = 1000  # in one row; YAML's aliases let a few lines stand for billions
_SEPARATORS = ",;\t|"
_HEADER_SEARCH_LINES = 50
_JSON_LINES = re.compile(r"\s*\{[^\r\n]*\}[ \t]*[\r\n]\s*\{")  # the ending does not tell, as pandas writes both
_ANCHOR_HOLDERS = ("x-", ".", "_", "$")


def cell_text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return " ".join("..." if isinstance(item, list | dict) else str(item) for item in value)
    return "" if value is None or value != value else "..." if isinstance(value, dict) else str(value).strip()


def _column_text(column: str, value: Any) -> str:
    if isinstance(value, list | tuple) and column == "witness":
        return "\n".join(map(cell_text, value))
    if isinstance(value, list | tuple) and value and column in PREPROCESSING_COLUMNS:
        return f"[{', '.join(cell_text([item]) for item in value)}]"  # so that [null] is not an empty cell
    return cell_text(value)


def _fields(block: Iterable[tuple[Any, Any]], path: str = "") -> Iterator[tuple[str, Any]]:
    """Those of nested blocks get dotted names."""
    for key, value in block:
        name = column_name(f"{path}{key}")
        nested = value and (isinstance(value, dict) or (isinstance(value, list) and isinstance(value[0], dict)))
        if nested and name not in COLUMNS:
            yield from _fields(value.items() if isinstance(value, dict) else enumerate(value), f"{name}.")
        else:
            yield name, value


def text_cells(record: Mapping[Any, Any], place: str = "the options") -> dict[str, str]:
    """Named values of any type as a manifest's cells."""
    cells: dict[str, str] = {}
    if len(fields := list(islice(_fields(record.items()), MAX_FIELDS + 1))) > MAX_FIELDS:
        raise TrojscanError(f"{place}: it is past the limit of {MAX_FIELDS:,} fields")
    for column, value in fields:
        if column in COLUMNS and isinstance(value, dict):
            raise TrojscanError(f"{place}, column {column}: expected a plain value or a list, not a block")
        text = _column_text(column, value)
        if cells.get(column) and text:
            raise TrojscanError(f"{place}: the column {column!r} appears twice")
        if value or not is_block(column):
            cells[column] = cells.get(column) or text
    return cells


def _records(records: Iterable[tuple[int, Any]], source: str, defaults: Mapping[Any, Any] | None = None) -> Rows:
    rows, shared = {}, text_cells(defaults or {}, f"{source}, defaults")
    for number, record in records:
        place = f"{source}, row {number}"
        if not isinstance(record, dict):
            raise TrojscanError(f"{place}: expected named fields, such as uri")
        if any((cells := text_cells(record, place)).values()):
            rows[place] = shared | {key: text for key, text in cells.items() if text or key not in shared}
    # A row without a uri is then reported by its number.
    implied = ["uri"] if any("uri" in row for row in rows.values()) else []
    for header, place in {tuple(row): place for place, row in reversed(rows.items())}.items():
        check_header(list(dict.fromkeys([*header, *implied])), place)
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


def _json_lines(text: str, source: str) -> Iterable[tuple[int, Any]]:
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        if line.strip():
            try:
                yield number, parse_json(line)
            except ValueError as error:
                raise TrojscanError(f"{source}, row {number}: not a JSON object on one line ({error})") from None


def _document(document: Any, source: str) -> Rows:
    """A list of models, one model, or `models` and `defaults`."""
    if not isinstance(document, dict):
        document = {"models": document}
    elif "uri" in map(column_name, document) and "models" not in map(str.lower, document):
        document = {"models": [document]}
    names = [key.strip().lower() for key in document]
    blocks = dict(zip(names, document.values(), strict=True))
    models, defaults = blocks.get("models"), blocks.get("defaults") or {}
    unknown = [name for name in names if name not in ("defaults", "models") and not name.startswith(_ANCHOR_HOLDERS)]
    if unknown or len(blocks) < len(names) or not isinstance(models, list) or not isinstance(defaults, dict):
        raise TrojscanError(
            f"{source}: expected a `models` list and an optional `defaults` block, and any other name to start "
            f"with x-; found {', '.join(names)[:200]}"
        )
    return _records(
        enumerate(({"uri": model} if isinstance(model, str) else model for model in models), 1), source, defaults
    )


def read_manifest(location: str) -> Rows:
    source = storage.name(location)
    if storage.info(location).size > MAX_MANIFEST_BYTES:
        raise TrojscanError(f"{source} is larger than the limit of {MAX_MANIFEST_BYTES >> 20} MB for a manifest")
    content = storage.read_bytes(location)
    try:
        if source.lower().endswith(".parquet"):
            return _records(enumerate(pyarrow.parquet.ParquetFile(io.BytesIO(content)).read().to_pylist(), 1), source)
        text = content.decode("utf-8-sig")
        if "\0" in text:
            raise UnicodeError("it holds NUL characters, as UTF-16 does")
        if source.lower().endswith((".yaml", ".yml")):
            return _document(parse_yaml(text), source)
        if source.lower().endswith((".json", ".jsonl", ".ndjson")):
            if _JSON_LINES.match(text):
                return _records(_json_lines(text, source), source)
            return _document(parse_json(text), source)
        return _csv(text, source)
    except UnicodeError as error:
        raise TrojscanError(f"{source} is not UTF-8 text ({error}); save it as UTF-8") from None
    except ValueError as error:
        raise TrojscanError(f"{source} cannot be read: {error}") from None
    except (csv.Error, yaml.YAMLError, pyarrow.ArrowException, OSError, RecursionError) as error:
        raise TrojscanError(f"{source} cannot be read: {describe(error)}") from None


def format_manifest(rows: Iterable[Mapping[str, Any]]) -> str:
    rows = list(rows)
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(column for row in rows for column in row)), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
