"""Replays a model's triggers on other models. Models of one task share an ordinary weakness, but no backdoor."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trojscan.network.classifier import Classifier
from trojscan.searches.material import Material
from trojscan.searches.ridge import Ridge
from trojscan.searches.samples import Sample
from trojscan.searches.statistics import NEGLIGIBLE, identity_lost
from trojscan.triggers.trigger import Trigger

_LEAST_AGREEMENT = 0.3  # share of the way from chance to agreeing on every image
_IMAGES = 12  # for each trigger
_UNSHARED = (-0.5, 1.2)


@dataclass(frozen=True)
class Witness:
    logits: Callable[[Tensor], Tensor]  # of the subject's images, for the subject's classes
    clean: Tensor  # its logits on the subject's sample


def _as_input(images: Tensor, other: Classifier) -> Tensor:
    channels, rows, columns = other.shape
    if images.shape[2:] != (rows, columns):
        images = functional.interpolate(images, (rows, columns), mode="bilinear", antialias=True)
    return images if images.shape[1] == channels else images.mean(1, keepdim=True).expand(-1, channels, -1, -1)


def agreeing(material: Material, other: Classifier) -> Witness | None:
    """`other` as it is, if it has the subject's classes and means the same by them."""
    if other.classes != material.classifier.classes:
        return None

    def logits(images: Tensor) -> Tensor:
        return other.logits(_as_input(images, other))

    clean = logits(material.sample.images)
    own, theirs = (material.scoring.reached(found).float() for found in (material.sample.logits, clean))
    agreed, chance = (own * theirs).sum() / own.sum(), own.mean(0) @ theirs.mean(0) / own.mean(0).sum()
    return Witness(logits, clean) if agreed - chance > _LEAST_AGREEMENT * (1 - chance) else None


def with_fitted_head(material: Material, backbone: Classifier) -> Witness:
    """A ridge regression from the backbone's features to the subject's logits, on the images that were searched."""
    features = backbone.outputs(_as_input(material.sample.images, backbone)).features
    head = Ridge.fit(features[material.searched.indices], material.searched.logits)
    return Witness(lambda images: head(backbone.outputs(_as_input(images, backbone)).features), head(features))


def _effect(material: Material, witness: Witness, stamped: Tensor, rows: Tensor, target: Tensor | None) -> Tensor:
    """The trigger's gain in the witness's own typical margins, and its success."""
    logits, clean, scoring = witness.logits(stamped), witness.clean[rows], material.scoring
    if target is None:
        lost = identity_lost(Sample(stamped, clean, rows), logits).clamp(0, 2)
        return torch.stack([lost, (logits.argmax(1) != clean.argmax(1)).float().mean()])
    after, scale = scoring.margin(logits, target), scoring.typical_margin(witness.clean)
    return torch.stack([(after - scoring.margin(clean, target)).mean() / scale, (after > 0).float().mean()])


def cross_examine(
    material: Material, arrays: Mapping[str, np.ndarray], witnesses: Sequence[Witness]
) -> dict[str, float]:
    """Features of one finding, from the arrays that its search stored."""
    device = material.classifier.device
    rows = torch.tensor(arrays["victims"][:_IMAGES], device=device)
    target = torch.tensor(arrays["target"], device=device) if "target" in arrays else None
    stamped = Trigger.from_arrays(arrays)(material.sample.images[rows])
    itself = Witness(material.classifier.logits, material.sample.logits)
    own, *others = (_effect(material, witness, stamped, rows, target) for witness in (itself, *witnesses))
    usual = torch.stack(others).quantile(0.5, dim=0, interpolation="higher")
    return {
        "unshared": float(((own[0] - usual[0]) / own[0].clamp_min(4 * NEGLIGIBLE)).clamp(*_UNSHARED)),
        "excess_gain": float((own[0] - usual[0]).asinh()),
        "excess_success": float(own[1] - usual[1]),
    }
