"""Zheng et al., NeurIPS 2021: persistence of the graph of correlated neurons."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from trojscan.methods.neurons import NeuronGraph, neuron_graphs
from trojscan.methods.subject import Brief, Evidence, Subject
from trojscan.topology import diagrams, summarise


def diagram_features(found: list[np.ndarray]) -> dict[str, float]:
    return {
        f"h{dimension}_{name}": value
        for dimension, pairs in enumerate(found)
        for name, value in summarise(pairs).items()
    }


def measure(subject: Subject, brief: Brief) -> Callable[[], Evidence]:
    return partial(_evidence, neuron_graphs(subject, brief), brief.options["sampling"])


def _evidence(graphs: Iterable[NeuronGraph], sampling: str) -> Evidence:
    every = [diagrams(1 - graph.correlation) for graph in graphs]
    summaries = [diagram_features(found) for found in every]
    features = {}
    for name in summaries[0]:
        values = [summary[name] for summary in summaries]
        features[name] = float(np.mean(values))
        if sampling == "grid":  # a trigger sits at few positions, so the extremes matter
            features |= {f"{name}_max": max(values), f"{name}_min": min(values)}
    shown = every[int(np.argmax([summary["h1_max_persistence"] for summary in summaries]))]
    return Evidence(
        features, arrays={f"h{dimension}": pairs.astype(np.float32) for dimension, pairs in enumerate(shown)}
    )
