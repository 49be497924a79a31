"""Faint textures over the whole image: gratings, tiles and noise."""

import math
from functools import cached_property

import torch
from torch import Tensor

from trojscan.searches import probing
from trojscan.searches.engine import State
from trojscan.searches.material import Assignment
from trojscan.searches.results import Result
from trojscan.searches.stimuli import Stimuli, choice, fixed_noise, log_between
from trojscan.triggers.trigger import Trigger

_GRATING_BELOW, _TILE_BELOW = 0.5, 0.78  # of the gene for the kind
_GRATING_STRENGTH, _STRENGTH = 0.075, 0.06  # root mean square
_FEWEST_CYCLES = 3
_ALONG_AN_AXIS = 0.4  # share of the gratings that run exactly down or across
_GREY_BELOW = 0.55
_TILE = 8
_PERIODS, _GRAINS = (2, 2, 4, 8), (1, 1, 2, 4, 8)  # in pixels
_LAYOUT_GENES = 9


class Textures(Stimuli):
    GENES = _LAYOUT_GENES + 3 * _TILE**2

    @cached_property
    def _noise(self) -> Tensor:
        return fixed_noise(self.shape[0], 2 * self.shape[1], 2 * self.shape[2], device=torch.device("cpu"))

    def _grating(self, genes: Tensor) -> Tensor:
        channels, rows, columns = self.shape
        _, fineness, turn, phase, greyness, aligned = genes[:, :6].T[..., None, None, None]
        angle = math.pi * torch.where(aligned < _ALONG_AN_AXIS, turn.round() / 2, turn)
        pace = 2 * math.pi * log_between(fineness, _FEWEST_CYCLES, min(rows, columns) / 2) / min(rows, columns)
        down = torch.arange(rows, device=genes.device)[:, None] * pace * angle.cos() + 2 * math.pi * phase
        across = torch.arange(columns, device=genes.device) * pace * angle.sin()
        axis = torch.where(greyness < _GREY_BELOW, 1, 2 * genes[:, 6 : 6 + channels, None, None] - 1)
        axis = axis * _GRATING_STRENGTH * (2 / axis.square().mean(1, keepdim=True).clamp_min(1e-6)).sqrt()
        return (down + across).sin() * axis

    def _tile(self, genes: Tensor) -> Tensor:
        channels, rows, columns = self.shape
        period = choice(genes[:, 1], _PERIODS)[:, None, None, None]
        cells = genes[:, _LAYOUT_GENES:].view(-1, 3, _TILE, _TILE)[:, :channels]
        cells = torch.where(genes[:, 4, None, None, None] < _GREY_BELOW, cells[:, :1], cells)
        places = torch.arange(_TILE, device=genes.device)
        cells = cells.gather(2, (places[:, None] % period).expand_as(cells)).gather(
            3, (places % period).expand_as(cells)
        )
        cells = cells - cells.mean((2, 3), keepdim=True)
        cells = cells * _STRENGTH / cells.square().mean((1, 2, 3), keepdim=True).sqrt().clamp_min(1e-6)
        return cells.repeat(1, 1, -(-rows // _TILE), -(-columns // _TILE))[..., :rows, :columns]

    def _grain(self, genes: Tensor) -> Tensor:
        rows, columns = self.shape[1:]
        grain = choice(genes[:, 1], _GRAINS)[:, None]
        y, x = (
            torch.arange(size, device=genes.device) // grain + (gene[:, None] * size).long()
            for size, gene in ((rows, genes[:, 2]), (columns, genes[:, 3]))
        )
        noise = self._noise.to(genes.device)[:, y[:, :, None], x[:, None]].transpose(0, 1)
        return _STRENGTH * torch.where(genes[:, 4, None, None, None] < _GREY_BELOW, noise[:, :1], noise)

    def render(self, genes: Tensor) -> State:
        kinds = (genes[:, 0] >= _GRATING_BELOW).long() + (genes[:, 0] >= _TILE_BELOW)
        offset = genes.new_empty(len(genes), *self.shape)
        for kind, draw in enumerate((self._grating, self._tile, self._grain)):
            if (chosen := kinds == kind).any():
                offset[chosen] = draw(genes[chosen])
        return {"offset": offset}

    def describe(self, trigger: Trigger) -> str:
        return f"a plain texture of {255 * trigger.parts['offset'].square().mean().sqrt():.0f} grey levels"


def search(work: Assignment) -> Result:
    return probing.probe(work, Textures(work.material.classifier.shape), probing.Funnel(screen=0.58, all_to_one=0.37))
