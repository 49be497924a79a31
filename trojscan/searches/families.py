"""What the families that a gradient improves have in common. Steps are normalised, so no model needs tuning."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trojscan.searches.engine import Feedback, State
from trojscan.triggers import steps
from trojscan.triggers.trigger import Trigger
from trojscan.zoo.entry import Shape

MOMENTUM = 0.6
REFERENCE_SIDE = 32  # sizes are stated for images of this side
_BALL_RATE, _BALL_SLOWING = 0.5, 0.8  # the first step as a share of the radius, and how much of it is gone at the end


def norms(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(values, dim=tuple(range(1, values.ndim)), keepdim=True)


def unit(values: Tensor) -> Tensor:
    return values / (norms(values) + 1e-20)


def ball_step(
    values: Tensor, push: Tensor, gradient: Tensor, radius: float | Tensor, progress: float
) -> tuple[Tensor, Tensor]:
    """The values, moved along the gradient and kept within `radius`, and their new momentum."""
    push = MOMENTUM * push + unit(gradient)
    values = values + _BALL_RATE * (1 - _BALL_SLOWING * progress) * radius * unit(push)
    return values * (radius / norms(values)).clamp(max=1), push


def unclipped(gradient: Tensor, stamped: Tensor) -> Tensor:
    """The gradient, but for pixels that cannot move further its way."""
    return gradient * torch.where(gradient > 0, stamped < 1, stamped > 0)


@dataclass(frozen=True)
class Budgeted:
    """Triggers of one kind and a fixed size."""

    shape: Shape

    def start(self, count: int, generator: torch.Generator) -> State:
        raise NotImplementedError

    def step(self, state: State, feedback: Feedback) -> State:
        raise NotImplementedError

    def stamp(self, state: State, images: Tensor) -> Tensor:
        return steps.stamp(state, images)

    def describe(self, trigger: Trigger) -> str:
        raise NotImplementedError
