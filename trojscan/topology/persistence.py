"""Persistence diagrams of a distance matrix."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from trojscan.topology.kernel import MAX_POINTS, pack_edges, pair_edges

_ROUNDING = 1e-5


@dataclass(frozen=True)
class Pairing:
    """Which edges create and destroy each component and cycle. Edges are indices into `edges`."""

    points: int
    edges: np.ndarray  # packed, in the order in which they enter
    joins: np.ndarray
    cycles: np.ndarray  # (birth edge, death edge or -1, third vertex of the killing triangle), in order of death

    def ends(self, edges: np.ndarray) -> np.ndarray:
        return np.stack([(self.edges[edges] >> 16) & 0xFFFF, self.edges[edges] & 0xFFFF], -1)

    def lengths(self, edges: np.ndarray) -> np.ndarray:
        return np.where(edges < 0, np.inf, (self.edges[edges] >> 32).astype(np.int32).view(np.float32).astype(float))

    def diagrams(self) -> list[np.ndarray]:
        deaths = self.lengths(self.joins)
        deaths = np.concatenate([deaths[deaths > 0], np.full(self.points - len(deaths), np.inf)])
        loops = self.lengths(self.cycles[np.argsort(-self.cycles[:, 0]), :2])
        return [np.stack([np.zeros_like(deaths), deaths], 1), loops[loops[:, 1] > loops[:, 0]]]


def _checked(distances: ArrayLike) -> np.ndarray:
    matrix = np.array(distances, np.float32, order="C")
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"distances must be a square matrix, not of shape {matrix.shape}")
    if len(matrix) > MAX_POINTS:
        raise ValueError(f"distances has {len(matrix):,} points, above the limit of {MAX_POINTS:,}")
    lowest = matrix.min(initial=0)
    if np.isnan(lowest):
        raise ValueError("distances contains NaN; a constant neuron has no correlation, so drop it first")
    if lowest < -_ROUNDING or matrix.diagonal().max(initial=0) > _ROUNDING:
        raise ValueError("distances must not be negative, and zero on the diagonal; is this a correlation matrix?")
    for start in range(0, len(matrix), 128):  # strips keep the transposed reads in the cache
        upper, lower = matrix[start : start + 128, start:], matrix[start:, start : start + 128].T
        if not np.array_equal(upper, lower) and not np.allclose(upper, lower, rtol=_ROUNDING, atol=_ROUNDING):
            raise ValueError("distances must be symmetric")
    return matrix


def pair(distances: ArrayLike) -> Pairing:
    matrix = _checked(distances)
    points = len(matrix)
    # Once one point reaches all the others the complex is a cone, and nothing more happens.
    enclosing = matrix.max(1, initial=0).min(initial=np.finfo(np.float32).max)
    edges = pack_edges(matrix, float(enclosing) * (1 + 2 * _ROUNDING) + 2 * _ROUNDING)
    edges.sort()
    slots, rows = 64 * (points // 64 + 1), 64 * points + 64
    while True:
        lacking, joins, cycles = pair_edges(edges, points, slots, rows)
        if not lacking:
            return Pairing(points, edges, joins, cycles)
        slots, rows = (slots * 4, rows) if lacking == 1 else (slots, rows * 4)


def diagrams(distances: ArrayLike, maxdim: int = 1) -> list[np.ndarray]:
    """Vietoris-Rips diagrams of an (n, n) distance matrix: one (pairs, 2) array for each dimension up to `maxdim`.

    They equal ripser's `dgms`: lengths are rounded to float32, and pairs without persistence are left out.
    """
    if maxdim < 0:
        raise ValueError(f"maxdim must be at least 0, not {maxdim}")
    low = pair(distances).diagrams()
    if maxdim <= 1:
        return low[: maxdim + 1]
    matrix = _checked(distances).clip(0)
    np.fill_diagonal(matrix, 0)
    if len(matrix) < 4:
        return low + [np.empty((0, 2)) for _ in range(maxdim - 1)]
    from ripser import ripser

    return low + list(ripser(matrix, maxdim=maxdim, distance_matrix=True)["dgms"][2:])
