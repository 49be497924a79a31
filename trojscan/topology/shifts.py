"""Diagrams of dimension 0 for many mixes of clean and shifted activations, without forming their matrices.

Moving half of the samples by `shift` adds a quarter of its outer product to their covariance. So each mix is known from
one clean covariance and one vector, and its deaths are the edges of a minimum spanning tree.
"""

import numpy as np
from numba import njit


@njit(cache=True, nogil=True, error_model="numpy")
def _spanning_edges(covariance: np.ndarray, halves: np.ndarray) -> np.ndarray:
    """Prim's algorithm on the Pearson distances, for each row of `halves`."""
    points = len(covariance)
    lengths = np.empty((len(halves), max(0, points - 1)))
    for mix, half in enumerate(halves):
        scales = 1 / np.sqrt(np.diag(covariance) + half * half)
        outside, nearest = np.arange(1, points), np.full(max(0, points - 1), np.inf)
        u = 0
        for left in range(points - 1, 0, -1):
            best = 0
            for place in range(left):
                v = outside[place]
                distance = 1 - (covariance[u, v] + half[u] * half[v]) * scales[u] * scales[v]
                nearest[place] = min(nearest[place], distance)
                if nearest[place] < nearest[best]:
                    best = place
            u, lengths[mix, left - 1] = outside[best], nearest[best]
            outside[best], nearest[best] = outside[left - 1], nearest[left - 1]
    return lengths


def shifted_deaths(covariance: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """(shifts, neurons - 1): the finite deaths in dimension 0, rising, when half of the samples move by each shift.

    `covariance` is of the samples before they move, and every neuron in it must vary.
    """
    if not (covariance.diagonal() > 0).all():
        raise ValueError("a constant neuron has no correlation; drop it, or add to the covariance's diagonal")
    covariance, halves = (np.ascontiguousarray(values, np.float64) for values in (covariance, shifts / 2))
    return np.sort(_spanning_edges(covariance, halves), axis=1)
