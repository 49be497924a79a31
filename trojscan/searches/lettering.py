"""A word in one strong colour, as a watermark is."""

import random
import string
from functools import cache

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from trojscan.searches import probing
from trojscan.searches.engine import State
from trojscan.searches.material import Assignment
from trojscan.searches.results import Result
from trojscan.searches.stimuli import Stimuli, between, choice, sharpened
from trojscan.triggers.trigger import Trigger
from trojscan.zoo.entry import Shape

_WORDS, _LETTERS = 24, 6
_HEIGHTS = (0.09, 0.22)  # of the letters, as shares of the image's
_MOST_SHIFTS = (0.78, 0.3)  # down and across
_OPACITIES = (0.7, 1.0)
_COLOUR_SHARPNESS = 4.0
_SHAKE = 0.06  # of the genes for the place and the word


@cache
def _words(shape: Shape, device: torch.device) -> Tensor:
    """Masks with a word at the top left, from the smallest to the largest."""
    letters, masks = random.Random(0), []
    for height in np.linspace(*_HEIGHTS, _WORDS):
        canvas, word = Image.new("L", shape[:0:-1]), "".join(letters.choices(string.ascii_uppercase, k=_LETTERS))
        ImageDraw.Draw(canvas).text((0, 0), word, 255, ImageFont.load_default(height * shape[1]))
        masks.append(np.asarray(canvas))
    return torch.from_numpy(np.array(masks)).to(device) / 255


class Lettering(Stimuli):
    GENES = 7

    def render(self, genes: Tensor) -> State:
        y, x = (
            (torch.arange(size, device=genes.device) - (gene[:, None] * most * size).long()) % size
            for size, gene, most in zip(self.shape[1:], genes.T, _MOST_SHIFTS, strict=False)
        )
        word = choice(genes[:, 2, None, None], tuple(range(_WORDS)))
        mask = _words(self.shape, genes.device)[word, y[:, :, None], x[:, None]]
        return {
            "mask": (mask * between(genes[:, 3, None, None], *_OPACITIES))[:, None],
            "pattern": sharpened(genes[:, 4 : 4 + self.shape[0], None, None], _COLOUR_SHARPNESS),
        }

    def shaken(self, genes: Tensor, noise: Tensor) -> Tensor:
        return torch.cat([(genes[:, :3] + _SHAKE * noise[:, :3]).clamp(0, 1), genes[:, 3:]], 1)

    def describe(self, trigger: Trigger) -> str:
        return "a word in one colour"


def search(work: Assignment) -> Result:
    return probing.probe(work, Lettering(work.material.classifier.shape), probing.Funnel(screen=0.4, all_to_one=0.5))
