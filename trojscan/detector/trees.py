"""Boosted trees of one split each, as plain data. They pick a few telling features out of thousands."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from trojscan.detector.experts import balanced_weights

SCORE = "trees"  # the feature that they give a fusion; no method's feature lacks a dot
_TREES, _RATE = 150, 0.1
_MODELS_SEEN, _LEAST_IN_A_LEAF = 0.7, 3


@dataclass(frozen=True)
class Trees:
    """Each tree adds `above` where its feature exceeds its threshold, and else `below`. A missing one adds nothing."""

    features: list[str]
    thresholds: list[float]
    below: list[float]
    above: list[float]

    def score(self, values: pd.DataFrame) -> np.ndarray:
        """Log-odds; NaN for a row with none of the features, such as a model of another input size."""
        found = values.reindex(columns=self.features).to_numpy(np.float32)
        measured = ~np.isnan(found)
        votes = np.where(found > np.array(self.thresholds, float), self.above, self.below) * measured
        return np.where(measured.any(1), votes.sum(1), np.nan)


def with_score(values: pd.DataFrame, scores: np.ndarray) -> pd.DataFrame:
    return pd.concat([values, pd.Series(scores, values.index, name=SCORE)], axis=1)


def boost(values: pd.DataFrame, labels: np.ndarray) -> Trees:
    from sklearn.ensemble import GradientBoostingClassifier

    found = values.to_numpy(np.float32)
    missing = np.isnan(found)
    means = np.nansum(found, 0) / (~missing).sum(0).clip(1)
    booster = GradientBoostingClassifier(
        n_estimators=_TREES,
        learning_rate=_RATE,
        max_depth=1,
        max_features="sqrt",
        subsample=_MODELS_SEEN,
        min_samples_leaf=_LEAST_IN_A_LEAF,
        init="zero",
        random_state=0,
    ).fit(np.where(missing, means, found), labels, balanced_weights(labels))
    split = [tree.tree_ for tree in booster.estimators_[:, 0] if tree.tree_.node_count > 1]
    below, above = ([round(_RATE * float(tree.value[leaf, 0, 0]), 4) for tree in split] for leaf in (1, 2))
    names = [str(values.columns[tree.feature[0]]) for tree in split]
    return Trees(names, [float(tree.threshold[0]) for tree in split], below, above)
