"""Stand-ins for example images."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from trojscan.network.classifier import Classifier
from trojscan.searches.canvas import Canvas
from trojscan.searches.engine import ascend
from trojscan.searches.goals import Reach
from trojscan.searches.pictures import random_pictures
from trojscan.searches.samples import Sample

_IMAGES, _STEPS, _RATE = 100, 10, 0.08
_CELLS = 12  # too coarse to draw most triggers by accident
_STARTING_CELLS, _STARTING_CONTRAST, _STARTING_TINT = 5, 0.15, 0.3
_BRIGHTNESS = {1: 0.1, 3: 0.45}  # by channels: grey data sets mostly show an object on black
_PICTURES = 48
_VIEWS: tuple[Callable[[Tensor], Tensor], ...] = (  # far cheaper than drawing as many pictures
    lambda x: x,
    lambda x: 1 - x.flip(2),
    lambda x: (1.8 * x.roll(1, 1).flip(3) - 0.4).clamp(0, 1),
    lambda x: (1.6 * x.flip(1, 2, 3) - 0.1).clamp(0, 1),
    lambda x: functional.interpolate(x[..., : x.shape[2] // 2 + 1, : x.shape[3] // 2 + 1].roll(2, 1), x.shape[2:]),
)


def class_images(classifier: Classifier, generator: torch.Generator) -> Tensor:
    """Smooth pictures, changed until the model sees a class in each."""
    channels, rows, columns = classifier.shape
    canvas = Canvas(classifier.shape, (min(rows, _CELLS), min(columns, _CELLS)), _RATE)
    grey, tint = (
        torch.randn(_IMAGES, planes, _STARTING_CELLS, _STARTING_CELLS, generator=generator) for planes in (1, channels)
    )
    shading = functional.interpolate(grey + _STARTING_TINT * tint, canvas.cells, mode="bilinear")
    classes = torch.randperm(classifier.classes, generator=generator)[: _IMAGES // 2]
    goal = Reach(classes[torch.arange(_IMAGES) % len(classes)].to(classifier.device))
    state = canvas.start((_BRIGHTNESS[channels] + _STARTING_CONTRAST * shading).clamp(0, 1).to(classifier.device))
    blank = torch.zeros(1, *classifier.shape, device=classifier.device)
    picks = torch.zeros(_STEPS, _IMAGES, 1, dtype=torch.long)
    return canvas.render(ascend(classifier, canvas, state, goal, blank, picks, leaky=True)[0])


def varied_pictures(classifier: Classifier, generator: torch.Generator) -> Tensor:
    """The random pictures that the model is surest of, from each class in turn.

    Left alone, most fall into one class, and a trigger for that class would have nothing to move.
    """
    pictures = random_pictures(classifier.shape, _PICTURES, generator)
    logits = torch.cat([classifier.logits(view(pictures)) for view in _VIEWS]).cpu()
    ranks = Sample(pictures, logits, torch.arange(len(logits))).ranks()
    chosen = (divmod(place, _PICTURES) for place in ranks.argsort(stable=True)[:_PICTURES].tolist())
    return torch.cat([_VIEWS[view](pictures[picture, None]) for view, picture in chosen])
