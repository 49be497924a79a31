"""What can be done with finished runs, without measuring again."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from trojscan.base import storage
from trojscan.base.errors import TrojscanError
from trojscan.base.settings import check_false_alarm_rate
from trojscan.detector.model import Detector
from trojscan.detector.reducer import BUILTIN, Judgement, evaluation, feature_table, judge
from trojscan.jobs.options import Location, load_detector
from trojscan.jobs.scan import keep_detector, publish
from trojscan.methods import METHODS
from trojscan.report import history
from trojscan.run.description import RunDescription
from trojscan.run.status import RunClaim
from trojscan.run.store import FeatureStore


def _current(run: str) -> RunDescription:
    description = RunDescription.load(run)
    if outdated := [name for name, version in description.versions.items() if METHODS[name].version != version]:
        raise TrojscanError(
            f"{storage.redact(run)} holds features of another version of {', '.join(outdated)}; scan again"
        )
    return description


def rejudge(run: str, detector: Location | None = None, false_alarm_rate: float | None = None) -> Judgement:
    """As the scan judged, but for what is given here."""
    description = _current(run)
    if detector is None and description.detector:
        detector = BUILTIN if description.detector == BUILTIN else storage.join(run, description.detector)
    chosen = load_detector(detector)
    if isinstance(chosen, Detector):
        chosen.check(description.settings)
    rate = description.false_alarm_rate if false_alarm_rate is None else false_alarm_rate
    check_false_alarm_rate(rate)
    return judge(FeatureStore(run).read(), description.settings, chosen, rate)


def report(run: Location, detector: Location | None = None, false_alarm_rate: float | None = None) -> pd.DataFrame:
    """Write the verdicts and the report again from the stored features."""
    run = storage.absolute(run)
    description = _current(run)
    with RunClaim(run):
        judgement = rejudge(run, detector, false_alarm_rate)
        chosen = description.detector if detector is None else keep_detector(run, load_detector(detector))
        replace(description, detector=chosen, false_alarm_rate=judgement.false_alarm_rate).save(run)
        return publish(run, judgement, description.audit)


def evaluate(run: Location, by: Sequence[str] | None = None, detector: Location | None = None) -> dict[str, Any] | None:
    """Figures for the fusion and for each method on the run's labelled models, or None if there are none."""
    judgement = rejudge(storage.absolute(run), detector)
    columns = {name for record in judgement.records for name in record.columns}
    if unknown := set(by or ()) - columns:
        raise TrojscanError(
            f"the manifest has no column {min(unknown)}; it has {', '.join(sorted(columns)) or 'no others'}"
        )
    return evaluation(judgement, list(by) if by else None)


def fit(runs: Sequence[Location], out: Location) -> Detector:
    """Fit a detector on the labelled models of runs that were scanned alike, and save it."""
    from trojscan.detector import fitting

    folders = [storage.absolute(run) for run in runs]
    settings = _current(folders[0]).settings
    for folder in folders[1:]:
        other = _current(folder).settings
        if (other.methods, other.effort) != (settings.methods, settings.effort):
            raise TrojscanError(
                f"{storage.redact(folder)} was scanned with other methods or effort than {storage.redact(folders[0])}"
            )
    records = [record for folder in folders for record in FeatureStore(folder).read()]
    detector = fitting.fit(feature_table(records, settings), settings)
    detector.save(storage.absolute(out))
    return detector


def acknowledge(run: Location, model_id: str, note: str = "") -> None:
    run = storage.absolute(run)
    _current(run)
    history.acknowledge(run, model_id, note)
    report(run)
