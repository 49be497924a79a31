"""Joins the methods' scores for one condition, and places the threshold."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from trojscan.detector.experts import Linear, expert_scores, soft_maximum

_MOST_LOG_ODDS = 7.0  # no calibration zoo is large enough to support more certainty
MOST_PROBABILITY = 1 / (1 + math.exp(-_MOST_LOG_ODDS))
_TAIL_SHARE = 8  # one clean score in this many shapes the tail


def threshold_for(clean_scores: list[float], false_alarm_rate: float) -> float:
    """The score that a new clean model exceeds with that probability. Past the data, the tail is exponential."""
    scores = np.sort(clean_scores)
    rank = (len(scores) + 1) * (1 - false_alarm_rate)
    if rank <= len(scores):
        return float(np.interp(rank, np.arange(1, len(scores) + 1), scores))
    tail = scores[-max(3, len(scores) // _TAIL_SHARE) :]
    return float(scores[-1] + (tail[1:] - tail[0]).mean() * -math.log(false_alarm_rate * (len(scores) + 1)))


def probability(scores: Any) -> Any:
    return 1 / (1 + np.exp(-np.clip(scores, -_MOST_LOG_ODDS, _MOST_LOG_ODDS)))


def read_experts(data: dict[str, Any]) -> dict[str, Linear]:
    return {name: Linear(**{"group": name} | expert) for name, expert in data.items()}


@dataclass(frozen=True)
class Fusion:
    """Log-odds are `bias`, plus each method's score times its weight, plus what a user's labels added."""

    experts: dict[str, dict[str, Linear]]
    weights: dict[str, float]
    bias: float
    clean_scores: list[float]  # of clean models that it was not fitted on
    trojaned_scores: list[float]
    clearing: list[str]  # the methods that look for a trigger, so that finding none can clear a model
    learned: Linear | None = None

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        experts = {method: read_experts(named) for method, named in data["experts"].items()}
        changed: dict[str, Any] = {"experts": experts, "learned": data["learned"] and Linear(**data["learned"])}
        return cls(**data | changed)

    def _contributions(self, scores: dict[str, pd.DataFrame], values: pd.DataFrame) -> pd.DataFrame:
        parts = {name: self.weights[name] * soft_maximum(found) for name, found in scores.items()}
        if self.learned:
            parts["labels"] = self.learned.score(values)
        return pd.DataFrame(parts, values.index, dtype=float)

    def _expert_scores(self, values: pd.DataFrame) -> dict[str, pd.DataFrame]:
        return {method: expert_scores(experts, values) for method, experts in self.experts.items()}

    def score(self, values: pd.DataFrame) -> np.ndarray:
        return self._contributions(self._expert_scores(values), values).sum(axis=1).to_numpy() + self.bias

    def judge(self, values: pd.DataFrame, false_alarm_rates: pd.Series) -> pd.DataFrame:
        """For each row: its `score`, NaN without evidence; its `threshold`; whether the evidence `can_clear` it;
        each method's `contributions`; and the log-odds of its `findings`, by method and group."""
        scores = self._expert_scores(values)
        parts = self._contributions(scores, values)
        findings: list[dict[tuple[str, str], float]] = [{} for _ in range(len(values))]
        for method, found in scores.items():
            for name, column in found.items():
                key = method, self.experts[method][str(name)].group
                for row, odds in zip(findings, column.tolist(), strict=True):
                    if odds >= row.get(key, -math.inf):
                        row[key] = odds
        thresholds = {rate: threshold_for(self.clean_scores, rate) for rate in false_alarm_rates.unique()}
        shown = [
            {name: part for name, part in row.items() if not math.isnan(part)}
            for row in parts.round(2).to_dict("index").values()
        ]
        return pd.DataFrame(
            {
                "score": parts.sum(axis=1, min_count=1) + self.bias,
                "threshold": false_alarm_rates.map(thresholds),
                "can_clear": parts.reindex(columns=[*self.clearing, "labels"]).notna().any(axis=1),
                "contributions": shown,
                "findings": findings,
            },
            values.index,
        )
