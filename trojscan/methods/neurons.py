"""The inputs that excite a model for the topological methods, and the neurons that are read."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trojscan.base.errors import Cause, UnscannableError
from trojscan.methods.fixed_stimuli import GREY_LEVELS, FixedStimuli, square_grid
from trojscan.methods.subject import Brief, Subject
from trojscan.network.classifier import Classifier
from trojscan.topology import correlation_matrix, distinct_neurons

MAX_NEURONS = 5000
_SAMPLES = 300
_GRID_SIDE = 8


def choose_neurons(classifier: Classifier, most: int, generator: torch.Generator) -> list[Tensor]:
    """Indices into each layer's inputs, shared out evenly. The image and inputs that were already read are skipped."""
    sources = [layer.source for layer in classifier.layers]
    widths = [layer.width * (layer.source not in sources[:index]) for index, layer in enumerate(classifier.layers)]
    if len(widths) > 1:
        widths[0] = 0
    chosen = [torch.empty(0, dtype=torch.long)] * len(widths)
    for done, index in enumerate(sorted(range(len(widths)), key=widths.__getitem__)):
        count = min(widths[index], most // (len(widths) - done))
        chosen[index] = torch.randperm(widths[index], generator=generator)[:count].sort().values
        most -= count
    return chosen


def perturb_coordinates(images: Tensor, copies: int, generator: torch.Generator) -> Tensor:
    """Algorithm 1 of Zheng et al.: copies of each image, each with one random coordinate set to a random value."""
    flat = images.repeat_interleave(copies, 0).flatten(1)
    coordinates = torch.randint(flat.shape[1], (len(flat), 1), generator=generator).to(flat.device)
    values = torch.rand(len(flat), 1, generator=generator).to(flat.device)
    return flat.scatter_(1, coordinates, values).view(-1, *images.shape[1:])


def finite(activations: np.ndarray) -> np.ndarray:
    if not np.isfinite(activations).all():
        raise UnscannableError(Cause.NUMERIC, "The model's inner activations include NaN or infinity.")
    return activations


def diagram_arrays(found: list[np.ndarray]) -> dict[str, np.ndarray]:
    """What the report draws."""
    return {f"h{dimension}": pairs.astype(np.float32) for dimension, pairs in enumerate(found)}


@dataclass(frozen=True)
class NeuronGraph:
    """Live, distinct neurons."""

    correlation: np.ndarray
    layers: np.ndarray  # each neuron's layer
    units: np.ndarray  # its index in that layer's input


def correlate(classifier: Classifier, images: Tensor, neurons: list[Tensor], kind: str = "pearson") -> NeuronGraph:
    return _graph(classifier.activations(images, neurons).cpu().numpy(), neurons, kind)


def _graph(activations: np.ndarray, neurons: list[Tensor], kind: str) -> NeuronGraph:
    correlation, live = correlation_matrix(finite(activations), kind)
    distinct = distinct_neurons(correlation)
    layers = np.repeat(np.arange(len(neurons)), [len(chosen) for chosen in neurons])
    return NeuronGraph(
        correlation[distinct][:, distinct], layers[live[distinct]], torch.cat(neurons).numpy()[live[distinct]]
    )


def neuron_graphs(subject: Subject, brief: Brief, stimuli: FixedStimuli | None = None) -> Iterator[NeuronGraph]:
    """One graph for each of the `stimuli`. Iterating needs no device.

    Without them: one for each position of a grid that the budget allows, or else one from perturbed examples.
    """
    classifier, options = subject.classifier, brief.options
    neurons = choose_neurons(classifier, min(options["neurons"], MAX_NEURONS), brief.generator)
    count = max(16, int(2 * brief.passes))
    if stimuli is None and options["sampling"] == "grid":
        stimuli = square_grid(classifier.shape, max(2, min(_GRID_SIDE, math.isqrt(count // GREY_LEVELS))))
    if stimuli:
        parts = [classifier.activations(batch.flatten(0, 1), neurons) for batch in stimuli.batches()]
        readings = torch.cat(parts).unflatten(0, (-1, GREY_LEVELS))
    else:
        images = subject.sample.images[: min(count, _SAMPLES)]
        perturbed = perturb_coordinates(images, min(count, _SAMPLES) // len(images), brief.generator)
        readings = classifier.activations(perturbed, neurons)[None]
    return (_graph(activations, neurons, options["correlation"]) for activations in readings.cpu().numpy())
