"""Image files in, pixels in [0, 1] out."""

import io

import numpy as np
from PIL import Image

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".ppm", ".pgm", ".tif", ".tiff", ".gif")
MAX_IMAGE_PIXELS = 50_000_000
_FORMATS = ("PNG", "JPEG", "BMP", "WEBP", "PPM", "TIFF", "GIF")


def decode(content: bytes) -> Image.Image:
    """An 8-bit grey or RGB image."""
    image = Image.open(io.BytesIO(content), formats=_FORMATS)
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise ValueError(f"it has {image.width}x{image.height} pixels, above the limit of {MAX_IMAGE_PIXELS:,}")
    if image.mode.startswith("I"):
        # Pillow clips 16-bit values where it should scale them.
        return Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    return image.convert("L" if image.mode in ("1", "L", "LA") else "RGB")


def to_pixels(
    image: Image.Image, shape: tuple[int, int, int], resize: int | None = None, crop: int | None = None
) -> np.ndarray:
    """Scale the shorter side to `resize`, cut the central `crop` square, then stretch to `shape`."""
    channels, rows, columns = shape
    if resize:
        side = min(image.size) * (crop or resize) / resize
        width, height = (side, side) if crop else image.size
    else:
        width, height = (min(crop, image.width), min(crop, image.height)) if crop else image.size
    left, top = max(0, (image.width - width) // 2), max(0, (image.height - height) // 2)
    box = (left, top, min(image.width, left + width), min(image.height, top + height))
    image = image.convert("L" if channels == 1 else "RGB").resize((columns, rows), Image.Resampling.BILINEAR, box)
    return np.asarray(image, np.float32).reshape(rows, columns, channels).transpose(2, 0, 1) / 255
