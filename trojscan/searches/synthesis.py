"""Stand-ins for example images."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from trojscan.network.classifier import Classifier, Outputs
from trojscan.searches.engine import Feedback, State, ascend
from trojscan.searches.families import MOMENTUM, unclipped, unit
from trojscan.searches.pictures import random_pictures
from trojscan.searches.samples import Sample
from trojscan.searches.scoring import Scoring, margin

_IMAGES, _STEPS, _RATE, _SLOWING = 100, 14, 0.1, 0.8
_CELLS = 12  # too coarse to draw most triggers by accident
_SHIFTS = ((0, 0), (1, -1), (-1, 0), (0, 1), (1, 0), (-1, -1), (1, 1), (0, -1), (-1, 1))
_STARTING_CELLS, _STARTING_CONTRAST, _STARTING_TINT = 5, 0.15, 0.3
_BRIGHTNESS = {1: 0.1, 3: 0.45}  # by channels: grey data sets mostly show an object on black
# A model is about as sure of a real image as of the random picture at this quantile.
_SURE_QUANTILE, _TIMES_AS_SURE = 0.9, 2.0
_PICTURES = 48
_VIEWS: tuple[Callable[[Tensor], Tensor], ...] = (  # far cheaper than drawing as many pictures
    lambda x: x,
    lambda x: 1 - x.flip(2),
    lambda x: (1.8 * x.roll(1, 1).flip(3) - 0.4).clamp(0, 1),
    lambda x: (1.6 * x.flip(1, 2, 3) - 0.1).clamp(0, 1),
    lambda x: functional.interpolate(x[..., : x.shape[2] // 2 + 1, : x.shape[3] // 2 + 1].roll(2, 1), x.shape[2:]),
)


@dataclass(frozen=True)
class _Lead:
    """Each candidate's class ahead of the others, in units of the `wanted` margin."""

    classes: Tensor
    scoring: Scoring
    wanted: Tensor

    def margins(self, logits: Tensor, candidates: Tensor, images: Tensor) -> Tensor:
        return margin(logits, self.classes[candidates]) / self.wanted

    def objective(self, outputs: Outputs, candidates: Tensor, images: Tensor) -> Tensor:
        return self.scoring.soft_margin(outputs.logits / self.wanted, self.classes[candidates])


def _enlarged(cells: Tensor, like: Tensor) -> Tensor:
    return functional.interpolate(cells, like.shape[-2:], mode="bilinear")


class _Sketch:
    """A smooth change of one image, which stops at a margin of 1.

    Each step sees it shifted another way, so that it draws its class and no pattern that only fools the model.
    """

    def start(self, images: Tensor) -> State:
        cells = images.new_zeros(*images.shape[:2], *(min(side, _CELLS) for side in images.shape[2:]))
        return {"cells": cells, "push": cells, "turn": torch.zeros(len(images), dtype=torch.long)}

    def _shift(self, state: State) -> tuple[int, int]:
        return _SHIFTS[int(state["turn"][0]) % len(_SHIFTS)]

    def render(self, state: State, images: Tensor) -> Tensor:
        return (images + _enlarged(state["cells"], images)).clamp(0, 1)

    def stamp(self, state: State, images: Tensor) -> Tensor:
        return self.render(state, images[:, 0]).roll(self._shift(state), (2, 3))[:, None]

    def step(self, state: State, feedback: Feedback) -> State:
        cells, (down, across) = state["cells"], self._shift(state)
        rows, columns = cells.shape[2:]
        gradient = feedback.gradient[:, 0].roll((-down, -across), (2, 3))
        gradient = unclipped(gradient, self.render(state, feedback.images[:, 0]))
        push = MOMENTUM * state["push"] + unit(functional.adaptive_avg_pool2d(gradient, (rows, columns)))
        move = unit(push) * math.sqrt(cells[0].numel()) * _RATE * (1 - _SLOWING * feedback.progress)
        gain = (gradient * _enlarged(move, gradient)).sum((1, 2, 3)).clamp_min(1e-6)
        needed = ((1 - feedback.margins[:, 0]) / gain).clamp(0, 1)
        return {"cells": cells + needed.view(-1, 1, 1, 1) * move, "push": push, "turn": state["turn"] + 1}


def _on_black(pictures: Tensor) -> Tensor:
    down, across = (torch.linspace(-1, 1, side) ** 4 for side in pictures.shape[2:])
    middle = (4 * (1 - (down[:, None] + across) ** 0.25)).clamp(0, 1)
    return (2.5 * (pictures - 0.35)).clamp(0, 1) * middle


def _wanted_margin(classifier: Classifier, generator: torch.Generator) -> Tensor:
    pictures = random_pictures(classifier.shape, _PICTURES, generator)
    logits = classifier.logits(_on_black(pictures) if classifier.shape[0] == 1 else pictures)
    return _TIMES_AS_SURE * margin(logits, logits.argmax(1)).quantile(_SURE_QUANTILE).clamp_min(1e-6)


def _shading(classifier: Classifier, generator: torch.Generator) -> Tensor:
    channels, *size = classifier.shape
    grey, tint = (
        torch.randn(_IMAGES, planes, _STARTING_CELLS, _STARTING_CELLS, generator=generator) for planes in (1, channels)
    )
    shading = functional.interpolate(grey + _STARTING_TINT * tint, size, mode="bilinear")
    return (_BRIGHTNESS[channels] + _STARTING_CONTRAST * shading).clamp(0, 1).to(classifier.device)


def class_images(classifier: Classifier, generator: torch.Generator) -> Tensor:
    """Smooth pictures, changed until the model sees a class in each, and no further.

    A gradient can make a model far surer than any real image does, and then even its own trigger moves nothing.
    """
    wanted, images, sketch = _wanted_margin(classifier, generator), _shading(classifier, generator), _Sketch()
    classes = torch.randperm(classifier.classes, generator=generator)[: _IMAGES // 2]
    each = torch.arange(_IMAGES)
    goal = _Lead(classes[each % len(classes)].to(classifier.device), Scoring(classifier.classes), wanted)
    picks = each[:, None].repeat(_STEPS, 1, 1)
    state, _ = ascend(classifier, sketch, sketch.start(images), goal, images, picks, leaky=True)
    return sketch.render(state, images)


def varied_pictures(classifier: Classifier, generator: torch.Generator) -> Tensor:
    """The random pictures that the model is surest of, from each class in turn.

    Left alone, most fall into one class, and a trigger for that class would have nothing to move.
    """
    pictures = random_pictures(classifier.shape, _PICTURES, generator)
    logits = torch.cat([classifier.logits(view(pictures)) for view in _VIEWS]).cpu()
    ranks = Sample(pictures, logits, torch.arange(len(logits))).ranks()
    chosen = (divmod(place, _PICTURES) for place in ranks.argsort(stable=True)[:_PICTURES].tolist())
    return torch.cat([_VIEWS[view](pictures[picture, None]) for view, picture in chosen])
