"""Turns the rows of a manifest into `ModelEntry` records with unique ids."""

import posixpath
import re
from collections import Counter
from collections.abc import Container, Mapping
from itertools import count

from trojscan.base import storage
from trojscan.base.errors import TrojscanError
from trojscan.base.secrets import redact, redact_field
from trojscan.base.text import encodable
from trojscan.zoo.columns import COLUMNS, PREPROCESSING_COLUMNS, TASKS, anchored, location_of, parse_cells
from trojscan.zoo.entry import ModelEntry, Preprocessing

Rows = dict[str, dict[str, str]]  # by the place that messages name


def _short_name(uri: str) -> str:
    path = storage.without_scheme(redact(uri)) if storage.is_url(uri) else uri.replace("\\", "/")
    return re.sub(r"(/model)?(\.(pt|pth|th|tar|bin|ckpt|onnx|pt2|safetensors|pkl))+$", "", posixpath.normpath(path))


def free_id(wanted: str, taken: Container[str]) -> str:
    """Two names can become one when their secrets are removed."""
    shown = encodable(redact(wanted))
    return shown if shown not in taken else next(name for n in count(2) if (name := f"{shown} ({n})") not in taken)


def _ids(rows: Rows) -> dict[str, str]:
    """A stated id comes first. Others are the path without its ending, where no two would be the same."""
    ids, taken, places = dict[str, str](), set[str](), dict[tuple[str, str], str]()
    short = {place: _short_name(cells["uri"]) for place, cells in rows.items()}
    uses = Counter(short.values())
    for place, cells in sorted(rows.items(), key=lambda row: not row[1].get("model_id")):
        column = "model_id" if cells.get("model_id") else "uri"
        if (first := places.setdefault((column, cells[column]), place)) != place:
            raise TrojscanError(f"{place}, column model_id: {redact(cells[column])!r} is already used by {first}")
        name = short[place]
        ids[place] = free_id(
            name if column == "uri" and name and uses[name] == 1 and name not in taken else cells[column], taken
        )
        taken.add(ids[place])
    return ids


def _entry(model_id: str, location: str, cells: Mapping[str, str], place: str) -> ModelEntry:
    parsed = parse_cells(cells, place)
    others = {column: text for column, text in cells.items() if column not in COLUMNS}
    for column, text in others.items():
        # As a note such as "resnet18" it is harmless, so only the form of an architecture is refused.
        if re.fullmatch(r"(model.?)?arch", column.lower()) and ":" in text and "architecture" not in parsed:
            raise TrojscanError(f"{place}: the column {column!r} looks like 'architecture'; correct it, or rename it")
    return ModelEntry(
        model_id,
        location,
        parsed.get("label"),
        cells.get("examples") or None,
        parsed.get("architecture"),
        Preprocessing(**{column: parsed[column] for column in PREPROCESSING_COLUMNS if column in parsed}),
        {encodable(column): encodable(redact_field(column, text)) for column, text in others.items()},
        parsed.get("task", TASKS[0]),
        tuple(dict.fromkeys(filter(None, cells.get("witness", "").split("\n")))),
    )


def make_entries(rows: Rows, base: str, defaults: Mapping[str, str], typed: bool = True) -> list[ModelEntry]:
    """Relative paths start at `base`. Those that were listed and not `typed` are taken letter for letter."""
    for place, stated in rows.items():
        if not stated.get("uri"):
            raise TrojscanError(f"{place}, column uri: it is empty, but every row needs a checkpoint")
        if "\0" in "".join(stated.values()):
            raise TrojscanError(f"{place}: a cell holds a NUL character")
    ids, entries = _ids(rows), []
    for place, stated in rows.items():
        cells = {
            **defaults,
            **{
                column: text
                for column, text in anchored(stated, base).items()
                if stated[column] or column not in defaults
            },
        }
        uri = stated["uri"]
        location = location_of(uri, base) if typed or uri == "." else storage.join(base, uri)
        entries.append(_entry(ids[place], location, cells, place))
    return entries
