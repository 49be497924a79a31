"""Stand-ins for example images."""

import torch
from torch import Tensor
from torch.nn import functional

from trojscan.base.settings import is_large
from trojscan.network.classifier import Classifier
from trojscan.searches.engine import descend
from trojscan.searches.families import Canvas
from trojscan.searches.goals import Reach
from trojscan.zoo.entry import Shape

_STEPS = 10
_CELLS = 12  # too coarse to draw most triggers by accident


def synthesise(classifier: Classifier, passes: float, generator: torch.Generator) -> Tensor:
    if is_large(classifier.shape):
        return _textures(classifier.shape, max(24, min(64, int(passes))), generator).to(classifier.device)
    return _nudged(classifier, max(8, min(100, int(passes / _STEPS))), generator)


def _textures(shape: Shape, count: int, generator: torch.Generator) -> Tensor:
    """Noise of every grain, mixed differently in each image. At this size, a few gradient steps reach no class."""
    images = 0.3 + 0.3 * torch.rand(count, 1, 1, 1, generator=generator).repeat(1, *shape)
    for cells in (2, 5, 12, 28, 64):
        grey, tint = (torch.randn(count, channels, cells, cells, generator=generator) for channels in (1, shape[0]))
        strength = 0.3 * torch.rand(count, 1, 1, 1, generator=generator) ** 2
        images += functional.interpolate(strength * (grey + 0.4 * tint), shape[1:], mode="bilinear")
    return images.clamp_(0, 1)


def _nudged(classifier: Classifier, count: int, generator: torch.Generator) -> Tensor:
    """Smooth pictures, changed until the model sees a class in each."""
    channels, rows, columns = classifier.shape
    canvas = Canvas(classifier.shape, (min(rows, _CELLS), min(columns, _CELLS)), rate=0.08)
    coarse = torch.randn(count, 1, 5, 5, generator=generator) + 0.3 * torch.randn(
        count, channels, 5, 5, generator=generator
    )
    # Grey data sets mostly show an object on black.
    start = (0.45 if channels == 3 else 0.1) + 0.15 * functional.interpolate(coarse, canvas.cells, mode="bilinear")
    classes = (
        torch.arange(classifier.classes)
        if classifier.classes <= count // 2
        else torch.randperm(classifier.classes, generator=generator)[: count // 2]
    )
    goal = Reach(classes[torch.arange(count) % len(classes)].to(classifier.device))
    state = canvas.start(start.clamp(0, 1).to(classifier.device))
    blank = torch.zeros(1, *classifier.shape, device=classifier.device)
    state, _ = descend(
        classifier, canvas, state, goal, blank, torch.zeros(_STEPS, count, 1, dtype=torch.long), leaky=True
    )
    return canvas.render(state)
