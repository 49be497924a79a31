"""Fits one method's experts together, since only their soft maximum is ever compared with a label."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.sparse import csr_array
from scipy.special import expit, softmax

from trojscan.detector.experts import ABSENT, Linear, balanced_weights, expert_scores, unfitted

# A weak prior keeps an expert that this zoo never needed ready for a trigger that it did not hold.
_PRIOR_WEIGHT, _RIDGE = 0.35, 4.0
_PRIOR_BIAS, _BIAS_RIDGE = -5.0, 0.3
_OWN_BIAS_RIDGE = 0.5  # holds a group's bias near that of the others of its kind
_UNDIRECTED_RIDGE = 20.0
# Class counts vary little within a population, and a count outside it must not become an extreme value.
_LEAST_SCALES = {"few_classes": 0.5, "enough_classes": 0.5}
_CLASS_COUNT_RIDGE = 0.2  # nearly free, so that the false-alarm rate comes out alike for all counts


@dataclass(frozen=True)
class Source:
    """The features of one group. Groups of one `kind` share their standardisation and their weights."""

    kind: str
    columns: dict[str, str]  # by the feature's own name


def _standardisers(sources: Mapping[str, Source], values: pd.DataFrame) -> dict[str, Linear]:
    pooled: dict[str, list[pd.DataFrame]] = {}
    for source in sources.values():
        named = values[list(source.columns.values())].set_axis(list(source.columns), axis=1)
        pooled.setdefault(source.kind, []).append(named)
    kinds = {kind: unfitted(pd.concat(parts)) for kind, parts in pooled.items()}
    return {
        name: replace(
            kind,
            scales=[max(scale, _LEAST_SCALES.get(of, 0)) for of, scale in zip(kind.features, kind.scales, strict=True)],
        )
        for name, kind in kinds.items()
    }


def fit_experts(
    sources: Mapping[str, Source], values: pd.DataFrame, labels: np.ndarray, taught: pd.DataFrame, directed: bool
) -> dict[str, Linear]:
    """By group. `taught` says which rows each group learns from. With `directed`, evidence never lowers a score."""
    kinds = _standardisers(sources, values)
    ends = dict(zip(kinds, np.cumsum([len(kind.features) for kind in kinds.values()]), strict=True))
    slopes, groups = max(ends.values()), len(sources)
    experts, places = {}, {}
    design = np.zeros((len(values), groups, slopes + len(kinds) + groups))
    for index, (group, source) in enumerate(sources.items()):
        kind = kinds[source.kind]
        experts[group] = replace(kind, features=[source.columns[name] for name in kind.features], group=group)
        places[group] = slice(ends[source.kind] - len(kind.features), ends[source.kind])
        design[:, index, places[group]] = experts[group].standardise(values)
        design[:, index, [slopes + list(kinds).index(source.kind), slopes + len(kinds) + index]] = 1
    active = (expert_scores(experts, values).notna() & taught[list(experts)]).to_numpy()
    counts, weights = [slopes, len(kinds), groups], balanced_weights(labels)
    prior = np.repeat([_PRIOR_WEIGHT, _PRIOR_BIAS, 0], counts) * directed
    ridge = np.repeat([_RIDGE if directed else _UNDIRECTED_RIDGE, _BIAS_RIDGE, _OWN_BIAS_RIDGE], counts)
    # Only where the population really spans the counts: a weight learned from 10 against 12 must not judge 1,000.
    scales = (pair for kind in kinds.values() for pair in zip(kind.features, kind.scales, strict=True))
    ridge[:slopes][[scale > _LEAST_SCALES.get(name, np.inf) for name, scale in scales]] = _CLASS_COUNT_RIDGE
    terms = csr_array(design.reshape(-1, design.shape[2]))  # a group has only its own kind's features

    def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        odds = np.where(active, (terms @ parameters).reshape(active.shape), ABSENT)
        total = np.logaddexp.reduce(odds, axis=1)
        blame = (weights * (expit(total) - labels))[:, None] * softmax(odds, axis=1) * active
        pull = ridge * (parameters - prior)
        value = weights @ (np.logaddexp(0, total) - labels * total) + pull @ (parameters - prior) / 2
        return value, blame.ravel() @ terms + pull

    bounds = [(0 if directed else None, None)] * slopes + [(None, None)] * (len(kinds) + groups)
    best = minimize(loss, prior, jac=True, method="L-BFGS-B", bounds=bounds).x
    biases = design[0, :, slopes:] @ best[slopes:]
    return {
        group: experts[group].with_weights(best[places[group]], bias)
        for group, bias in zip(sources, biases, strict=True)
    }
