"""Runs the chosen methods on one model."""

import importlib
import math
from collections.abc import Collection

from trojscan.errors import Cause, UnscannableError
from trojscan.methods import METHODS
from trojscan.methods.subject import Brief, Evidence, Subject, seeded
from trojscan.settings import Settings


def brief_for(name: str, subject: Subject, settings: Settings, evidence: dict[str, Evidence]) -> Brief:
    needed = {other: evidence[other] for other in METHODS[name].needs}
    return Brief(METHODS[name].share * subject.passes, settings.methods[name], seeded(settings.seed, name), needed)


def run_methods(subject: Subject, settings: Settings, names: Collection[str]) -> dict[str, Evidence]:
    """The named methods, and the ones whose evidence they need."""
    wanted = {*names, *(needed for name in names for needed in METHODS[name].needs)}
    evidence: dict[str, Evidence] = {}
    for name in filter(wanted.__contains__, settings.methods):
        brief = brief_for(name, subject, settings, evidence)
        evidence[name] = importlib.import_module(f"trojscan.methods.{name}").measure(subject, brief)
        if not all(map(math.isfinite, evidence[name].features.values())):
            raise UnscannableError(Cause.NUMERIC, f"The model gave NaN or infinite values during the {name} method.")
    return evidence
