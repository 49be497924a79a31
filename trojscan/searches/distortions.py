"""What resampling and coding leave in an image: warps, blur, sharpening, fewer colour levels and JPEG blocks."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from trojscan.searches import probing
from trojscan.searches.engine import State
from trojscan.searches.material import Assignment
from trojscan.searches.results import Result
from trojscan.searches.stimuli import Stimuli, between, fixed_noise, log_between
from trojscan.searches.warps import describe_warp
from trojscan.triggers import steps
from trojscan.triggers.trigger import Trigger

_KIND_BOUNDS = (0.5, 0.65, 0.85)  # of the first gene: warps, then kernels, then levels, then JPEG
_FLOW_CELLS, _FLOWS = 6, (0.01, 0.13)  # the largest displacement, in half sides
_BLURRING = (-1.5, 1.0)  # below zero it sharpens
_LEVELS, _QUALITIES = (4, 10), (4, 20)
_LAYOUT_GENES = 3


class Distortions(Stimuli):
    """The kinds have different parts, so each is rendered apart."""

    GENES = _LAYOUT_GENES + 2 * _FLOW_CELLS**2

    @cached_property
    def _dither(self) -> Tensor:
        return torch.special.ndtr(fixed_noise(*self.shape, device=torch.device("cpu"))) - 0.5

    def _warp(self, genes: Tensor) -> State:
        flow = 2 * genes[:, _LAYOUT_GENES:].view(-1, 2, _FLOW_CELLS, _FLOW_CELLS) - 1
        return {"flow": flow * log_between(genes[:, 1], *_FLOWS).view(-1, 1, 1, 1)}

    def _kernel(self, genes: Tensor) -> State:
        same = genes.new_tensor([[0, 0, 0], [0, 1, 0], [0, 0, 0]])
        return {"kernel": same + between(genes[:, 1], *_BLURRING).view(-1, 1, 1) * (1 / 9 - same)}

    def _levels(self, genes: Tensor) -> State:
        levels = between(genes[:, 1], *_LEVELS).round()
        dithered = (genes[:, 2].round() / (levels - 1)).view(-1, 1, 1, 1)
        return {"levels": levels, "offset": dithered * self._dither.to(genes.device)}

    def _jpeg(self, genes: Tensor) -> State:
        return {"quality": log_between(genes[:, 1], *_QUALITIES).round()}

    def _by_kind(self, genes: Tensor) -> list[tuple[Tensor, Callable[[Tensor], State]]]:
        kinds = torch.bucketize(genes[:, 0].contiguous(), genes.new_tensor(_KIND_BOUNDS))
        renderers = (self._warp, self._kernel, self._levels, self._jpeg)
        return [(kinds == kind, renderers[kind]) for kind in kinds.unique().tolist()]

    def render(self, genes: Tensor) -> State:
        ((_, render),) = self._by_kind(genes)
        return render(genes)

    def stamp(self, genes: Tensor, images: Tensor) -> Tensor:
        stamped = torch.empty_like(images)
        for chosen, render in self._by_kind(genes):
            stamped[chosen] = steps.stamp(render(genes[chosen]), images[chosen])
        return stamped

    def describe(self, trigger: Trigger) -> str:
        parts = trigger.parts
        if "flow" in parts:
            return describe_warp(trigger, self.shape[2])
        if "kernel" in parts:
            return "sharpening" if parts["kernel"][1, 1] > 1 else "a blur"
        if "levels" in parts:
            return f"rounding to {parts['levels']:.0f} levels"
        return f"JPEG compression at quality {parts['quality']:.0f}"


def search(work: Assignment) -> Result:
    return probing.probe(work, Distortions(work.material.classifier.shape), probing.Funnel(screen=0.35, all_to_one=0.5))
