"""A linear reading of logits from features, fitted on clean images."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

_RIDGE = 0.1  # of the features' mean square norm, which leaves little but the differences between classes
_SHARED_SPREAD = 0.2  # of the mean spread, added to each neuron's so that a quiet one cannot dominate


@dataclass(frozen=True)
class Standardiser:
    centre: Tensor
    spread: Tensor

    @classmethod
    def fit(cls, features: Tensor) -> Self:
        spread = features.std(0)
        return cls(features.mean(0), spread + _SHARED_SPREAD * spread.mean() + 1e-9)

    def __call__(self, features: Tensor) -> Tensor:
        return (features - self.centre) / self.spread


@dataclass(frozen=True)
class Ridge:
    standardiser: Standardiser
    weights: Tensor
    level: Tensor

    @classmethod
    def fit(cls, features: Tensor, logits: Tensor) -> Self:
        standardiser, level = Standardiser.fit(features), logits.mean(0)
        known = standardiser(features)
        kernel = known @ known.T
        ridge = (_RIDGE * kernel.diagonal().mean() + 1e-9) * torch.eye(len(known), device=known.device)
        return cls(standardiser, known.T @ torch.linalg.solve(kernel + ridge, logits - level), level)

    def __call__(self, features: Tensor) -> Tensor:
        return self.standardiser(features) @ self.weights + self.level
