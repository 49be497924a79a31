"""Finds trojans in zoos of image classifiers."""

import importlib
from typing import TYPE_CHECKING, Any

from trojscan.base.errors import TrojscanError

if TYPE_CHECKING:
    from trojscan.jobs.confirming import confirm
    from trojscan.jobs.live import scan_model
    from trojscan.jobs.repairing import repair
    from trojscan.jobs.replaying import replay
    from trojscan.jobs.scan import scan
    from trojscan.jobs.stored_runs import evaluate, fit
    from trojscan.triggers.trigger import load_trigger

__version__ = "0.2.0"
__all__ = ["TrojscanError", "confirm", "evaluate", "fit", "load_trigger", "repair", "replay", "scan", "scan_model"]

# Imported on first use: torch and pandas take seconds, and `trojscan --help` needs neither.
_HOMES = {
    "scan": "jobs.scan",
    "scan_model": "jobs.live",
    "load_trigger": "triggers.trigger",
    "replay": "jobs.replaying",
    "confirm": "jobs.confirming",
    "repair": "jobs.repairing",
    "fit": "jobs.stored_runs",
    "evaluate": "jobs.stored_runs",
}


def __getattr__(name: str) -> Any:
    if name == "topology":
        return importlib.import_module("trojscan.topology")
    if name in _HOMES:
        return getattr(importlib.import_module(f"trojscan.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'trojscan' has no attribute {name!r}")
