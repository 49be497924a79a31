"""A model's clean example images: their pixels and classes."""

import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
from PIL import Image

from trojscan.base.errors import Cause, UnscannableError
from trojscan.base.text import printable
from trojscan.zoo.entry import Preprocessing, Shape
from trojscan.zoo.example_files import class_name, sidecar, unpacked
from trojscan.zoo.images import decode, to_pixels, usual_shape, white_level

log = logging.getLogger(__name__)
_MAX_EXAMPLE_VALUES = 25_000_000
_MOST_UNREADABLE = 0.1  # more than this is a wrong folder or a broken copy, not bad luck


@dataclass(frozen=True)
class Examples:
    names: list[str]
    pixels: np.ndarray  # (images, channels, rows, columns) in [0, 1]
    labels: np.ndarray | None  # class numbers as stated, which need not count as the model's do
    groups: np.ndarray | None = None  # named class folders, whose indices are unknown
    unreadable: tuple[str, ...] = ()  # files that were left out


def most_examples(shape: Sequence[int]) -> int:
    return max(8, _MAX_EXAMPLE_VALUES // int(np.prod(shape)))


def labels_and_groups(classes: list[str]) -> tuple[np.ndarray | None, np.ndarray | None]:
    if all(re.fullmatch(r"[0-9]{1,9}", name) for name in classes):
        return np.array([int(name) for name in classes]), None
    return None, np.unique(classes, return_inverse=True)[1] if len(set(classes)) > 1 else None


def _images(files: Mapping[str, bytes]) -> dict[str, bytes]:
    return {name: content for name, content in files.items() if not name.endswith(".json")}


def _readable[T](
    images: Mapping[str, bytes], read: Callable[[bytes], T], problems: dict[str, str]
) -> Iterator[tuple[str, T]]:
    for name, content in images.items():
        try:
            yield name, read(content)
        except ValueError as error:
            problems[name] = str(error)
            if len(problems) > max(1, _MOST_UNREADABLE * len(images)) or len(problems) == len(images):
                first = next(iter(problems))
                others = f", nor can at least {len(problems) - 1} more" if len(problems) > 1 else ""
                raise UnscannableError(
                    Cause.EXAMPLES,
                    f"The example {first} cannot be read ({problems[first]}){others}; replace or remove.",
                ) from None


def natural_shape(files: Mapping[str, bytes], steps: Preprocessing) -> Shape:
    """The shape that the first images suggest."""
    first: Iterator[tuple[str, Image.Image]] = islice(_readable(_images(unpacked(files)), decode, {}), 20)
    return usual_shape([image for _, image in first], steps)


def _stated_class(file: str, files: Mapping[str, bytes]) -> str:
    try:
        stated = json.loads(files.get(sidecar(file), b"null"))
    except (ValueError, RecursionError):
        raise UnscannableError(Cause.EXAMPLES, f"{sidecar(file)} should hold a class number.") from None
    return str(stated) if isinstance(stated, int) else class_name(file)


def read_examples(files: Mapping[str, bytes], shape: Shape, steps: Preprocessing) -> Examples:
    files = unpacked(files)
    images, problems = _images(files), dict[str, str]()
    white = white_level(images.values())

    def read(content: bytes) -> np.ndarray:
        return to_pixels(decode(content, white), shape, steps.resize, steps.crop, steps.resample)

    pixels = dict(islice(_readable(images, read, problems), most_examples(shape)))
    for name, problem in problems.items():
        log.warning("the example %s is left out: %s", printable(name), printable(problem))
    labels, groups = labels_and_groups([_stated_class(name, files) for name in pixels])
    return Examples(list(pixels), np.stack(list(pixels.values())), labels, groups, tuple(problems))
