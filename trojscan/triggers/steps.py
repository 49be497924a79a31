"""How each part of a trigger changes an image, for many triggers at once.

A part starts with (triggers, ...), and images are (triggers, images, channels, rows, columns) in [0, 1].
"""

import io
from collections.abc import Callable, Mapping
from functools import cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

Parts = Mapping[str, Tensor]


@cache
def _enlarger(cells: int, size: int, device: torch.device) -> Tensor:
    """(size, cells): bicubic interpolation along one axis. As a matrix it is far cheaper to differentiate."""
    return functional.interpolate(
        torch.eye(cells, device=device)[None, None], (size, cells), mode="bicubic", align_corners=True
    )[0, 0]


def enlarged(grid: Tensor, rows: int, columns: int) -> Tensor:
    """A coarse grid in the last two axes, as a smooth field."""
    return _enlarger(grid.shape[-2], rows, grid.device) @ grid @ _enlarger(grid.shape[-1], columns, grid.device).T


def colour_terms(images: Tensor) -> Tensor:
    """What a colour filter mixes: each channel, its curvature, and a constant."""
    return torch.cat([images - 0.5, 2 * images * (1 - images), torch.full_like(images[:, :, :1], 0.5)], 2)


def _warp(parts: Parts, images: Tensor) -> Tensor:
    """`flow` is a grid of displacements (across, down), in units of half the image's side."""
    rows, columns = images.shape[-2:]
    down, across = (torch.linspace(-1, 1, size, device=images.device) for size in (rows, columns))
    field = enlarged(parts["flow"], rows, columns)
    grid = torch.stack([field[:, 0] + across, field[:, 1] + down[:, None]], -1)
    warped = functional.grid_sample(images.flatten(1, 2), grid, padding_mode="border", align_corners=True)
    return warped.view(images.shape)


def _convolve(parts: Parts, images: Tensor) -> Tensor:
    """`kernel` blurs or sharpens every channel alike."""
    kernel = parts["kernel"]
    planes = functional.pad(images.flatten(1, 2).transpose(0, 1), [kernel.shape[-1] // 2] * 4, mode="replicate")
    filtered = functional.conv2d(planes, kernel[:, None], groups=len(kernel))
    return filtered.transpose(0, 1).reshape(images.shape).clamp_(0, 1)


def _bend(parts: Parts, images: Tensor) -> Tensor:
    return images.clamp_min(0) ** parts["gamma"][:, None, :, None, None]


def _recolour(parts: Parts, images: Tensor) -> Tensor:
    return (images + torch.einsum("kot,knthw->knohw", parts["colour"], colour_terms(images))).clamp_(0, 1)


def _encoded(encoder: Tensor, images: Tensor) -> Tensor:
    """A pattern in [-1, 1] that differs from image to image."""
    side = encoder.shape[-1] // 2
    waves = [functional.conv2d(group, one, padding=side) for one, group in zip(encoder, images, strict=True)]
    return torch.stack(waves).cos()


def _add(parts: Parts, images: Tensor) -> Tensor:
    """With an `encoder`, the image itself modulates the `offset`."""
    offset = parts["offset"][:, None]
    return (images + (offset * _encoded(parts["encoder"], images) if "encoder" in parts else offset)).clamp_(0, 1)


def _quantise(parts: Parts, images: Tensor) -> Tensor:
    steps = parts["levels"].view(-1, 1, 1, 1, 1) - 1
    return (images * steps).round_() / steps


def _jpeg(image: np.ndarray, quality: int) -> np.ndarray:
    Image.fromarray(image if image.shape[2] == 3 else image[..., 0]).save(sink := io.BytesIO(), "JPEG", quality=quality)
    return np.asarray(Image.open(sink)).reshape(image.shape)


def _compress(parts: Parts, images: Tensor) -> Tensor:
    pixels = (images * 255).round().byte().movedim(2, -1).cpu().numpy()
    qualities = parts["quality"].int().tolist()
    coded = [[_jpeg(image, quality) for image in group] for group, quality in zip(pixels, qualities, strict=True)]
    return torch.from_numpy(np.array(coded)).movedim(-1, 2).to(images) / 255


def _scattered(layers: Tensor, share: float, count: int) -> Tensor:
    """`count` copies of a mask and its pattern, each moved to a random place in the central `share` of the room."""
    covered = layers[0].nonzero().cpu()
    low, high = -covered.amin(0), torch.tensor(layers.shape[1:]) - covered.amax(0)
    shifts = low + ((0.5 + share * (torch.rand(count, 2) - 0.5)) * (high - low)).long()
    return torch.stack([layers.roll(shift, (1, 2)) for shift in shifts.tolist()])


def _paste(parts: Parts, images: Tensor) -> Tensor:
    """With `roams`, the patch lands somewhere else on every image."""
    if "roams" not in parts:
        return torch.lerp(images, parts["pattern"][:, None], parts["mask"][:, None])
    patches = zip(torch.cat([parts["mask"], parts["pattern"]], 1), parts["roams"].tolist(), strict=True)
    moved = torch.stack([_scattered(layers, share, images.shape[1]) for layers, share in patches])
    return torch.lerp(images, moved[:, :, 1:], moved[:, :, :1])


_STEPS: dict[str, Callable[[Parts, Tensor], Tensor]] = {
    "flow": _warp,
    "kernel": _convolve,
    "gamma": _bend,
    "colour": _recolour,
    "offset": _add,
    "levels": _quantise,
    "quality": _compress,
    "mask": _paste,
}
PARTS = (*_STEPS, "pattern", "roams", "encoder")


def stamp(parts: Parts, images: Tensor) -> Tensor:
    """Applies the parts that are present, always in one order. Other entries of `parts` are ignored."""
    for name, step in _STEPS.items():
        if name in parts:
            images = step(parts, images)
    return images
