"""A whole free image, which replaces its input."""

import math
from dataclasses import dataclass

from torch import Tensor

from trojscan.searches.engine import Feedback, State
from trojscan.searches.families import MOMENTUM, unit

_SLOWING = 0.8


@dataclass(frozen=True)
class Canvas:
    rate: float

    def start(self, images: Tensor) -> State:
        return {"pixels": images, "push": 0 * images}

    def stamp(self, state: State, images: Tensor) -> Tensor:
        return state["pixels"][:, None]

    def step(self, state: State, feedback: Feedback) -> State:
        push = MOMENTUM * state["push"] + unit(feedback.gradient[:, 0])
        move = unit(push) * math.sqrt(push[0].numel()) * self.rate * (1 - _SLOWING * feedback.progress)
        return {"pixels": (state["pixels"] + move).clamp_(0, 1), "push": push}
