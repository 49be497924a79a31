"""How each kind of trigger changes an image.

A trigger's tensors start with (candidates, ...), and images are (candidates, images, channels, rows, columns).
"""

import io
import os
from collections.abc import Callable, Mapping
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trojscan.base import storage

TRIGGER_PARTS = ("mask", "pattern", "offset", "flow", "colour")


@cache
def _enlarger(cells: int, size: int, device: torch.device) -> Tensor:
    """(size, cells): bicubic interpolation along one axis. As a matrix it is far cheaper to differentiate."""
    return functional.interpolate(
        torch.eye(cells, device=device)[None, None], (size, cells), mode="bicubic", align_corners=True
    )[0, 0]


def _warp(flow: Tensor, images: Tensor) -> Tensor:
    """`flow` is a coarse grid of displacements, in units of half the image's side."""
    rows, columns = images.shape[-2:]
    down, across = (torch.linspace(-1, 1, size, device=flow.device) for size in (rows, columns))
    field = _enlarger(flow.shape[2], rows, flow.device) @ flow @ _enlarger(flow.shape[3], columns, flow.device).T
    grid = torch.stack([field[:, 0] + across, field[:, 1] + down[:, None]], -1)
    return functional.grid_sample(images.flatten(1, 2), grid, padding_mode="border", align_corners=True).view(
        images.shape
    )


def colour_terms(images: Tensor) -> Tensor:
    """What a colour filter mixes: each channel, its curvature, and a constant."""
    return torch.cat([images - 0.5, 2 * images * (1 - images), torch.full_like(images[:, :, :1], 0.5)], 2)


def stamp(trigger: Mapping[str, Tensor], images: Tensor) -> Tensor:
    if "flow" in trigger:
        return _warp(trigger["flow"], images)
    if "offset" in trigger:
        return (images + trigger["offset"][:, None]).clamp_(0, 1)
    if "colour" in trigger:
        return (images + torch.einsum("kot,knthw->knohw", trigger["colour"], colour_terms(images))).clamp_(0, 1)
    return torch.lerp(images, trigger["pattern"][:, None], trigger["mask"][:, None])


def as_function(arrays: Mapping[str, np.ndarray]) -> Callable[[Tensor], Tensor]:
    """One trigger, as a function of (images, channels, rows, columns) in [0, 1]."""
    parts = {name: torch.tensor(arrays[name])[None] for name in TRIGGER_PARTS if name in arrays}
    return lambda images: stamp({name: part.to(images) for name, part in parts.items()}, images[None])[0]


def load_trigger(location: str | os.PathLike[str]) -> Callable[[Tensor], Tensor]:
    """A trigger that a scan saved, as a function that stamps a batch of RGB or grey images in [0, 1]."""
    return as_function(np.load(io.BytesIO(storage.read_bytes(os.fspath(location)))))
