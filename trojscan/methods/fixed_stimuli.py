"""Stimuli that every model of one input size sees alike, so that labelled models can teach which ones matter."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from trojscan.searches.patches import Patches
from trojscan.zoo.entry import Shape

GREY_LEVELS = 4
_SIDE = 14


@dataclass(frozen=True)
class FixedStimuli:
    """Each is shown at every grey level. They come in batches, since all of them would fill the memory."""

    names: list[str]  # with the input size, so that nothing learned at one size is applied at another
    backgrounds: Tensor  # (grey levels, *shape): the images without a stimulus
    batches: Callable[[], Iterator[Tensor]]  # each is (stimuli, grey levels, *shape)


def square_grid(shape: Shape, side: int = _SIDE) -> FixedStimuli:
    """As in the program of Zheng et al.: a small grey square at each position of a blank image."""
    _, rows, columns = shape
    size, side = max(2, min(rows, columns) // 16), max(1, min(side, min(rows, columns) // 2))
    levels = torch.linspace(1 / GREY_LEVELS, 1, GREY_LEVELS).view(-1, 1, 1, 1)

    def batches() -> Iterator[Tensor]:
        for top in torch.linspace(0, rows - size, side).long():
            images = torch.zeros(side, GREY_LEVELS, *shape)
            for across, left in enumerate(torch.linspace(0, columns - size, side).long()):
                images[across, :, :, top : top + size, left : left + size] = levels
            yield images

    names = [f"{down}_{across}_of_{rows}x{columns}" for down, across in itertools.product(range(side), repeat=2)]
    return FixedStimuli(names, torch.zeros(GREY_LEVELS, *shape), batches)


def patch_bank(shape: Shape) -> FixedStimuli:
    """The screen's patches on plain backgrounds. A network that pools over positions knows a trigger by its pattern."""
    family, backgrounds = Patches(shape), torch.linspace(0, 1, GREY_LEVELS).view(-1, 1, 1, 1).repeat(1, *shape)
    genes = torch.rand(_SIDE**2, family.GENES, generator=torch.Generator().manual_seed(0))

    def batches() -> Iterator[Tensor]:
        return (family.stamp(some, backgrounds.repeat(len(some), 1, 1, 1, 1)) for some in genes.split(_SIDE))

    return FixedStimuli(
        [f"patch_{index}_of_{shape[1]}x{shape[2]}" for index in range(len(genes))], backgrounds, batches
    )
