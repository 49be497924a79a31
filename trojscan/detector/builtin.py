"""The built-in detector. Its weights and thresholds are worked out from the calibration for the chosen methods."""

from collections.abc import Collection

import numpy as np

from trojscan.base.errors import TrojscanError
from trojscan.base.settings import Settings
from trojscan.detector.calibration import Calibration, Population, calibration_for
from trojscan.detector.detector import Detector
from trojscan.detector.experts import balanced_weights
from trojscan.detector.fusion import Fusion
from trojscan.methods.plan import Condition
from trojscan.methods.table import default_options

BUILTIN = "builtin"
_SPARSITY = 1.5  # nats that a method must save, per unit of weight, to count at all
_LEAST_CLEAN = 10
_LEAST_WEIGHT = 1e-3  # near even odds, but still a ranking for the threshold to cut


def _join(scores: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, float]:
    """Logistic regression without negative weights."""
    from scipy.optimize import minimize
    from scipy.special import expit

    methods = scores.shape[1]
    columns, importance = np.column_stack([scores, np.ones(len(labels))]), balanced_weights(labels)
    price = np.append(np.full(methods, _SPARSITY * (methods > 1)), 0)

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        odds = columns @ weights
        slope = (importance * (expit(odds) - labels)) @ columns
        return importance @ (np.logaddexp(0, odds) - labels * odds) + price @ weights, slope + price

    bounds = [(0, None)] * methods + [(None, None)]
    best = minimize(loss, np.zeros(methods + 1), jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-12).x
    return best[:-1].round(4) + _LEAST_WEIGHT * (not best[:-1].round(4).any()), round(float(best[-1]), 4)


def _scores(population: Population, names: list[str], level: str, band: str = "") -> tuple[np.ndarray, np.ndarray]:
    """Of the models that all these methods measured, and their labels. A band with too few counts as the whole."""
    scores = np.array([population.methods[name].scores[level] for name in names], float).T
    labels, complete = np.array(population.labels), ~np.isnan(scores).any(1)
    banded = complete & (np.array(population.bands) == band)
    chosen = banded if (labels[banded] == 0).sum() >= _LEAST_CLEAN else complete
    return scores[chosen], labels[chosen]


def _weights(population: Population, names: list[str], level: str) -> tuple[np.ndarray, float]:
    """A level that takes another's threshold mixes the methods as that one does, or it could flag what that clears."""
    scores, labels = _scores(population, names, level)
    if len(names) == 1 or level not in population.threshold_levels:
        return _join(scores, labels)
    mix, _ = _join(*_scores(population, names, population.threshold_levels[level]))
    scale, bias = _join(scores @ mix[:, None], labels)
    return scale * mix, bias


def _fusion(calibration: Calibration, condition: Condition, chosen: list[str]) -> Fusion | None:
    population, level = calibration.populations[condition.population], condition.level
    known = {name: of for name in chosen if (of := population.methods.get(name)) and level in of.scores}
    if not known:
        return None
    names = [name for name, method in known.items() if method.rank == min(of.rank for of in known.values())]
    weights, bias = _weights(calibration.populations[population.joined_as or condition.population], names, level)

    def judged(level: str, label: int) -> list[float]:
        scores, labels = _scores(population, names, level, condition.band)
        return sorted((scores @ weights + bias).round(6)[labels == label].tolist())

    clean, trojaned = judged(population.threshold_levels.get(level, level), 0), judged(level, 1)
    experts, clearing = {name: known[name].experts for name in names}, [name for name in names if known[name].clears]
    return Fusion(experts, dict(zip(names, weights.tolist(), strict=True)), bias, clean, trojaned, clearing)


def calibrated_methods(settings: Settings) -> list[str]:
    """The chosen methods whose features mean what they meant in calibration."""
    versions = calibration_for(settings.versions).versions
    return [
        name
        for name, options in settings.methods.items()
        if versions.get(name) == settings.versions[name] and options == default_options(name, settings.versions[name])
    ]


def require_calibrated(settings: Settings) -> None:
    if not calibrated_methods(settings):
        raise TrojscanError(
            f"the built-in detector is not calibrated for {', '.join(settings.methods)} with these options; "
            "add a default method, pass --detector, or label at least ten models of each kind"
        )


def builtin_detector(settings: Settings, wanted: Collection[str] | None = None) -> Detector:
    """For every condition that the calibration knows, or only for the `wanted` ones."""
    calibration, names = calibration_for(settings.versions), calibrated_methods(settings)
    conditions = {
        str(condition := Condition(name, level, band)): condition
        for name, population in calibration.populations.items()
        for method in population.methods.values()
        for level in method.scores
        for band in sorted(set(population.bands or [""]))
    }
    fusions = {
        key: _fusion(calibration, of, names) for key, of in conditions.items() if wanted is None or key in wanted
    }
    return Detector(
        {name: settings.methods[name] for name in names},
        {name: settings.versions[name] for name in names},
        settings.effort,
        {key: fusion for key, fusion in fusions.items() if fusion},
    )
