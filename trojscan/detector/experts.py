"""One method's score: a linear expert for each finding, of which any one can raise the alarm.

Each finding is of one kind of trigger, and a model has one trigger. So the experts' log-odds are joined by a soft
maximum, and a search that found nothing cannot talk down one that found something.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

ABSENT = -30.0  # the log-odds of an expert whose search was not made
CLIP = 5.0  # standard deviations: an absurd value must not settle a verdict alone


def _columns(values: pd.DataFrame, names: list[str]) -> np.ndarray:
    return values.reindex(columns=names).to_numpy(float)


@dataclass(frozen=True)
class Linear:
    """Log-odds from standardised features. A missing feature counts as its mean."""

    features: list[str]
    centres: list[float]
    scales: list[float]
    weights: list[float]
    bias: float
    group: str = ""  # of the finding that it speaks for

    def _standardised(self, found: np.ndarray) -> np.ndarray:
        return np.nan_to_num((found - self.centres) / self.scales).clip(-CLIP, CLIP)

    def standardise(self, values: pd.DataFrame) -> np.ndarray:
        return self._standardised(_columns(values, self.features))

    def odds(self, found: np.ndarray) -> np.ndarray:
        """From (models, its features). NaN for a model that has none of them."""
        return np.where(np.isnan(found).all(1), np.nan, self._standardised(found) @ self.weights + self.bias)

    def score(self, values: pd.DataFrame) -> np.ndarray:
        return self.odds(_columns(values, self.features))

    def with_weights(self, weights: np.ndarray, bias: float) -> Self:
        return replace(self, weights=np.round(weights, 4).tolist(), bias=round(float(bias), 4))


def unfitted(values: pd.DataFrame) -> Linear:
    scales = values.std().where(lambda spread: spread > 1e-9, 1.0)
    centres, scales = ([float(f"{value:.5g}") for value in column] for column in (values.mean().fillna(0), scales))
    return Linear(list(values), centres, scales, [0.0] * values.shape[1], 0.0)


def expert_scores(experts: Mapping[str, Linear], values: pd.DataFrame) -> pd.DataFrame:
    """A column for each expert, NaN where its search was not made."""
    # All columns are taken at once, since pandas needs longer to pick some than the experts need to weigh them.
    names = list(dict.fromkeys(feature for of in experts.values() for feature in of.features))
    found, place = _columns(values, names), {feature: index for index, feature in enumerate(names)}
    scores = {name: of.odds(found[:, [place[feature] for feature in of.features]]) for name, of in experts.items()}
    return pd.DataFrame(scores, values.index)


def soft_maximum(scores: pd.DataFrame) -> np.ndarray:
    """NaN where no expert had anything to go on."""
    joined = np.logaddexp.reduce(scores.fillna(ABSENT).to_numpy(float), axis=1, initial=-np.inf)
    return np.where(scores.notna().any(axis=1), joined, np.nan)


def balanced_weights(labels: np.ndarray) -> np.ndarray:
    """Even prior odds, with a mean weight of 1."""
    return len(labels) / (2 * np.bincount(labels, minlength=2)[labels])
