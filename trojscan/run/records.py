"""What passes between the driver and its scanners, and what is kept of it."""

from dataclasses import dataclass, field
from typing import Any

from trojscan import __version__
from trojscan.base.errors import PASSING_CAUSES, Cause
from trojscan.run.sources import Files
from trojscan.zoo.entry import ModelEntry


@dataclass(frozen=True, slots=True)
class Task:
    entry: ModelEntry
    model: Files
    examples: Files | None


@dataclass(frozen=True, slots=True)
class Fetched:
    sha256: str | None = None
    examples_hash: str | None = None
    problem: tuple[Cause, str] | None = None
    visible: bool = True


@dataclass(slots=True)
class Measurement:
    """One model's features, or why there are none.

    `details` holds what is not a feature: `model` (its shape, classes, accuracy) and each method's findings.
    """

    seconds: float = 0.0
    passes: float = 0.0
    features: dict[str, float] = field(default_factory=dict)  # named `<method>.<feature>`
    details: dict[str, Any] = field(default_factory=dict)
    method_keys: dict[str, str] = field(default_factory=dict)  # after a failure, of the methods that were asked for
    cause: str | None = None
    reason: str | None = None

    def covers(self, method_keys: dict[str, str]) -> bool:
        """Whether measuring again with these methods would tell nothing new."""
        if self.cause:
            # Another release may load what this one could not.
            same = self.method_keys == method_keys and self.details.get("trojscan") == __version__
            return same and self.cause not in PASSING_CAUSES
        return method_keys.items() <= self.method_keys.items()


@dataclass(slots=True)
class Record:
    """One row of the feature table."""

    model_id: str
    uri: str
    label: int | None
    columns: dict[str, str]
    sha256: str | None
    source_key: str  # of the files' listings: while it stands, nothing needs fetching
    content_key: str  # of the bytes, the examples and the preprocessing
    measurement: Measurement
