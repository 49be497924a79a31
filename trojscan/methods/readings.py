"""What measuring one network gives. Plain data, which the run folder stores and the detector reads."""

from dataclasses import dataclass, field

from trojscan.methods.plan import Condition, Facts, Plan, Witnessed
from trojscan.searches.findings import Coverage, Finding, PaperDecision


def column_name(method: str, group: str, feature: str) -> str:
    return f"{method}.{group}.{feature}" if group else f"{method}.{feature}"


@dataclass(frozen=True, slots=True)
class EvidenceFile:
    path: str  # in the run folder
    size: int | None
    prefix: str  # of the names of one method's arrays, which go on with `<group>/<name>`


@dataclass(frozen=True, slots=True)
class Reading:
    """One step's result."""

    method: str
    key: str
    seconds: float = 0.0
    passes: float = 0.0
    features: dict[str, dict[str, float]] = field(default_factory=dict)  # by group, like the findings
    findings: dict[str, Finding] = field(default_factory=dict)
    coverage: tuple[Coverage, ...] = ()
    paper: PaperDecision | None = None
    evidence: EvidenceFile | None = None

    def columns(self) -> dict[str, float]:
        return {
            column_name(self.method, group, name): value
            for group, features in self.features.items()
            for name, value in features.items()
        }


@dataclass(frozen=True, slots=True)
class Testimony:
    """What other models did under a network's triggers."""

    key: str  # of the findings that were replayed, and of the witnesses that were asked for
    by: Witnessed | None = None  # None where no candidate could serve
    witnesses: dict[str, str] = field(default_factory=dict)  # their names, by content key
    candidates: str = ""  # a digest of all that were offered
    features: dict[str, dict[str, float]] = field(default_factory=dict)  # by the group of inversion's finding
    problem: str | None = None  # why a witness that the user named could not serve
    seconds: float = 0.0


@dataclass(frozen=True, slots=True)
class MeasuredNetwork:
    description: str
    facts: Facts
    preprocessing: str
    accuracy: float | None
    architecture: str  # a digest of its layers' shapes
    plan: Plan
    readings: dict[str, Reading]  # by step; it keeps those of earlier plans too
    unreadable_examples: int = 0
    testimony: Testimony | None = None

    @property
    def planned(self) -> list[Reading]:
        held = ((step, self.readings.get(step.name)) for step in self.plan.steps)
        return [reading for step, reading in held if reading and reading.key == step.key]

    @property
    def is_complete(self) -> bool:
        return len(self.planned) == len(self.plan.steps)

    @property
    def condition(self) -> Condition:
        by = self.testimony and self.testimony.by
        return self.plan.condition.witnessed(by) if by else self.plan.condition

    def columns(self) -> dict[str, float]:
        return {name: value for reading in self.planned for name, value in reading.columns().items()}

    def reading_of(self, method: str, group: str) -> Reading | None:
        """The one that holds that finding."""
        return next((found for found in self.planned if found.method == method and group in found.findings), None)
