"""The shipped calibration: each method's experts, and its out-of-fold scores on each population of models."""

import json
from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from typing import Self

from trojscan.detector.experts import Linear
from trojscan.detector.fusion import read_experts

FILE = "calibration.json"
# Features that an earlier release measured are still judged by the calibration that it shipped.
_RELEASED_FILES = (FILE, "calibration-1.json")


@dataclass(frozen=True)
class CalibratedMethod:
    experts: dict[str, Linear]
    scores: dict[str, list[float | None]]  # by level, for each model of the population
    rank: int  # among the chosen methods, only those of the lowest rank count
    clears: bool


@dataclass(frozen=True)
class Population:
    labels: list[int]
    methods: dict[str, CalibratedMethod]
    joined_as: str | None = None  # the population whose weights join its methods, so that its scores only add
    bands: list[str] | None = None  # of each model
    threshold_levels: dict[str, str] = field(default_factory=dict)  # for a level, another whose clean scores it takes


@dataclass(frozen=True)
class Calibration:
    versions: dict[str, int | str]
    populations: dict[str, Population]

    @classmethod
    def from_json(cls, text: str) -> Self:
        data = json.loads(text)
        for population in data["populations"].values():
            population["methods"] = {
                name: CalibratedMethod(**method | {"experts": read_experts(method["experts"])})
                for name, method in population["methods"].items()
            }
        return cls(data["versions"], {name: Population(**of) for name, of in data["populations"].items()})


@cache
def shipped(file: str = FILE) -> Calibration:
    return Calibration.from_json(resources.files(__package__).joinpath(file).read_text())


def calibration_for(versions: dict[str, int | str]) -> Calibration:
    matching = (found for found in map(shipped, _RELEASED_FILES) if found.versions.items() & versions.items())
    return next(matching, shipped())
