"""The main job: list, measure, reduce, report."""

from dataclasses import replace
from typing import Any

import pandas as pd

from trojscan.base import storage
from trojscan.detector.builtin import builtin_detector
from trojscan.detector.model import Detector
from trojscan.detector.reducer import BUILTIN, Judgement, judge
from trojscan.jobs.options import Location, make_request
from trojscan.methods import METHODS
from trojscan.report.history import new_audit_name
from trojscan.report.outputs import write_outputs
from trojscan.run.audit import measure_zoo
from trojscan.run.description import RunDescription
from trojscan.run.status import RunClaim
from trojscan.zoo.listing import list_zoo

_GIVEN_DETECTOR = "given_detector.json"


def scan(zoo: Location, out: Location, **options: Any) -> pd.DataFrame:
    """Scan a manifest, a folder or one checkpoint into the run folder `out`, and return one verdict for each model.

    The options are those of `trojscan scan`, with underscores; `trojscan.jobs.options.make_request` lists them.
    """
    request, run = make_request(**options), storage.absolute(out)
    settings = request.settings
    entries = list_zoo(storage.absolute(zoo), request.defaults)
    if request.detector == BUILTIN or (request.detector is None and all(entry.label is None for entry in entries)):
        builtin_detector(settings)  # refuses now what it could not judge afterwards
    with RunClaim(run) as claim:
        if settings.methods.get("ulp") == {}:
            from trojscan.run.litmus import with_patterns

            settings = with_patterns(settings, entries, run)
        versions = {name: METHODS[name].version for name in settings.methods}
        description = RunDescription(settings, versions, None, request.false_alarm_rate, new_audit_name())
        description.save(run)
        records = measure_zoo(entries, run, settings, request.execution, claim)
        description = replace(description, detector=keep_detector(run, request.detector), measured=True)
        description.save(run)
        return publish(run, judge(records, settings, request.detector, request.false_alarm_rate), description.audit)


def keep_detector(run: str, detector: Detector | str | None) -> str | None:
    """Copies a given detector into the run folder, so that the report can be written again from the folder alone."""
    if not isinstance(detector, Detector):
        return detector
    detector.save(storage.join(run, _GIVEN_DETECTOR))
    return _GIVEN_DETECTOR


def publish(run: str, judgement: Judgement, audit: str, depth: Any = None) -> pd.DataFrame:
    if judgement.origin == "fitted":
        judgement.detector.save(storage.join(run, "detector.json"))
    return write_outputs(run, judgement, audit, depth)
