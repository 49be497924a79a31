"""Fits a detector on a user's labelled models, on top of the built-in one.

Labels can only re-scale the built-in score and add to it, and they do so only where cross-validation shows a clear
gain. The built-in calibration scores join the fit as a prior, so a few labels change little.
"""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold

from trojscan.base.errors import TrojscanError
from trojscan.base.settings import Settings
from trojscan.detector.builtin import builtin_detector
from trojscan.detector.detector import Detector
from trojscan.detector.experts import balanced_weights, unfitted
from trojscan.detector.fusion import Fusion
from trojscan.detector.metrics import auc
from trojscan.detector.table import FeatureTable
from trojscan.detector.trees import SCORE, Trees, boost, with_score
from trojscan.methods.table import is_by_stimulus, method_named

MIN_LABELLED = 10  # of each kind
_FOLDS = 5
_PRIOR_MODELS = 60.0
_PRIOR_CLEAN_SCORES = 60
_STRENGTHS = (0.0, 0.01, 0.1, 1.0)  # inverse penalties on the features; 0 only re-scales
_LEAST_AUC_GAIN = 0.03
_UNCALIBRATED = Fusion({}, {}, 0.0, [], [], [])  # even odds for every model, until labels teach more
_UNPENALISED = 100.0  # enlarging a column frees it from the penalty


def _distinct_labelled(table: FeatureTable) -> FeatureTable:
    """The first network of each labelled checkpoint, in an order that the zoo's does not affect."""
    facts = table.facts[table.facts.label.notna() & (table.facts.network == 0)]
    return table.rows(facts.sort_values(["sha256", "content_key"]).drop_duplicates("sha256").index)


def _counts(table: FeatureTable) -> np.ndarray:
    return np.bincount(_distinct_labelled(table).facts.label.to_numpy(int), minlength=2)


def can_fit(table: FeatureTable) -> bool:
    return bool(_counts(table).min() >= MIN_LABELLED)


