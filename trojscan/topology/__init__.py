"""Vietoris-Rips persistence on plain arrays."""

from trojscan.topology.correlation import correlation_matrix, distinct_neurons
from trojscan.topology.cycles import Cycle, death_edges, representative_cycles, shortcut_lengths
from trojscan.topology.persistence import diagrams
from trojscan.topology.shifts import shifted_deaths
from trojscan.topology.summaries import bottleneck_distance, sample_size, summarise

__all__ = [
    "Cycle",
    "bottleneck_distance",
    "correlation_matrix",
    "death_edges",
    "diagrams",
    "distinct_neurons",
    "representative_cycles",
    "sample_size",
    "shifted_deaths",
    "shortcut_lengths",
    "summarise",
]
