"""Patches and sparse patterns, fitted by gradient."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from trojscan.searches import optimising
from trojscan.searches.engine import Feedback, State
from trojscan.searches.families import MOMENTUM, REFERENCE_SIDE, Budgeted, unit
from trojscan.searches.material import Assignment
from trojscan.searches.results import Result
from trojscan.triggers.trigger import Trigger

_BISECTIONS = 9
_LEAST_CELLS = 3.0
_STARTING_WIDTH = 4  # times the final area
_SHRUNK_AT = 0.6  # this and the next two are shares of the search
_WINDOW_FROM, _WINDOW_CLOSES_IN = 0.25, 0.3
_PATTERN_RATE, _MASK_RATE, _SLOWING = 0.3, 0.5, 0.6
_CENTRING = 0.1  # breaks ties between windows in favour of the one centred on the mask


def _blur(values: Tensor, side: int = 3) -> Tensor:
    return functional.conv2d(values, values.new_full((1, 1, side, side), side**-2), padding=side // 2)


def project_mask(mask: Tensor, area: float) -> Tensor:
    """The nearest mask in [0, 1] whose sum is at most `area`, found by bisecting the level to subtract."""
    flat = mask.flatten(1)
    width = flat.amax(1, keepdim=True).clamp_min(0)
    level = width.clone()
    for _ in range(_BISECTIONS):
        width = width / 2
        level -= width * ((flat - (level - width)).clamp_(0, 1).sum(1, keepdim=True) <= area)
    return (flat - level).clamp_(0, 1).view_as(mask)


@dataclass(frozen=True)
class Mask(Budgeted):
    """A pattern behind a mask, which starts wide and faint and shrinks to `area` of the image."""

    area: float = 0.015
    window: int = 0  # if set, the mask ends up inside one square of this many cells

    @property
    def _cells(self) -> tuple[int, int]:
        cell = max(1, min(self.shape[1:]) // REFERENCE_SIDE)
        return self.shape[1] // cell, self.shape[2] // cell

    def with_mask(self, state: State) -> State:
        whole = self._cells == self.shape[1:]
        return state | {"mask": state["cells"] if whole else functional.interpolate(state["cells"], self.shape[1:])}

    def start(self, count: int, generator: torch.Generator) -> State:
        cells = torch.full((count, 1, *self._cells), _STARTING_WIDTH * self.area)
        pattern = functional.interpolate(
            torch.rand(count, self.shape[0], *self._cells, generator=generator), self.shape[1:]
        )
        return self.with_mask({"cells": cells, "pattern": pattern, "cell_push": 0 * cells, "pattern_push": 0 * pattern})

    def step(self, state: State, feedback: Feedback) -> State:
        rate = 1 - _SLOWING * feedback.progress
        # The pattern follows the gradient even where the mask is zero, so it is ready when the mask arrives.
        total = feedback.gradient.sum(1)
        pattern_push = MOMENTUM * state["pattern_push"] + unit(total)
        pattern = (state["pattern"] + _PATTERN_RATE * rate * pattern_push.sign()).clamp_(0, 1)
        benefit = (total * pattern - (feedback.gradient * feedback.images).sum(1)).sum(1, keepdim=True)
        if self._cells != self.shape[1:]:
            benefit = functional.adaptive_avg_pool2d(benefit, self._cells)
        cell_push = MOMENTUM * state["cell_push"] + unit(benefit)
        direction = unit(cell_push + _blur(cell_push) if self.window else cell_push)
        width = _STARTING_WIDTH ** max(0.0, 1 - feedback.progress / _SHRUNK_AT)
        area = max(_LEAST_CELLS, self.area * math.prod(self._cells)) * width
        cells = project_mask(state["cells"] + _MASK_RATE * rate * math.sqrt(area) * direction, area)
        if self.window and feedback.progress > _WINDOW_FROM:
            kept = self._best_window(cells).clamp_min(1 - (feedback.progress - _WINDOW_FROM) / _WINDOW_CLOSES_IN)
            cells, cell_push = cells * kept, cell_push * kept
        return self.with_mask(
            {"cells": cells, "pattern": pattern, "cell_push": cell_push, "pattern_push": pattern_push}
        )

    def _best_window(self, cells: Tensor) -> Tensor:
        rows, columns = self._cells
        centre = _blur(cells + _CENTRING * _blur(cells), self.window).flatten(1).argmax(1).view(-1, 1, 1, 1)
        down = torch.arange(rows, device=cells.device)[:, None] - centre // columns
        across = torch.arange(columns, device=cells.device) - centre % columns
        return (torch.maximum(down.abs(), across.abs()) <= self.window // 2).float()

    def describe(self, trigger: Trigger) -> str:
        mask = trigger.parts["mask"]
        if mask[mask > 0.5].sum() > 0.5 * mask.sum():
            return f"a patch of {int((mask > 0.1).sum())} pixels"
        return f"a faint pattern worth {mask.sum():.0f} pixels"


def narrow(work: Assignment) -> Result:
    return optimising.all_to_one(work, Mask(work.material.classifier.shape))


def wide(work: Assignment) -> Result:
    return optimising.all_to_one(work, Mask(work.material.classifier.shape, area=0.05))


def scrambling(work: Assignment) -> Result:
    return optimising.all_to_all(work, Mask(work.material.classifier.shape))


def compact_pairs(work: Assignment) -> Result:
    return optimising.one_to_one(work, Mask(work.material.classifier.shape, area=0.011, window=5))


def wide_pairs(work: Assignment) -> Result:
    return optimising.one_to_one(work, Mask(work.material.classifier.shape, area=0.018, window=7))
