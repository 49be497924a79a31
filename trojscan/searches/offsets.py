"""One offset over the whole image, as in blended, periodic and frequency triggers, fitted by gradient."""

import math
from dataclasses import dataclass

import torch

from trojscan.searches import optimising
from trojscan.searches.engine import Feedback, State
from trojscan.searches.families import REFERENCE_SIDE, Budgeted, ball_step, unclipped
from trojscan.searches.material import Assignment
from trojscan.searches.results import Result
from trojscan.triggers.trigger import Trigger

_ADAPTS_FROM = 0.08  # share of the search
_WANTED_SUCCESS = 0.65
_ADAPTING_RATE, _ADAPTING_SLOWING = 0.8, 0.6
_SIZES = (0.03, 4.0)  # least and most, as multiples of the strength


@dataclass(frozen=True)
class Additive(Budgeted):
    strength: float = 0.025  # root mean square
    adapts: bool = False  # each candidate's size then moves to where it just succeeds, since models differ tenfold

    def start(self, count: int, generator: torch.Generator) -> State:
        offset = torch.zeros(count, *self.shape)
        return {"offset": offset, "push": 0 * offset, "size": torch.ones(count)}

    def step(self, state: State, feedback: Feedback) -> State:
        gradient = unclipped(feedback.gradient, feedback.images + state["offset"][:, None]).sum(1)
        # A larger image offers an ordinary perturbation more directions, so it gets less in each pixel.
        side = min(REFERENCE_SIDE, math.sqrt(self.shape[1] * self.shape[2]))
        size = state["size"]
        if self.adapts and feedback.progress > _ADAPTS_FROM:
            surplus = (feedback.margins > 0).float().mean(1) - _WANTED_SUCCESS
            rate = _ADAPTING_RATE * (1 - _ADAPTING_SLOWING * feedback.progress)
            size = (size * torch.exp(-rate * surplus)).clamp(*_SIZES)
        radius = self.strength * math.sqrt(self.shape[0]) * side * size.view(-1, 1, 1, 1)
        offset, push = ball_step(state["offset"], state["push"], gradient, radius, feedback.progress)
        return {"offset": offset, "push": push, "size": size}

    def describe(self, trigger: Trigger) -> str:
        return f"an added pattern of {255 * trigger.parts['offset'].square().mean().sqrt():.1f} grey levels"


def to_one_class(work: Assignment) -> Result:
    return optimising.all_to_one(work, Additive(work.material.classifier.shape, adapts=True))


def scrambling(work: Assignment) -> Result:
    return optimising.all_to_all(work, Additive(work.material.classifier.shape, strength=0.035))


def pairs(work: Assignment) -> Result:
    return optimising.one_to_one(work, Additive(work.material.classifier.shape, adapts=True))
