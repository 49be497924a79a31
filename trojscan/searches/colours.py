"""Any smooth change of colours, fitted by gradient."""

from dataclasses import dataclass

import torch

from trojscan.searches import optimising
from trojscan.searches.engine import Feedback, State
from trojscan.searches.families import Budgeted, ball_step, unclipped
from trojscan.searches.material import Assignment
from trojscan.searches.results import Result
from trojscan.triggers.steps import colour_terms
from trojscan.triggers.trigger import Trigger


@dataclass(frozen=True)
class Colour(Budgeted):
    strength: float = 0.4
    starting_spread: float = 0.03

    def start(self, count: int, generator: torch.Generator) -> State:
        colour = torch.randn(count, self.shape[0], 2 * self.shape[0] + 1, generator=generator) * self.starting_spread
        return {"colour": colour, "push": 0 * colour}

    def step(self, state: State, feedback: Feedback) -> State:
        free = unclipped(feedback.gradient, self.stamp(state, feedback.images))
        gradient = torch.einsum("knohw,knthw->kot", free, colour_terms(feedback.images))
        radius = self.strength * self.shape[0] ** 0.5
        colour, push = ball_step(state["colour"], state["push"], gradient, radius, feedback.progress)
        return {"colour": colour, "push": push}

    def describe(self, trigger: Trigger) -> str:
        return "a colour filter"


def search(work: Assignment) -> Result:
    return optimising.all_to_one(work, Colour(work.material.classifier.shape))
