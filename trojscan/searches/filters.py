"""Photo filters: each channel's contrast, curve and level, and the saturation."""

import torch
from torch import Tensor

from trojscan.searches import probing
from trojscan.searches.engine import State
from trojscan.searches.material import Assignment
from trojscan.searches.results import Result
from trojscan.searches.stimuli import Stimuli, between
from trojscan.triggers.trigger import Trigger

_CONTRASTS, _CURVES, _LEVELS = (-0.45, 0.2), (-0.25, 0.25), (-0.4, 0.4)
_GREYING = (-0.4, 1.0)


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


def search(work: Assignment) -> Result:
    funnel = probing.Funnel(screen=0.36, all_to_one=0.25, one_to_one=0.28)
    return probing.probe(work, Filters(work.material.classifier.shape), funnel)
