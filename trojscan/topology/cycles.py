"""The edges behind a diagram's points."""

from dataclasses import dataclass

import numpy as np

from trojscan.topology.persistence import Pairing


@dataclass(frozen=True)
class Cycle:
    birth: float
    death: float
    edges: np.ndarray  # (edges, 2) points


def death_edges(pairing: Pairing, most: int = 1000) -> np.ndarray:
    """(edges, 2): the edges that join components, latest first."""
    return pairing.ends(pairing.joins[::-1][:most])


def representative_cycles(pairing: Pairing, most: int = 500) -> list[Cycle]:
    """The most persistent cycles. Each is complete at its birth and becomes a boundary at its death."""
    mortal = pairing.cycles[pairing.cycles[:, 1] >= 0]
    if not len(mortal):
        return []
    order = np.arange(mortal[:, 1].max() + 1)
    ends = pairing.ends(order)
    rank = np.full((pairing.points, pairing.points), len(order), np.int32)
    rank[ends[:, 0], ends[:, 1]] = rank[ends[:, 1], ends[:, 0]] = order

    def triangle(edge: int, apex: int) -> set[int]:
        return {edge, *rank[ends[edge], apex].tolist()}

    # Ordinary column reduction, over the killing triangles alone.
    reduced: dict[int, set[int]] = {}
    for birth, death, apex in mortal.tolist():
        chain = triangle(death, apex)
        while (latest := max(chain)) != birth:
            if latest not in reduced:
                reduced[latest] = triangle(latest, int((rank[ends[latest]].max(0) < latest).argmax()))
            chain ^= reduced[latest]
        reduced[birth] = chain

    lives = pairing.lengths(mortal[:, :2])
    persistence = lives[:, 1] - lives[:, 0]
    chosen = [index for index in np.argsort(-persistence, kind="stable")[:most] if persistence[index] > 0]
    return [
        Cycle(float(lives[index, 0]), float(lives[index, 1]), ends[sorted(reduced[mortal[index, 0]])])
        for index in chosen
    ]


def shortcut_lengths(pairing: Pairing, layers: np.ndarray) -> tuple[float, float]:
    """Mean layers crossed by the 1,000 latest death edges, and by the longest edges of the 500 longest-lived cycles."""

    def crossed(edges: np.ndarray) -> np.ndarray:
        return np.abs(layers[edges[:, 0]] - layers[edges[:, 1]])

    joins = crossed(death_edges(pairing))
    longest = [crossed(cycle.edges).max() for cycle in representative_cycles(pairing)]
    return float(joins.mean()) if len(joins) else 0.0, float(np.mean(longest)) if longest else 0.0
