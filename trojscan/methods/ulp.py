"""Universal Litmus Patterns (Kolouri et al., CVPR 2020): a linear verdict on the logits of learned images."""

import base64
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from trojscan.base.errors import Cause, UnscannableError
from trojscan.methods.subject import Brief, Evidence, Subject
from trojscan.searches.findings import PaperDecision


def centred(logits: Tensor) -> Tensor:
    return logits - logits.mean(1, keepdim=True)


@dataclass(frozen=True)
class Litmus:
    images: Tensor  # (patterns, channels, rows, columns)
    weights: Tensor  # (patterns, classes)
    bias: float

    def to_data(self) -> dict[str, Any]:
        pixels = base64.b64encode((self.images * 255).round().byte().cpu().numpy().tobytes()).decode()
        return {"shape": list(self.images.shape), "pixels": pixels, "weights": self.weights.tolist(), "bias": self.bias}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        pixels = np.frombuffer(base64.b64decode(data["pixels"]), np.uint8).reshape(data["shape"])
        return cls(torch.tensor(pixels) / 255, torch.tensor(data["weights"]), data["bias"])


def measure(subject: Subject, brief: Brief) -> Evidence:
    classifier, folds = subject.classifier, brief.options["folds"]
    # A model that patterns were learned from is shown only the set that was learned without it.
    own = brief.options["held_out"].get(subject.sha256)
    scores = []
    for litmus in map(Litmus.from_data, folds if own is None else [folds[own]]):
        if (litmus.images.shape[1:], litmus.weights.shape[1]) != (classifier.shape, classifier.classes):
            raise UnscannableError(
                Cause.INPUT, "The litmus patterns are for another input shape or class count; leave out ulp."
            )
        scores.append(float((centred(classifier.logits(litmus.images)).cpu() * litmus.weights).sum()) + litmus.bias)
    score = float(np.mean(scores))
    return Evidence({"score": float(np.arcsinh(score))}, paper=PaperDecision(score, score > 0, None))
