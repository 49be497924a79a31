"""The main job: list, measure, judge, report."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from trojscan.base import storage
from trojscan.base.secrets import redact
from trojscan.base.settings import DEFAULT_FALSE_ALARM_RATE, DEFAULT_SIBLINGS
from trojscan.detector.builtin import BUILTIN, require_calibrated
from trojscan.detector.detector import Detector
from trojscan.detector.judging import judge
from trojscan.detector.stopping import stopping_rule
from trojscan.jobs.options import Location, Request, make_request
from trojscan.jobs.publishing import keep_detector, publish
from trojscan.report.acknowledgements import Acknowledgement, keep_given, read_file
from trojscan.report.gate import parse_fail_on
from trojscan.report.history import new_audit_name
from trojscan.report.registry_tags import versions_among
from trojscan.run.audit import measure_zoo
from trojscan.run.description import DEFAULT_FAIL_ON, RunDescription, refuse_foreign_folder
from trojscan.run.status import RunClaim
from trojscan.zoo.columns import anchored
from trojscan.zoo.listing import survey_zoo

_NOT_OF_THE_REQUEST = ("zoo", "out", "exclude", "fail_on", "acknowledgements", "tag_versions", "unknown")


def scan(
    zoo: Location,
    out: Location,
    *,
    examples: Location | None = None,
    architecture: str | None = None,
    input_shape: str | Sequence[int] | None = None,
    resize: int | None = None,
    crop: int | None = None,
    min_max: bool | None = None,
    channel_order: str | None = None,
    pixel_range: float | None = None,
    mean: str | float | Sequence[float] | None = None,
    std: str | float | Sequence[float] | None = None,
    task: str | None = None,
    methods: str | Iterable[str] | None = None,
    method_options: Mapping[str, Any] | None = None,
    effort: str | None = None,
    false_alarm_rate: float = DEFAULT_FALSE_ALARM_RATE,
    detector: Location | Detector | None = None,
    timeout: float | None = None,
    trust_code: bool = False,
    seed: int = 0,
    trust_modules: Iterable[str] = (),
    witness: Location | Sequence[Location] | None = None,
    siblings: int = DEFAULT_SIBLINGS,
    exclude: str | Sequence[str] = (),
    fail_on: str | Iterable[str] = DEFAULT_FAIL_ON,
    acknowledgements: Location | None = None,
    tag_versions: bool = False,
    workers: int | None = None,
    address: str | None = None,
    gpu_share: float | None = None,
    **unknown: Any,
) -> pd.DataFrame:
    """Scan a manifest, a folder or one checkpoint into the run folder `out`, and return one verdict for each model.

    The options are those of `trojscan scan`. Those from `examples` to `task`, and `witness`, fill empty manifest cells.
    The column `fails` and `attrs["summary"]["exit_status"]` follow `fail_on` and the acknowledgements.
    """
    options = {name: value for name, value in locals().items() if name not in _NOT_OF_THE_REQUEST}
    globs = [exclude] if isinstance(exclude, str) else list(exclude)
    given = None if acknowledgements is None else read_file(storage.absolute(acknowledgements))
    request = make_request(**options, **unknown)
    places = storage.absolute(zoo), storage.absolute(out)
    return _scan(*places, request, globs, parse_fail_on(fail_on), given, tag_versions)


def _scan(
    zoo: str,
    run: str,
    request: Request,
    exclude: list[str],
    fail_on: list[str],
    given: list[Acknowledgement] | None,
    tag: bool,
) -> pd.DataFrame:
    refuse_foreign_folder(run)
    settings, survey = request.settings, survey_zoo(zoo, request.defaults, exclude, run)
    rule = None
    if request.detector == BUILTIN or (
        request.detector is None and all(entry.label is None for entry in survey.entries)
    ):
        require_calibrated(settings)  # refuses now what it could not judge afterwards
        if not any(entry.witnesses for entry in survey.entries):
            rule = stopping_rule(settings, request.false_alarm_rate)
    if tag:
        versions_among(entry.uri for entry in survey.entries)
    with RunClaim(run) as claim:
        survey.remember()
        if settings.methods.get("ulp") == {}:
            from trojscan.run.litmus import with_patterns

            settings = with_patterns(settings, survey.entries, run)
        description = RunDescription(
            settings,
            None,
            request.false_alarm_rate,
            new_audit_name(),
            models=len(survey.entries),
            excluded=len(survey.excluded),
            other_files=survey.others,
            fail_on=fail_on,
            zoo=redact(zoo),
            defaults={name: redact(text) for name, text in anchored(request.defaults, storage.absolute(".")).items()},
            exclude=[redact(glob) for glob in exclude],
        )
        description.save(run)
        keep_given(run, given)
        records = measure_zoo(survey.entries, run, settings, request.execution, claim, rule)
        description = replace(description, detector=keep_detector(run, request.detector), measured=True)
        description.save(run)
        return publish(run, judge(records, settings, request.detector, request.false_alarm_rate), description, tag)
