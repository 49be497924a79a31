"""How well a judgement agrees with the labels: fused, for each method alone, and by the manifest's columns."""

from dataclasses import replace
from typing import Any

import pandas as pd

from trojscan.detector.builtin import BUILTIN, calibrated_methods
from trojscan.detector.judging import Judgement, score_table, worst_networks
from trojscan.detector.metrics import curves, figures, figures_by

_MOST_GROUPS = 30


def _alone(judgement: Judgement, name: str) -> pd.DataFrame:
    """As a scan with that one method would have judged."""
    settings, table = judgement.settings, judgement.table.of_methods([name])
    alone = replace(settings, methods={name: settings.methods[name]}, versions={name: settings.versions[name]})
    chosen = None if judgement.origin == "fitted" else BUILTIN
    return worst_networks(table, score_table(table, alone, chosen, judgement.false_alarm_rate)[0])


def _groupable(columns: pd.DataFrame) -> list[str]:
    return [str(name) for name in columns if 1 < columns[name].nunique() <= min(_MOST_GROUPS, len(columns) / 3)]


def evaluation(judgement: Judgement, by: list[str] | None = None) -> dict[str, Any] | None:
    """Figures on the labelled models, less those that a given detector was fitted on. `by` names columns."""
    labelled = judgement.judged[judgement.judged.label.notna()]
    fitted_on = judgement.detector.labelled if judgement.origin == "given" else {}
    judged = labelled.loc[[place for place in labelled.index if judgement.records[place].sha256 not in fitted_on]]
    if judged.empty:
        return None
    measured = {column.method for column in judgement.table.columns.values()}
    names = judgement.settings.methods if judgement.origin == "fitted" else calibrated_methods(judgement.settings)
    alone = {name: _alone(judgement, name) for name in names if name in measured}
    alone = {name: found[found.index.isin(judged.index)] for name, found in alone.items()}
    columns = pd.DataFrame([judgement.records[place].columns for place in judged.index], judged.index)
    return {
        "fused": figures(judged),
        "methods": {name: figures(found) for name, found in alone.items() if len(found)},
        "by": {name: figures_by(judged, columns[name]) for name in (_groupable(columns) if by is None else by)},
        "left_out_as_fitted_on": len(labelled) - len(judged),
        "curves": curves(judged),
    }
