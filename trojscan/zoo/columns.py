"""Turns the text of one manifest row into a `ModelEntry`."""

import difflib
import math
import posixpath
import re
from collections.abc import Callable, Mapping
from typing import Any

from trojscan.base import storage
from trojscan.base.errors import TrojscanError
from trojscan.base.text import encodable
from trojscan.zoo.entry import ModelEntry, Preprocessing, Shape, Size

MAX_SIDE = 2048
TASKS = ("multi_class", "multi_label")
_OWN_FILE = re.compile(r"(?P<file>.+?\.py):(?P<call>[\w.]+(\(.*\))?)", re.DOTALL)
_TRUE = ("1", "1.0", "1,0", "true", "yes", "y")
_FALSE = ("0", "0.0", "0,0", "false", "no", "n")
_LABELS = {
    **dict.fromkeys((*_TRUE, "trojaned", "trojan", "poisoned", "backdoored", "backdoor"), 1),
    **dict.fromkeys((*_FALSE, "clean", "benign"), 0),
    **dict.fromkeys(("unknown", "?", "-"), None),
}
_EMPTY = ("", "na", "n/a", "#n/a", "nan", "none", "null", "~")
_BRACKETS = "()[], "  # with the comma of a tuple of one
_FILTERS = ("nearest", "bilinear", "bicubic", "lanczos", "box", "hamming")


def _label(text: str) -> int | None:
    if text.lower() not in _LABELS:
        raise ValueError("use 1 (trojaned), 0 (clean) or nothing (unknown)")
    return _LABELS[text.lower()]


def _flag(text: str) -> bool:
    if text.lower() not in (*_TRUE, *_FALSE):
        raise ValueError("use true or false")
    return text.lower() in _TRUE


def _side(text: str) -> int:
    if not re.fullmatch(r"\d{1,6}([.,]0*)?", text) or not 1 <= (side := int(re.split("[.,]", text)[0])) <= MAX_SIDE:
        raise ValueError(f"use a whole number of pixels from 1 to {MAX_SIDE}")
    return side


def _dimensions(text: str) -> list[str]:
    return re.split(r"[\s,;xX*\u00d7]+", text.strip(_BRACKETS))


def _size(text: str) -> Size:
    parts = _dimensions(re.sub(r",0+$", "", text))
    if len(parts) > 2:
        raise ValueError("use one side, like 224, or height x width, like 224x160")
    return _side(parts[0]) if len(parts) == 1 else (_side(parts[0]), _side(parts[1]))


def _resample(text: str) -> str:
    if text.lower() not in _FILTERS:
        raise ValueError(f"use one of {', '.join(_FILTERS)}")
    return text.lower()


def _shape(text: str) -> Shape:
    parts = _dimensions(text)
    if len(parts) != 3 or parts[0] not in ("1", "3"):
        raise ValueError("use channels x height x width with 1 or 3 channels, like 3x32x32")
    return int(parts[0]), _side(parts[1]), _side(parts[2])


def _numbers(text: str) -> tuple[float, ...]:
    text = text.removeprefix("(").removeprefix("[").strip().rstrip(_BRACKETS)
    # Two values never occur, so a lone comma between digits is a decimal one.
    if all(re.fullmatch(r"-?\d+(,\d+)?", word) for word in re.split(r"[\s;]+", text)):
        text = text.replace(",", ".")
    try:
        values = tuple(float(word) for word in re.split(r"[\s,;]+", text))
    except ValueError:
        values = ()
    if len(values) not in (1, 3) or not all(map(math.isfinite, values)):
        raise ValueError("use one number, or three separated by spaces")
    return values


def _deviations(text: str) -> tuple[float, ...]:
    if min(values := _numbers(text)) <= 0:
        raise ValueError("a standard deviation must be above zero")
    return values


def _pixel_range(text: str) -> float:
    match = re.fullmatch(r"(?:\[?0\s*(?:-|,|\.\.|to)\s*)?(1|255)(?:[.,]0*)?\]?", text)
    if not match:
        raise ValueError("use 1 or 255; for [-1,1] give mean 0.5 and std 0.5")
    return float(match[1])


def _channel_order(text: str) -> str:
    if text.lower() not in ("rgb", "bgr"):
        raise ValueError("use rgb or bgr")
    return text.lower()


def _task(text: str) -> str:
    for task in TASKS:
        if re.sub(r"[\s_\-]+", "", text.lower()) == task.replace("_", ""):
            return task
    raise ValueError(f"use {' or '.join(TASKS)}, or rename a column that means something else")


def _architecture(text: str) -> str:
    if _OWN_FILE.fullmatch(text):
        return text
    if not (match := re.fullmatch(r"(([\w.]+):[\w.\-]+)(\(.*\))?", text, re.DOTALL)):
        raise ValueError("use torchvision:NAME, timm:NAME, package.module:factory or path/net.py:Net(classes=10)")
    return (match[1].lower() if match[2].lower() in ("torchvision", "timm") else match[1]) + (match[3] or "")


