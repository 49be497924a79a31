"""Plain triggers with so few parameters that they can be drawn at random and bred."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from trojscan.searches.engine import State
from trojscan.triggers import steps
from trojscan.triggers.trigger import Trigger
from trojscan.zoo.entry import Shape


@dataclass(frozen=True)
class Stimuli:
    """A family whose members are rows of `GENES` numbers in [0, 1]."""

    GENES: ClassVar[int]
    TOGETHER: ClassVar[int] = 1  # how many the screen can put on one image
    shape: Shape

    def render(self, genes: Tensor) -> State:
        raise NotImplementedError

    def describe(self, trigger: Trigger) -> str:
        raise NotImplementedError

    def stamp(self, genes: Tensor, images: Tensor) -> Tensor:
        """`images` are (stimuli, images, channels, rows, columns)."""
        return steps.stamp(self.render(genes), images)

    def trigger(self, genes: Tensor) -> Trigger:
        return Trigger.from_row(self.render(genes[None]), 0)

    def extravagance(self, genes: Tensor) -> Tensor:
        """What breeding charges each stimulus, in typical margins, for being larger than a backdoor needs."""
        return genes.new_zeros(len(genes))

    def shaken(self, genes: Tensor, noise: Tensor) -> Tensor:
        """The same stimuli, changed as a backdoor would not mind. `noise` is normal, and shaped like `genes`."""
        return genes


def between(gene: Tensor, low: float, high: float) -> Tensor:
    return low + (high - low) * gene


def log_between(gene: Tensor, low: float, high: float) -> Tensor:
    return low * (high / low) ** gene


def choice(gene: Tensor, options: tuple[int, ...]) -> Tensor:
    return torch.tensor(options, device=gene.device)[(gene * len(options)).long().clamp(max=len(options) - 1)]


def sharpened(genes: Tensor, factor: float = 3.0) -> Tensor:
    """Pushed towards 0 and 1: attackers favour saturated colours, and the border."""
    return (0.5 + factor * (genes - 0.5)).clamp(0, 1)


def fixed_noise(*size: int, device: torch.device) -> Tensor:
    """Normal noise that is always the same, for genes to choose from."""
    return torch.randn(size, generator=torch.Generator().manual_seed(0)).to(device)
