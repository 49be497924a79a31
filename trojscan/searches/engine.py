"""The one gradient loop: many candidate triggers in each pass, whatever their family and goal."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from trojscan.base.hardware import upload
from trojscan.network.classifier import Classifier, Outputs

State = dict[str, Tensor]  # every tensor has one row for each candidate
# Pixels of the stamped images that exist at one time. A GPU idles between launches with fewer.
_CPU_VALUES_AT_ONCE, _GPU_VALUES_AT_ONCE = 4_000_000, 40_000_000


@dataclass(frozen=True)
class Feedback:
    """What one pass says about each candidate. Tensors start with (candidates, images)."""

    images: Tensor
    gradient: Tensor  # of the goal, with respect to the stamped images
    features: Tensor
    margins: Tensor  # above zero where the goal is met
    progress: float  # from 0 to 1 over the whole search


class Family(Protocol):
    """A kind of trigger, and how a gradient improves it."""

    def stamp(self, state: State, images: Tensor) -> Tensor: ...

    def step(self, state: State, feedback: Feedback) -> State: ...


class Goal(Protocol):
    """Both methods take one row for each stamped image, with the indices of its candidate and its pool image."""

    def objective(self, outputs: Outputs, candidates: Tensor, images: Tensor) -> Tensor: ...

    def margins(self, logits: Tensor, candidates: Tensor, images: Tensor) -> Tensor: ...


def rows_of(state: State, rows: Tensor | slice) -> State:
    return {name: tensor[rows] for name, tensor in state.items()}


def groups_of(candidates: int, images_each: int, classifier: Classifier) -> list[slice]:
    """As many candidates at a time as fit in memory."""
    room = _GPU_VALUES_AT_ONCE if classifier.device.type == "cuda" else _CPU_VALUES_AT_ONCE
    size = max(1, room // (images_each * math.prod(classifier.shape)))
    return [slice(start, start + size) for start in range(0, candidates, size)]


def ascend(
    classifier: Classifier,
    family: Family,
    state: State,
    goal: Goal,
    pool: Tensor,
    picks: Tensor,
    span: tuple[float, float] = (0.0, 1.0),
    leaky: bool = False,
) -> tuple[State, Tensor]:
    """Improve every candidate on the pool images that `picks` (steps, candidates, images) names.

    Returns the new state and the margins that were seen, shaped like `picks`. Nothing here waits for the device.
    """
    steps, count, each = picks.shape
    picks = upload(picks, pool.device)
    owners = torch.arange(count, device=pool.device)[:, None].expand(count, each)
    history = pool.new_empty(picks.shape)
    parts = []
    for group in groups_of(count, each, classifier):
        part, candidates = rows_of(state, group), owners[group].flatten()
        for step in range(steps):
            images, chosen = pool[picks[step, group]], picks[step, group].flatten()
            gradient, outputs = classifier.gradient(
                family.stamp(part, images).flatten(0, 1),
                lambda found, rows, candidates=candidates, chosen=chosen: goal.objective(
                    found, candidates[rows], chosen[rows]
                ),  # type: ignore[misc]
                leaky,
            )
            history[step, group] = goal.margins(outputs.logits, candidates, chosen).view(-1, each)
            progress = span[0] + (span[1] - span[0]) * step / steps
            features = outputs.features.unflatten(0, (-1, each))
            part = family.step(
                part, Feedback(images, gradient.view(images.shape), features, history[step, group], progress)
            )
        parts.append(part)
    return {name: torch.cat([part[name] for part in parts]) for name in state}, history


def stamped_outputs(classifier: Classifier, family: Family, state: State, images: Tensor) -> Outputs:
    """Exact outputs, (candidates, images, ...), for `images` of that shape or shared by all candidates."""
    count = len(next(iter(state.values())))
    images = images.expand(count, *images.shape[-4:])
    parts = [
        classifier.outputs(family.stamp(rows_of(state, group), images[group]).flatten(0, 1))
        for group in groups_of(count, images.shape[1], classifier)
    ]
    return Outputs(*(torch.cat(values).unflatten(0, (count, -1)) for values in zip(*parts, strict=True)))


def draw_picks(eligible: Tensor, steps: int, each: int, generator: torch.Generator) -> Tensor:
    """Random images for each candidate, among those that its row of `eligible` (candidates, pool) allows."""
    drawn = torch.multinomial(eligible.cpu().float() + 1e-12, steps * each, replacement=True, generator=generator)
    return drawn.view(-1, steps, each).transpose(0, 1)
