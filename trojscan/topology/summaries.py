"""Numbers that describe and compare diagrams."""

import math

import numpy as np

from trojscan.base.errors import TrojscanError


def _finite(diagram: np.ndarray) -> np.ndarray:
    return diagram[np.isfinite(diagram[:, 1])]


def summarise(diagram: np.ndarray) -> dict[str, float]:
    """Statistics of the pairs that die; all zero where there are none."""
    pairs = _finite(diagram)
    birth, death = (pairs if len(pairs) else np.zeros((1, 2))).T
    persistence, midlife = death - birth, (birth + death) / 2
    summary = {
        "count": len(pairs),
        "mean_persistence": persistence.mean(),
        "max_persistence": persistence.max(),
        "top5_persistence": np.sort(persistence)[-5:].mean(),
        "mean_midlife": midlife.mean(),
        "max_midlife": midlife.max(),
        "mean_birth": birth.mean(),
        "mean_death": death.mean(),
    }
    return {name: float(value) for name, value in summary.items()}


def bottleneck_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Between two diagrams of one dimension, to a relative error of one in a million."""
    try:
        from gudhi.hera import bottleneck_distance as hera
    except ImportError:
        raise TrojscanError("bottleneck_distance needs gudhi: install trojscan[topology]") from None

    return float(hera(np.asarray(first, float).reshape(-1, 2), np.asarray(second, float).reshape(-1, 2), 1e-6))


def sample_size(
    error: float, failure_probability: float, neurons: int, models: int = 1, largest: float = 1, smallest: float = 1
) -> int:
    """Theorem 1 of Zheng et al.: inputs enough to bring every model's cosine diagram within `error` of its limit.

    `largest` bounds the product of any two activations, and `smallest` is the least second moment of a neuron.
    """
    if min(error, smallest, neurons, models) <= 0 or largest < smallest or not 0 < failure_probability < 1:
        raise ValueError("all arguments must be positive, with smallest <= largest and failure_probability below 1")
    union = math.log(models) + 2 * math.log(neurons) - math.log(failure_probability)
    return math.ceil(16 * largest**6 * union / (smallest**4 * error**2))
