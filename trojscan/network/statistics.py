"""Compares what each batch norm sees on some images with what it recorded in training."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from trojscan.base.hardware import FULL_FLOAT32
from trojscan.network.classifier import Classifier
from trojscan.network.graph import Node
from trojscan.network.outputs import as_logits
from trojscan.network.rewriting import Norm

_FIRST_NORMS = 4
_SAMPLING_ALLOWANCE = 2  # times the squared distance that chance gives on average


@dataclass(frozen=True)
class Match:
    """A norm's distance is the median over its channels of the shift in mean and in log spread, in trained spreads."""

    distance: float  # over all norms, less what so few images would show by chance
    early_distance: float  # the same over the first norms, which fine-tuning hardly touches
    raw_distance: float  # with chance left in, for telling networks apart on the same images
    # From 0 to 1: whether the model is sure of each image and tells them apart. NaN if it was not run to its end.
    decisiveness: float


def trained_norms(classifier: Classifier) -> list[Norm]:
    return [norm for norm in classifier.norms if norm.mean.any() or (norm.variance != 1).any()]


def _moments(values: Tensor, groups: int, group: int) -> Tensor:
    """(2, images, channels): means and variances over the positions."""
    values = values.movedim(1, -1).reshape(groups * group, -1, values.shape[1])
    mean = values.mean(1, keepdim=True)
    return torch.stack([mean[:, 0], (values - mean).square_().mean(1)])


def _distances(norm: Norm, moments: Tensor) -> Tensor:
    """Without and with chance."""
    spread = norm.variance.sqrt()
    alive = (spread > 1e-3 * spread.median()) & (norm.scale != 0)
    means = (((moments[0] - norm.offset) / norm.scale - norm.mean) / spread)[:, alive]
    squares = (moments[1] / (norm.scale * spread) ** 2)[:, alive] + (means - means.mean(0)) ** 2
    if not alive.any():
        return spread.new_zeros(2)
    variance = squares.mean(0).clamp_min(1e-6)
    squared = means.mean(0) ** 2 + (variance.log() / 2) ** 2
    chance = (means.var(0) + squares.var(0) / (2 * variance) ** 2) / len(means)
    both = torch.stack([(squared - _SAMPLING_ALLOWANCE * chance).clamp_min(0), squared])
    return both.nan_to_num(math.inf).sqrt().median(1).values


def _decisiveness(logits: Tensor) -> float:
    """The information that an image gives about its class, as a share of the most that it could."""
    shares = logits.softmax(1)
    information = torch.special.entr(shares.mean(0)).sum() - torch.special.entr(shares).sum(1).mean()
    return information.nan_to_num(0).item() / math.log(min(logits.shape))


def match(classifier: Classifier, images: Tensor, early_only: bool = False) -> Match:
    """For a classifier with trained norms, on two images or more. Nothing is added to its `cost`."""
    graph, feed = classifier.graph, classifier.feed
    norms = trained_norms(classifier)[: _FIRST_NORMS if early_only else None]
    taps = [Node(norm.output.position + 0.25, _moments, (norm.output, graph.groups, feed.group)) for norm in norms]
    program = classifier.program(taps if early_only else [*taps, graph.output])
    moments, logits = [], []
    with FULL_FLOAT32, torch.no_grad():
        for batch in images.to(classifier.device).split(classifier.batch_size):
            results, count = feed.run(program, batch)
            moments.append([values[:, : len(batch)] for values in results[: len(taps)]])
            logits += [as_logits(scores, count)[: len(batch)] for scores in results[len(taps) :]]
    by_norm = (torch.cat(parts, 1) for parts in zip(*moments, strict=True))
    distances, raw = torch.stack(list(map(_distances, norms, by_norm))).T
    return Match(
        distances.mean().item(),
        distances[:_FIRST_NORMS].mean().item(),
        raw.mean().item(),
        _decisiveness(torch.cat(logits)) if logits else math.nan,
    )
