"""Which classes and class pairs to search first, where the budget cannot reach them all."""

import torch
from torch import Tensor
from torch.nn import functional

from trojscan.network.classifier import Classifier
from trojscan.searches.samples import Sample
from trojscan.searches.search import standardised


def ranked_targets(classifier: Classifier, sample: Sample, probes: int, generator: torch.Generator) -> Tensor:
    """A target's row in the last layer tends to stand out, and random stamps tend to raise its logit."""
    chosen = sample[torch.arange(probes) % len(sample)]
    channels, rows, columns = classifier.shape
    mask = functional.interpolate((torch.rand(probes, 1, 8, 8, generator=generator) < 0.25).float(), (rows, columns))
    pattern = functional.interpolate(torch.rand(probes, channels, 32, 32, generator=generator).round(), (rows, columns))
    stamped = torch.lerp(chosen.images, pattern.to(classifier.device), mask.to(classifier.device))
    score = standardised((classifier.logits(stamped, rough=True) - chosen.logits).mean(0))
    if classifier.head:
        score = score + standardised(classifier.head.weight.flatten(1).mean(1))
    return score.argsort(descending=True, stable=True)


def ranked_pairs(classifier: Classifier, sample: Sample, sources: Tensor) -> tuple[Tensor, Tensor]:
    """Poisoning teaches a model that its source class resembles its target, so the closest pairs come first."""
    logits = sample.logits - sample.logits.mean(0)
    closeness = standardised(functional.normalize((sample.labels == sources[:, None]).float(), p=1) @ logits)
    if classifier.head:
        rows = classifier.head.weight.flatten(1)
        rows = functional.normalize(rows - rows.mean(0))
        closeness = closeness + 2 * standardised(rows[sources] @ rows.T)
    order = closeness.flatten().argsort(descending=True, stable=True)
    sources, targets = sources[order // classifier.classes], order % classifier.classes
    return sources[sources != targets], targets[sources != targets]
