"""When a scan may stop: further searches and siblings can only raise the built-in score, so a flag is final."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property

import pandas as pd

from trojscan.base.settings import Settings, digest
from trojscan.detector.builtin import builtin_detector, calibrated_methods
from trojscan.detector.fusion import Fusion, threshold_for
from trojscan.methods.plan import Condition, Witnessed
from trojscan.methods.table import INVERSION

_STRICTER = 10  # times fewer false alarms, so that the flag also stands in a stricter report


@dataclass(frozen=True)
class PastDoubt:
    """A `StoppingRule`."""

    fusions: dict[str, Fusion]
    false_alarm_rate: float

    @cached_property
    def key(self) -> str:
        return digest(asdict(self))

    def is_met(self, condition: Condition, features: Mapping[str, float]) -> bool:
        if not (alone := self.fusions.get(str(condition))):
            return False
        heard = self.fusions.get(str(condition.witnessed(Witnessed.SIBLINGS)), alone)
        threshold = max(threshold_for(fusion.clean_scores, self.false_alarm_rate) for fusion in (alone, heard))
        return bool(alone.score(pd.DataFrame([features]))[0] > threshold)


def stopping_rule(settings: Settings, false_alarm_rate: float) -> PastDoubt | None:
    """For a scan that the built-in detector judges, without a witness that could lower a score."""
    if settings.effort == "thorough" or INVERSION not in calibrated_methods(settings):
        return None
    return PastDoubt(builtin_detector(settings).fusions, false_alarm_rate / _STRICTER)
