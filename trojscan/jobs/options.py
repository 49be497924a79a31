"""Turns the options that the Python interface and the command line share into checked settings."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from trojscan.base import storage
from trojscan.base.errors import TrojscanError
from trojscan.base.settings import (
    DEFAULT_FALSE_ALARM_RATE,
    DEFAULT_SIBLINGS,
    EFFORTS,
    Execution,
    Settings,
    check_false_alarm_rate,
)
from trojscan.detector.builtin import BUILTIN
from trojscan.detector.detector import Detector
from trojscan.methods.table import choose_methods
from trojscan.zoo.columns import PREPROCESSING_COLUMNS
from trojscan.zoo.manifest import text_cells

Location = str | os.PathLike[str]
_COLUMN_DEFAULTS = ("examples", "architecture", "task", "witness", *PREPROCESSING_COLUMNS)


@dataclass(frozen=True)
class Request:
    settings: Settings
    execution: Execution
    detector: Detector | str | None
    false_alarm_rate: float
    defaults: dict[str, str] = field(default_factory=dict)  # for empty manifest cells


def load_detector(choice: Location | Detector | None) -> Detector | str | None:
    if choice is None or isinstance(choice, Detector):
        return choice
    return BUILTIN if os.fspath(choice) == BUILTIN else Detector.load(storage.absolute(choice))


def make_request(
    *,
    methods: str | Iterable[str] | None = None,
    method_options: Mapping[str, Any] | None = None,
    effort: str | None = None,
    false_alarm_rate: float = DEFAULT_FALSE_ALARM_RATE,
    detector: Location | Detector | None = None,
    workers: int | None = None,
    address: str | None = None,
    gpu_share: float | None = None,
    timeout: float | None = None,
    trust_code: bool = False,
    trust_modules: Iterable[str] = (),
    seed: int = 0,
    siblings: int = DEFAULT_SIBLINGS,
    **defaults: Any,
) -> Request:
    """A detector file supplies the methods and the effort where they are not given."""
    if unknown := set(defaults) - set(_COLUMN_DEFAULTS):
        raise TrojscanError(f"unknown option {', '.join(sorted(unknown))}")
    check_false_alarm_rate(false_alarm_rate)
    chosen = load_detector(detector)
    fitted = chosen if isinstance(chosen, Detector) else None
    settings = choose_methods(
        fitted.methods if fitted and methods is None else methods,
        method_options,
        fitted.methods if fitted else None,
        effort=effort or (fitted.effort if fitted else "standard"),
        seed=seed,
        trust_code=trust_code,
        trusted_modules=tuple(trust_modules),
        siblings=siblings,
    )
    if fitted:
        fitted.check(settings)
    execution = Execution(workers, address, gpu_share, EFFORTS[settings.effort].timeout if timeout is None else timeout)
    cells = text_cells({name: value for name, value in defaults.items() if value is not None})
    return Request(settings, execution, chosen, false_alarm_rate, cells)
