"""A model's clean example images: which files are used, and their pixels and classes."""

import json
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice, zip_longest

import numpy as np
from PIL import Image, UnidentifiedImageError

from trojscan.base.errors import Cause, UnscannableError, describe
from trojscan.zoo.entry import Preprocessing, Shape
from trojscan.zoo.images import IMAGE_SUFFIXES, decode, to_pixels

MAX_EXAMPLES = 300
MAX_EXAMPLE_BYTES = 64 << 20
_MAX_EXAMPLE_VALUES = 25_000_000
# These would give the label away, and would make a trigger look like clean data.
_NOT_CLEAN = re.compile(r"(^|/)(poisoned[^/]*example[^/]*|__MACOSX|foregrounds)/|(^|/)trigger[^/]*$")


@dataclass(frozen=True)
class Examples:
    names: list[str]
    pixels: np.ndarray  # (images, channels, rows, columns) in [0, 1]
    labels: np.ndarray | None  # class indices, where the layout gives them
    groups: np.ndarray | None = None  # named class folders, whose indices are unknown


def _class_name(file: str) -> str:
    if match := re.match(r"class_(\d+)_example_", posixpath.basename(file)):
        return match[1]
    return posixpath.basename(posixpath.dirname(file))


def _sidecar(file: str) -> str:
    return f"{posixpath.splitext(file)[0]}.json"


def choose_files(listing: Iterable[str]) -> list[str]:
    """The images to use, taken from each class in turn, then the files that hold their classes."""
    present = set(listing)
    by_class = defaultdict(list)
    for file in sorted(present):
        if file.lower().endswith(IMAGE_SUFFIXES) and not _NOT_CLEAN.search(file):
            by_class[_class_name(file)].append(file)
    if len(by_class) == 1:
        # A flat folder is often sorted by class, so take its files at even steps.
        (files,) = by_class.values()
        images = files[:: -(-len(files) // MAX_EXAMPLES)]
    else:
        turns = zip_longest(*by_class.values())
        images = list(islice((file for turn in turns for file in turn if file), MAX_EXAMPLES))
    return images + [_sidecar(file) for file in images if _sidecar(file) in present]


def _decoded(name: str, content: bytes) -> Image.Image:
    try:
        return decode(content)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        problem = "it is not an image" if isinstance(error, UnidentifiedImageError) else describe(error)
        raise UnscannableError(Cause.EXAMPLES, f"The example {name} cannot be read ({problem}); replace it.") from None


def natural_shape(files: Mapping[str, bytes], steps: Preprocessing) -> Shape:
    """The commonest size among the first images, once resized and cropped; colour if any of them has colour."""
    images = [_decoded(name, content) for name, content in list(files.items())[:20] if not name.endswith(".json")]
    width, height = Counter(image.size for image in images).most_common(1)[0][0]
    if side := steps.crop or steps.resize:
        width = height = side
    return 3 if any(image.mode == "RGB" for image in images) else 1, height, width


def _stated_class(file: str, files: Mapping[str, bytes]) -> str:
    try:
        stated = json.loads(files.get(_sidecar(file), b"null"))
    except ValueError:
        raise UnscannableError(Cause.EXAMPLES, f"{_sidecar(file)} should hold a class number.") from None
    return str(stated) if isinstance(stated, int) else _class_name(file)


def read_examples(files: Mapping[str, bytes], shape: Shape, preprocessing: Preprocessing) -> Examples:
    names = [name for name in files if not name.endswith(".json")][: max(8, _MAX_EXAMPLE_VALUES // int(np.prod(shape)))]
    pixels = np.stack(
        [to_pixels(_decoded(name, files[name]), shape, preprocessing.resize, preprocessing.crop) for name in names]
    )
    classes = [_stated_class(name, files) for name in names]
    if all(re.fullmatch(r"[0-9]{1,9}", name) for name in classes):
        return Examples(names, pixels, np.array([int(name) for name in classes]))
    return Examples(names, pixels, None, np.unique(classes, return_inverse=True)[1] if len(set(classes)) > 1 else None)
