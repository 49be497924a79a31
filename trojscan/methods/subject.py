"""What every method is given, and what it returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from trojscan.base.errors import Cause, UnscannableError
from trojscan.base.hardware import upload
from trojscan.base.settings import Settings, digest
from trojscan.methods.fitness import check_fit
from trojscan.methods.plan import Facts, Images, make_plan
from trojscan.network.classifier import Classifier
from trojscan.searches import synthesis
from trojscan.searches.findings import Finding, PaperDecision
from trojscan.searches.material import Material
from trojscan.searches.samples import Sample
from trojscan.searches.scoring import MultiLabelScoring, Scoring
from trojscan.triggers.trigger import Trigger
from trojscan.zoo.examples import Examples

# A model is unsure of random pictures, so its margins on them are no unit. Trained classifiers' are about this many
# times the spread of their logits there.
_MARGIN_IN_SPREADS = 4.0


@dataclass(frozen=True)
class Evidence:
    """Without features, a method says that it could not measure this model."""

    features: Mapping[str, float]
    finding: Finding | None = None
    arrays: Mapping[str, np.ndarray] = field(default_factory=dict)
    paper: PaperDecision | None = None
    targets: int = 0  # how many it searched for a trigger


@dataclass(frozen=True)
class Brief:
    """One method's allowance."""

    passes: float
    options: dict[str, Any]
    generator: torch.Generator
    trigger: Trigger | None = None  # the one that moved most images, for a method that needs inversion


def seeded(seed: int, name: str) -> torch.Generator:
    """Depends on nothing else, so neither a zoo's order nor the other steps change a result."""
    return torch.Generator().manual_seed(int(digest(seed, name)[:15], 16))


class Subject:
    """A classifier, its plan, and clean images that it has classified: the examples, or else stand-ins."""

    def __init__(
        self, classifier: Classifier, examples: Examples | None, settings: Settings, multi_label: bool = False
    ) -> None:
        self.classifier = classifier
        self.sha256: str | None = None  # only ever used to keep a model from what was learned on it
        count, gradient = len(examples.names) if examples else 0, classifier.has_gradient
        self.facts = Facts(
            classifier.shape, classifier.classes, count, classifier.flops_per_pass, gradient, multi_label
        )
        self.plan = make_plan(self.facts, settings)
        self.synthetic = self.plan.images is not Images.EXAMPLES
        self.names = examples.names if examples and not self.synthetic else []
        self.accuracy = None
        if examples:
            self.sample, features = self._classified(torch.from_numpy(examples.pixels))
            self.accuracy = check_fit(classifier, self.sample, examples, multi_label)
        if self.synthetic:
            self.sample, features = self._classified(self._stand_ins(seeded(settings.seed, "synthesis")))
        if self.plan.images is Images.CLASS_IMAGES:
            check_fit(classifier, self.sample, None, multi_label)
        scoring = (MultiLabelScoring if multi_label else Scoring)(classifier.classes)
        self.material = Material(classifier, self.sample, features, scoring, self._scale(scoring), self.synthetic)

    def _stand_ins(self, generator: torch.Generator) -> torch.Tensor:
        if self.plan.images is Images.PICTURES:
            return synthesis.varied_pictures(self.classifier, generator)
        return synthesis.class_images(self.classifier, generator)

    def _classified(self, images: torch.Tensor) -> tuple[Sample, torch.Tensor]:
        images = upload(images, self.classifier.device)
        logits, features = self.classifier.outputs(images)
        if not logits.isfinite().all():
            raise UnscannableError(Cause.NUMERIC, "The model gives NaN or infinite scores on ordinary images.")
        return Sample(images, logits, torch.arange(len(images), device=images.device)), features

    def _scale(self, scoring: Scoring) -> float:
        logits = self.sample.logits
        if self.plan.images is not Images.PICTURES:
            return scoring.typical_margin(logits)
        if not (spread := float(scoring.lifts(logits - logits.mean(0)).std())) > 1e-6 * float(logits.abs().max()):
            raise UnscannableError(Cause.ACCURACY, "The model gives every picture the same scores; check its weights.")
        return _MARGIN_IN_SPREADS * spread
