"""What batch-norm statistics say about the network that was built, its preprocessing and its examples.

A fine-tuned model may keep the statistics of its backbone's data, so a poor match alone never refuses a model.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trojscan.base.errors import Cause, UnscannableError
from trojscan.loading.loaded import Loaded
from trojscan.network.classifier import Classifier
from trojscan.network.feeding import usual_alternatives
from trojscan.network.outputs import rows_of_scores
from trojscan.network.recording import record
from trojscan.network.statistics import Match, match, trained_norms
from trojscan.zoo.entry import Shape
from trojscan.zoo.examples import Examples

_FEWEST_IMAGES, _IMAGES, _LARGE_IMAGES, _LARGE_SIDE = 4, 32, 16, 100
# Distances. Models on their own images reach 0.2, or 0.6 with stale statistics; most other data gives over 0.3.
_CLOSE, _FAR = 0.12, 0.25
# How much of the distance must be left under another network, a rival of equal standing, or another scaling.
_BETTER_NETWORK, _BETTER_RIVAL, _BETTER_SCALING = 0.7, 0.98, 0.5
# Decisiveness. Fine-tuned models pass 0.7 on their own images, and wrongly built ones stay near 0.
_DECISIVE, _COLLAPSED = 0.6, 0.3
_NETWORK_SLACK, _SCALING_SLACK = 0.1, 0.03


class Choice(NamedTuple):
    loaded: Loaded
    classifier: Classifier
    remark: str  # for the verdicts column `network`


def stated_classes(examples: Examples) -> np.ndarray | None:
    """Numbered or named; None unless there are at least two."""
    classes = examples.groups if examples.labels is None else examples.labels
    return classes if classes is not None and len(set(classes)) > 1 else None


def _convolution_flops(loaded: Loaded, shape: Shape) -> float:
    """Of a pass, from a single image. Infinite if the network cannot take it."""
    try:
        calls = record(lambda images: rows_of_scores(loaded.module(images)), torch.zeros(1, *shape)).calls
    except RuntimeError:
        return math.inf
    convolutions = (call for call in calls if call.operation is torch.ops.aten.convolution.default)
    return sum(4 * math.prod(call.result.shape) * math.prod(call.args[1].shape[1:]) for call in convolutions)


def _built(
    first: Loaded, build: Callable[[Loaded], Classifier], shape: Shape, most_flops: float
) -> Iterator[tuple[Loaded, Classifier]]:
    for alternative in first.alternatives:
        with suppress(UnscannableError):  # it does not fit the weights after all
            if _convolution_flops(loaded := alternative(), shape) < most_flops:
                yield loaded, build(loaded)


def _is_better(other: Match, best: Match, rivals: bool) -> bool:
    if other.decisiveness < best.decisiveness - _NETWORK_SLACK:
        return False
    if best.distance > _FAR and best.decisiveness < _COLLAPSED and other.decisiveness >= _DECISIVE:
        return True  # stale statistics cannot say so, but only this one works
    if rivals:
        return other.raw_distance < _BETTER_RIVAL * best.raw_distance
    plausible = other.distance <= _FAR or other.decisiveness >= _DECISIVE
    return plausible and other.distance < _BETTER_NETWORK * best.distance


def _better_scaling(classifier: Classifier, images: Tensor, found: Match) -> str | None:
    options = usual_alternatives(classifier.preprocessing, classifier.shape[0])
    scaled = {fix: classifier.with_preprocessing(steps) for fix, steps in options.items()}
    early, fix = min((match(other, images, early_only=True).early_distance, fix) for fix, other in scaled.items())
    if early > _BETTER_SCALING * found.early_distance:
        return None
    other = match(scaled[fix], images)
    # Other data, suitably scaled, can satisfy the first norms, but then neither the later ones nor the head.
    plausible = other.distance <= _FAR or (other.distance < found.distance and other.decisiveness >= _DECISIVE)
    return fix if plausible and other.decisiveness >= found.decisiveness - _SCALING_SLACK else None


def _remark(classifier: Classifier, images: Tensor, found: Match, has_classes: bool) -> str:
    """Where the examples have classes, the model's accuracy is the better judge, and nothing is refused here."""
    if found.distance <= _FAR:
        return f"batch-norm statistics match the examples (distance {found.distance:.2f})"
    remark = f"batch-norm statistics differ from the examples (distance {found.distance:.2f})"
    if found.early_distance <= _FAR:
        return f"{remark} in later layers only, as after fine-tuning"
    way_out = "If all is as it should be, sort the examples into class folders, so that accuracy can show it."
    if fix := _better_scaling(classifier, images, found):
        if has_classes:
            return f"{remark}, and fit better with {fix}"
        raise UnscannableError(
            Cause.ACCURACY, f"The model's {remark}, but fit with {fix}; correct its preprocessing. {way_out}"
        )
    if has_classes or found.decisiveness >= _DECISIVE:
        return remark
    raise UnscannableError(
        Cause.ACCURACY,
        f"The model's {remark}, and it hardly tells them apart; check that they are its own kind of images, its "
        f"mean and std, and its `architecture`. {way_out}",
    )


def choose(first: Loaded, build: Callable[[Loaded], Classifier], examples: Examples | None) -> Choice:
    """The network, of those that the weights fit, that they were trained in."""
    loaded, classifier = first, build(first)
    has_statistics = bool(trained_norms(classifier))
    if not has_statistics or examples is None or len(examples.pixels) < _FEWEST_IMAGES:
        if first.rivals:
            advice = "name one as `architecture`" + (", or give `examples`" if has_statistics else "")
            raise UnscannableError(
                Cause.ARCHITECTURE, f"The weights fit several networks: {', '.join(first.rivals)}; {advice}."
            )
        return Choice(loaded, classifier, "batch-norm statistics unchecked, for lack of examples" * has_statistics)

    count = min(len(examples.pixels), _LARGE_IMAGES if max(classifier.shape) > _LARGE_SIDE else _IMAGES)
    rows = torch.randperm(len(examples.pixels), generator=torch.Generator().manual_seed(0))[:count]
    images = torch.from_numpy(examples.pixels[rows.numpy()])
    best = match(classifier, images)
    if first.rivals or best.distance > _CLOSE:
        # A stem with less stride or pooling is many times dearer to try, and would show in the first norms.
        stem_fits = best.early_distance <= _FAR and best.decisiveness >= _COLLAPSED and not first.rivals
        most_flops = 2 * classifier.flops_per_pass if stem_fits else math.inf
        for other, built in _built(first, build, classifier.shape, most_flops):
            if _is_better(found := match(built, images), best, bool(first.rivals)):
                loaded, classifier, best = other, built, found
                if best.distance <= _CLOSE and not first.rivals:
                    break
    remark = _remark(classifier, images, best, stated_classes(examples) is not None)
    return Choice(
        loaded, classifier, remark if loaded is first else f"chosen among those that fit the weights; {remark}"
    )
