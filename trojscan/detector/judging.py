"""Measurements in; a score, a threshold and a finding to quote for each model out."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from trojscan.base.settings import Settings
from trojscan.detector import quoting
from trojscan.detector.builtin import BUILTIN, builtin_detector, require_calibrated
from trojscan.detector.detector import Detector
from trojscan.detector.fusion import probability
from trojscan.detector.table import FeatureTable, feature_table
from trojscan.methods.readings import MeasuredNetwork, Reading
from trojscan.run.records import ModelRecord
from trojscan.searches.findings import Finding

_PROVEN_LOG_ODDS = 100.0


@dataclass(frozen=True)
class Judgement:
    """`judged` has the worst `network` of each model with a score, indexed by the model's place in `records`."""

    records: Sequence[ModelRecord]
    table: FeatureTable
    judged: pd.DataFrame
    origin: str  # builtin, fitted or given
    detector: Detector
    settings: Settings
    false_alarm_rate: float

    def network(self, place: int) -> MeasuredNetwork | None:
        """The one that decided."""
        networks = self.records[place].measurement.networks
        return networks[self.judged.network.get(place, 0)] if networks else None

    def quoted(self, place: int) -> tuple[Reading, str, Finding] | None:
        """The likeliest backdoor of a model, with its reading and its group."""
        network, key = self.network(place), self.judged.quoted.get(place)
        if network and key and (reading := network.reading_of(*key)):
            return reading, key[1], reading.findings[key[1]]
        return None


def score_table(
    table: FeatureTable, settings: Settings, chosen: Detector | str | None, rate: float
) -> tuple[pd.DataFrame, str, Detector]:
    """Applies the chosen detector; or else fits one where there are labels enough; or else applies the built-in one."""
    if isinstance(chosen, Detector):
        return chosen.judge(table, rate), "given", chosen
    if chosen is None and table.facts.label.notna().any():
        from trojscan.detector import fitting  # scikit-learn takes a second to import

        if fitting.can_fit(table):
            detector, held_out = fitting.fit(table, settings), fitting.judge_out_of_fold(table, settings, rate)
            rest = detector.judge(table.rows(table.facts.index.difference(held_out.index)), rate)
            return pd.concat([held_out, rest]).sort_index(), "fitted", detector
    if len(table):
        require_calibrated(settings)
    detector = builtin_detector(settings, {*table.facts.condition, *table.facts.unaided})
    return detector.judge(table, rate), BUILTIN, detector


def worst_networks(table: FeatureTable, scored: pd.DataFrame) -> pd.DataFrame:
    """A row for each record with a score. A network that the evidence cannot clear is worse than any that it can."""
    rows = scored.join(table.facts[["record", "network", "label"]]).assign(flagged=scored.score > scored.threshold)
    rows = rows.assign(open=~rows.can_clear, excess=rows.score - rows.threshold, probability=probability(rows.score))
    worst = rows.sort_values(["flagged", "open", "excess"], ascending=False, kind="stable").drop_duplicates("record")
    return worst[worst.score.notna()].set_index("record").sort_index().drop(columns="open")


def judge(
    records: Sequence[ModelRecord], settings: Settings, chosen: Detector | str | None, false_alarm_rate: float
) -> Judgement:
    table = feature_table(records, settings.methods)
    scored, origin, detector = score_table(table, settings, chosen, false_alarm_rate)
    networks = [
        records[place].measurement.networks[index] for place, index in table.facts[["record", "network"]].to_numpy()
    ]
    # The searches that a flag made needless are missing, should another detector or rate now lift that flag.
    scored = scored.assign(can_clear=scored.can_clear & np.array([not of.plan.stopped_by for of in networks], bool))
    proven = [any(found.proven for found in quoting.findings_of(network).values()) for network in networks]
    scored = (
        scored.assign(score=scored.score.mask(proven, _PROVEN_LOG_ODDS), threshold=scored.threshold.fillna(0))
        if any(proven)
        else scored
    )
    keys = [
        quoting.quoted(network, odds if isinstance(odds, dict) else {})
        for network, odds in zip(networks, scored.findings, strict=True)
    ]
    judged = worst_networks(table, scored.assign(quoted=pd.Series(keys, scored.index, object)))
    return Judgement(records, table, judged, origin, detector, settings, false_alarm_rate)
