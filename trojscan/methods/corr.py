"""The Corr baseline of Zheng et al.: the spectrum and norms of the correlation matrix, without topology."""

import numpy as np

from trojscan.methods.neurons import neuron_graphs
from trojscan.methods.subject import Brief, Evidence, Subject

_NAMES = [*(f"singular_{rank}" for rank in range(1, 6)), "norm_above_25", "norm_above_50", "norm_above_75"]


def _statistics(correlation: np.ndarray) -> list[float]:
    """Divided by the number of neurons, so that they compare between architectures."""
    if not len(correlation):
        return [0.0] * len(_NAMES)
    singular = np.sort(np.abs(np.concatenate([np.linalg.eigvalsh(correlation), np.zeros(5)])))[::-1][:5]
    norms = [np.linalg.norm(correlation[correlation >= level]) for level in np.percentile(correlation, (25, 50, 75))]
    return [value / len(correlation) for value in (*singular, *norms)]


def measure(subject: Subject, brief: Brief) -> Evidence:
    means = np.mean([_statistics(graph.correlation) for graph in neuron_graphs(subject, brief)], 0)
    return Evidence(dict(zip(_NAMES, means.tolist(), strict=True)))
