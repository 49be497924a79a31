"""Leaves a judgement, and the detector behind it, in a run folder."""

import pandas as pd

from trojscan.base import storage
from trojscan.detector.detector import Detector
from trojscan.detector.judging import Judgement
from trojscan.report.outputs import write_outputs
from trojscan.report.registry_tags import tag_versions
from trojscan.run.description import RunDescription

_GIVEN_DETECTOR = "given_detector.json"


def keep_detector(run: str, detector: Detector | str | None) -> str | None:
    """Copies a given detector into the run folder, so that the report can be written again from the folder alone."""
    if not isinstance(detector, Detector):
        return detector
    detector.save(storage.join(run, _GIVEN_DETECTOR))
    return _GIVEN_DETECTOR


def publish(run: str, judgement: Judgement, description: RunDescription, tag: bool = False) -> pd.DataFrame:
    if judgement.origin == "fitted":
        judgement.detector.save(storage.join(run, "detector.json"))
    verdicts = write_outputs(run, judgement, description)
    if tag:
        tag_versions(verdicts)
    return verdicts
