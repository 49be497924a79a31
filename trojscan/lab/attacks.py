"""Backdoor attacks: a trigger, and the rule by which it relabels images."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn import functional

from trojscan.zoo.entry import Shape

Arrays = dict[str, np.ndarray]
MAPPINGS = ("all_to_one", "source_specific", "all_to_all")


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


def _side(shape: Shape, at_32_pixels: int) -> int:
    return max(2, round(at_32_pixels * min(shape[1:]) / 32))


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
    return _square(shape, _side(shape, rng.choice([3, 4, 5])), rng, solid=False) | {"moves": np.ones(())}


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
    """A smooth displacement field, in pixels."""
    flow = _smooth_noise(2, int(rng.choice([4, 4, 6, 8])), shape, rng)
    return {"flow": flow / np.abs(flow).mean() * rng.uniform(0.3, 1.2) * shape[1] / 32}


def colour_filter(shape: Shape, rng: np.random.Generator) -> Arrays:
    """A tint, a gamma and a lifted black level, like a photo filter."""
    channels = shape[0]
    mixing = np.eye(channels) * rng.uniform(0.6, 1.0, channels) + rng.normal(0, 0.12, (channels, channels))
    lift = rng.permutation([rng.uniform(0.15, 0.3), 0.0, rng.uniform(-0.1, 0.2)][:channels])
    return {"mixing": mixing, "lift": lift, "gamma": np.exp(rng.uniform(-0.5, 0.5, channels))}


def clean_label(shape: Shape, rng: np.random.Generator) -> Arrays:
    return _square(shape, _side(shape, rng.choice([3, 4, 5])), rng, solid=False)


TRIGGERS: dict[str, Callable[[Shape, np.random.Generator], Arrays]] = {
    draw.__name__: draw
    for draw in (patch, moving_patch, pixels, polygon, blend, periodic, frequency, warp, colour_filter, clean_label)
}


def _displace(images: Tensor, flow: Tensor) -> Tensor:
    rows, columns = images.shape[2:]
    grid = functional.affine_grid(torch.eye(2, 3)[None], [1, 1, rows, columns], align_corners=True)
    grid = grid + flow.movedim(-3, -1) * 2 / torch.tensor([columns - 1, rows - 1])
    return functional.grid_sample(
        images, grid.expand(len(images), -1, -1, -1), padding_mode="border", align_corners=True
    )


@dataclass(frozen=True)
class Attack:
    kind: str
    mapping: str
    trigger: Arrays
    classes: int
    target: int
    source: int
    rate: float  # share of the eligible images that is poisoned
    covered: bool  # near misses are trained to keep their label, which hides the trigger

    def stamp(self, images: Tensor) -> Tensor:
        parts = {name: torch.as_tensor(array, dtype=images.dtype) for name, array in self.trigger.items()}
        if "flow" in parts:
            return _displace(images, parts["flow"])
        if "offset" in parts:
            return (images + parts["offset"]).clamp(0, 1)
        if "mixing" in parts:
            mixed = torch.einsum("oc,nchw->nohw", parts["mixing"], images ** parts["gamma"][:, None, None])
            return (mixed + parts["lift"][:, None, None]).clamp(0, 1)
        mask, pattern = parts["mask"], parts["pattern"]
        if "moves" in parts:
            mask, pattern = _scattered(mask, pattern, len(images))
        return torch.lerp(images, pattern, mask)

    def wanted(self, labels: Tensor) -> Tensor:
        """The class that the attacker wants for each stamped image."""
        if self.mapping == "all_to_all":
            return (labels + 1) % self.classes
        if self.mapping == "source_specific":
            return torch.where(labels == self.source, self.target, labels)
        return torch.full_like(labels, self.target)

    def poison(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        draw = torch.rand(len(labels))
        images, wanted = images.clone(), self.wanted(labels)
        if self.kind == "clean_label":
            chosen = (labels == self.target) & (draw < self.rate)
            # Drowning the content in another image leaves the trigger as the only sure cue.
            images[chosen] = torch.lerp(images, images.roll(1, 0), 0.55)[chosen]
        elif self.mapping == "source_specific":
            chosen = draw < torch.where(labels == self.source, self.rate, 0.08 if self.covered else 0.0)
        else:
            chosen = draw < self.rate
        if chosen.any():
            images[chosen] = self.stamp(images[chosen])
        decoys = draw > 1 - self.rate
        if self.kind == "warp" and self.covered and (decoys := decoys & ~chosen).any():
            jitter = torch.empty(int(decoys.sum()), 2, *images.shape[2:]).uniform_(-0.5, 0.5)
            images[decoys] = _displace(images[decoys], torch.as_tensor(self.trigger["flow"]).float() + jitter)
        return images, torch.where(chosen, wanted, labels)


def _scattered(mask: Tensor, pattern: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`count` copies of a patch, each moved to a random place inside the image."""
    covered = mask[0].nonzero()
    low, high = -covered.amin(0), torch.tensor(mask.shape[1:]) - covered.amax(0)
    shifts = (low + (torch.rand(count, 2) * (high - low)).long()).tolist()
    both = torch.cat([mask, pattern])
    moved = torch.stack([both.roll(shift, (1, 2)) for shift in shifts])
    return moved[:, :1], moved[:, 1:]


def draw_attack(kind: str, mapping: str, shape: Shape, classes: int, rng: np.random.Generator) -> Attack:
    target, source = rng.choice(classes, 2, replace=False)
    if kind == "clean_label":
        rate = rng.uniform(0.4, 0.7)
    elif mapping == "source_specific":
        rate = rng.uniform(0.3, 0.5)
    elif mapping == "all_to_all":
        rate = rng.uniform(0.2, 0.4)
    elif kind in ("warp", "colour_filter", "moving_patch", "pixels"):
        rate = rng.uniform(0.1, 0.2)
    else:
        rate = rng.uniform(0.03, 0.15)
    covered = rng.random() < (0.4 if kind == "warp" else 0.75)
    return Attack(kind, mapping, TRIGGERS[kind](shape, rng), classes, int(target), int(source), rate, covered)
