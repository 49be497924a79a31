"""The inputs that excite a model for the topological methods, and the neurons that are read."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trojscan.base.errors import Cause, UnscannableError
from trojscan.methods.subject import Brief, Subject
from trojscan.network.classifier import Classifier
from trojscan.topology import correlation_matrix, distinct_neurons
from trojscan.zoo.entry import Shape

GREY_LEVELS = 4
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


def patch_grid(shape: Shape, side: int) -> Tensor:
    """(side * side, grey levels, *shape): a blank image with a small square of each level at each grid position."""
    _, rows, columns = shape
    size = max(2, min(rows, columns) // 16)
    images = torch.zeros(side, side, GREY_LEVELS, *shape)
    levels = torch.linspace(1 / GREY_LEVELS, 1, GREY_LEVELS).view(-1, 1, 1, 1)
    for down, top in enumerate(torch.linspace(0, rows - size, side).long()):
        for across, left in enumerate(torch.linspace(0, columns - size, side).long()):
            images[down, across, :, :, top : top + size, left : left + size] = levels
    return images.flatten(0, 1)


@dataclass(frozen=True)
class NeuronGraph:
    """Live, distinct neurons."""

    correlation: np.ndarray
    layers: np.ndarray  # each neuron's layer
    units: np.ndarray  # its index in that layer's input


def correlate(classifier: Classifier, images: Tensor, neurons: list[Tensor], kind: str = "pearson") -> NeuronGraph:
    return _graph(classifier.activations(images, neurons).cpu().numpy(), neurons, kind)


def _graph(activations: np.ndarray, neurons: list[Tensor], kind: str) -> NeuronGraph:
    if not np.isfinite(activations).all():
        raise UnscannableError(Cause.NUMERIC, "The model's inner activations include NaN or infinity.")
    correlation, live = correlation_matrix(activations, kind)
    distinct = distinct_neurons(correlation)
    layers = np.repeat(np.arange(len(neurons)), [len(chosen) for chosen in neurons])
    return NeuronGraph(
        correlation[distinct][:, distinct], layers[live[distinct]], torch.cat(neurons).numpy()[live[distinct]]
    )


def neuron_graphs(subject: Subject, brief: Brief) -> Iterator[NeuronGraph]:
    """One graph from perturbed examples, or one for each position of the patch grid. Iterating needs no device."""
    classifier, options = subject.classifier, brief.options
    neurons = choose_neurons(classifier, min(options["neurons"], MAX_NEURONS), brief.generator)
    count = max(16, int(2 * brief.passes))
    if options["sampling"] == "grid":
        batches = list(patch_grid(classifier.shape, max(2, min(_GRID_SIDE, math.isqrt(count // GREY_LEVELS)))))
    else:
        images = subject.sample.images[: min(count, _SAMPLES)]
        batches = [perturb_coordinates(images, min(count, _SAMPLES) // len(images), brief.generator)]
    readings = [classifier.activations(batch, neurons).cpu().numpy() for batch in batches]
    return (_graph(activations, neurons, options["correlation"]) for activations in readings)
