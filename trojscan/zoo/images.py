"""Image files in, pixels in [0, 1] out."""

import contextlib
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from trojscan.base.errors import describe
from trojscan.zoo.entry import Preprocessing, Shape, Size

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".webp", ".ppm", ".pgm", ".tif", ".tiff", ".gif")
MAX_IMAGE_PIXELS = 50_000_000
_FORMATS = ("PNG", "JPEG", "BMP", "WEBP", "PPM", "TIFF", "GIF")
_WHITES = tuple(2**bits - 1 for bits in (8, 10, 12, 14, 16))
_OVERSHOOT = 0.25  # resampling carries floats a little past black and white
_DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")


def _check_size(width: int, height: int, what: str) -> None:
    if width * height > MAX_IMAGE_PIXELS:
        raise ValueError(f"{what} {width}x{height} pixels, above the limit of {MAX_IMAGE_PIXELS:,}")


def _open(content: bytes) -> ImageFile.ImageFile:
    image = Image.open(io.BytesIO(content), formats=_FORMATS)
    _check_size(*image.size, "it has")
    return image


def _low_bytes(content: bytes) -> Image.Image | None:
    """Pillow keeps the high byte of 16-bit colour. Read in the other byte order, the same file gives the low one."""
    image = _open(content)
    for index, tile in enumerate(image.tile):
        layout, *rest = tile.args if isinstance(tile.args, tuple) else (tile.args,)
        if not (match := _DEEP_COLOUR.fullmatch(str(layout))):
            return None
        swapped = match[1] + ("L" if match[2] == "B" else "B")
        image.tile[index] = tile._replace(args=(swapped, *rest) if rest else swapped)
    return image if image.tile else None


def _deep_values(image: Image.Image, content: bytes | None = None) -> np.ndarray | None:
    """The upright values of an image of more than 8 bits."""
    if image.mode.startswith(("I", "F")):
        return np.asarray(ImageOps.exif_transpose(image))
    if content and image.format in ("PNG", "TIFF") and (low := _low_bytes(content)):
        high_half, low_half = (np.asarray(ImageOps.exif_transpose(half), np.uint16)[..., :3] for half in (image, low))
        return high_half << 8 | low_half
    return None


def _white(deep: Iterable[np.ndarray]) -> float:
    """12-bit data comes in 16-bit files, and one image may be dark, so the whole set tells its depth."""
    peak = max((float(values.max()) for values in deep if np.isfinite(values).all()), default=0)
    return next((white for white in _WHITES if peak <= white), peak)


def white_level(contents: Iterable[bytes]) -> float:
    """The value of white in those of these files that have more than 8 bits."""

    def deep() -> Iterator[np.ndarray]:
        for content in contents:
            with contextlib.suppress(Exception):  # `decode` names the damage
                if (values := _deep_values(_open(content), content)) is not None:
                    yield values

    return _white(deep())


def _scaled(values: np.ndarray, white: float) -> Image.Image:
    """Pillow would clip deep values where it should scale them."""
    is_unit = values.dtype.kind == "f" and values.max() <= 1 + _OVERSHOOT
    if not np.isfinite(values).all() or values.min() < -_OVERSHOOT * (1 if is_unit else _WHITES[0]):
        raise ValueError("it holds NaN or values below zero, where pixels start at 0")
    return Image.fromarray((values * np.float32(255 / (1 if is_unit else white))).round().clip(0, 255).astype(np.uint8))


def _grey_or_colour(image: Image.Image) -> Image.Image:
    return ImageOps.exif_transpose(image).convert("L" if image.mode in ("1", "L", "LA") else "RGB")


def eight_bit(images: Sequence[Image.Image]) -> list[Image.Image]:
    """What `decode` does, for images that are already open."""
    deep = [_deep_values(image) for image in images]
    white = _white(values for values in deep if values is not None)
    return [
        _grey_or_colour(image) if values is None else _scaled(values, white)
        for image, values in zip(images, deep, strict=True)
    ]


def decode(content: bytes, white: float = _WHITES[-1]) -> Image.Image:
    """An upright 8-bit grey or RGB image. Every failure is a `ValueError` whose text can follow "cannot be read"."""
    try:
        image = _open(content)
        values = _deep_values(image, content)
        return _grey_or_colour(image) if values is None else _scaled(values, white)
    except UnidentifiedImageError:
        raise ValueError("it is not an image of a known kind") from None
    except (ValueError, MemoryError):
        raise
    except Exception as error:  # each of Pillow's decoders has its own errors
        raise ValueError(describe(error)) from None


def _rows_and_columns(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


def usual_shape(images: Sequence[Image.Image], steps: Preprocessing) -> Shape:
    """The commonest size, once resized and cropped; colour if any image has colour."""
    width, height = Counter(image.size for image in images).most_common(1)[0][0]
    rows, columns = _rows_and_columns(steps.crop or steps.resize or (height, width))
    return 3 if any(image.mode == "RGB" for image in images) else 1, rows, columns


def to_pixels(
    image: Image.Image, shape: Shape, resize: Size | None = None, crop: Size | None = None, resample: str | None = None
) -> np.ndarray:
    """Scale the shorter side to `resize` (or both to a pair), cut out the central `crop`, then stretch to `shape`."""
    channels, rows, columns = shape
    method = Image.Resampling[(resample or "bilinear").upper()]
    image = image.convert("L" if channels == 1 else "RGB")
    if resize:
        shorter = min(image.size)
        height, width = (
            (resize * image.height // shorter, resize * image.width // shorter) if isinstance(resize, int) else resize
        )
        _check_size(width, height, "resized, it would have")
        image = image.resize((width, height), method)
    if crop:
        height, width = _rows_and_columns(crop)
        if not resize:
            height, width = min(height, image.height), min(width, image.width)
        left, top = (image.width - width) // 2, (image.height - height) // 2
        image = image.crop((left, top, left + width, top + height))  # pads with black
    image = image.resize((columns, rows), method)
    return np.asarray(image, np.float32).reshape(rows, columns, channels).transpose(2, 0, 1) / 255
