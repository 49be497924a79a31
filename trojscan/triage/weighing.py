"""Joins several looks at one model into one probability.

A backdoor is a property of the model, so every search comes back to its target. A clean model has many weaknesses of
about one size, and its flag was the luckiest of them.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from trojscan.searches.findings import Aim, Finding

# The log of how much more often a look names another target after a false alarm (8 of 12) than after a true finding
# (2 of 30), on the tuning half of benchmarks/confirm.py.
_STRAYING = 2.3


@dataclass(frozen=True)
class Opinion:
    """One look's result, in the detector's log-odds."""

    score: float
    threshold: float
    strict_threshold: float  # that few clean models reach even by luck
    finding: Finding | None


@dataclass(frozen=True)
class Weighed:
    score: float
    threshold: float
    target: int | None  # that most looks name
    agreeing: int


def _agrees(finding: Finding | None, target: int | None) -> bool:
    """An all-to-all trigger has every target."""
    return target is None or (finding is not None and (finding.aim is Aim.ALL_TO_ALL or finding.target == target))


def weigh(first: Finding | None, opinions: Sequence[Opinion]) -> Weighed:
    """The scan's own finding, `first`, has a vote on the target. Its score has none, since it chose the model."""
    named = Counter(finding.target for finding in (first, *(opinion.finding for opinion in opinions)) if finding)
    target = max(named, key=named.__getitem__, default=None)
    agreeing = sum(_agrees(opinion.finding, target) for opinion in opinions)
    score = fmean(opinion.score for opinion in opinions)
    # Past the strict threshold, changing targets rather mean several backdoors.
    if score <= fmean(opinion.strict_threshold for opinion in opinions):
        score -= _STRAYING * (1 - agreeing / len(opinions))
    return Weighed(score, fmean(opinion.threshold for opinion in opinions), target, agreeing)
