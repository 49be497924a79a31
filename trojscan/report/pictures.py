"""Arrays as PNG files."""

import base64
import io
from collections.abc import Mapping

import numpy as np
from PIL import Image

_LEAST_SIDE = 256
_SHAPELESS_PARTS = ("flow", "kernel", "colour", "gamma", "levels", "quality")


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


def _amplified(change: np.ndarray) -> np.ndarray:
    return 0.5 + change / max(2 * np.abs(change).max(), 1e-9)


def trigger_picture(arrays: Mapping[str, np.ndarray]) -> tuple[np.ndarray, str]:
    """The most direct picture that the arrays allow, and what it shows."""
    if "mask" in arrays:
        patch = 0.5 + (arrays["pattern"] - 0.5) * arrays["mask"] / max(arrays["mask"].max(), 1e-9)
        return patch, "Alone on grey, at full contrast"
    has_preview = len(arrays.get("after", ())) > 0
    if "offset" in arrays and not (has_preview and "levels" in arrays):
        return _amplified(arrays["offset"]), "What it adds to an image, amplified"
    if has_preview:
        return _amplified(arrays["after"][0].astype(float) - arrays["before"][0]), "Its change to one image, amplified"
    # Stamping an image would take torch, which the driver never imports.
    name = next((name for name in _SHAPELESS_PARTS if name in arrays), None)
    values = np.atleast_2d(arrays[name] if name else 0).astype(float)
    values = np.hstack(list(values)) if values.ndim == 3 else values
    return heat_map(2 * _amplified(values) - 1), f"No image moved, so these are its {name or 'stored'} values"


def heat_map(values: np.ndarray) -> np.ndarray:
    """Blue at -1, white at 0, purple at 1. The page keeps red for findings."""
    negative, positive = (-values).clip(0, 1), values.clip(0, 1)
    return np.stack(
        [1 - blue * negative - purple * positive for blue, purple in ((0.87, 0.54), (0.6, 0.84), (0.3, 0.49))]
    )
