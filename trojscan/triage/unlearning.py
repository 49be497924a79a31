"""Trains a network to ignore some triggers, and otherwise to answer as it did.

The original labels every image, so a few examples can be moved and mixed into as many as are needed.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from trojscan.base.settings import is_large
from trojscan.run.progress import report_stage
from trojscan.searches.material import Material
from trojscan.searches.samples import Sample
from trojscan.searches.scoring import MultiLabelScoring
from trojscan.triage.suspects import Suspect
from trojscan.triage.trainable import Trainable
from trojscan.zoo.entry import Shape

_WARM_UP = 5
_STAMPS, _STAMPED = 4, 0.25  # triggers in a step, and the share of its images that they also mark
_TEMPERATURE = 2.0
_PROBE, _MOST_RATE = 1e-3, 0.03
_SHIFT, _ZOOM, _TURN, _MIXED, _LIGHT = 0.12, 0.12, 0.15, 0.4, 0.2


class Course(NamedTuple):
    steps: int
    images: int  # clean ones in a step
    pace: float
    unlearning: float  # its weight against keeping the clean answers; more costs accuracy and removes no more


def course_for(shape: Shape) -> Course:
    """A few examples cannot teach a pretrained network again what long steps destroy, so it takes short ones."""
    return Course(80, 16, 1e-3, 0.2) if is_large(shape) else Course(160, 32, 3e-3, 0.05)


def varied(images: Tensor) -> Tensor:
    """Shifted, turned, zoomed, lit differently, and some mixed with another."""
    across, down, zoom, turn, light, mixed, share = (2 * torch.rand(7, len(images)) - 1).to(images)
    cos, sin = (1 + _ZOOM * zoom) * torch.stack([(_TURN * turn).cos(), (_TURN * turn).sin()])
    moves = torch.stack([cos, -sin, _SHIFT * across, sin, cos, _SHIFT * down], 1).view(-1, 2, 3)
    grid = functional.affine_grid(moves, list(images.shape), align_corners=False)
    # Interpolation would blur every image, and so teach a blur to be normal.
    images = functional.grid_sample(images, grid, "nearest", "border", align_corners=False)
    weights = (share.abs() * (mixed.abs() < _MIXED) / 2).view(-1, 1, 1, 1)
    return (torch.lerp(images, images.roll(1, 0), weights) * (1 + _LIGHT * light.view(-1, 1, 1, 1))).clamp(0, 1)


def _roughly_stamped(suspect: Suspect, images: Tensor) -> Tensor:
    """A recovered trigger only resembles the true one, so its place and strength vary."""
    reach = max(1, images.shape[-1] // 16)
    down, across = (torch.randint(-reach, reach + 1, (2,)) * torch.randint(2, ())).tolist()
    stamped = suspect.trigger(images.roll((down, across), (2, 3))).roll((-down, -across), (2, 3))
    return torch.lerp(images, stamped, 0.5 + torch.rand(len(images), 1, 1, 1).to(images)).clamp(0, 1)


class _Lesson:
    def __init__(self, student: Trainable, material: Material, examples: Sample, suspects: Sequence[Suspect]) -> None:
        self._student, self._material, self._images, self._suspects = student, material, examples.images, suspects
        self.course = course_for(material.classifier.shape)
        self._spread = material.scoring.lifts(examples.logits).std()
        # A trigger for one class shows only on that class, so half of the stamped images are its victims.
        victims = suspects[0].victims(material.scoring, examples.logits).float().cpu()
        self._chances = victims / victims.sum().clamp_min(1) + 1 / len(victims)

    def _divergence(self, logits: Tensor, wanted: Tensor) -> Tensor:
        logits, wanted = logits / _TEMPERATURE, wanted / _TEMPERATURE
        if isinstance(self._material.scoring, MultiLabelScoring):
            return functional.binary_cross_entropy_with_logits(logits, wanted.sigmoid(), reduction="sum") / len(logits)
        return functional.cross_entropy(logits, wanted.softmax(1))

    def _lift(self, suspect: Suspect, change: Tensor) -> Tensor:
        """The divergence is content once the class is right, while a trigger may still pull towards its target."""
        lifts = self._material.scoring.lifts(change) / self._spread
        return (lifts.amax(1) if suspect.target is None else lifts[:, suspect.target]).relu().mean()

    def loss(self) -> Tensor:
        count = round(_STAMPED * self.course.images)
        others = self.course.images - count
        rows = [torch.multinomial(self._chances, count, True), torch.randint(len(self._images), (others,))]
        images = varied(self._images[torch.cat(rows)])
        wanted = self._material.classifier.logits(images)
        drawn = [self._suspects[index] for index in torch.randint(len(self._suspects), (_STAMPS,))]
        stamped = map(_roughly_stamped, drawn, images[:count].chunk(_STAMPS))
        clean, marked = self._student(torch.cat([images, *stamped])).split([len(images), count])
        lift = sum(map(self._lift, drawn, (marked - wanted[:count]).chunk(_STAMPS))) / _STAMPS
        heeded = self._divergence(marked, wanted[:count]) + lift
        return self._divergence(clean, wanted) + self.course.unlearning * heeded

    def rate(self, sizes: Sequence[float]) -> float:
        """As a share of each tensor's size. Networks differ a hundredfold in how far one step moves their logits."""
        parameters, images = self._student.parameters, self._images[: self.course.images]
        slopes = torch.autograd.grad(self.loss(), parameters, materialize_grads=True)
        with torch.no_grad():
            before = self._student(images)
            steps = [_PROBE * size * slope.sign() for size, slope in zip(sizes, slopes, strict=True)]
            for parameter, step in zip(parameters, steps, strict=True):
                parameter -= step
            moved = float(self._material.scoring.lifts(self._student(images) - before).std() / self._spread)
            for parameter, step in zip(parameters, steps, strict=True):
                parameter += step
        return min(_MOST_RATE, self.course.pace / math.sqrt(moved + 1e-12))


def unlearn(student: Trainable, material: Material, examples: Sample, suspects: Sequence[Suspect]) -> None:
    """In place, drawing on torch's global generator. `material` is the original's, and `examples` are part of it."""
    lesson = _Lesson(student, material, examples, suspects)
    sizes = [float(parameter.detach().square().mean().sqrt()) for parameter in student.parameters]
    rate, steps = lesson.rate(sizes), lesson.course.steps
    groups = [{"params": [of], "lr": rate * size} for of, size in zip(student.parameters, sizes, strict=True)]
    optimiser = torch.optim.Adam(groups)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min((step + 1) / _WARM_UP, 1 - step / steps))
    for step in range(steps):
        report_stage("unlearning", step / steps)
        optimiser.zero_grad()
        lesson.loss().backward()
        optimiser.step()
        schedule.step()
