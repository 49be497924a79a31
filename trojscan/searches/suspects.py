"""Which classes and class pairs to search first, where the budget cannot reach them all."""

import torch
from torch import Tensor
from torch.nn import functional

from trojscan.network.classifier import Classifier
from trojscan.searches.families import REFERENCE_SIDE
from trojscan.searches.material import Material
from trojscan.searches.samples import Sample
from trojscan.searches.scoring import Scoring
from trojscan.searches.statistics import standardised

_STAMP_CELLS, _STAMP_AREA = 8, 0.25
_HEAD_WEIGHT = 2.0  # of the last layer's likeness of two classes, against the logits'


def ranked_targets(
    classifier: Classifier, sample: Sample, probes: int, generator: torch.Generator, scoring: Scoring | None = None
) -> Tensor:
    """A target's row in the last layer tends to stand out, and random stamps tend to raise its logit."""
    scoring = scoring or Scoring(classifier.classes)
    chosen = sample[torch.arange(probes) % len(sample)]
    channels, rows, columns = classifier.shape
    cells = torch.rand(probes, 1, _STAMP_CELLS, _STAMP_CELLS, generator=generator) < _STAMP_AREA
    pixels = torch.rand(probes, channels, REFERENCE_SIDE, REFERENCE_SIDE, generator=generator).round()
    mask, pattern = (functional.interpolate(x.float(), (rows, columns)).to(classifier.device) for x in (cells, pixels))
    change = classifier.logits(torch.lerp(chosen.images, pattern, mask), rough=True) - chosen.logits
    score = standardised(scoring.lifts(change.mean(0)))
    if classifier.head:
        score = score + standardised(scoring.lifts(classifier.head.weight.flatten(1).mean(1)))
    return score.argsort(descending=True, stable=True)


def ranked_pairs(material: Material) -> tuple[Tensor, Tensor]:
    """Poisoning teaches a model that its source class resembles its target, so the closest pairs come first."""
    classifier, sample, sources = material.classifier, material.searched, material.sources
    logits = sample.logits - sample.logits.mean(0)
    closeness = standardised(functional.normalize((sample.labels == sources[:, None]).float(), p=1) @ logits)
    if classifier.head:
        rows = classifier.head.weight.flatten(1)
        rows = functional.normalize(rows - rows.mean(0))
        closeness = closeness + _HEAD_WEIGHT * standardised(rows[sources] @ rows.T)
    order = closeness.flatten().argsort(descending=True, stable=True)
    sources, targets = sources[order // classifier.classes], order % classifier.classes
    return sources[sources != targets], targets[sources != targets]
