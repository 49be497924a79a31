"""Stand-ins for example images: smooth pictures nudged until the model sees a class in each."""

import torch
from torch import Tensor
from torch.nn import functional

from trojscan.inversion.engine import descend
from trojscan.inversion.families import Canvas
from trojscan.inversion.goals import Reach
from trojscan.models.classifier import Classifier

STEPS = 10
_CELLS = 12  # too coarse to draw most triggers by accident


def synthesise(classifier: Classifier, count: int, generator: torch.Generator) -> Tensor:
    channels, rows, columns = classifier.shape
    side = max(_CELLS, rows // 8)
    canvas = Canvas(classifier.shape, (min(rows, side), min(columns, side)), rate=0.08)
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
        classifier, canvas, state, goal, blank, torch.zeros(STEPS, count, 1, dtype=torch.long), leaky=True
    )
    return canvas.render(state)
