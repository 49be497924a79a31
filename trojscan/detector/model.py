"""A detector: features in, calibrated probabilities out. It is plain data, stored as JSON."""

import json
import math
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd

from trojscan.base import storage
from trojscan.base.errors import TrojscanError, describe
from trojscan.base.settings import EFFORTS, FORMAT_VERSION, Settings, check_format_version, is_large
from trojscan.detector.experts import UNGROUPED, Linear, group_scores, method_score
from trojscan.methods import METHODS

INPUTS = ("examples", "synthetic")
LARGE = "large"
PAIR_GROUPS = "pair_"  # how the searches for source-specific triggers are named
_CONVINCING_LOG_ODDS = 2.0
_MOST_LOG_ODDS = 7.0  # no calibration zoo is large enough to support more certainty
_MAX_FILE_BYTES = 256 << 20


def condition_of(model: dict[str, Any], effort: str) -> str:
    """Which calibration fits a model: by its examples, its images' size, and the passes left for the search."""
    inputs = INPUTS[not model["examples"]]
    if is_large(model["input_shape"]):
        return f"{inputs}/{LARGE}"
    reached = [
        name
        for name, level in EFFORTS.items()
        if level.passes <= min(EFFORTS[effort].passes, 1.8 * model["passes_allowed"])
    ]
    return f"{inputs}/{reached[-1] if reached else 'quick'}"


def conditions(effort: str) -> list[str]:
    """All that a scan at this effort can meet."""
    levels = list(EFFORTS)[: list(EFFORTS).index(effort) + 1]
    return [f"{inputs}/{level}" for inputs in INPUTS for level in (*levels, LARGE)]


