"""One method's score: a linear expert for each group of features, of which any one can raise the alarm.

Each group looks for one kind of trigger, and a model has one trigger. So the experts' log-odds are joined by a soft
maximum, and a search that found nothing cannot talk down one that found something.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

UNGROUPED = "all"
_CLIP = 5.0  # standard deviations: an absurd value must not settle a verdict alone
_ABSENT = -30.0
_PRIOR_WEIGHT = 0.6


@dataclass(frozen=True)
class Linear:
    """Log-odds from standardised features. A missing feature counts as its mean."""

    features: list[str]
    centres: list[float]
    scales: list[float]
    weights: list[float]
    bias: float

    def standardise(self, table: pd.DataFrame) -> np.ndarray:
        values = table.reindex(columns=self.features).to_numpy(float)
        return np.nan_to_num((values - self.centres) / self.scales).clip(-_CLIP, _CLIP)

    def score(self, table: pd.DataFrame) -> np.ndarray:
        return self.standardise(table) @ self.weights + self.bias

    def with_weights(self, weights: np.ndarray, bias: float) -> "Linear":
        return Linear(self.features, self.centres, self.scales, np.round(weights, 4).tolist(), round(float(bias), 4))


def unfitted(table: pd.DataFrame) -> Linear:
    scales = table.std().where(lambda spread: spread > 1e-9, 1.0)
    centres, scales = ([float(f"{value:.5g}") for value in column] for column in (table.mean().fillna(0), scales))
    return Linear(list(table), centres, scales, [0.0] * table.shape[1], 0.0)


def _measured(expert: Linear, table: pd.DataFrame) -> np.ndarray:
    return table.reindex(columns=expert.features).notna().any(axis=1).to_numpy()


def group_scores(experts: dict[str, Linear], table: pd.DataFrame) -> pd.DataFrame:
    """A column for each expert, NaN where its search was not made."""
    scores = {
        group: np.where(_measured(expert, table), expert.score(table), np.nan) for group, expert in experts.items()
    }
    return pd.DataFrame(scores, table.index)


def method_score(experts: dict[str, Linear], table: pd.DataFrame) -> np.ndarray:
    return np.logaddexp.reduce(group_scores(experts, table).fillna(_ABSENT).to_numpy(), axis=1)


def balanced_weights(labels: np.ndarray) -> np.ndarray:
    """Even prior odds, with a mean weight of 1."""
    return len(labels) / (2 * np.bincount(labels, minlength=2)[labels])


def fit_experts(table: pd.DataFrame, labels: np.ndarray, directed: bool, weights: np.ndarray) -> dict[str, Linear]:
    """From one method's features. With `directed` no weight is negative, so evidence never lowers a score."""
    from scipy.optimize import minimize
    from scipy.special import expit, softmax

    groups = pd.Series([name.split(".")[1] if directed else UNGROUPED for name in table], table.columns)
    experts = {group: unfitted(table[groups.index[groups == group]]) for group in groups.unique()}
    values = np.concatenate([expert.standardise(table) for expert in experts.values()], 1)
    member = np.repeat(np.eye(len(experts)), [len(expert.features) for expert in experts.values()], 0)
    measured = np.stack([_measured(expert, table) for expert in experts.values()], 1)
    ridge = 2.0 if directed else 20.0

    def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        slopes, biases = parameters[: len(member)], parameters[len(member) :]
        odds = np.where(measured, (values * slopes) @ member + biases, _ABSENT)
        total = np.logaddexp.reduce(odds, axis=1)
        blame = (weights * (expit(total) - labels))[:, None] * softmax(odds, axis=1) * measured
        # A weak prior keeps an expert that this zoo never needed ready for a trigger that it did not hold.
        pull = np.concatenate([ridge * (slopes - _PRIOR_WEIGHT * directed), 0.05 * (biases + 4) * directed])
        penalty = pull @ (parameters - np.repeat([_PRIOR_WEIGHT * directed, -4], [len(slopes), len(biases)])) / 2
        gradient = np.concatenate([(values * (blame @ member.T)).sum(0), blame.sum(0)]) + pull
        return weights @ (np.logaddexp(0, total) - labels * total) + penalty, gradient

    start = np.repeat([_PRIOR_WEIGHT * directed, -3.0 * directed], [len(member), len(experts)])
    bounds = [(0 if directed else None, None)] * len(member) + [(None, None)] * len(experts)
    best = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds).x
    return {
        group: expert.with_weights(best[: len(member)][member[:, index] == 1], best[len(member) + index])
        for index, (group, expert) in enumerate(experts.items())
    }
