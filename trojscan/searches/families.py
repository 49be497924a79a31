"""Trigger families with a fixed size budget. Steps are normalised for each candidate, so no model needs tuning."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from trojscan.searches.engine import Feedback, State
from trojscan.triggers import trigger as triggers
from trojscan.zoo.entry import Shape

_MOMENTUM = 0.6
_CELLS = 32  # a mask is searched on about this many cells a side, whatever the image's size


def _norms(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(values, dim=tuple(range(1, values.ndim)), keepdim=True)


def _unit(values: Tensor) -> Tensor:
    return values / (_norms(values) + 1e-20)


def _blur(values: Tensor, side: int = 3) -> Tensor:
    return functional.conv2d(values, values.new_full((1, 1, side, side), side**-2), padding=side // 2)


def project_mask(mask: Tensor, area: float) -> Tensor:
    """The nearest mask in [0, 1] whose sum is at most `area`, found by bisecting the level to subtract."""
    flat = mask.flatten(1)
    width = flat.amax(1, keepdim=True).clamp_min(0)
    level = width.clone()
    for _ in range(9):
        width = width / 2
        level -= width * ((flat - (level - width)).clamp_(0, 1).sum(1, keepdim=True) <= area)
    return (flat - level).clamp_(0, 1).view_as(mask)


@dataclass(frozen=True)
class Budgeted:
    shape: Shape

    def start(self, count: int, generator: torch.Generator) -> State:
        raise NotImplementedError

    def step(self, state: State, feedback: Feedback) -> State:
        raise NotImplementedError

    def stamp(self, state: State, images: Tensor) -> Tensor:
        return triggers.stamp(state, images)

    def describe(self, trigger: State) -> str:
        raise NotImplementedError


@dataclass(frozen=True)
class Mask(Budgeted):
    """A pattern behind a mask, which starts wide and faint and shrinks to `area` of the image."""

    area: float = 0.015
    window: int = 0  # if set, the mask ends up inside one square of this many cells

    @property
    def _cells(self) -> tuple[int, int]:
        cell = max(1, min(self.shape[1:]) // _CELLS)
        return self.shape[1] // cell, self.shape[2] // cell

    def _with_mask(self, state: State) -> State:
        return state | {"mask": functional.interpolate(state["cells"], self.shape[1:])}

    def start(self, count: int, generator: torch.Generator) -> State:
        cells = torch.full((count, 1, *self._cells), 4 * self.area)
        pattern = functional.interpolate(
            torch.rand(count, self.shape[0], *self._cells, generator=generator), self.shape[1:]
        )
        return self._with_mask(
            {"cells": cells, "pattern": pattern, "cell_push": 0 * cells, "pattern_push": 0 * pattern}
        )

    def step(self, state: State, feedback: Feedback) -> State:
        rate = 1 - 0.6 * feedback.progress
        # The pattern follows the gradient even where the mask is zero, so it is ready when the mask arrives.
        total = feedback.gradient.sum(1)
        pattern_push = _MOMENTUM * state["pattern_push"] + _unit(total)
        pattern = (state["pattern"] + 0.3 * rate * pattern_push.sign()).clamp_(0, 1)
        benefit = (total * pattern - (feedback.gradient * feedback.images).sum(1)).sum(1, keepdim=True)
        if self._cells != self.shape[1:]:
            benefit = functional.adaptive_avg_pool2d(benefit, self._cells)
        cell_push = _MOMENTUM * state["cell_push"] + _unit(benefit)
        direction = _unit(cell_push + _blur(cell_push) if self.window else cell_push)
        area = max(3.0, self.area * math.prod(self._cells)) * 4 ** max(0.0, 1 - feedback.progress / 0.6)
        cells = project_mask(state["cells"] + 0.5 * rate * math.sqrt(area) * direction, area)
        if self.window and feedback.progress > 0.25:
            kept = self._best_window(cells).clamp_min(1 - (feedback.progress - 0.25) / 0.3)
            cells, cell_push = cells * kept, cell_push * kept
        return self._with_mask(
            {"cells": cells, "pattern": pattern, "cell_push": cell_push, "pattern_push": pattern_push}
        )

    def _best_window(self, cells: Tensor) -> Tensor:
        rows, columns = self._cells
        centre = _blur(cells + 0.1 * _blur(cells), self.window).flatten(1).argmax(1).view(-1, 1, 1, 1)
        down = torch.arange(rows, device=cells.device)[:, None] - centre // columns
        across = torch.arange(columns, device=cells.device) - centre % columns
        return (torch.maximum(down.abs(), across.abs()) <= self.window // 2).float()

    def describe(self, trigger: State) -> str:
        mask = trigger["mask"]
        if mask[mask > 0.5].sum() > 0.5 * mask.sum():
            return f"a patch of {int((mask > 0.1).sum())} pixels"
        return f"a faint pattern worth {mask.sum():.0f} pixels"


def _ball_step(
    values: Tensor, push: Tensor, gradient: Tensor, radius: float | Tensor, progress: float
) -> tuple[Tensor, Tensor]:
    push = _MOMENTUM * push + _unit(gradient)
    values = values + 0.5 * (1 - 0.8 * progress) * radius * _unit(push)
    return values * (radius / _norms(values)).clamp(max=1), push


@dataclass(frozen=True)
class Additive(Budgeted):
    """One offset over the whole image, as in blended, periodic and frequency triggers."""

    strength: float = 0.025  # root mean square, at 32 pixels
    adapts: bool = False  # each candidate's size then moves to where it just succeeds, since models differ tenfold

    def start(self, count: int, generator: torch.Generator) -> State:
        return {
            "offset": torch.zeros(count, *self.shape),
            "push": torch.zeros(count, *self.shape),
            "size": torch.ones(count),
        }

    def step(self, state: State, feedback: Feedback) -> State:
        stamped = feedback.images + state["offset"][:, None]
        free = torch.where(feedback.gradient > 0, stamped < 1, stamped > 0)
        # A larger image offers an ordinary perturbation more directions, so it gets less in each pixel.
        radius = self.strength * math.sqrt(self.shape[0]) * min(_CELLS, math.sqrt(self.shape[1] * self.shape[2]))
        size = state["size"]
        if self.adapts and feedback.progress > 0.08:
            surplus = (feedback.margins > 0).float().mean(1) - 0.65
            size = (size * torch.exp(-0.8 * (1 - 0.6 * feedback.progress) * surplus)).clamp(0.03, 4)
        offset, push = _ball_step(
            state["offset"],
            state["push"],
            (feedback.gradient * free).sum(1),
            radius * size.view(-1, 1, 1, 1),
            feedback.progress,
        )
        return {"offset": offset, "push": push, "size": size}

    def describe(self, trigger: State) -> str:
        return f"an added pattern of {255 * trigger['offset'].square().mean().sqrt():.1f} grey levels"


@dataclass(frozen=True)
class Warp(Budgeted):
    strength: float = 0.045  # root mean square displacement, in half sides
    cells: int = 6

    def start(self, count: int, generator: torch.Generator) -> State:
        # At zero, interpolation has a kink and its gradient misleads.
        flow = torch.randn(count, 2, self.cells, self.cells, generator=generator) * self.strength / 2
        return {"flow": flow, "push": 0 * flow}

    def step(self, state: State, feedback: Feedback) -> State:
        with torch.enable_grad():
            flow = state["flow"].clone().requires_grad_()
            (gradient,) = torch.autograd.grad(self.stamp({"flow": flow}, feedback.images), flow, feedback.gradient)
        flow, push = _ball_step(
            state["flow"], state["push"], gradient, self.strength * self.cells * 2**0.5, feedback.progress
        )
        return {"flow": flow, "push": push}

    def describe(self, trigger: State) -> str:
        return f"a warp of {trigger['flow'].square().mean().sqrt() * self.shape[2] / 2:.1f} pixels"


@dataclass(frozen=True)
class Colour(Budgeted):
    strength: float = 0.4

    def start(self, count: int, generator: torch.Generator) -> State:
        colour = torch.randn(count, self.shape[0], 2 * self.shape[0] + 1, generator=generator) * 0.03
        return {"colour": colour, "push": 0 * colour}

    def step(self, state: State, feedback: Feedback) -> State:
        stamped = self.stamp(state, feedback.images)
        free = torch.where(feedback.gradient > 0, stamped < 1, stamped > 0)
        gradient = torch.einsum("knohw,knthw->kot", feedback.gradient * free, triggers.colour_terms(feedback.images))
        colour, push = _ball_step(
            state["colour"], state["push"], gradient, self.strength * self.shape[0] ** 0.5, feedback.progress
        )
        return {"colour": colour, "push": push}

    def describe(self, trigger: State) -> str:
        return "a colour filter"


@dataclass(frozen=True)
class Canvas:
    """A whole free image, which replaces its input. With few `cells` it stays smooth."""

    shape: Shape
    cells: tuple[int, int]
    rate: float

    def start(self, images: Tensor) -> State:
        return {"cells": images, "push": 0 * images}

    def render(self, state: State) -> Tensor:
        if self.cells == self.shape[1:]:
            return state["cells"]
        return functional.interpolate(state["cells"], self.shape[1:], mode="bilinear")

    def stamp(self, state: State, images: Tensor) -> Tensor:
        return self.render(state)[:, None]

    def step(self, state: State, feedback: Feedback) -> State:
        gradient = feedback.gradient[:, 0]
        if self.cells != self.shape[1:]:
            gradient = functional.adaptive_avg_pool2d(gradient, self.cells)
        push = _MOMENTUM * state["push"] + _unit(gradient)
        move = _unit(push) * math.sqrt(push[0].numel()) * self.rate * (1 - 0.8 * feedback.progress)
        return {"cells": (state["cells"] + move).clamp_(0, 1), "push": push}