def threshold_for(clean_scores: list[float], false_alarm_rate: float) -> float:
    """The score that a new clean model exceeds with that probability. Past the data, the tail is exponential."""
    scores = np.sort(clean_scores)
    rank = (len(scores) + 1) * (1 - false_alarm_rate)
    if rank <= len(scores):
        return float(np.interp(rank, np.arange(1, len(scores) + 1), scores))
    tail = scores[-max(3, len(scores) // 8) :]
    return float(scores[-1] + (tail[1:] - tail[0]).mean() * -math.log(false_alarm_rate * (len(scores) + 1)))


@dataclass(frozen=True)
class Fusion:
    """Log-odds are `bias`, plus each method's score times its weight, plus what a user's labels added."""

    experts: dict[str, dict[str, Linear]]
    weights: dict[str, float]
    bias: float
    clean_scores: list[float]  # of clean models that it was not fitted on
    trojaned_scores: list[float]
    learned: Linear | None = None

    def contributions(self, table: pd.DataFrame) -> pd.DataFrame:
        parts = {name: self.weights[name] * method_score(experts, table) for name, experts in self.experts.items()}
        return pd.DataFrame(parts | ({"labels": self.learned.score(table)} if self.learned else {}), table.index)

    def score(self, table: pd.DataFrame) -> np.ndarray:
        return self.contributions(table).sum(axis=1).to_numpy() + self.bias

    def _quoted(self, table: pd.DataFrame) -> tuple[str, Any]:
        """The method to quote, and its strongest group in each row. A recovered trigger is the best evidence."""
        if not self.experts:
            return "learned", UNGROUPED
        method = max(self.experts, key=lambda name: (name == "inversion", METHODS[name].directed, self.weights[name]))
        scores = group_scores(self.experts[method], table).fillna(-np.inf)
        # A trigger that moves every class also moves each pair, and the wider finding says more.
        pairs = [group for group in scores if group.startswith(PAIR_GROUPS)]
        scores.loc[scores.drop(columns=pairs).max(axis=1) > _CONVINCING_LOG_ODDS, pairs] = -np.inf
        return method, scores.idxmax(axis=1)

    def judge(self, table: pd.DataFrame, false_alarm_rate: float) -> pd.DataFrame:
        """For each row: probability, flagged, each method's contribution, and the feature group to quote."""
        contributions, scores = self.contributions(table), self.score(table)
        quoted, groups = self._quoted(table)
        return pd.DataFrame(
            {
                "probability": 1 / (1 + np.exp(-scores.clip(-_MOST_LOG_ODDS, _MOST_LOG_ODDS))),
                "score": scores,
                "flagged": scores > threshold_for(self.clean_scores, false_alarm_rate),
                "method": quoted,
                "group": groups,
                "contributions": contributions.round(2).to_dict("records"),
            },
            table.index,
        )


@dataclass(frozen=True)
class Detector:
    methods: dict[str, dict[str, Any]]  # the options of each method that it reads
    versions: dict[str, int]
    effort: str
    fusions: dict[str, Fusion]  # by condition
    labelled: dict[str, int] = field(default_factory=dict)  # the user's models that it was fitted on, by SHA-256
    architecture: str | None = None  # that all those models share; weight statistics apply to no other

    def judge(self, table: pd.DataFrame, false_alarm_rate: float) -> pd.DataFrame:
        """`table` has a row for each model: its features, `condition` and `architecture`."""
        table = table.copy()
        table.loc[table.architecture != self.architecture, table.columns.str.startswith("weights.")] = np.nan
        parts = [
            self.fusions[str(condition)].judge(rows, false_alarm_rate) for condition, rows in table.groupby("condition")
        ]
        return pd.concat(parts).reindex(table.index)

    def check(self, settings: Settings) -> None:
        """Refuses features other than those that it was fitted on."""
        problems = [f"--effort {self.effort}, not {settings.effort}"] if self.effort != settings.effort else []
        for name, options in self.methods.items():
            if name not in settings.methods:
                problems.append(f"the method {name}, which this scan leaves out")
            elif self.versions[name] != METHODS[name].version:
                problems.append(
                    f"version {self.versions[name]} of {name}, where this trojscan has {METHODS[name].version}"
                )
            elif options != settings.methods[name]:
                problems.append(f"other options for {name}")
        if problems:
            raise TrojscanError(f"the detector was fitted with {'; '.join(problems)}; match it, or fit a new one")

    def save(self, location: str) -> None:
        storage.write_bytes(location, json.dumps({"format_version": FORMAT_VERSION} | asdict(self), indent=1).encode())

    @classmethod
    def load(cls, location: str) -> Self:
        name = storage.redact(location)
        try:
            if storage.info(location).size > _MAX_FILE_BYTES:
                raise ValueError("it is too large")
            data = json.loads(storage.read_bytes(location), parse_constant=_refuse_constant)
            check_format_version(data.pop("format_version"), name)
            detector = cls(**data | {"fusions": {key: _fusion(fusion) for key, fusion in data["fusions"].items()}})
            # Judging an empty row finds a damaged file now, and not after a night of scanning.
            for condition in conditions(detector.effort):
                detector.judge(pd.DataFrame({"condition": [condition], "architecture": [""]}), 0.05)
            _ = [(METHODS[method], detector.versions[method]) for method in detector.methods]
        except FileNotFoundError:
            raise TrojscanError(
                f"there is no detector at {name}; give a file from `trojscan fit`, or `builtin`"
            ) from None
        except (OSError, ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
            raise TrojscanError(f"{name} is not a trojscan detector ({describe(error)})") from None
        return detector


def _refuse_constant(name: str) -> None:
    raise ValueError(f"it holds {name}")


def read_experts(data: dict[str, Any]) -> dict[str, Linear]:
    return {group: Linear(**expert) for group, expert in data.items()}


def _fusion(data: dict[str, Any]) -> Fusion:
    experts = {method: read_experts(groups) for method, groups in data["experts"].items()}
    data.update(experts=experts, learned=data["learned"] and Linear(**data["learned"]))
    return Fusion(**data)
