"""What users can choose, checked before any work starts."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from trojscan.base.errors import TrojscanError

FORMAT_VERSION = 2
DEFAULT_FALSE_ALARM_RATE = 0.05
DEFAULT_SIBLINGS = 5
_LARGE_SIDE = 96


@dataclass(frozen=True)
class Effort:
    """Methods other than inversion get a share of `passes`. `flops` caps them, and how far the searches go."""

    passes: int
    flops: float
    timeout: float


EFFORTS = {
    "quick": Effort(passes=4_000, flops=6e12, timeout=1_800),
    "standard": Effort(passes=16_000, flops=2e13, timeout=3_600),
    "thorough": Effort(passes=40_000, flops=2e14, timeout=36_000),
}


@dataclass(frozen=True)
class Settings:
    """All that measuring a model depends on, besides the model and its examples."""

    methods: dict[str, dict[str, Any]]  # each method's options, in running order
    versions: dict[str, int | str]  # of each method
    effort: str = "standard"
    seed: int = 0
    trust_code: bool = False
    trusted_modules: tuple[str, ...] = ()
    siblings: int = DEFAULT_SIBLINGS

    def __post_init__(self) -> None:
        if self.effort not in EFFORTS:
            raise TrojscanError(f"effort must be one of {', '.join(EFFORTS)}, not {self.effort!r}")
        if self.siblings < 0:
            raise TrojscanError(f"--siblings must be 0 or more, not {self.siblings}")
        if self.trusted_modules and not self.trust_code:
            raise TrojscanError("--trust-module runs that module's code, so it also needs --trust-code")


@dataclass(frozen=True)
class Execution:
    """Where the work runs. None of it changes a measurement."""

    workers: int | None = None  # 0 is this process; None is as many as fit
    address: str | None = None
    gpu_share: float | None = None  # None is one GPU for each worker where there are GPUs
    timeout: float = field(default=EFFORTS["standard"].timeout)

    def __post_init__(self) -> None:
        if self.workers is not None and self.workers < 0:
            raise TrojscanError(f"--workers must be 0 or more, not {self.workers}")
        if self.workers == 0 and self.address:
            raise TrojscanError("--workers 0 runs in this process, so it cannot use --address")
        if self.gpu_share is not None and not 0 <= self.gpu_share <= 1:
            raise TrojscanError(f"--gpu-share must lie between 0 and 1, not {self.gpu_share}")
        if not self.timeout > 0:
            raise TrojscanError(f"--timeout must be above 0 seconds, not {self.timeout}")


def is_large(shape: Sequence[int]) -> bool:
    """Large images get searches and a calibration of their own."""
    return min(shape[1:]) >= _LARGE_SIDE


def check_false_alarm_rate(rate: float) -> None:
    if not 0 < rate < 1:
        raise TrojscanError(f"--false-alarm-rate is a share between 0 and 1, such as 0.05, not {rate}")


def digest(*parts: Any) -> str:
    """A short stable key for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()[:24]


def check_format_version(found: Any, location: str) -> int:
    """Every released version can be read."""
    if str(found) not in map(str, range(1, FORMAT_VERSION + 1)):
        raise TrojscanError(
            f"{location} has format version {found}, but this trojscan reads up to {FORMAT_VERSION}; upgrade it"
        )
    return int(str(found))
