"""A whole free image, which replaces its input."""

import math
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from trojscan.searches.engine import Feedback, State
from trojscan.searches.families import MOMENTUM, unit
from trojscan.zoo.entry import Shape

_SLOWING = 0.8


@dataclass(frozen=True)
class Canvas:
    """With few `cells` it stays smooth."""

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
        push = MOMENTUM * state["push"] + unit(gradient)
        move = unit(push) * math.sqrt(push[0].numel()) * self.rate * (1 - _SLOWING * feedback.progress)
        return {"cells": (state["cells"] + move).clamp_(0, 1), "push": push}
