"""Correlation between neurons. Activations are (samples, neurons)."""

import numpy as np

KINDS = ("pearson", "cosine", "distance")
_DISTANCE_SAMPLES = 128  # each neuron needs a samples x samples matrix


def _vectors(activations: np.ndarray, kind: str) -> np.ndarray:
    """One row for each neuron, such that the correlation is the cosine between rows (its root, for `distance`)."""
    if kind not in KINDS:
        raise ValueError(f"correlation must be one of {', '.join(KINDS)}, not {kind!r}")
    values = np.asarray(activations, np.float64).T
    if kind == "cosine":
        return values
    centred = values - values.mean(1, keepdims=True)
    # What varies by less than float32 resolves is rounding noise, not a signal.
    centred[np.abs(centred).max(1, initial=0) <= 1e-6 * np.abs(values).max(1, initial=0)] = 0
    if kind == "pearson":
        return centred
    samples = centred[:, np.linspace(0, values.shape[1] - 1, min(values.shape[1], _DISTANCE_SAMPLES)).astype(int)]
    samples = (samples / (np.abs(samples).max(1, keepdims=True) + 1e-300)).astype(np.float32)
    gaps = np.abs(samples[:, :, None] - samples[:, None, :])
    gaps -= gaps.mean(1, keepdims=True)
    gaps -= gaps.mean(2, keepdims=True)
    return gaps.reshape(len(values), samples.shape[1] ** 2)


def correlation_matrix(activations: np.ndarray, kind: str = "pearson") -> tuple[np.ndarray, np.ndarray]:
    """The matrix over the live neurons, and their indices. A dead neuron has no correlation."""
    if not np.isfinite(activations).all():
        raise ValueError("activations contain NaN or infinity")
    vectors = _vectors(activations, kind)
    norms = np.linalg.norm(vectors, axis=1)
    live = np.flatnonzero(norms > 0)
    unit = (vectors[live] / norms[live, None]).astype(np.float32)
    matrix = np.clip(unit @ unit.T, 0 if kind == "distance" else -1, 1)
    if kind == "distance":
        matrix = np.sqrt(matrix)
    np.fill_diagonal(matrix, 1)
    return matrix, live


def distinct_neurons(correlation: np.ndarray) -> np.ndarray:
    """Indices without the copies of earlier neurons, whose distance from them would be rounding noise."""
    return np.flatnonzero(~np.tril(correlation > 1 - 1e-6, -1).any(1))
