"""What a search or a method reports. Plain data, which the detector and the report read without torch."""

from dataclasses import dataclass, field
from enum import StrEnum

_LEAST_MOVED, _LEAST_SUCCESS = 2, 0.25


class Aim(StrEnum):
    """Which images a trigger moves, and where to."""

    ALL_TO_ONE = "all-to-one"
    ONE_TO_ONE = "source-specific"
    ALL_TO_ALL = "all-to-all"


@dataclass(frozen=True, slots=True)
class Finding:
    """What one group of features points at. A trigger that was tried on unseen images has an `aim`."""

    sentence: str
    target: int | None = None
    source: int | None = None
    aim: Aim | None = None
    images: int = 0  # unseen ones that it was tried on
    moved: int = 0
    class_scores: dict[str, float] = field(default_factory=dict)
    proven: bool = False  # the graph itself shows the backdoor, so no detector is needed

    @property
    def success(self) -> float:
        return self.moved / max(1, self.images)

    @property
    def shows_something(self) -> bool:
        return self.aim is None or (self.moved >= _LEAST_MOVED and self.success >= _LEAST_SUCCESS)


@dataclass(frozen=True, slots=True)
class Coverage:
    """How much of one kind of trigger was searched for."""

    triggers: str  # in the plural, such as "patches"
    aim: Aim
    covered: int  # target classes, or class pairs, or for an all-to-all trigger source classes
    of: int
    left_out: str | None = None  # why nothing was covered


@dataclass(frozen=True, slots=True)
class PaperDecision:
    """The statistic and the rule of a method's own paper."""

    statistic: float
    flagged: bool
    target: int | None
