"""What can be done with finished runs, without measuring again."""

from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

import pandas as pd

from trojscan.base import storage
from trojscan.base.errors import TrojscanError
from trojscan.base.secrets import redact
from trojscan.base.settings import check_false_alarm_rate
from trojscan.base.text import printable
from trojscan.detector.builtin import BUILTIN
from trojscan.detector.detector import Detector
from trojscan.detector.evaluation import evaluation
from trojscan.detector.judging import Judgement, judge
from trojscan.detector.table import feature_table
from trojscan.jobs.options import Location, load_detector
from trojscan.jobs.publishing import keep_detector, publish
from trojscan.report.redacting import without_secrets
from trojscan.run.description import RunDescription
from trojscan.run.records import ModelRecord
from trojscan.run.status import RunClaim
from trojscan.run.store import FeatureStore


def stored_records(run: str, description: RunDescription) -> list[ModelRecord]:
    records = FeatureStore(run).read(description.settings.effort)
    if len(records) < (description.models or 1):
        raise TrojscanError(f"some features are missing from {redact(run)}; scan again")
    return records


def rejudge(run: str, detector: Location | None = None, false_alarm_rate: float | None = None) -> Judgement:
    """As the scan judged, but for what is given here."""
    description = RunDescription.load(run)
    if detector is None and description.detector:
        detector = BUILTIN if description.detector == BUILTIN else storage.join(run, description.detector)
    chosen = load_detector(detector)
    if isinstance(chosen, Detector):
        chosen.check(description.settings)
    rate = description.false_alarm_rate if false_alarm_rate is None else false_alarm_rate
    check_false_alarm_rate(rate)
    return judge(stored_records(run, description), description.settings, chosen, rate)


def report(
    run: Location, detector: Location | None = None, false_alarm_rate: float | None = None, tag_versions: bool = False
) -> pd.DataFrame:
    """Write the verdicts and the report again from the stored features."""
    run = storage.absolute(run)
    description = RunDescription.load(run)
    with RunClaim(run):
        judgement = rejudge(run, detector, false_alarm_rate)
        chosen = description.detector if detector is None else keep_detector(run, load_detector(detector))
        replace(description, detector=chosen, false_alarm_rate=judgement.false_alarm_rate).save(run)
        return publish(run, judgement, description, tag_versions)


def evaluate(run: Location, by: Sequence[str] | None = None, detector: Location | None = None) -> dict[str, Any] | None:
    """Figures for the fusion and for each method on the run's labelled models, or None if there are none."""
    judgement = rejudge(storage.absolute(run), detector)
    columns = {name for record in judgement.records for name in record.columns}
    if unknown := set(by or ()) - columns:
        raise TrojscanError(
            f"the manifest has no column {min(unknown)}; it has {', '.join(sorted(columns)) or 'no others'}"
        )
    return without_secrets(evaluation(judgement, list(by) if by else None))


def fit(runs: Sequence[Location], out: Location) -> Detector:
    """Fit a detector on the labelled models of runs that were scanned alike, and save it."""
    from trojscan.detector import fitting

    folders = [storage.absolute(run) for run in runs]
    described = {folder: RunDescription.load(folder) for folder in folders}
    settings = described[folders[0]].settings
    for folder, description in described.items():
        other = description.settings
        if (other.methods, other.versions, other.effort) != (settings.methods, settings.versions, settings.effort):
            raise TrojscanError(
                f"{redact(folder)} was scanned with other methods, versions or effort than {redact(folders[0])}"
            )
    records = [record for folder, description in described.items() for record in stored_records(folder, description)]
    detector = fitting.fit(feature_table(records, settings.methods), settings)
    detector.save(storage.absolute(out))
    return detector


def place_of(model_ids: Sequence[str], wanted: str) -> int:
    """A name is also found in the form that the report shows."""
    for names in (model_ids, [printable(name) for name in model_ids]):
        if wanted in names:
            return names.index(wanted)
    close = get_close_matches(wanted, model_ids, 1)
    raise TrojscanError(f"this run has no model named {wanted!r}" + "".join(f"; did you mean {n!r}?" for n in close))
