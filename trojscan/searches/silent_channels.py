"""Channels of the first layer that no clean image wakes. A backdoor set by hand starts in one, and its weights spell
out its trigger."""

import itertools
import math
from dataclasses import replace

import torch
from torch import Tensor

from trojscan.network.classifier import Classifier
from trojscan.searches.examination import examine
from trojscan.searches.findings import Aim
from trojscan.searches.material import Assignment, Material
from trojscan.searches.results import Result
from trojscan.triggers.trigger import Trigger

_CLEAN_IMAGES, _CHANNELS, _FINALISTS = 16, 3, 3
_MOST_AREA = 0.06  # of the image, for a fully connected first layer
_LARGEST_KERNEL = 7
_LEAST_WEIGHT = 0.05  # of the channel's largest
_FEATURES = ("margin", "success", "gain", "lift")
Candidate = tuple[Tensor, Tensor]  # a pattern, and a map that numbers its separate patches from 1


def _silent(material: Material) -> list[int]:
    """Those that the second layer listens to most."""
    layers = material.classifier.layers
    if len(layers) < 2 or layers[1].width != len(layers[0].weight):
        return []
    read = [torch.arange(layer.width * (index == 1)) for index, layer in enumerate(layers)]
    asleep = material.classifier.activations(material.searched.images[:_CLEAN_IMAGES], read).abs().amax(0) < 1e-6
    weight = layers[1].weight.abs()
    heard = (
        weight.transpose(0, 1).flatten(1).amax(1) if weight.shape[1] == layers[1].width else weight.flatten(1).amax(1)
    )
    order = heard[: len(asleep)].argsort(descending=True, stable=True)
    return order[asleep[order]][:_CHANNELS].tolist()


def _candidates(classifier: Classifier, channel: int) -> list[Candidate]:
    """The pixels that excite the channel most. A kernel is tiled at every offset, since its place may matter."""
    weight, (channels, rows, columns) = classifier.layers[0].weight[channel], classifier.shape
    if weight.numel() == math.prod(classifier.shape):
        weight = weight.reshape(classifier.shape)
        size = weight.abs().amax(0)
        least = max(float(size.quantile(1 - _MOST_AREA)), _LEAST_WEIGHT * float(size.max()))
        candidates = [((weight > 0).float(), (size >= least).long())]
    elif weight.ndim == 3 and len(weight) == channels and max(weight.shape[1:]) <= _LARGEST_KERNEL:
        high, wide = weight.shape[1:]
        candidates = []
        for top, left in itertools.product(range(high), range(wide)):
            y = torch.arange(rows, device=weight.device)[:, None] + top
            x = torch.arange(columns, device=weight.device) + left
            candidates.append(((weight > 0).float()[:, y % high, x % wide], 1 + y // high * columns + x // wide))
    else:
        return []
    flipped = classifier.preprocessing.channel_order == "bgr"
    return [(pattern.flip(0) if flipped else pattern, patches) for pattern, patches in candidates]


def _best_lifts(material: Material, patterns: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    """For each mask and pattern on one image: the largest lift, and its target."""
    clean = material.searched[:1]
    change = material.classifier.logits(torch.where(masks[:, None], patterns, clean.images)) - clean.logits
    lifts, best = material.scoring.lifts(change)[:, material.targets].max(1)
    return lifts, material.targets[best]


def _narrowed(material: Material, pattern: Tensor, patches: Tensor) -> tuple[float, int, Trigger]:
    """Halves the patches until one is left: its lift, its target and the trigger."""
    kept = patches[patches > 0].unique()
    while True:
        halves = kept.chunk(2)
        masks = torch.stack([torch.isin(patches, half) for half in halves])
        lifts, targets = _best_lifts(material, pattern, masks)
        kept = halves[best := int(lifts.argmax())]
        if len(kept) == 1:
            mask = masks[best, None].float()
            return float(lifts[best]), int(targets[best]), Trigger({"mask": mask, "pattern": pattern * mask})


def search(work: Assignment) -> Result:
    material = work.material
    if not len(material.targets):
        return Result([], {})
    covered = {Aim.ALL_TO_ONE: len(material.targets)}
    candidates = [found for channel in _silent(material) for found in _candidates(material.classifier, channel)]
    if not candidates:
        return Result([], covered)
    patterns, patches = map(torch.stack, zip(*candidates, strict=True))
    finalists = _best_lifts(material, patterns, patches > 0)[0].argsort(descending=True, stable=True)[:_FINALISTS]
    _, target, trigger = max((_narrowed(material, *candidates[row]) for row in finalists), key=lambda best: best[0])
    description = f"a patch of {trigger.parts['mask'].sum():.0f} pixels that wakes a silent channel"
    found = examine(material, trigger, description, target)
    return Result([replace(found, features={name: found.features[name] for name in _FEATURES})], covered)
