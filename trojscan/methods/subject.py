"""What every method is given, and what it returns."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trojscan.base.errors import Cause, UnscannableError
from trojscan.base.hardware import upload
from trojscan.base.settings import EFFORTS, Settings, digest
from trojscan.methods.fitness import check_fit
from trojscan.network.classifier import Classifier
from trojscan.searches import synthesis
from trojscan.searches.samples import Sample
from trojscan.zoo.examples import Examples

_SYNTHESIS_SHARE = 0.07
_PREVIEW_SIDE = 112


@dataclass(frozen=True)
class Finding:
    """What one group of features points at."""

    sentence: str
    target: int | None = None
    source: int | None = None
    success: float | None = None
    class_scores: dict[str, float] = field(default_factory=dict)
    targets_searched: int | None = None


@dataclass(frozen=True)
class PaperDecision:
    """The statistic and the rule of the method's own paper."""

    statistic: float
    flagged: bool
    target: int | None


@dataclass(frozen=True)
class Evidence:
    features: dict[str, float]
    findings: dict[str, Finding] = field(default_factory=dict)  # by feature group
    arrays: dict[str, np.ndarray] = field(default_factory=dict)  # a finding's are named `<group>/<name>`
    paper: PaperDecision | None = None

    def details(self) -> dict[str, Any]:
        findings = {group: asdict(finding) for group, finding in self.findings.items()}
        return {"findings": findings, "paper": self.paper and asdict(self.paper)}

    def arrays_of(self, group: str) -> dict[str, np.ndarray]:
        return {
            name.removeprefix(f"{group}/"): array for name, array in self.arrays.items() if name.startswith(f"{group}/")
        }


def seeded(seed: int, name: str) -> torch.Generator:
    """Depends on nothing else, so neither a zoo's order nor the other methods change a result."""
    return torch.Generator().manual_seed(int(digest(seed, name)[:15], 16))


class Subject:
    """A classifier with clean images that it has classified: the examples, or else synthesised ones."""

    def __init__(self, classifier: Classifier, examples: Examples | None, settings: Settings) -> None:
        effort = EFFORTS[settings.effort]
        self.classifier = classifier
        self.passes = min(effort.passes, effort.flops / classifier.flops_per_pass)
        self.sha256: str | None = None  # only ever used to keep a model from what was learned on it
        self.names = examples.names if examples else None
        if examples:
            images = upload(torch.from_numpy(examples.pixels[: max(20, int(self.passes / 8))]), classifier.device)
        else:
            images = synthesis.synthesise(
                classifier, _SYNTHESIS_SHARE * self.passes, seeded(settings.seed, "synthesis")
            )
        self.sample = Sample(images, classifier.logits(images), torch.arange(len(images), device=classifier.device))
        if not self.sample.logits.isfinite().all():
            raise UnscannableError(Cause.NUMERIC, "The model gives NaN or infinite scores on ordinary images.")
        self.accuracy = check_fit(classifier, self.sample, examples)
        self.passes = max(self.passes - classifier.cost.passes, self.passes / 2)

    def describe(self) -> dict[str, Any]:
        return {
            "input_shape": list(self.classifier.shape),
            "classes": self.classifier.classes,
            "preprocessing": self.classifier.preprocessing.describe(),
            "examples": len(self.sample) if self.names else 0,
            "accuracy": self.accuracy,
            "passes_allowed": round(self.passes),
            "architecture": digest([layer.weight.shape for layer in self.classifier.layers]),
        }


@dataclass(frozen=True)
class Brief:
    """One method's allowance."""

    passes: float
    options: dict[str, Any]
    generator: torch.Generator
    needed: dict[str, Evidence]


def class_scores(classes: Tensor, scores: Tensor, most: int = 50) -> dict[str, float]:
    """The best score of each class, for the highest-scoring classes."""
    best = {str(index): round(score, 3) for score, index in sorted(zip(scores.tolist(), classes.tolist(), strict=True))}
    return dict(sorted(best.items(), key=lambda item: -item[1])[:most])


def preview(images: Tensor) -> np.ndarray:
    """Small 8-bit copies for the report."""
    if max(images.shape[-2:]) > _PREVIEW_SIDE:
        images = torch.nn.functional.interpolate(
            images, scale_factor=_PREVIEW_SIDE / max(images.shape[-2:]), mode="area"
        )
    return (images * 255).round().byte().cpu().numpy()
