"""The known columns of a manifest, and how the text of each is read."""

import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from trojscan.base import storage
from trojscan.base.errors import TrojscanError
from trojscan.zoo.entry import Shape, Size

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
    side = float(text) if re.fullmatch(r"\d{1,6}(\.\d*)?([eE]\+?\d\d?)?", text) else 0.0
    if not side.is_integer() or not 1 <= side <= MAX_SIDE:
        raise ValueError(f"use a whole number of pixels from 1 to {MAX_SIDE}")
    return int(side)


def _dimensions(text: str) -> list[str]:
    return re.split(r"[\s,;xX*\u00d7]+", text.strip(_BRACKETS))


def _size(text: str) -> Size:
    text = re.sub(r"^(\d)[\s,.'](\d{3})$", r"\1\2", text)  # a spreadsheet's 1,024 is not one row of 24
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


def parse_cells(cells: Mapping[str, str], place: str) -> dict[str, Any]:
    parsed = {}
    for column, parse in _PARSERS.items():
        if (text := cells.get(column, "")).lower() not in _EMPTY:
            try:
                parsed[column] = parse(text)
            except ValueError as error:
                raise TrojscanError(f"{place}, column {column}: {text[:80]!r} is not valid; {error}") from None
    return parsed


def location_of(text: str, base: str) -> str:
    """Backslashes are Windows' separators, unless a file really has one in its name."""
    written = storage.absolute(text, base)
    if "\\" not in text or storage.is_url(text) or os.path.lexists(written):
        return written
    return storage.absolute(text.replace("\\", "/"), base)


def anchored(cells: Mapping[str, str], base: str) -> dict[str, str]:
    """`cells` with the paths of `examples`, `witness` and `architecture` made absolute. Witnesses get a line each."""
    paths = {"examples": [cells.get("examples", "")], "witness": re.split(r"[\n;|]", cells.get("witness", ""))}
    found = dict(cells)
    for column in paths.keys() & cells.keys():
        texts = [text.strip() for text in paths[column]]
        found[column] = "\n".join(location_of(text, base) for text in texts if text.lower() not in _EMPTY)
    if own := _OWN_FILE.fullmatch(cells.get("architecture", "")):
        found["architecture"] = f"{location_of(own['file'], base)}:{own['call']}"
    return found
