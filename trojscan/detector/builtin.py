"""The built-in detector.

`builtin.json` holds each method's experts and its out-of-fold scores on the calibration models. The weights that join
the methods, and the clean scores that set the threshold, are worked out from those for whichever methods are chosen.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict
from functools import cache
from importlib import resources
from typing import Any

import numpy as np
import pandas as pd

from trojscan.base.errors import TrojscanError
from trojscan.base.settings import FORMAT_VERSION, Settings
from trojscan.detector.experts import balanced_weights, fit_experts, method_score
from trojscan.detector.model import LARGE, PAIR_GROUPS, Detector, Fusion, conditions, read_experts
from trojscan.methods import METHODS, select

FILE = "builtin.json"
_CARRIES_TO_LARGE_IMAGES = ("head", "inversion")
_FOLDS = 5
_SPARSITY = 1.5  # nats that a method must save, per unit of weight, to count at all


@cache
def _shipped() -> dict[str, Any]:
    return json.loads(resources.files(__package__).joinpath(FILE).read_text())


def _join(scores: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, float]:
    """Logistic regression without negative weights, by coordinate-wise Newton steps."""
    columns = np.column_stack([scores, np.ones(len(labels))])
    importance, weights = balanced_weights(labels), np.zeros(columns.shape[1])
    for _ in range(60):
        for index, column in enumerate(columns.T):
            predicted = 1 / (1 + np.exp(-(columns @ weights).clip(-30, 30)))
            is_method = index < scores.shape[1]
            slope = importance @ ((predicted - labels) * column) + _SPARSITY * is_method * (scores.shape[1] > 1)
            weights[index] -= np.clip(slope / (importance @ (predicted * (1 - predicted) * column**2) + 1), -0.3, 0.3)
            weights[index] = max(weights[index], 0) if is_method else weights[index]
    return weights[:-1].round(4), round(float(weights[-1]), 4)


def _fusion(calibration: dict[str, Any], names: list[str], condition: str) -> Fusion:
    inputs, effort = condition.split("/")
    # What undirected features learn is the make-up of the calibration zoo, and on other zoos they score at chance.
    names = [name for name in names if METHODS[name].directed] or names
    if effort == LARGE:
        effort, names = "quick", [name for name in names if name in _CARRIES_TO_LARGE_IMAGES] or names
    if not names:  # nothing calibrated: even odds for every model, until labels teach more
        return Fusion({}, {}, 0.0, [], [])
    entries = {
        name: calibration["methods"][name].get(inputs) or calibration["methods"][name]["examples"] for name in names
    }
    columns = [entry["scores"].get(effort) or entry["scores"]["standard"] for entry in entries.values()]
    scores = np.array(columns, float).T
    complete = ~np.isnan(scores).any(1)
    scores, labels = scores[complete], np.array(calibration["labels"])[complete]
    weights, bias = _join(scores, labels)
    if not weights.any():
        weights += 1e-3  # near even odds, but still a ranking for the threshold to cut
    fused = (scores @ weights + bias).round(6)
    experts = {name: read_experts(entry["experts"]) for name, entry in entries.items()}
    clean, trojaned = (sorted(fused[labels == label].tolist()) for label in (0, 1))
    return Fusion(experts, dict(zip(names, weights.tolist(), strict=True)), bias, clean, trojaned)


def calibrated_methods(settings: Settings) -> list[str]:
    """The chosen methods whose features mean what they meant in calibration."""
    defaults = select(settings.methods)
    return [
        name
        for name, options in settings.methods.items()
        if _shipped()["methods"].get(name, {}).get("version") == METHODS[name].version and options == defaults[name]
    ]


def builtin_detector(settings: Settings, allow_empty: bool = False) -> Detector:
    names = calibrated_methods(settings)
    if not names and not allow_empty:
        raise TrojscanError(
            f"the built-in detector is not calibrated for {', '.join(settings.methods)} with these options; "
            "add a default method, pass --detector, or label at least ten models of each kind"
        )
    return Detector(
        {name: settings.methods[name] for name in names},
        {name: METHODS[name].version for name in names},
        settings.effort,
        {condition: _fusion(_shipped(), names, condition) for condition in conditions(settings.effort)},
    )


def _calibrate_method(name: str, table: pd.DataFrame, models: list[str]) -> dict[str, Any]:
    """Efforts share one set of experts, since they measure the same things."""
    features = table.filter(regex=rf"^{name}\.").dropna(axis=1, how="all")
    labels = table.label.to_numpy(int)
    weights = balanced_weights(labels) / table.groupby("sha256").sha256.transform("size").to_numpy()
    folds = table.sha256.map(models.index).to_numpy() % _FOLDS
    # Pair searches also stumble on other trojans, which would teach their experts the wrong signs.
    taught = features.mask(
        np.outer(
            labels & ~table.source_specific.to_numpy(bool),
            features.columns.str.contains(f".{PAIR_GROUPS}", regex=False),
        )
        > 0
    )
    scores = np.zeros(len(table))
    for fold in range(_FOLDS):
        fitted = fit_experts(
            taught[folds != fold], labels[folds != fold], METHODS[name].directed, weights[folds != fold]
        )
        scores[folds == fold] = method_score(fitted, features[folds == fold])
    by_effort = (
        table[["sha256", "effort"]]
        .assign(score=scores.round(2))
        .pivot_table(index="sha256", columns="effort", values="score")
        .reindex(models)
    )
    return {
        "experts": {
            group: asdict(expert)
            for group, expert in fit_experts(taught, labels, METHODS[name].directed, weights).items()
        },
        "scores": {
            effort: [None if np.isnan(score) else score for score in column] for effort, column in by_effort.items()
        },
    }


def add_experts(calibration: dict[str, Any], table: pd.DataFrame, method: str, groups: Iterable[str]) -> None:
    """Fits the experts of searches that the first zoo never ran, on a zoo of their own. Clean models score so low
    in them that the thresholds stand."""
    features = table.filter(regex=rf"^{method}\.({'|'.join(groups)})\.")
    for inputs, rows in table.groupby(table.condition.str.partition("/")[0]):
        labels = rows.label.to_numpy(int)
        fitted = fit_experts(features.loc[rows.index], labels, True, balanced_weights(labels))
        calibration["methods"][method][inputs]["experts"] |= {group: asdict(expert) for group, expert in fitted.items()}


def calibrate(table: pd.DataFrame, methods: list[str]) -> dict[str, Any]:
    """The content of `builtin.json`, from labelled feature tables at each effort, with and without examples.

    The column `source_specific` tells which trojans have one source class.
    """
    table = table.join(table.condition.str.extract("(?P<inputs>.*)/(?P<effort>.*)"))
    labels = table.groupby("sha256").label.first().astype(int)
    calibration: dict[str, Any] = {"format_version": FORMAT_VERSION, "labels": labels.tolist(), "methods": {}}
    for name in methods:
        rows = table[table.filter(regex=rf"^{name}\.").notna().any(axis=1)]
        entries = {
            str(inputs): _calibrate_method(name, part, list(labels.index)) for inputs, part in rows.groupby("inputs")
        }
        calibration["methods"][name] = {"version": METHODS[name].version} | entries
    return calibration
