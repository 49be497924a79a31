"""Runs the steps of a plan on one model."""

import math
import pkgutil
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from trojscan.base.errors import Cause, TrojscanError, UnscannableError
from trojscan.base.settings import Settings
from trojscan.methods import inspection
from trojscan.methods.plan import INSPECTION, Step, StoppingRule, can_be_skipped, possible, stopped
from trojscan.methods.plug_ins import load_plug_in
from trojscan.methods.readings import Reading
from trojscan.methods.subject import Brief, Evidence, Subject, seeded
from trojscan.methods.table import INVERSION, METHODS, function_of, method_named
from trojscan.searches.catalogue import SEARCHES
from trojscan.searches.findings import Aim, Coverage
from trojscan.searches.material import Assignment
from trojscan.searches.results import Found, Result
from trojscan.triggers.trigger import Trigger

_TOO_FEW_IMAGES = "too few classes have two images"
_NO_PAIRS = "they are found through class pairs"


@dataclass(frozen=True)
class Taken:
    """A reading, and the arrays of each of its groups."""

    reading: Reading
    arrays: dict[str, Mapping[str, np.ndarray]]


def _search(subject: Subject, step: Step, seed: int) -> Taken:
    search, material = SEARCHES[step.name], subject.material
    work = Assignment(material, step.passes, seeded(seed, step.name), subject.plan.pairs)
    result: Result = pkgutil.resolve_name(f"trojscan.searches.{search.function}")(work)
    found: dict[str, Found] = {}
    coverage = []
    skipped = {(part.triggers, part.aim) for part in subject.plan.left_out}
    for aim in search.aims:
        groups = [group.name for group in search.groups if group.aim is aim]
        found |= dict(zip(groups, (one for one in result.found if one.aim is aim), strict=False))
        covered = result.covered.get(aim, 0)
        if covered or (search.triggers, aim) not in skipped:
            reason = None if covered else _TOO_FEW_IMAGES if subject.plan.pairs else _NO_PAIRS
            coverage.append(Coverage(search.triggers, aim, covered, possible(aim, subject.facts), reason))
    reading = Reading(
        step.method,
        step.key,
        features={group: one.features for group, one in found.items()},
        findings={group: one.finding(material) for group, one in found.items()},
        coverage=tuple(coverage),
    )
    return Taken(reading, {group: one.arrays(material, subject.names) for group, one in found.items()})


def _from_evidence(subject: Subject, step: Step, evidence: Evidence | Mapping[str, float]) -> Taken:
    evidence = Evidence(evidence) if isinstance(evidence, Mapping) else evidence
    try:
        features = {str(name): float(value) for name, value in evidence.features.items()}
    except (AttributeError, TypeError, ValueError):
        raise TrojscanError(f"the method {step.name} must return a mapping of names to numbers") from None
    group = method_named(step.method).group
    searched = Coverage(f"what {step.name} finds", Aim.ALL_TO_ONE, evidence.targets, subject.facts.classes)
    reading = Reading(
        step.method,
        step.key,
        features={group: features} if features else {},
        findings={group: evidence.finding} if evidence.finding else {},
        coverage=(searched,) if evidence.targets else (),
        paper=evidence.paper,
    )
    return Taken(reading, {group: evidence.arrays} if evidence.arrays else {})


def _best_trigger(taken: Mapping[str, Taken]) -> Trigger | None:
    findings = [
        (finding.moved / (finding.images + 1), one.arrays[group])
        for one in taken.values()
        for group, finding in one.reading.findings.items()
        if one.reading.method == INVERSION
    ]
    return Trigger.from_arrays(max(findings, key=lambda pair: pair[0])[1]) if findings else None


def brief_for(step: Step, settings: Settings, trigger: Trigger | None = None) -> Brief:
    return Brief(step.passes, settings.methods[step.method], seeded(settings.seed, step.name), trigger)


def _start(subject: Subject, step: Step, settings: Settings, taken: Mapping[str, Taken]) -> Taken | Callable[[], Taken]:
    if step.method == INVERSION:
        return _search(subject, step, settings.seed)
    if step.method == INSPECTION:
        return _from_evidence(subject, step, inspection.inspect(subject))
    measure = (pkgutil.resolve_name if step.method in METHODS else load_plug_in)(function_of(step.method))
    trigger = _best_trigger(taken) if method_named(step.method).needs else None
    found = measure(subject, brief_for(step, settings, trigger))
    return (lambda: _from_evidence(subject, step, found())) if callable(found) else _from_evidence(subject, step, found)


def _finished(started: Taken | Callable[[], Taken], name: str, seconds: float, passes: float) -> Taken:
    clock = time.perf_counter()
    taken = started() if callable(started) else started
    if not all(map(math.isfinite, taken.reading.columns().values())):
        raise UnscannableError(Cause.NUMERIC, f"The model gave NaN or infinite values during the step {name}.")
    seconds = round(seconds + time.perf_counter() - clock, 3)
    return replace(taken, reading=replace(taken.reading, seconds=seconds, passes=passes))


def _is_settled(subject: Subject, rule: StoppingRule, taken: Mapping[str, Taken]) -> bool:
    features = {name: value for one in taken.values() for name, value in one.reading.columns().items()}
    return rule.is_met(subject.plan.condition, features)


def run_plan(
    subject: Subject,
    settings: Settings,
    known: Collection[str] = (),
    on_step: Callable[[str, float], None] = lambda name, share: None,
    rule: StoppingRule | None = None,
) -> dict[str, Taken]:
    """The steps whose keys are not `known`, and those whose triggers they need.

    Once the `rule` is met, the remaining gradient searches are taken out of the subject's plan.

    A method may return the rest of its work as a function that uses the CPU alone. Where a core is spare, that runs
    while the next steps do.
    """
    needed = {name for step in subject.plan.steps if step.key not in known for name in method_named(step.method).needs}
    steps = [step for step in subject.plan.steps if step.key not in known or step.method in needed]
    already = {step.name for step in subject.plan.steps if step.key in known}
    taken: dict[str, Taken] = {}
    pending: dict[str, Future[Taken]] = {}
    cost, done, total = subject.classifier.cost, 0.0, sum(step.passes for step in steps) or 1
    settled = False
    with ThreadPoolExecutor(1) as beside:
        for step in steps:
            if rule and can_be_skipped(step) and (settled := settled or _is_settled(subject, rule, taken)):
                continue
            on_step(step.name, done / total)
            clock, passes, done = time.perf_counter(), cost.passes, done + step.passes
            started = _start(subject, step, settings, taken)
            spent = (time.perf_counter() - clock, cost.passes - passes)
            if callable(started) and subject.classifier.has_spare_core:
                pending[step.name] = beside.submit(_finished, started, step.name, *spent)
            else:
                taken[step.name] = _finished(started, step.name, *spent)
    if rule:
        subject.plan = stopped(subject.plan, subject.facts, {*taken, *already}, rule)
    return taken | {name: future.result() for name, future in pending.items()}
