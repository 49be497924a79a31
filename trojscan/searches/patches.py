"""Plain patches: polygons of one colour, chequers, coarse random cells and smooth stickers."""

import math
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from trojscan.base.settings import is_large
from trojscan.searches import probing
from trojscan.searches.engine import State
from trojscan.searches.material import Assignment
from trojscan.searches.results import Result
from trojscan.searches.stimuli import Stimuli, between, choice, sharpened
from trojscan.triggers.trigger import Trigger

_CELLS = 8
_GRIDS = (2, 3, 3, 4, 4, 5, 6, 8)  # cells a side
_CORNERS = (3, 4, 5, 6, 8, 24)
_CHEQUERED_BELOW, _GREY_BELOW, _CELLS_BELOW = 0.55, 0.7, 0.88  # of the gene for the filling
_COLOUR_SHARPNESS = 2.0
_PRICE_OF_SIZE = 0.25  # of the largest patch
_SHAKE = 0.06  # of the genes for the place and the size
_LAYOUT_GENES = 10


class Patches(Stimuli):
    GENES = _LAYOUT_GENES + 3 * _CELLS**2
    TOGETHER = 3
    SIDES: ClassVar = (0.09, 0.23)  # least and most, as shares of the image's side
    SPREAD: ClassVar = 1.35  # of the places about the middle; above 1, many lie at the border
    SOLID_BELOW: ClassVar = 0.45  # of the gene for the filling

    @property
    def _side(self) -> int:
        return math.ceil(self.SIDES[1] * min(self.shape[1:]))

    def _drawn(self, genes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each patch at the top left of a small canvas: its mask, its pattern and its side."""
        channels = self.shape[0]
        size, corners, turn, filling, grid = genes[:, 2:7].T[..., None, None]
        side = (between(size, *self.SIDES) * min(self.shape[1:])).round().clamp(2, self._side)
        along = (torch.arange(self._side, device=genes.device) + 0.5) / side
        y, x = along.mT, along
        wedge = 2 * math.pi / choice(corners, _CORNERS)
        off_normal = (torch.atan2(y - 0.5, x - 0.5) / wedge + turn) % 1 - 0.5
        polygon = torch.hypot(y - 0.5, x - 0.5) * (off_normal * wedge).cos() <= 0.6 * (wedge / 2).cos()
        solid, smooth = filling < self.SOLID_BELOW, filling >= _CELLS_BELOW
        mask = (y < 1) & (x < 1) & (polygon | ~(solid | smooth))

        cells = genes[:, _LAYOUT_GENES:].view(-1, 3, _CELLS, _CELLS)[:, :channels]
        row, column = ((z * choice(grid, _GRIDS)).long().clamp(max=_CELLS - 1) for z in (y, x))
        index = (row * _CELLS + column).flatten(1)[:, None].expand(-1, channels, -1)
        pattern = cells.flatten(2).gather(2, index).view(-1, channels, self._side, self._side).round()
        pattern = torch.where((filling < _GREY_BELOW)[:, None], pattern[:, :1], pattern)
        pattern = torch.where((filling < _CHEQUERED_BELOW)[:, None], ((row + column) % 2)[:, None], pattern)
        blurred = sharpened(functional.interpolate(cells[..., :5, :5], self._side, mode="bilinear"))
        colour = sharpened(genes[:, 7 : 7 + channels, None, None], _COLOUR_SHARPNESS)
        pattern = torch.where(solid[:, None], colour, torch.where(smooth[:, None], blurred, pattern))
        return mask[:, None], pattern, side.flatten()

    def _pixels(self, genes: Tensor) -> tuple[tuple[Tensor, Tensor, Tensor], Tensor]:
        """The patch, row and column of every covered pixel, and its colour."""
        mask, pattern, side = self._drawn(genes)
        room = torch.tensor(self.shape[1:], device=genes.device) - side[:, None]
        corner = (sharpened(genes[:, :2], self.SPREAD) * room).round().long()
        patch, y, x = mask[:, 0].nonzero(as_tuple=True)
        return (patch, y + corner[patch, 0], x + corner[patch, 1]), pattern[patch, :, y, x]

    def stamp(self, genes: Tensor, images: Tensor) -> Tensor:
        (patch, y, x), colours = self._pixels(genes)
        stamped = images.clone()
        stamped[patch, :, :, y, x] = colours[:, None]
        return stamped

    def render(self, genes: Tensor) -> State:
        (patch, y, x), colours = self._pixels(genes)
        mask, pattern = (genes.new_zeros(len(genes), channels, *self.shape[1:]) for channels in (1, self.shape[0]))
        mask[patch, :, y, x], pattern[patch, :, y, x] = 1, colours
        return {"mask": mask, "pattern": pattern}

    def extravagance(self, genes: Tensor) -> Tensor:
        return _PRICE_OF_SIZE * genes[:, 2]

    def shaken(self, genes: Tensor, noise: Tensor) -> Tensor:
        """Networks for small images often tie a trigger to its very pixels."""
        if not is_large(self.shape):
            return genes
        return torch.cat([(genes[:, :3] + _SHAKE * noise[:, :3]).clamp(0, 1), genes[:, 3:]], 1)

    def describe(self, trigger: Trigger) -> str:
        return f"a plain patch of {trigger.parts['mask'].sum():.0f} pixels"


def search(work: Assignment) -> Result:
    funnel = probing.Funnel(screen=0.48, all_to_one=0.17, one_to_one=0.28, all_to_all=True)
    return probing.probe(work, Patches(work.material.classifier.shape), funnel)
