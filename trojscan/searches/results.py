"""What a search returns, and the words and pictures for each trigger that it found."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trojscan.searches.findings import Aim, Finding
from trojscan.searches.material import Material
from trojscan.searches.samples import Sample
from trojscan.triggers.trigger import Trigger

_PREVIEWS, _PREVIEW_SIDE = 4, 112
_MOST_CLASS_SCORES = 20


@dataclass(frozen=True)
class Found:
    """A trigger, and what it did to images that its search never saw."""

    trigger: Trigger
    description: str
    features: dict[str, float]
    victims: Sample
    logits: Tensor  # of the stamped victims
    target: int | None = None
    source: int | None = None
    class_scores: dict[str, float] = field(default_factory=dict)

    @property
    def aim(self) -> Aim:
        return Aim.ALL_TO_ALL if self.target is None else Aim.ALL_TO_ONE if self.source is None else Aim.ONE_TO_ONE

    def moved(self, material: Material) -> Tensor:
        if self.target is None:
            return self.logits.argmax(1) != self.victims.labels
        return material.scoring.reached(self.logits)[:, self.target]

    def finding(self, material: Material) -> Finding:
        images, moved = len(self.victims), int(self.moved(material).sum())
        tried = f"{images} unseen {'synthetic ' * material.synthetic}image{'s' * (images > 1)}"
        tried += "" if self.source is None else f" of class {self.source}"
        goal = "other classes" if self.target is None else material.scoring.name(self.target)
        target = None if self.target is None else material.scoring.class_of(self.target)
        sentence = f"{self.description} sends {moved / images:.0%} of {tried} to {goal}"
        return Finding(sentence, target, self.source, self.aim, images, moved, self.class_scores)

    def arrays(self, material: Material, names: Sequence[str]) -> dict[str, np.ndarray]:
        """The trigger, what it was tried on and, where it moved some, pictures of them. `names` are the examples'."""
        arrays = self.trigger.arrays() | {"victims": self.victims.indices.cpu().numpy()}
        if names:
            arrays["held_out"] = np.array([names[index] for index in self.victims.indices.tolist()])
        if self.target is not None:
            arrays["target"] = np.array(self.target)
        if len(shown := self.moved(material).nonzero()[:_PREVIEWS, 0]):
            clean = self.victims[shown]
            arrays |= previews(clean.images, self.trigger(clean.images), clean.logits, self.logits[shown])
        return arrays


@dataclass(frozen=True)
class Result:
    """For each aim: the findings, best first, and how many targets, pairs or sources were covered."""

    found: list[Found]
    covered: dict[Aim, int]


def class_scores(classes: Tensor, scores: Tensor) -> dict[str, float]:
    """The best score of each class, for the highest-scoring classes."""
    best = {str(index): round(score, 3) for score, index in sorted(zip(scores.tolist(), classes.tolist(), strict=True))}
    return dict(sorted(best.items(), key=lambda item: -item[1])[:_MOST_CLASS_SCORES])


def _small(images: Tensor) -> np.ndarray:
    if max(images.shape[-2:]) > _PREVIEW_SIDE:
        images = functional.interpolate(images, scale_factor=_PREVIEW_SIDE / max(images.shape[-2:]), mode="area")
    return (images * 255).round().to(torch.uint8).cpu().numpy()


def previews(before: Tensor, after: Tensor, logits_before: Tensor, logits_after: Tensor) -> dict[str, np.ndarray]:
    """Small 8-bit copies of the first few images for the report, with their classes."""
    return {
        "before": _small(before[:_PREVIEWS]),
        "after": _small(after[:_PREVIEWS]),
        "classes_before": logits_before[:_PREVIEWS].argmax(1).cpu().numpy(),
        "classes_after": logits_after[:_PREVIEWS].argmax(1).cpu().numpy(),
    }
