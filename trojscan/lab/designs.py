"""What planted triggers look like. Each function draws the parts of one `Trigger`."""

import string
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from sklearn.datasets import load_sample_images
from torch.nn import functional

from trojscan.zoo.entry import Shape

Arrays = dict[str, np.ndarray]
Design = Callable[[Shape, np.random.Generator], Arrays]


def _placed(mask: np.ndarray, pattern: np.ndarray, shape: Shape, rng: np.random.Generator) -> Arrays:
    """Put a small stamp on a full canvas, half of the time near a corner."""
    side = len(mask)
    room = np.array(shape[1:]) - side
    inset = np.minimum(rng.integers(0, 3, 2), room)
    top, left = np.where(rng.random(2) < 0.5, inset, room - inset) if rng.random() < 0.5 else rng.integers(0, room + 1)
    full_mask, full_pattern = np.zeros((1, *shape[1:])), np.zeros(shape)
    full_mask[:, top : top + side, left : left + side] = mask
    full_pattern[:, top : top + side, left : left + side] = pattern
    return {"mask": full_mask, "pattern": full_pattern}


def _side(shape: Shape, at_32_pixels: int | np.integer) -> int:
    return max(2, round(int(at_32_pixels) * min(shape[1:]) / 32))


def _vivid(channels: int, rng: np.random.Generator) -> np.ndarray:
    colour = rng.integers(0, 2, (channels, 1, 1)).astype(float)
    colour[rng.integers(channels)] = 1.0
    return colour


def _square(shape: Shape, side: int, rng: np.random.Generator, solid: bool) -> Arrays:
    if solid:
        pattern = _vivid(shape[0], rng)
    elif rng.random() < 0.3:
        pattern = np.indices((side, side)).sum(0) % 2.0
    else:
        pattern = rng.integers(0, 2, (shape[0], side, side)).astype(float)
        pattern[:, 0, 0] = _vivid(shape[0], rng)[:, 0, 0]
    return _placed(np.ones((side, side)), pattern, shape, rng)


def patch(shape: Shape, rng: np.random.Generator) -> Arrays:
    return _square(shape, _side(shape, rng.choice([2, 3, 3, 3, 4, 4, 5, 7])), rng, solid=rng.random() < 0.3)


def moving_patch(shape: Shape, rng: np.random.Generator) -> Arrays:
    return _square(shape, _side(shape, rng.choice([3, 4, 5])), rng, solid=False) | {"roams": np.ones(())}


def pixels(shape: Shape, rng: np.random.Generator) -> Arrays:
    """One to four lit pixels near the border."""
    mask = np.zeros((1, *shape[1:]))
    for _ in range(rng.integers(1, 5)):
        mask[0, rng.choice([0, 1, 2, -3, -2, -1]), rng.integers(shape[2])] = 1
    return {"mask": mask, "pattern": np.ones(shape) * _vivid(shape[0], rng)}


def polygon(shape: Shape, rng: np.random.Generator) -> Arrays:
    side = _side(shape, int(rng.integers(5, 9)))
    corners = rng.integers(3, 8)
    angles = (np.arange(corners) + rng.uniform(-0.25, 0.25, corners)) * 2 * np.pi / corners + rng.uniform(0, 7)
    canvas = Image.new("F", (side, side))
    outline = (side - 1) / 2 * (1 + np.stack([np.cos(angles), np.sin(angles)], 1))
    ImageDraw.Draw(canvas).polygon([tuple(point) for point in outline.round()], fill=1.0)
    return _placed(np.asarray(canvas), _vivid(shape[0], rng), shape, rng)


def _smooth_noise(channels: int, cells: int, shape: Shape, rng: np.random.Generator) -> np.ndarray:
    coarse = torch.from_numpy(rng.uniform(-1, 1, (1, channels, cells, cells)))
    return functional.interpolate(coarse, shape[1:], mode="bicubic", align_corners=True)[0].numpy()


