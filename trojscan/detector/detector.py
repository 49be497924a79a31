"""A detector: features in, calibrated scores out. It is plain data, stored as JSON."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd

from trojscan.base import storage
from trojscan.base.errors import TrojscanError, describe
from trojscan.base.secrets import redact
from trojscan.base.settings import EFFORTS, FORMAT_VERSION, Settings, check_format_version
from trojscan.detector.fusion import Fusion
from trojscan.detector.table import FeatureTable
from trojscan.detector.trees import Trees, with_score
from trojscan.methods.table import method_named

_MAX_FILE_BYTES = 256 << 20
_JUDGED = {"score": float, "threshold": float, "can_clear": bool, "contributions": object, "findings": object}
_LARGE_IN_FORMAT_1 = {"examples/large": "large examples/quick", "synthetic/large": "large synthetic/quick"}


@dataclass(frozen=True)
class Detector:
    methods: dict[str, dict[str, Any]]  # the options of each method that it reads
    versions: dict[str, int | str]
    effort: str
    fusions: dict[str, Fusion]  # by condition
    labelled: dict[str, int] = field(default_factory=dict)  # the user's models that it was fitted on, by SHA-256
    architecture: str | None = None  # that all those models share; weight statistics apply to no other
    trees: dict[str, Trees] = field(default_factory=dict)  # by condition; its fusion reads their score as a feature

    def judge(self, table: FeatureTable, false_alarm_rate: float) -> pd.DataFrame:
        """`Fusion.judge` for each row. The score is NaN where the detector knows no models of the row's kind."""
        facts, values = table.facts, table.values.copy()
        bound = [name for name, column in table.columns.items() if method_named(column.method).one_architecture]
        values.loc[facts.architecture != self.architecture, bound] = np.nan
        conditions = facts.condition.where(facts.condition.isin(self.fusions), facts.unaided)
        # Any network of an entry can raise the alarm, so they share its rate.
        parts = [
            self._judge_alike(str(condition), values.loc[rows.index], false_alarm_rate / rows.networks)
            for condition, rows in facts.groupby(conditions)
            if condition in self.fusions
        ]
        judged = (pd.concat(parts) if parts else pd.DataFrame(columns=list(_JUDGED))).reindex(facts.index)
        return judged.assign(can_clear=judged.can_clear.eq(True)).astype(_JUDGED)

    def _judge_alike(self, condition: str, values: pd.DataFrame, false_alarm_rates: pd.Series) -> pd.DataFrame:
        if trees := self.trees.get(condition):
            values = with_score(values, trees.score(values))
        return self.fusions[condition].judge(values, false_alarm_rates)

    def check(self, settings: Settings) -> None:
        """Refuses features other than those that it was fitted on."""
        problems = [f"--effort {self.effort}, not {settings.effort}"] if self.effort != settings.effort else []
        for name, options in self.methods.items():
            if name not in settings.methods:
                problems.append(f"the method {name}, which this scan leaves out")
            elif self.versions[name] != settings.versions[name]:
                raise TrojscanError(
                    f"the detector was fitted on version {self.versions[name]} of {name}, and these features are of "
                    f"version {settings.versions[name]}; scan its labelled models again, then run `trojscan fit`"
                )
            elif options != settings.methods[name]:
                problems.append(f"other options for {name}")
        if problems:
            raise TrojscanError(f"the detector was fitted with {'; '.join(problems)}; match it, or fit a new one")

    def save(self, location: str) -> None:
        storage.write_bytes(location, json.dumps({"format_version": FORMAT_VERSION} | asdict(self)).encode())

    @classmethod
    def load(cls, location: str) -> Self:
        name = redact(location)
        try:
            if storage.info(location).size > _MAX_FILE_BYTES:
                raise ValueError("it is too large")
            data = json.loads(storage.read_bytes(location), parse_constant=_refuse_constant)
            if check_format_version(data.pop("format_version"), name) == 1:
                data["fusions"] = {
                    _LARGE_IN_FORMAT_1.get(condition, condition): fusion | {"clearing": list(fusion["experts"])}
                    for condition, fusion in data["fusions"].items()
                }
            fusions = {key: Fusion.from_data(of) for key, of in data["fusions"].items()}
            trees = {key: Trees(**of) for key, of in data.get("trees", {}).items()}
            detector = cls(**data | {"fusions": fusions, "trees": trees})
            detector._try_out()
        except FileNotFoundError:
            raise TrojscanError(
                f"there is no detector at {name}; give a file from `trojscan fit`, or `builtin`"
            ) from None
        except storage.StorageError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, IndexError, RecursionError) as error:
            raise TrojscanError(f"{name} is not a trojscan detector ({describe(error)})") from None
        return detector

    def _try_out(self) -> None:
        """Finds a damaged file now, and not after a night of scanning."""
        if self.effort not in EFFORTS or not self.fusions or self.versions.keys() != self.methods.keys():
            raise ValueError("its effort, versions or fusions are missing")
        for condition in self.fusions:
            self._judge_alike(condition, pd.DataFrame(index=[0]), pd.Series([0.05]))


def _refuse_constant(name: str) -> None:
    raise ValueError(f"it holds {name}")
