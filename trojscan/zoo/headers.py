"""Which column a manifest's header or key means. One that only looks like a setting is refused, never dropped."""

import difflib
import re
from functools import lru_cache

from trojscan.base.errors import TrojscanError
from trojscan.zoo.columns import COLUMNS, PREPROCESSING_COLUMNS

_SPELLINGS = {column.replace("_", ""): column for column in COLUMNS} | {
    "imagemean": "mean",
    "imagestd": "std",
    "witnesses": "witness",
}
_BLOCK = re.compile(r"preprocess(ing|or)?|transforms?|normali[sz](e|ation)")
# Other tools use these names in other senses, such as means of 0-255 pixels or the size before a crop.
_OF_PIXELS = r"(image|img|pixel|norm|normali[sz](e|ation)|input|data|dataset|channel|rgb)"
_LOOKALIKES = {
    "mean": rf"{_OF_PIXELS}means?|{_BLOCK.pattern}",
    "std": rf"{_OF_PIXELS}?(stds?|stdd?ev|standarddeviation)",
    "input_shape": r"shape|imgsz|(input|image|img)(size|shape|dims?)",
    "examples": r"(examples?|images?|img|samples?|clean[a-z]+)(dir|folder|path|uri)|clean(images|examples)",
    "channel_order": r"bgr|colou?r(mode|order)",
    "pixel_range": r"rescale(factor)?|(input|value)range",
    "resize": r"resizesize",
    "crop": r"cent(er|re)crop|crop(size|pct)",
}
_NO_MISSPELLINGS = ("fitness", "sample", "samples")


def _spelled(header: str) -> str:
    return re.sub(r"[\s_\-]+", "", header.lower())


def is_block(header: str) -> bool:
    """Whether the name is one that people give to a group of preprocessing settings."""
    return bool(_BLOCK.fullmatch(_spelled(header)))


@lru_cache(maxsize=1024)
def column_name(header: str) -> str:
    """The known column that `header` spells, as `Mean` and `preprocessing.mean` do, or else the header itself."""
    *blocks, last = _spelled(header).split(".")
    return _SPELLINGS[last] if last in _SPELLINGS and all(map(is_block, blocks)) else header.strip()


def _lookalike(name: str, absent: list[str]) -> str | None:
    if name.lower() in _NO_MISSPELLINGS:
        return None
    close = [
        column
        for column in absent
        if sorted(column) == sorted(name.lower()) or re.fullmatch(_LOOKALIKES.get(column, column), _spelled(name))
    ]
    return next(iter(close + difflib.get_close_matches(name.lower(), absent, 1, 0.78)), None)


def check_header(names: list[str], place: str) -> None:
    absent = [column for column in COLUMNS if column not in names]
    for name in names:
        if names.count(name) > 1:
            raise TrojscanError(f"{place}: the column {name!r} appears twice")
        if name in COLUMNS:
            continue
        *blocks, last = name.split(".")
        if any(map(is_block, blocks)):
            raise TrojscanError(f"{place}: {name!r} is not a known step; use {', '.join(PREPROCESSING_COLUMNS)}")
        # Within another block, an id, a label or a uri is a note, unless it stands in a list of further models.
        notes = ("model_id", "label", "task", *(() if any(map(str.isdigit, blocks)) else ("uri",)))
        inner = column_name(last) if blocks and column_name(last) in COLUMNS else None
        if inner not in notes and (close := inner or _lookalike(last, absent)):
            raise TrojscanError(
                f"{place}: the column {name!r} looks like {close!r}; correct it, or rename it to something else"
            )
    if "uri" not in names:
        raise TrojscanError(
            f"{place}: no column is named uri, which gives each checkpoint; found {', '.join(names)[:200]}"
        )
