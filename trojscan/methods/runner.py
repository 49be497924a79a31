"""Runs the chosen methods on one model."""

import importlib
import math
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor

from trojscan.base.errors import Cause, UnscannableError
from trojscan.base.settings import Settings
from trojscan.methods import METHODS
from trojscan.methods.subject import Brief, Evidence, Subject, seeded


def brief_for(name: str, subject: Subject, settings: Settings, evidence: dict[str, Evidence]) -> Brief:
    needed = {other: evidence[other] for other in METHODS[name].needs}
    return Brief(METHODS[name].share * subject.passes, settings.methods[name], seeded(settings.seed, name), needed)


def run_methods(subject: Subject, settings: Settings, names: Collection[str]) -> dict[str, Evidence]:
    """The named methods, and the ones whose evidence they need.

    A method that no other needs may return the rest of its work as a function that uses the CPU alone. Where a core is
    spare, that runs while the next methods do.
    """
    wanted = {*names, *(needed for name in names for needed in METHODS[name].needs)}
    evidence: dict[str, Evidence] = {}
    pending: dict[str, Future[Evidence]] = {}
    with ThreadPoolExecutor(1) as beside:
        for name in filter(wanted.__contains__, settings.methods):
            brief = brief_for(name, subject, settings, evidence)
            found = importlib.import_module(f"trojscan.methods.{name}").measure(subject, brief)
            if callable(found) and subject.classifier.has_spare_core:
                pending[name] = beside.submit(found)
            else:
                evidence[name] = found() if callable(found) else found
    evidence |= {name: future.result() for name, future in pending.items()}
    for name, found in evidence.items():
        if not all(map(math.isfinite, found.features.values())):
            raise UnscannableError(Cause.NUMERIC, f"The model gave NaN or infinite values during the {name} method.")
    return evidence
