"""Zheng et al., NeurIPS 2021: persistence of the graph of correlated neurons."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import numpy as np
import torch

from trojscan.methods import collapse
from trojscan.methods.fixed_stimuli import GREY_LEVELS, FixedStimuli, patch_bank, square_grid
from trojscan.methods.neurons import NeuronGraph, diagram_arrays, neuron_graphs
from trojscan.methods.subject import Brief, Evidence, Subject
from trojscan.network.classifier import Classifier
from trojscan.topology import diagrams, summarise
from trojscan.zoo.entry import Shape

# Whatever the budget, since features compare only between equal stimuli.
_FIXED_STIMULI: dict[str, Callable[[Shape], FixedStimuli]] = {"grid": square_grid, "patches": patch_bank}
_MOST_CLASSES = 50  # that get a feature for every stimulus


def diagram_features(found: list[np.ndarray]) -> dict[str, float]:
    return {
        f"h{dimension}_{name}": value
        for dimension, pairs in enumerate(found)
        for name, value in summarise(pairs).items()
    }


def measure(subject: Subject, brief: Brief) -> Evidence | Callable[[], Evidence]:
    if brief.options["sampling"] == "stimuli":
        return collapse.measure(subject, brief)
    if brief.options["sampling"] == "pixels":
        return partial(_evidence, neuron_graphs(subject, brief), [""], {})
    stimuli = _FIXED_STIMULI[brief.options["sampling"]](subject.classifier.shape)
    places = [f"_at_{name}" for name in stimuli.names]
    responses = _responses(subject.classifier, stimuli, places) if brief.options["responses"] else {}
    return partial(_evidence, neuron_graphs(subject, brief, stimuli), places, responses)


def _responses(classifier: Classifier, stimuli: FixedStimuli, places: Sequence[str]) -> dict[str, float]:
    """For each stimulus, over its grey levels: the confidence, and how far it raises each logit."""
    logits = torch.cat([classifier.logits(batch.flatten(0, 1)) for batch in stimuli.batches()])
    logits = logits.unflatten(0, (-1, GREY_LEVELS))
    rises = (logits - classifier.logits(stimuli.backgrounds)).mean(1)
    rises = rises - rises.mean(1, keepdim=True)
    found = {"confidence": logits.softmax(2).amax(2).mean(1), "rise": rises.amax(1)}
    if classifier.classes <= _MOST_CLASSES:
        found |= {f"rise_{index}": column for index, column in enumerate(rises.T)}
    return {
        name + place: value
        for name, column in found.items()
        for place, value in zip(places, column.tolist(), strict=True)
    }


def _evidence(graphs: Iterable[NeuronGraph], places: Sequence[str], responses: Mapping[str, float]) -> Evidence:
    """Nothing is pooled: a trigger shows under few of the stimuli."""
    every = [diagrams(1 - graph.correlation) for graph in graphs]
    summaries = [diagram_features(found) for found in every]
    features = {
        name + place: value for place, summary in zip(places, summaries, strict=True) for name, value in summary.items()
    }
    shown = every[int(np.argmax([summary["h1_max_persistence"] for summary in summaries]))]
    return Evidence(features | dict(responses), arrays=diagram_arrays(shown))
