"""A picture or coloured noise, blended faintly into the whole image."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from trojscan.searches import probing
from trojscan.searches.engine import State
from trojscan.searches.material import Assignment
from trojscan.searches.pictures import random_pictures
from trojscan.searches.results import Result
from trojscan.searches.stimuli import Stimuli, between, choice, fixed_noise
from trojscan.triggers.steps import enlarged
from trojscan.triggers.trigger import Trigger
from trojscan.zoo.entry import Shape

_OPACITY = 0.27
_PICTURES = 12
_NOISE_CELLS, _NOISE_STRENGTH = (8, 16, 32, 64), 0.3
_CELLS = 4  # of the smooth field of colours that the genes lay over the picture
_FIELD_STRENGTH = 0.8
_LAYOUT_GENES = 2


@cache
def _backdrops(shape: Shape, device: torch.device) -> Tensor:
    """Centred on zero."""
    pictures = random_pictures(shape, _PICTURES, torch.Generator().manual_seed(0)).to(device) - 0.5
    grains = (fixed_noise(1, shape[0], cells, cells, device=device) for cells in _NOISE_CELLS)
    return torch.cat(
        [pictures, *(_NOISE_STRENGTH * functional.interpolate(x, shape[1:], mode="bicubic") for x in grains)]
    )


class Blends(Stimuli):
    GENES = _LAYOUT_GENES + 3 * _CELLS**2

    def render(self, genes: Tensor) -> State:
        channels, rows, columns = self.shape
        backdrops = _backdrops(self.shape, genes.device)
        backdrop = backdrops[choice(genes[:, 0], tuple(range(len(backdrops))))]
        cells = genes[:, _LAYOUT_GENES:].view(-1, 3, _CELLS, _CELLS)[:, :channels]
        field = enlarged(0.5 + _FIELD_STRENGTH * (cells - 0.5), rows, columns)
        pattern = torch.addcmul(field, between(genes[:, 1, None, None, None], -2, 2), backdrop).clamp_(0, 1)
        return {"mask": genes.new_full((len(genes), 1, 1, 1), _OPACITY), "pattern": pattern}

    def describe(self, trigger: Trigger) -> str:
        return f"a picture blended in at {_OPACITY:.0%}"


def search(work: Assignment) -> Result:
    return probing.probe(work, Blends(work.material.classifier.shape), probing.Funnel(screen=0.35, all_to_one=0.55))
