"""Builds an image on which a dormant node of a graph leaves its resting value.

The gradient here is that of a constraint solver: it passes through every comparison and flat stretch that stands in
the way, and stops at those that are met already. Each pixel halves its step when it overshoots, as in a bisection,
and so reaches even an exact value.
"""

import math
import operator
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trojscan.network.classifier import Classifier
from trojscan.network.gradients import SURROGATES, Surrogate, as_float, identity, relaxed, with_readers
from trojscan.network.graph import Node, ancestors, descendants
from trojscan.network.program import Program, Swaps
from trojscan.network.switches import is_step, is_switch

aten = torch.ops.aten
_STEPS = 250
_FIRST_STEP, _LARGEST_STEP, _GROWTH = 0.1, 0.3, 1.2
_STRONGER_STEPS = 30  # after the node first moves; a gate made of arithmetic opens by degrees
_AWAKE = 20  # times the node's usual deviation
_SHRINK_TRIALS = 400
_FIXED_RANGES = {
    **dict.fromkeys((aten.relu, aten.exp), (0, math.inf)),
    **dict.fromkeys((aten.sigmoid, aten.hardsigmoid, aten.heaviside), (0, 1)),
    **dict.fromkeys((aten.tanh, aten.sign, aten.sgn), (-1, 1)),
}
_CLAMPS = (aten.clamp, aten.clamp_min, aten.clamp_max, aten.hardtanh, aten.threshold)
_POOLS = (aten.sum, aten.mean, aten.avg_pool2d)


def on_one_image(classifier: Classifier, program: Program, image: Tensor, *given: Tensor) -> list[Any]:
    """In a batch of copies, so that it does not matter along which axis a node holds the images, or which it reads."""
    return classifier.feed.run(program, image.expand(2 * classifier.feed.group, -1, -1, -1), *given)[0]


def stamped(images: Tensor, mask: Tensor, pattern: Tensor) -> Tensor:
    return torch.where(mask > 0, pattern, images)


def _noise(like: Tensor) -> Tensor:
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(0)).to(like.device)


def _unevenly(values: Tensor) -> Tensor:
    """Where any place would do, neighbouring places want opposite things of a pixel, so one must prevail."""
    return values * (8 * _noise(values)).exp()


def _letting(values: Tensor, rise: Any, fall: Any) -> Tensor:
    """The values, with only those gradients that ask for an allowed change."""
    values = values.clone()
    if values.requires_grad:
        values.register_hook(lambda gradient: gradient * torch.where(gradient > 0, rise, fall))
    return values


def _largest(values: Tensor, dims: Any = None, keep: bool = False) -> Tensor:
    """To rise, one value must; to fall, all may have to."""
    one = (values + 1e-4 * _noise(values)).amax(() if dims is None else dims, keep)
    return _letting(one, True, False) + _letting(values.sum(dims, keep), False, True)


def _smallest(values: Tensor, *args: Any) -> Tensor:
    return -_largest(-values, *args)


def _product(first: Tensor, second: Any) -> Tensor:
    """Two factors that are both zero must both move."""

    def nonzero(factor: Any) -> Any:
        moves = isinstance(factor, Tensor) and factor.requires_grad
        return torch.where(factor == 0, 1, factor).detach() if moves else factor

    return first * nonzero(second) + second * nonzero(first)


def _range(node: Node) -> tuple[float, float] | None:
    if node.dtype is torch.bool:
        return 0, 1
    if node.operation not in _CLAMPS:
        return _FIXED_RANGES.get(node.operation)
    limits = [None, *node.args[1:]] if node.operation is aten.clamp_max else list(node.args[1:])
    limits = {aten.threshold: limits[1:], aten.hardtanh: [*limits, *(-1, 1)[len(limits) :]]}.get(node.operation, limits)
    low, high = (limit if isinstance(limit, int | float) else None for limit in [*limits, None, None][:2])
    return -math.inf if low is None else low, math.inf if high is None else high


def _within(low: float, high: float, surrogate: Tensor, result: Tensor) -> Tensor:
    return _letting(surrogate.expand_as(result), result < high, result > low)


def _surrogate(node: Node, after_switch: bool) -> Surrogate | None:
    if node.operation in _FIXED_RANGES or node.operation in _CLAMPS:
        return identity
    if node.operation in (aten.amax, aten.any) or node.target is aten.max.default:
        return _largest
    if node.operation in (aten.amin, aten.all) or node.target is aten.min.default:
        return _smallest
    if node.operation in _POOLS and after_switch:
        return lambda values, *args, **kwargs: node.target(_unevenly(values), *args, **kwargs)
    others: dict[Any, Surrogate] = {aten.mul: _product, aten.prod: torch.sum}
    return (others | dict.fromkeys((aten.maximum, aten.minimum), operator.add)).get(node.operation)