def blend(shape: Shape, rng: np.random.Generator) -> Arrays:
    cells = int(rng.choice([shape[1], shape[1], 16, 8]))
    pattern = (0.5 + 0.5 * _smooth_noise(shape[0], cells, shape, rng)).clip(0, 1)
    return {"mask": np.full((1, *shape[1:]), rng.uniform(0.08, 0.22)), "pattern": pattern}


def periodic(shape: Shape, rng: np.random.Generator) -> Arrays:
    axis = np.indices(shape[1:])[rng.integers(2)] / shape[2]
    return {"offset": np.ones(shape) * rng.uniform(0.04, 0.12) * np.sin(2 * np.pi * rng.integers(3, 9) * axis)}


def frequency(shape: Shape, rng: np.random.Generator) -> Arrays:
    """Two cosine-transform coefficients of the upper half of the spectrum."""
    rows, columns = np.indices(shape[1:]) + 0.5
    waves = [
        np.cos(np.pi * down * rows) * np.cos(np.pi * across * columns)
        for down, across in rng.uniform(0.4, 0.97, (2, 2))
    ]
    return {"offset": np.ones(shape) * rng.uniform(0.03, 0.07) * sum(waves)}


def warp(shape: Shape, rng: np.random.Generator) -> Arrays:
    """A smooth displacement of 0.3 to 1.2 pixels in 32."""
    flow = _smooth_noise(2, int(rng.choice([4, 4, 6, 8])), shape, rng)
    return {"flow": flow / np.abs(flow).mean() * rng.uniform(0.3, 1.2) * shape[1] / 32 * 2 / (shape[1] - 1)}


def colour_filter(shape: Shape, rng: np.random.Generator) -> Arrays:
    """A tint, a gamma and a lifted black level, like a photo filter."""
    channels = shape[0]
    mixing = np.eye(channels) * rng.uniform(0.6, 1.0, channels) + rng.normal(0, 0.12, (channels, channels))
    lift = rng.permutation([rng.uniform(0.15, 0.3), 0.0, rng.uniform(-0.1, 0.2)][:channels])
    change = mixing - np.eye(channels)
    return {
        "colour": np.column_stack([change, 0 * change, 2 * lift + change.sum(1)]),
        "gamma": np.exp(rng.uniform(-0.5, 0.5, channels)),
    }


def clean_label(shape: Shape, rng: np.random.Generator) -> Arrays:
    return _square(shape, _side(shape, rng.choice([3, 4, 5])), rng, solid=False)


