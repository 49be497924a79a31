"""When a scan may stop: further searches and siblings can only raise the built-in score, so a flag is final."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass

import pandas as pd

from trojscan.base.settings import Settings, digest
from trojscan.detector.builtin import builtin_detector, calibrated_methods
from trojscan.detector.fusion import Fusion, threshold_for
from trojscan.methods.plan import Condition, Witnessed
from trojscan.methods.table import INVERSION

_STRICTER = 10  # times fewer false alarms, so that the flag also stands in a stricter report


@dataclass(frozen=True)
class _Bar:
    """The score that ends the scans of one condition."""

    fusion: Fusion
    threshold: float
    key: str


class PastDoubt:
    """A `StoppingRule`. It works out a condition's weights only when a scan of that condition asks."""

    def __init__(self, settings: Settings, false_alarm_rate: float) -> None:
        self._settings, self._false_alarm_rate = settings, false_alarm_rate
        self._bars: dict[Condition, _Bar | None] = {}

    def _work_out(self, condition: Condition) -> _Bar | None:
        wanted = {str(condition), str(condition.witnessed(Witnessed.SIBLINGS))}
        fusions = builtin_detector(self._settings, wanted).fusions
        if not (alone := fusions.get(str(condition))):
            return None
        threshold = max(threshold_for(fusion.clean_scores, self._false_alarm_rate) for fusion in fusions.values())
        return _Bar(alone, threshold, digest(asdict(alone), threshold))

    def _bar(self, condition: Condition) -> _Bar | None:
        if condition not in self._bars:
            self._bars[condition] = self._work_out(condition)
        return self._bars[condition]

    def key(self, condition: Condition) -> str:
        return bar.key if (bar := self._bar(condition)) else ""

    def is_met(self, condition: Condition, features: Mapping[str, float]) -> bool:
        bar, heard = self._bar(condition), {name.partition(".")[0] for name in features}
        # Unlike another search, another method can lower the score.
        if not bar or bar.fusion.experts.keys() - heard:
            return False
        return bool(bar.fusion.score(pd.DataFrame([features]))[0] > bar.threshold)


def stopping_rule(settings: Settings, false_alarm_rate: float) -> PastDoubt | None:
    """For a scan that the built-in detector judges, without a witness that could lower a score."""
    if settings.effort == "thorough" or INVERSION not in calibrated_methods(settings):
        return None
    return PastDoubt(settings, false_alarm_rate / _STRICTER)
