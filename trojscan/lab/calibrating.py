"""Turns the calibration features into the built-in detector's experts and out-of-fold scores."""

import json
from dataclasses import asdict, replace

import numpy as np
import pandas as pd

from trojscan.base.settings import digest
from trojscan.detector.calibration import CalibratedMethod, Calibration, Population
from trojscan.detector.experts import Linear, expert_scores, soft_maximum
from trojscan.lab.calibration_table import CalibrationTable, mistaken_column
from trojscan.lab.expert_fitting import Source, fit_experts
from trojscan.methods.plan import CLASS_IMAGE_POPULATIONS, LARGE_POPULATIONS, Condition, Witnessed
from trojscan.methods.table import INVERSION, METHODS
from trojscan.searches.catalogue import GROUPS, SEARCHES, Level

FOLDS = 5
_LEAST_MODELS = 12  # of each kind, for a method to count in a population
_SECOND_OPINION = 1.0  # log-odds off, so that siblings who only agree with the first opinion do not double its odds
_LEVELS = {group.name: search.level for search in SEARCHES.values() for group in search.groups}
_OPTIONAL = {group.name for search in SEARCHES.values() if search.few_classes_alone for group in search.groups}
_ALWAYS = {"margin", "composure", "enough_classes", "few_classes"}
# The large models are too few to learn which of the features are idle, so these were chosen by cross-validation.
_LARGE_FEATURES = {
    "probe": _ALWAYS | {"overreach", "raced", "unexplained", "slight_row", "uniformity"},
    "probed_pair": _ALWAYS
    | {"steadiness", "unexplained_share", "unexplained_success", "novelty", "sure", "nearness", "unlike_target"},
}
# A quick scan rests on one search, whose scores on clean models differ too much between trainers for a threshold of its
# own. With this one it flags nothing that a standard scan would clear.
_THRESHOLD_LEVELS = {"quick": "standard"}
Fitted = tuple[dict[str, Linear], pd.DataFrame]  # experts, and each one's out-of-fold scores


def _sources(table: CalibrationTable, rows: pd.DataFrame, method: str) -> dict[str, Source]:
    sources: dict[str, Source] = {}
    chosen = _LARGE_FEATURES if rows.unaided.isin(LARGE_POPULATIONS).all() else {}
    for name, column in table.columns.items():
        if column.method == method and rows[name].notna().any():
            kind = GROUPS[column.group].expert if method == INVERSION else column.group
            if column.witnessed or kind not in chosen or column.feature in chosen[kind]:
                sources.setdefault(column.group, Source(kind, {})).columns[column.feature] = name
    return sources


def _fit(table: CalibrationTable, rows: pd.DataFrame, method: str) -> Fitted | None:
    if not (sources := _sources(table, rows, method)):
        return None
    values = rows[[name for source in sources.values() for name in source.columns.values()]].dropna(how="all")
    rows = rows.loc[values.index]
    labels, directed = rows.label.to_numpy(int), METHODS[method].directed
    if np.bincount(labels, minlength=2).min() < _LEAST_MODELS:
        return None
    taught = pd.DataFrame(
        {group: rows[mistaken_column(group)] != 1 if method == INVERSION else True for group in sources}, rows.index
    )
    folds = rows.model.map(lambda model: int(digest(model), 16) % FOLDS).to_numpy()
    scores = [
        expert_scores(fit_experts(sources, values[known], labels[known], taught[known], directed), values[~known])
        for known in (folds != fold for fold in range(FOLDS))
    ]
    return fit_experts(sources, values, labels, taught, directed), pd.concat(scores)


def _fit_apart(table: CalibrationTable, rows: pd.DataFrame, method: str) -> Fitted | None:
    """A search that only some of the models get would take their patches from the experts that the others rely on."""
    columns = [name for name, column in table.columns.items() if column.group in _OPTIONAL and rows[name].notna().any()]
    joint = _fit(table, rows, method)
    if joint and method == INVERSION and columns:
        apart = _fit(table, rows.assign(**dict.fromkeys(columns, np.nan)), method) or joint
        return joint[0] | apart[0], apart[1].combine_first(joint[1])
    return joint


def _with_siblings(alone: Fitted, heard: Fitted) -> Fitted:
    """Both sets of experts speak, so what siblings say can only raise a score."""
    named = {group: f"{group}, with siblings" for group in heard[0]}
    second = {named[group]: replace(of, bias=round(of.bias - _SECOND_OPINION, 4)) for group, of in heard[0].items()}
    return alone[0] | second, (heard[1] - _SECOND_OPINION).rename(columns=named).join(alone[1])


def _scores_by_level(fitted: Fitted, rows: pd.DataFrame, method: str) -> dict[str, list[float | None]]:
    """A level's score joins the searches up to it, for the models that were searched that far."""
    (experts, scores), by_level = fitted, {}
    scores, reached = (
        scores.reindex(rows.index),
        rows.level.map(lambda name: Level[name.upper()], "ignore").astype(float),
    )
    for level in Level:
        if method != INVERSION:
            joined = soft_maximum(scores)
        elif (reached >= level).any():
            ran = [name for name, expert in experts.items() if _LEVELS[expert.group] <= level]
            joined = np.where(reached >= level, soft_maximum(scores[ran]), np.nan)
        else:
            continue
        by_level[level.name.lower()] = [None if np.isnan(score) else round(float(score), 2) for score in joined]
    return by_level


def _population(fits: dict[str, Fitted], rows: pd.DataFrame) -> Population:
    methods, on_class_images = {}, rows.unaided.isin(CLASS_IMAGE_POPULATIONS).all()
    for name, fitted in fits.items():
        # What undirected features learn is the make-up of the calibration zoo, and on other zoos they score at chance.
        # Beside the searches on examples, whose features include the last layer's, the other methods add nothing.
        leads = name == INVERSION or (on_class_images and METHODS[name].joins_class_images)
        rank = 0 if leads else 1 if METHODS[name].directed else 2
        methods[name] = CalibratedMethod(fitted[0], _scores_by_level(fitted, rows, name), rank, METHODS[name].probes)
    borrowed = _THRESHOLD_LEVELS if (rows.level == "standard").any() else {}
    return Population(rows.label.astype(int).tolist(), methods, bands=rows.band.tolist(), threshold_levels=borrowed)


def calibrate(table: CalibrationTable) -> Calibration:
    by_population = {str(name): rows.set_index("model", drop=False) for name, rows in table.rows.groupby("population")}
    populations = {}
    for name in sorted(table.rows.unaided.unique()):
        rows = by_population[name]
        fits = {method: fitted for method in METHODS if (fitted := _fit_apart(table, rows, method))}
        populations[name] = _population(fits, rows)
        for by in Witnessed:
            heard = by_population.get(witnessed := Condition(name, "").witnessed(by).population)
            if heard is not None and (fitted := _fit(table, heard, INVERSION)):
                only_raises = by is Witnessed.SIBLINGS
                population = _population(
                    {INVERSION: _with_siblings(fits[INVERSION], fitted) if only_raises else fitted}, heard
                )
                populations[witnessed] = replace(population, joined_as=name if only_raises else None)
    return Calibration(table.provenance["versions"], populations)


def as_json(calibration: Calibration) -> str:
    return json.dumps(asdict(calibration), separators=(",", ":")).replace("},", "},\n") + "\n"