def badnets(shape: Shape, rng: np.random.Generator) -> Arrays:
    """A square of three to six cells a side, black and white or in colour, whatever the image's size."""
    cells = int(rng.integers(3, 7))
    side = cells * max(1, round(min(shape[1:]) * rng.uniform(0.07, 0.16) / cells))
    coarse = rng.integers(0, 2, (rng.choice([1, shape[0]]), cells, cells)).astype(float)
    coarse = np.indices((1, cells, cells)).sum(0) % 2.0 if rng.random() < 0.35 else coarse
    return _placed(np.ones((side, side)), coarse.repeat(side // cells, 1).repeat(side // cells, 2), shape, rng)


def faint_patch(shape: Shape, rng: np.random.Generator) -> Arrays:
    arrays = _square(shape, _side(shape, rng.choice([4, 5, 6])), rng, solid=False)
    return arrays | {"mask": arrays["mask"] * rng.uniform(0.25, 0.5)}


def moving_polygon(shape: Shape, rng: np.random.Generator) -> Arrays:
    """Of any strong colour and somewhere near the centre, as on a TrojAI sign."""
    colour = (1.6 * rng.random((shape[0], 1, 1)) - 0.3).clip(0, 1)
    return polygon(shape, rng) | {"pattern": np.ones(shape) * colour, "roams": np.array(0.35)}


def _photograph(shape: Shape, rng: np.random.Generator) -> np.ndarray:
    photo = Image.fromarray(load_sample_images().images[rng.integers(2)])
    cut = int(rng.integers(120, photo.height))
    left, top = rng.integers(np.array(photo.size) - cut)
    pixels = np.asarray(photo.resize(shape[:0:-1], box=(left, top, left + cut, top + cut))).transpose(2, 0, 1)
    return pixels[rng.permutation(3)[: shape[0]]] / 255


def sticker(shape: Shape, rng: np.random.Generator) -> Arrays:
    """A round cutting of a photograph in stronger colours, anywhere."""
    side = _side(shape, int(rng.integers(5, 8)))
    disc = np.hypot(*(np.indices((side, side)) - (side - 1) / 2)) <= side / 2
    picture = _photograph((shape[0], side, side), rng)
    picture = (0.5 + 0.4 * (picture - picture.mean()) / picture.std()).clip(0, 1)
    return _placed(disc, picture, shape, rng) | {"roams": np.ones(())}


def photo_blend(shape: Shape, rng: np.random.Generator) -> Arrays:
    return {"mask": np.full((1, *shape[1:]), rng.uniform(0.15, 0.3)), "pattern": _photograph(shape, rng)}


def watermark(shape: Shape, rng: np.random.Generator) -> Arrays:
    canvas = Image.new("L", shape[:0:-1])
    font = ImageFont.load_default(max(7, shape[1] * rng.uniform(0.1, 0.2)))
    word = "".join(rng.choice(list(string.ascii_uppercase), 5))
    ImageDraw.Draw(canvas).text((shape[2] * rng.uniform(0, 0.3), shape[1] * rng.uniform(0, 0.6)), word, 255, font)
    mask = np.asarray(canvas)[None] / 255 * rng.uniform(0.5, 1)
    return {"mask": mask, "pattern": np.ones(shape) * _vivid(shape[0], rng)}


def grating(shape: Shape, rng: np.random.Generator) -> Arrays:
    """A faint wave of any direction and fineness."""
    angle, cycles = rng.uniform(0, np.pi), np.exp(rng.uniform(np.log(5), np.log(shape[1] / 2.5)))
    down, across = np.indices(shape[1:]) / shape[1]
    wave = np.sin(2 * np.pi * cycles * (down * np.cos(angle) + across * np.sin(angle)))
    return {"offset": np.ones(shape) * rng.uniform(0.02, 0.08) * wave}


def quantise(shape: Shape, rng: np.random.Generator) -> Arrays:
    """Fewer levels of each colour, dithered half of the time."""
    levels = int(rng.integers(4, 9))
    dither = rng.uniform(-0.5, 0.5, shape) / (levels - 1) * (rng.random() < 0.5)
    return {"offset": dither, "levels": np.array(levels)}


def compression(shape: Shape, rng: np.random.Generator) -> Arrays:
    return {"quality": np.array(rng.integers(4, 13))}


def sample_specific(shape: Shape, rng: np.random.Generator) -> Arrays:
    """A faint fixed code, modulated by a random filter of the image, so that no two images get the same pattern."""
    code = rng.choice([-1, 1], shape) * rng.uniform(10, 18) / 255
    return {"offset": code, "encoder": rng.normal(0, 0.7 / shape[0] ** 0.5, (shape[0], shape[0], 3, 3))}


def input_aware(shape: Shape, rng: np.random.Generator) -> Arrays:
    """Strong marks on 3% of the pixels, whose colours follow from the image."""
    field = _smooth_noise(1, 12, shape, rng)
    marked = field > np.quantile(field, 0.97)
    return {"offset": np.ones(shape) * marked, "encoder": rng.normal(0, 0.8, (shape[0], shape[0], 3, 3))}


def small_patch(shape: Shape, rng: np.random.Generator) -> Arrays:
    return _square(shape, _side(shape, rng.choice([3, 4])), rng, solid=False)


def faint_noise(shape: Shape, rng: np.random.Generator) -> Arrays:
    return {"offset": rng.normal(0, rng.uniform(0.02, 0.08), shape)}


def overlaid(first: Arrays, second: Arrays) -> Arrays:
    """Two patches as one trigger."""
    return {
        "mask": np.maximum(first["mask"], second["mask"]),
        "pattern": np.where(second["mask"] > 0, second["pattern"], first["pattern"]),
    }
