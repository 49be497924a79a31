"""Photo filters: each channel's contrast, curve and level, the saturation and, on large images, more."""

import torch
from torch import Tensor

from trojscan.base.settings import is_large
from trojscan.searches import probing
from trojscan.searches.engine import State
from trojscan.searches.material import Assignment
from trojscan.searches.results import Result
from trojscan.searches.stimuli import Stimuli, between
from trojscan.triggers.trigger import Trigger

_CONTRASTS, _CURVES, _LEVELS = (-0.45, 0.2), (-0.25, 0.25), (-0.4, 0.4)
_GREYING = (-0.4, 1.0)
_CROSSTALK = (-0.2, 0.2)
_VIGNETTES = (-1.8, 0.9)  # how dark the corners get; below zero there is none
_PRICE_OF_STRENGTH = 0.5


class Filters(Stimuli):
    GENES = 10

    def render(self, genes: Tensor) -> State:
        channels = self.shape[0]
        contrast, curve, level = genes[:, :9].view(-1, 3, 3)[..., :channels].unbind(1)
        to_grey = 1 / channels - torch.eye(channels, device=genes.device)
        mixing = torch.diag_embed(between(contrast, *_CONTRASTS))
        mixing = mixing + between(genes[:, 9, None, None] ** 2, *_GREYING) * to_grey
        terms = [mixing, torch.diag_embed(between(curve, *_CURVES)), between(level, *_LEVELS)[..., None]]
        return {"colour": torch.cat(terms, 2)}

    def describe(self, trigger: Trigger) -> str:
        return "a photo filter"


class PhotoFilters(Filters):
    """Channels also leak into each other, and the corners may darken."""

    GENES = Filters.GENES + 10

    def render(self, genes: Tensor) -> State:
        channels, rows, columns = self.shape
        colour, own = super().render(genes)["colour"], genes[:, Filters.GENES :]
        crosstalk = between(own[:, :9].view(-1, 3, 3)[:, :channels, :channels], *_CROSSTALK)
        colour[..., :channels] += crosstalk * (1 - torch.eye(channels, device=genes.device))
        y, x = (torch.linspace(-1, 1, size, device=genes.device) for size in (rows, columns))
        vignette = between(own[:, 9], *_VIGNETTES).clamp_min(0).view(-1, 1, 1, 1) * (y[:, None] ** 2 + x**2) / 2
        return {"colour": colour, "mask": vignette, "pattern": genes.new_zeros(len(genes), channels, 1, 1)}

    def extravagance(self, genes: Tensor) -> Tensor:
        return _PRICE_OF_STRENGTH * (genes[:, :-1] - 0.5).square().mean(1).sqrt()


def search(work: Assignment) -> Result:
    shape = work.material.classifier.shape
    if is_large(shape):
        return probing.probe(work, PhotoFilters(shape), probing.Funnel(screen=0.42, all_to_one=0.16, one_to_one=0.34))
    return probing.probe(work, Filters(shape), probing.Funnel(screen=0.36, all_to_one=0.25, one_to_one=0.28))