def _folds(labels: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    return list(StratifiedKFold(_FOLDS, shuffle=True, random_state=0).split(labels, labels))


def _regress(base: Fusion, columns: np.ndarray, labels: np.ndarray, strength: float | None) -> tuple[np.ndarray, float]:
    """Weights and a bias for `columns`: the built-in score, then the standardised features."""
    weights = np.eye(1, columns.shape[1])[0]
    if strength is None:
        return weights, 0.0
    prior_labels = np.repeat([0, 1], [len(base.clean_scores), len(base.trojaned_scores)])
    features = columns[:, 1 : None if strength else 1]
    # A ridge's weights lie in the span of the models, which are mostly far fewer than the features.
    span = np.linalg.qr(features.T).Q if len(features) < features.shape[1] else np.eye(features.shape[1])
    prior = np.outer(base.clean_scores + base.trojaned_scores, np.eye(1, 1 + span.shape[1]))
    importance = [balanced_weights(labels), balanced_weights(prior_labels) * _PRIOR_MODELS / max(1, len(prior))]
    values = np.concatenate([np.column_stack([columns[:, 0], features @ span]), prior])
    values[:, 0] *= _UNPENALISED
    regression = LogisticRegression(solver="newton-cholesky" if base.experts else "lbfgs", max_iter=1000)
    # Weighting the data up is weakening the penalty, whose argument scikit-learn has renamed between releases.
    regression.fit(values, np.concatenate([labels, prior_labels]), (strength or 1.0) * np.concatenate(importance))
    weights[0] = max(0.0, regression.coef_[0, 0] * _UNPENALISED)
    weights[1 : 1 + len(span)] = span @ regression.coef_[0, 1:]
    return weights, float(regression.intercept_[0])


def _choose_strength(base: Fusion, columns: np.ndarray, labels: np.ndarray) -> tuple[float | None, np.ndarray]:
    """The strength that the labels clearly support, and its cross-validated scores. None changes nothing."""
    scores = {strength: np.zeros(len(labels)) for strength in (None, *_STRENGTHS)}
    for (train, test), strength in itertools.product(_folds(labels), scores):
        weights, bias = _regress(base, columns[train], labels[train], strength)
        scores[strength][test] = columns[test] @ weights + bias
    losses = {
        key: balanced_weights(labels) * (np.logaddexp(0, value) - labels * value) for key, value in scores.items()
    }
    chosen, standard_errors = (None, 2 + 30 / len(labels)) if base.experts else (_STRENGTHS[1], 0)
    for strength in _STRENGTHS[not base.experts :]:
        saved = losses[chosen] - losses[strength]
        # Features can also lower the loss just by making easy cases surer, at the price of the hard ones.
        ranks_better = auc(scores[strength], labels) >= auc(scores[chosen], labels) + _LEAST_AUC_GAIN
        needless = base.experts and strength and not ranks_better
        if saved.mean() > standard_errors * saved.std() / np.sqrt(len(labels)) and not needless:
            chosen = strength
    return chosen, scores[chosen]


def _fit_fusion(base: Fusion, features: pd.DataFrame, labels: np.ndarray, taught: list[str]) -> Fusion:
    """The labels may give a weight to the `taught` features."""
    learned = unfitted(features[taught])
    columns = np.column_stack([base.score(features), learned.standardise(features)])
    strength, scores = _choose_strength(base, columns, labels)
    (slope, *weights), bias = _regress(base, columns, labels, strength)
    fusion = Fusion(
        base.experts,
        {name: float(slope * weight) for name, weight in base.weights.items()},
        float(slope * base.bias + bias),
        [float(slope * score + bias) for score in base.clean_scores],
        [],
        base.clearing,
        learned.with_weights(np.array(weights), 0.0) if strength else None,
    )
    clean, trojaned = (scores[labels == label].round(6).tolist() for label in (0, 1))
    # A handful of clean models cannot place a threshold alone, so calibration scores make up the number.
    borrowed = max(0, _PRIOR_CLEAN_SCORES - len(clean)) if fusion.learned else len(fusion.clean_scores)
    prior: Any = (
        np.quantile(fusion.clean_scores, np.arange(1, borrowed + 1) / (borrowed + 1), method="weibull")
        if base.experts
        else []
    )
    return replace(fusion, clean_scores=sorted([*clean, *map(float, prior)]), trojaned_scores=sorted(trojaned))


def _fit_with_trees(base: Fusion, features: pd.DataFrame, labels: np.ndarray) -> tuple[Fusion, Trees]:
    """Trees are sure of the models that they saw, so their weight and the threshold come from unseen ones."""
    unseen = np.zeros(len(labels))
    for train, test in _folds(labels):
        unseen[test] = boost(features.iloc[train], labels[train]).score(features.iloc[test])
    return _fit_fusion(base, with_score(features, unseen), labels, [SCORE]), boost(features, labels)


def _fit(base: Detector, labelled: FeatureTable, settings: Settings) -> Detector:
    """Each condition is fitted on its own models. Those with witnesses also teach how to judge a model without."""
    architectures = labelled.facts.architecture.unique()
    shared = architectures[0] if len(architectures) == 1 else None
    labelled = labelled.of_methods(
        [name for name in settings.methods if shared or not method_named(name).one_architecture]
    )
    witnessed = labelled.rows(labelled.facts.index[labelled.facts.condition != labelled.facts.unaided])
    fusions, trees = dict(base.fusions), {}
    # A regression would drown the few stimuli that set a trigger off among all the others.
    needs_trees = any(itertools.starmap(is_by_stimulus, settings.methods.items()))
    for table in (labelled.unaided(), witnessed):
        for condition, rows in table.facts.groupby("condition"):
            labels, values = rows.label.to_numpy(int), table.values.loc[rows.index].dropna(axis=1, how="all")
            if np.bincount(labels, minlength=2).min() < _FOLDS or not values.size:
                continue
            prior = base.fusions.get(key := str(condition), _UNCALIBRATED)
            if needs_trees:
                fusions[key], trees[key] = _fit_with_trees(prior, values, labels)
            else:
                fusions[key] = _fit_fusion(prior, values, labels, list(values))
    known = dict(zip(labelled.facts.sha256, labelled.facts.label.astype(int).tolist(), strict=True))
    return Detector(settings.methods, settings.versions, settings.effort, fusions, known, shared, trees)


def fit(table: FeatureTable, settings: Settings) -> Detector:
    if not can_fit(table):
        clean, trojaned = _counts(table)
        raise TrojscanError(
            f"fitting needs {MIN_LABELLED} clean and {MIN_LABELLED} trojaned models that were scanned; "
            f"there are {clean} and {trojaned}"
        )
    detector = _fit(builtin_detector(settings), _distinct_labelled(table), settings)
    if not detector.fusions:
        raise TrojscanError("too few labelled models were scanned alike (with or without examples) to fit a detector")
    return detector


def judge_out_of_fold(table: FeatureTable, settings: Settings, false_alarm_rate: float) -> pd.DataFrame:
    """Judges each labelled checkpoint, and every copy of it, by a detector that was fitted without it."""
    base, labelled = (
        builtin_detector(settings, {*table.facts.condition, *table.facts.unaided}),
        _distinct_labelled(table),
    )
    parts = []
    for train, test in _folds(labelled.facts.label.to_numpy(int)):
        unseen = table.rows(table.facts.index[table.facts.sha256.isin(labelled.facts.sha256.iloc[test])])
        parts.append(_fit(base, labelled.rows(labelled.facts.index[train]), settings).judge(unseen, false_alarm_rate))
    return pd.concat(parts)
