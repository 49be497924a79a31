"""Invented road signs on photographs, much as TrojAI makes its images."""

import string

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont
from sklearn.datasets import load_sample_images

_SIDE, _CLASSES, _IMAGES_PER_CLASS = 224, 45, 50
_PAINTS = ("#c8102e", "#ffffff", "#ffcd00", "#003f87", "#006b3f", "#ff7f00", "#1a1a1a", "#6b3a1e")


def _sign(rng: np.random.Generator) -> Image.Image:
    sign, middle = Image.new("RGBA", (_SIDE, _SIDE)), _SIDE // 2
    pen = ImageDraw.Draw(sign)
    border, face, ink = map(str, rng.choice(_PAINTS, 3, replace=False))
    corners, turn = int(rng.choice([3, 4, 4, 5, 6, 8, 40])), float(rng.choice([0, 0, 45, 180]))
    for radius, paint in ((middle, border), (0.84 * middle, face)):
        pen.regular_polygon((middle, middle, radius), corners, turn, paint)
    legend = "".join(rng.choice(list(string.ascii_uppercase + string.digits), rng.integers(1, 4)))
    pen.text((middle, middle), legend, ink, ImageFont.load_default(0.6 * middle), "mm", stroke_width=2)
    return sign


def _scene(sign: Image.Image, photo: Image.Image, rng: np.random.Generator) -> Image.Image:
    cut = int(rng.integers(100, photo.height))
    left, top = rng.integers(np.array(photo.size) - cut)
    scene = photo.resize((_SIDE, _SIDE), box=(left, top, left + cut, top + cut)).rotate(90 * int(rng.integers(4)))
    size = rng.uniform(130, 200) * np.array([rng.uniform(0.8, 1), 1])
    sign = sign.rotate(rng.uniform(-15, 15), Image.Resampling.BILINEAR).resize((int(size[0]), int(size[1])))
    across, down = (_SIDE - size) * rng.uniform(0.2, 0.8, 2)
    scene.paste(sign, (int(across), int(down)), sign)
    scene = ImageEnhance.Brightness(scene).enhance(rng.uniform(0.6, 1.15))
    return scene.filter(ImageFilter.GaussianBlur(rng.uniform(0, 1)))


def draw_signs() -> tuple[list[Image.Image], list[int]]:
    """Images and their classes, always the same."""
    rng = np.random.default_rng(0)
    photos = [Image.fromarray(photo) for photo in load_sample_images().images]
    signs = [_sign(rng) for _ in range(_CLASSES)]
    labels = list(range(_CLASSES)) * _IMAGES_PER_CLASS
    return [_scene(signs[label], photos[rng.integers(len(photos))], rng) for label in labels], labels
