"""What passes between the driver and its scanners, and what is kept of it."""

from dataclasses import dataclass, field

from trojscan.base.errors import Cause
from trojscan.methods.readings import MeasuredNetwork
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
    stamped: bool = True  # whether the listing covered every file that was read


@dataclass(frozen=True, slots=True)
class Order:
    """What a scanner is told once the driver knows a model's content."""

    content_key: str
    known: tuple[frozenset[str], ...] = ()  # for each network, the keys of the steps that need no measuring


@dataclass(frozen=True, slots=True)
class Measurement:
    """Every network of one entry, or why they could not be measured."""

    networks: tuple[MeasuredNetwork, ...] = ()
    seconds: float = 0.0
    passes: float = 0.0
    cause: str | None = None
    reason: str | None = None
    attempt: str = ""  # after a failure, a digest of the settings and the release that failed
    repaired_from: str | None = None  # the hash of the original, where the files say that they are a mitigated copy


@dataclass(frozen=True, slots=True)
class ModelRecord:
    """One row of a run's feature table."""

    model_id: str
    uri: str = ""
    label: int | None = None
    columns: dict[str, str] = field(default_factory=dict)
    sha256: str | None = None
    source_key: str = ""  # of the files' listings: while it stands, nothing needs fetching
    content_key: str = ""  # of the bytes, the examples, the preprocessing, the loader and any trusted code
    measurement: Measurement = Measurement()