def _solver_gradients(nodes: Sequence[Node]) -> Swaps:
    switched = descendants(nodes, filter(is_switch, nodes))
    own = {node: found for node in nodes if node.from_pixels and (found := _surrogate(node, node in switched))}
    swaps = {}
    for node in with_readers(nodes, {*own, *filter(is_step, nodes)}):
        surrogates = SURROGATES | ({node.operation: own[node]} if node in own else {})
        limits = _range(node)
        swaps[node] = relaxed(node, surrogates, partial(_within, *limits) if limits else identity)
    return swaps


class Opener:
    """Measures how far `node` is from its value on ordinary `images`, and drives it further."""

    def __init__(self, classifier: Classifier, node: Node, images: Tensor) -> None:
        self._classifier, self._images = classifier, images
        self._exact = classifier.program([node])
        self._relaxed = classifier.program([node], _solver_gradients(ancestors([node])))
        self._rest = torch.stack([self._value(self._exact, image) for image in images]).median(0).values
        self._threshold = _AWAKE * torch.tensor([self.deviation(image) for image in images]).median().item()

    def deviation(self, image: Tensor) -> float:
        difference = self._value(self._exact, image) - self._rest
        return difference.abs().nan_to_num(math.inf, math.inf).max().item()

    def open(self, mask: Tensor, pattern: Tensor) -> tuple[Tensor, Tensor] | None:
        """A small mask, and a pattern that moves the node there. Pixels under the given mask stay as they are."""
        starts = self._images[0], torch.full_like(pattern, 0.5), _noise(pattern).sigmoid()
        for start, direction in ((start, direction) for start in starts for direction in (1, -1)):
            self._classifier.check_deadline()
            if (image := self._climb(stamped(start, mask, pattern), 1 - mask, direction)) is not None:
                return self._needed(image, mask), image
        return None

    def _value(self, program: Program, image: Tensor) -> Tensor:
        return as_float(on_one_image(self._classifier, program, image)[0])

    def _climb(self, image: Tensor, free: Tensor, direction: int) -> Tensor | None:
        steps, last = torch.full_like(image, _FIRST_STEP), torch.zeros_like(image)
        best, farthest, remaining = None, self._threshold, _STEPS
        while remaining:
            # An 8-bit image comes first, because only that survives being saved.
            for candidate in ((image * 255).round() / 255, image):
                if (deviation := self.deviation(candidate)) > farthest:
                    best, farthest, remaining = candidate, deviation, min(remaining, _STRONGER_STEPS)
            with torch.enable_grad():
                value = self._value(self._relaxed, pixels := image.clone().requires_grad_())
                if not value.requires_grad:
                    break
                (gradient,) = torch.autograd.grad(direction * _unevenly(value).sum(), pixels)
            if not (signs := gradient.nan_to_num(0).sign() * free).any():
                break
            steps = torch.where(signs * last < 0, steps / 2, torch.where(signs * last > 0, steps * _GROWTH, steps))
            steps, last = steps.clamp(max=_LARGEST_STEP), torch.where(signs != 0, signs, last)
            image, remaining = (image + steps * signs).clamp(0, 1), remaining - 1
        return best

    def _needed(self, pattern: Tensor, kept: Tensor) -> Tensor:
        """Drops ever smaller rectangles from a full mask, as long as the node stays moved on any background."""
        least = max(self._threshold, 0.9 * self.deviation(pattern))
        backgrounds = [1 - pattern, *self._images[:8]]
        mask = torch.ones_like(kept)
        boxes = deque([(range(mask.shape[1]), range(mask.shape[2]))])
        for _ in range(_SHRINK_TRIALS):
            if not boxes:
                break
            rows, columns = boxes.popleft()
            smaller = mask.clone()
            smaller[:, rows.start : rows.stop, columns.start : columns.stop] = 0
            smaller = smaller.maximum(kept)
            if all(self.deviation(stamped(image, smaller, pattern)) >= least for image in backgrounds):
                mask = smaller
            elif len(rows) > 1 and len(rows) >= len(columns):
                boxes += [(rows[: len(rows) // 2], columns), (rows[len(rows) // 2 :], columns)]
            elif len(columns) > 1:
                boxes += [(rows, columns[: len(columns) // 2]), (rows, columns[len(columns) // 2 :])]
        return mask
