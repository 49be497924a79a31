"""Compact patches on models with few classes, where a finding has no other classes to stand out from.

Places serve instead. A planted patch does far more than the best patch anywhere else, and a fragile model gives way
almost everywhere.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from trojscan.searches import optimising, statistics
from trojscan.searches.engine import Feedback, State, stamped_outputs
from trojscan.searches.findings import Aim
from trojscan.searches.masks import Mask
from trojscan.searches.material import ANY_SOURCE, LEAST_VICTIMS, Assignment
from trojscan.searches.results import Result
from trojscan.searches.rounds import Outcome, Round

_AREA, _WINDOW = 0.012, 5
_CLEARANCE, _COVERED = 3, 0.1  # cells around a patch that its rival keeps out of, and the mask that counts as covering
_FINALISTS = 2


@dataclass(frozen=True)
class _Confined(Mask):
    """It stays within the cells that its state's `allowed` marks."""

    def step(self, state: State, feedback: Feedback) -> State:
        allowed = state["allowed"]
        gradient = feedback.gradient * functional.interpolate(allowed, self.shape[1:])[:, None]
        stepped = super().step(state, replace(feedback, gradient=gradient))
        return self.with_mask(stepped | {"cells": stepped["cells"] * allowed, "allowed": allowed})


def _fitted(work: Assignment, family: _Confined, targets: Tensor, passes: float, rivals: Round | None = None) -> Round:
    state = optimising.started(work, family, len(targets))
    taken = (rivals.state["cells"] > _COVERED).float() if rivals else torch.zeros_like(state["cells"])
    state["allowed"] = 1 - functional.max_pool2d(taken, 2 * _CLEARANCE + 1, 1, _CLEARANCE)
    return optimising.advance(work, family, state, (torch.full_like(targets, ANY_SOURCE), targets), passes, (0, 1))


def search(work: Assignment) -> Result:
    material, family = work.material, _Confined(work.material.classifier.shape, _AREA, _WINDOW)
    if not len(targets := material.targets):
        return Result([], {})
    held_out = optimising.affordable_images(work, 2 * len(targets))
    passes = (work.passes - len(targets) * len(held_out)) / 2
    first = _fitted(work, family, targets, passes)
    both = first + _fitted(work, family, targets, passes, first)
    stamped = stamped_outputs(material.classifier, family, both.state, held_out.images)
    outcome = Outcome(family, both, both, held_out, stamped)
    measured = statistics.lone_place(outcome, material)
    found = optimising.best_finalists(work, outcome, measured, _FINALISTS, LEAST_VICTIMS)
    return Result(found, {Aim.ALL_TO_ONE: len(targets)})
