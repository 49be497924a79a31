"""Pixels in [0, 1] as a program's input."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trojscan.base.errors import Cause, UnscannableError
from trojscan.network.program import Program
from trojscan.zoo.entry import Preprocessing, Shape

_USUAL_SCALINGS: dict[str, dict[str, Any]] = {
    "no mean, std or pixel_range": {},
    "pixel_range 255": {"pixel_range": 255.0},
    "mean 0.5 and std 0.5": {"mean": (0.5,), "std": (0.5,)},
    "mean 0.1307 and std 0.3081": {"mean": (0.1307,), "std": (0.3081,)},
    "mean 0.485 0.456 0.406 and std 0.229 0.224 0.225": {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)},
}


def usual_alternatives(stated: Preprocessing, channels: int) -> dict[str, Preprocessing]:
    """What people mean when they state the wrong preprocessing, by the words that would put it right."""
    plain = replace(stated, pixel_range=None, mean=None, std=None)
    options = {
        fix: replace(plain, **change)
        for fix, change in _USUAL_SCALINGS.items()
        if len(change.get("mean", ())) <= channels
    }
    if channels == 3:
        other_order = "rgb" if stated.channel_order == "bgr" else "bgr"
        options[f"channel_order {other_order}"] = replace(stated, channel_order=other_order)
    return options


class Feed:
    """`group` is the module's batch size if that is fixed, and otherwise 1."""

    def __init__(self, steps: Preprocessing, shape: Shape, group: int, device: torch.device) -> None:
        self.steps, self.group = steps, group
        for name, values in (("mean", steps.mean), ("std", steps.std)):
            if values and len(values) not in (1, shape[0]):
                raise UnscannableError(
                    Cause.INPUT,
                    f"`{name}` has {len(values)} values for {shape[0]} input channel(s); give one, or one each.",
                )
        mean = torch.tensor(steps.mean or (0.0,), device=device).view(-1, 1, 1)
        std = torch.tensor(steps.std or (1.0,), device=device).view(-1, 1, 1)
        self._offset, self._scale = -mean / std, (steps.pixel_range or 1.0) / std

    def normalise(self, images: Tensor) -> Tensor:
        steps = self.steps
        if steps.min_max:
            images = images - images.amin((1, 2, 3), keepdim=True)
            images = images / images.amax((1, 2, 3), keepdim=True).clamp_min(1e-6)
        if steps.channel_order == "bgr":
            images = images.flip(1)
        if steps.pixel_range or steps.mean or steps.std:
            images = torch.addcmul(self._offset, images, self._scale)
        return images

    def run(self, program: Program, images: Tensor, *given: Tensor) -> tuple[list[Any], int]:
        """The program's results and their number of images, which a fixed batch size may have raised."""
        inputs = self.normalise(images).to(program.dtype, memory_format=torch.channels_last)
        if missing := -len(images) % self.group:
            inputs = torch.cat([inputs, inputs.new_zeros(missing, *inputs.shape[1:])])
        return program(inputs, len(inputs) // self.group, *given), len(inputs)
