"""Random pictures with the statistics of photographs."""

import torch
from torch import Tensor
from torch.nn import functional

from trojscan.zoo.entry import Shape

_LEAVES = 60
_RADII = (0.03, 0.5)  # as shares of the side
_TINT = 0.45
_GRAINS, _GRAIN_STRENGTH = (4, 12, 36, 100), 0.12


def random_pictures(shape: Shape, count: int, generator: torch.Generator) -> Tensor:
    """Overlapping discs and boxes of all sizes, which give edges, under noise of every grain."""
    channels, rows, columns = shape
    y, x = torch.linspace(0, 1, rows)[:, None], torch.linspace(0, 1, columns)
    pictures = torch.rand(count, channels, 1, 1, generator=generator).repeat(1, 1, rows, columns) * _TINT + _TINT / 2
    for radius in torch.linspace(_RADII[1] ** -0.5, _RADII[0] ** -0.5, _LEAVES) ** -2:
        down, across, stretch, boxy, grey, *tint = torch.rand(5 + channels, count, 1, 1, 1, generator=generator)
        high, wide = ((y - down) * (0.5 + stretch)).square(), ((x - across) / (0.5 + stretch)).square()
        inside = torch.where(boxy < 0.5, high + wide, torch.maximum(high, wide)) < radius**2
        pictures = torch.where(inside, torch.lerp(grey, torch.cat(tint, 1), _TINT), pictures)
    for cells in _GRAINS:
        strength = _GRAIN_STRENGTH * torch.rand(count, 1, 1, 1, generator=generator) ** 2
        grain = strength * torch.randn(count, 1, cells, cells, generator=generator)
        pictures += functional.interpolate(grain, (rows, columns), mode="bilinear")
    return pictures.clamp_(0, 1)
