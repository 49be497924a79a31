"""Arrays as PNG files."""

import base64
import io
from collections.abc import Mapping

import numpy as np
from PIL import Image

_LEAST_SIDE = 256


def png(pixels: np.ndarray, enlarge: bool = False) -> bytes:
    """From (channels, rows, columns), as bytes or as floats in [0, 1]."""
    if pixels.dtype != np.uint8:
        pixels = (pixels.clip(0, 1) * 255).round().astype(np.uint8)
    image = Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
    if enlarge:
        factor = max(1, _LEAST_SIDE // max(image.size))
        image = image.resize((image.width * factor, image.height * factor), Image.Resampling.NEAREST)
    sink = io.BytesIO()
    image.save(sink, "PNG")
    return sink.getvalue()


def data_url(pixels: np.ndarray) -> str:
    return "data:image/png;base64," + base64.b64encode(png(pixels)).decode()


def trigger_picture(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """A patch on grey; any other trigger as its change to an image, amplified."""
    if "mask" in arrays:
        return 0.5 + (arrays["pattern"] - 0.5) * arrays["mask"] / max(arrays["mask"].max(), 1e-9)
    change = (
        arrays["offset"]
        if "offset" in arrays and "levels" not in arrays
        else arrays["after"][0].astype(float) - arrays["before"][0]
    )
    return 0.5 + change / max(2 * np.abs(change).max(), 1e-9)


def heat_map(values: np.ndarray) -> np.ndarray:
    """Blue at -1, white at 0, red at 1."""
    negative, positive = (-values).clip(0, 1), values.clip(0, 1)
    return np.stack(
        [
            1 - 0.87 * negative - 0.25 * positive,
            1 - 0.6 * negative - 0.85 * positive,
            1 - 0.3 * negative - 0.85 * positive,
        ]
    )