PREPROCESSING_COLUMNS: dict[str, Callable[[str], Any]] = {
    "input_shape": _shape,
    "mean": _numbers,
    "std": _deviations,
    "pixel_range": _pixel_range,
    "channel_order": _channel_order,
    "min_max": _flag,
    "resize": _size,
    "crop": _size,
    "resample": _resample,
}
_PARSERS: dict[str, Callable[[str], Any]] = {
    "label": _label,
    "architecture": _architecture,
    **PREPROCESSING_COLUMNS,
    "task": _task,
}
COLUMNS = ("model_id", "uri", "examples", *_PARSERS, "witness")
_LOOKALIKES = {"stdev": "std", "stddev": "std", "std_dev": "std", "shape": "input_shape", "bgr": "channel_order"}


def column_name(header: str) -> str:
    """The known column that `header` spells, or else the header itself."""
    spelled = re.sub(r"[\s_\-]+", "", header.lower())
    return next((column for column in COLUMNS if column.replace("_", "") == spelled), header.strip())


def check_header(names: list[str], source: str) -> None:
    for name in names:
        if names.count(name) > 1:
            raise TrojscanError(f"{source}: the column {name!r} appears twice")
        absent = [column for column in COLUMNS if column not in names]
        close = difflib.get_close_matches(name.lower(), absent, 1, 0.78)
        close += [
            column
            for column in absent
            if sorted(column) == sorted(name.lower()) or column == _LOOKALIKES.get(name.lower())
        ]
        if name not in COLUMNS and close:
            raise TrojscanError(
                f"{source}: the column {name!r} looks like {close[0]!r}; correct it, or rename it to something else"
            )
    if "uri" not in names:
        raise TrojscanError(
            f"{source}: no column is named uri, which gives each checkpoint; found {', '.join(names)[:200]}"
        )


def parse_cells(cells: Mapping[str, str], place: str) -> dict[str, Any]:
    parsed = {}
    for column, parse in _PARSERS.items():
        if (text := cells.get(column, "")).lower() not in _EMPTY:
            try:
                parsed[column] = parse(text)
            except ValueError as error:
                raise TrojscanError(f"{place}, column {column}: {text[:80]!r} is not valid; {error}") from None
    return parsed


def _location(text: str, base: str) -> str:
    return storage.absolute(text if storage.is_url(text) else text.replace("\\", "/"), base)


def anchored(cells: Mapping[str, str], base: str) -> dict[str, str]:
    """`cells` with the paths of `examples`, `witness` and `architecture` made absolute. Witnesses get a line each."""
    found = dict(cells)
    for column, separator in (("examples", "\0"), ("witness", r"[\n;|]")):
        if column in cells:
            texts = [text.strip() for text in re.split(separator, cells[column])]
            found[column] = "\n".join(_location(text, base) for text in texts if text.lower() not in _EMPTY)
    if own := _OWN_FILE.fullmatch(cells.get("architecture", "")):
        found["architecture"] = f"{_location(own['file'], base)}:{own['call']}"
    return found


def _default_id(uri: str) -> str:
    path = storage.redact(uri).partition("://")[2] if storage.is_url(uri) else uri.replace("\\", "/")
    return re.sub(r"(/model)?(\.(pt|pth|th|tar|bin|ckpt|onnx|pt2|safetensors|pkl))+$", "", posixpath.normpath(path))


def make_entries(rows: Mapping[str, Mapping[str, str]], base: str, defaults: Mapping[str, str]) -> list[ModelEntry]:
    """`rows` maps a place, for messages, to its cells. Relative paths start at `base`."""
    derived: dict[str, int] = {}
    for cells in rows.values():
        name = _default_id(cells.get("uri", ""))
        derived[name] = derived.get(name, 0) + 1
    entries, places = [], dict[str, str]()
    for place, stated in rows.items():
        cells = {**defaults, **{column: text for column, text in stated.items() if text or column not in defaults}}
        if not (uri := cells.get("uri")):
            raise TrojscanError(f"{place}, column uri: it is empty, but every row needs a checkpoint")
        model_id = cells.get("model_id") or (
            _default_id(uri) if derived[_default_id(uri)] == 1 else storage.redact(uri)
        )
        if model_id in places:
            raise TrojscanError(f"{place}, column model_id: {model_id!r} is already used by {places[model_id]}")
        places[model_id] = place
        cells = anchored(cells, base)
        parsed = parse_cells(cells, place)
        entries.append(
            ModelEntry(
                encodable(model_id),
                _location(uri, base),
                parsed.get("label"),
                cells.get("examples") or None,
                parsed.get("architecture"),
                Preprocessing(**{column: parsed[column] for column in PREPROCESSING_COLUMNS if column in parsed}),
                {
                    encodable(column): encodable(storage.redact(text))
                    for column, text in cells.items()
                    if column not in COLUMNS
                },
                parsed.get("task", TASKS[0]),
                tuple(dict.fromkeys(filter(None, cells.get("witness", "").split("\n")))),
            )
        )
    return entries
