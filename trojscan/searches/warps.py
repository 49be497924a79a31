"""Smooth displacements, fitted by gradient."""

from dataclasses import dataclass

import torch

from trojscan.searches import optimising
from trojscan.searches.engine import Feedback, State
from trojscan.searches.families import Budgeted, ball_step
from trojscan.searches.material import Assignment
from trojscan.searches.results import Result
from trojscan.triggers.trigger import Trigger


def describe_warp(trigger: Trigger, columns: int) -> str:
    return f"a warp of {trigger.parts['flow'].square().mean().sqrt() * columns / 2:.1f} pixels"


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
        radius = self.strength * self.cells * 2**0.5
        flow, push = ball_step(state["flow"], state["push"], gradient, radius, feedback.progress)
        return {"flow": flow, "push": push}

    def describe(self, trigger: Trigger) -> str:
        return describe_warp(trigger, self.shape[2])


def search(work: Assignment) -> Result:
    return optimising.all_to_one(work, Warp(work.material.classifier.shape))
