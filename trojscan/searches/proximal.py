"""The alternating proximal solver of Wang et al. (ECCV 2020), as a family for the engine."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trojscan.searches.engine import Feedback, State
from trojscan.triggers import steps
from trojscan.zoo.entry import Shape

_MOMENTUM, _SLOWING = 0.5, 0.7
_STARTING_MASK = 0.03
_STARTING_WIDTH, _SHRUNK_AT = 4, 0.6  # times the final area, and the share of the search at which it is reached
_FIRST_PENALTY = 0.15  # of the largest slope
_RAISING, _LOWERING = 1.3, 0.8
_WEIGHT_RATE = 0.1


def shrink_mask(values: Tensor, threshold: Tensor | float) -> Tensor:
    """Minimises threshold * |m|_1 + |m - values|^2 / 2 over m in [0, 1]."""
    return (values - threshold).clamp(0, 1)


def clip_pattern(values: Tensor) -> Tensor:
    return values.clamp(0, 1)


def project_simplex(values: Tensor) -> Tensor:
    """The nearest non-negative rows that sum to 1."""
    ordered = values.sort(-1, descending=True).values
    levels = (ordered.cumsum(-1) - 1) / torch.arange(1, values.shape[-1] + 1, device=values.device)
    return (values - levels.amax(-1, keepdim=True)).clamp_min(0)


def _peak(values: Tensor) -> Tensor:
    return values.abs().amax(tuple(range(1, values.ndim)), keepdim=True) + 1e-20


@dataclass(frozen=True)
class Proximal:
    """Maximises the goal less penalty * |mask|_1.

    Each candidate's step size is set from its own gradient, and the shrinkage uses that same step size. With
    `area`, the penalty is steered so that the mask shrinks to that share of the image.
    """

    shape: Shape
    penalty: float = 0.0
    area: float | None = None
    rate: float = 0.3

    def start(
        self, count: int, generator: torch.Generator, device: torch.device, weights: Tensor | None = None
    ) -> State:
        """`weights` (count, features) start on the simplex, for a goal that is their product with the features."""
        mask, pattern = (
            torch.full((count, 1, *self.shape[1:]), _STARTING_MASK),
            torch.rand(count, *self.shape, generator=generator),
        )
        state = {
            "mask": mask,
            "pattern": pattern,
            "push": 0 * mask,
            "penalty": torch.full((count, 1, 1, 1), self.penalty),
        }
        return {
            name: tensor.to(device)
            for name, tensor in (state | ({} if weights is None else {"weights": weights})).items()
        }

    def stamp(self, state: State, images: Tensor) -> Tensor:
        return steps.stamp(state, images)

    def step(self, state: State, feedback: Feedback) -> State:
        rate, penalty = self.rate * (1 - _SLOWING * feedback.progress), state["penalty"]
        slope = (feedback.gradient * (state["pattern"][:, None] - feedback.images)).mean(1).sum(1, keepdim=True)
        push = torch.lerp(slope, state["push"], _MOMENTUM)
        if self.area is not None:
            too_large = state["mask"].mean((1, 2, 3), keepdim=True) > self.area * _STARTING_WIDTH ** max(
                0, 1 - feedback.progress / _SHRUNK_AT
            )
            penalty = torch.where(penalty > 0, penalty, _FIRST_PENALTY * _peak(push)) * torch.where(
                too_large, _RAISING, _LOWERING
            )
        step_size = rate / torch.maximum(_peak(push), 2 * penalty)
        mask = shrink_mask(state["mask"] + step_size * push, step_size * penalty)
        # The pattern's gradient is the mask times this; a step size for each pixel takes the mask out again.
        pattern = clip_pattern(state["pattern"] + rate * feedback.gradient.sum(1).sign())
        stepped = {"mask": mask, "pattern": pattern, "push": push, "penalty": penalty}
        if "weights" in state:
            features = feedback.features.mean(1)
            stepped["weights"] = project_simplex(state["weights"] + _WEIGHT_RATE * rate * features / _peak(features))
        return stepped
