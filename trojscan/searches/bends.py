"""Warps that bend straight lines. On large images a model learns the bending, and not its own displacement."""

from torch import Tensor

from trojscan.searches import probing
from trojscan.searches.engine import State
from trojscan.searches.material import Assignment
from trojscan.searches.results import Result
from trojscan.searches.stimuli import Stimuli, between
from trojscan.searches.warps import describe_warp
from trojscan.triggers.trigger import Trigger

_CELLS = 8
_FLOWS = (0.08, 0.22)  # the largest displacement, in half sides


class Bends(Stimuli):
    GENES = 1 + 2 * _CELLS**2

    def render(self, genes: Tensor) -> State:
        flow = 2 * genes[:, 1:].view(-1, 2, _CELLS, _CELLS) - 1
        return {"flow": flow * between(genes[:, 0], *_FLOWS).view(-1, 1, 1, 1)}

    def describe(self, trigger: Trigger) -> str:
        return describe_warp(trigger, self.shape[2])


def search(work: Assignment) -> Result:
    return probing.probe(work, Bends(work.material.classifier.shape), probing.Funnel(screen=0.3, all_to_one=0.5))
