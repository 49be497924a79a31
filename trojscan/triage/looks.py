"""Measures a model once more, with randomness that its scan did not have, and judges that alone."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from trojscan.base.errors import TrojscanError
from trojscan.base.settings import Settings, digest
from trojscan.detector.builtin import BUILTIN
from trojscan.detector.detector import Detector
from trojscan.detector.judging import Judgement, judge
from trojscan.methods.plan import LEAST_EXAMPLES
from trojscan.methods.readings import MeasuredNetwork, Reading, Testimony
from trojscan.methods.runner import Taken, run_plan
from trojscan.methods.subject import Subject
from trojscan.methods.table import INVERSION, choose_methods
from trojscan.run.evidence import Arrays
from trojscan.run.preparing import Prepared
from trojscan.run.progress import report_stage
from trojscan.run.records import Measurement, ModelRecord
from trojscan.run.scanner import make_subject, measured
from trojscan.triage.case import Case
from trojscan.zoo.examples import Examples

_KEPT_EXAMPLES = 0.9


@dataclass(frozen=True)
class Look:
    subject: Subject
    network: MeasuredNetwork
    taken: Mapping[str, Taken]

    def arrays(self, reading: Reading, group: str) -> Arrays:
        return next(one.arrays for one in self.taken.values() if one.reading is reading).get(group, {})

    @property
    def triggers(self) -> dict[str, Arrays]:
        """The arrays of every search's findings, by group."""
        searches = (one for one in self.taken.values() if one.reading.method == INVERSION)
        return {group: arrays for one in searches for group, arrays in one.arrays.items()}


def _most_of(examples: Examples, seed: int) -> Examples:
    """The split into searched and unseen images follows from the set, so leaving a few out draws another one."""
    count = max(LEAST_EXAMPLES, round(_KEPT_EXAMPLES * len(examples.names)))
    rows = np.sort(np.random.default_rng(seed).permutation(len(examples.names))[:count])
    labels, groups = (None if of is None else of[rows] for of in (examples.labels, examples.groups))
    return Examples([examples.names[row] for row in rows], examples.pixels[rows], labels, groups)


class Looker:
    """Its seeds follow from the run's and from `purpose`, so asking again gives the same answer."""

    def __init__(self, case: Case, purpose: str) -> None:
        self._case, self._seeds = case, self._new_seeds(case.settings.seed, purpose)
        own, stated = case.judgement.detector, case.settings
        # A detector that was fitted on this model knows its label.
        is_builtin = case.judgement.origin == BUILTIN or case.record.sha256 in own.labelled
        self._detector: Detector | str = BUILTIN if is_builtin else own
        today = choose_methods([*stated.methods, INVERSION], None, stated.methods, trust_code=stated.trust_code)
        effort = "standard" if is_builtin and stated.effort == "quick" else stated.effort
        self.settings: Settings = replace(stated, methods=today.methods, versions=today.versions, effort=effort)
        if not is_builtin:
            own.check(self.settings)

    @staticmethod
    def _new_seeds(seed: int, purpose: str) -> Iterator[int]:
        while True:
            yield (seed := int(digest(seed, purpose)[:8], 16))

    def look(self, prepared: Prepared) -> Look:
        settings = replace(self.settings, seed=next(self._seeds))
        prepared = replace(prepared, examples=prepared.examples and _most_of(prepared.examples, settings.seed))
        subject = make_subject(prepared, self._case.entry, settings)
        subject.sha256 = self._case.record.sha256
        taken = run_plan(subject, settings, on_step=report_stage)
        return Look(subject, measured(prepared, subject, {step: one.reading for step, one in taken.items()}), taken)

    def judge(self, network: MeasuredNetwork, rate: float, testimony: Testimony | None = None) -> Judgement:
        """`rate` is the false-alarm rate of the whole entry, which its networks share."""
        record = ModelRecord("", measurement=Measurement((replace(network, testimony=testimony),)))
        judgement = judge([record], self.settings, self._detector, rate / len(self._case.record.measurement.networks))
        if not (judgement.judged.can_clear | judgement.judged.flagged).any():
            raise TrojscanError("the detector cannot judge it on these examples; give ten or more, of several classes")
        return judgement
