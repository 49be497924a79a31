"""Replays a small model's passes as CUDA graphs, since launching its kernels takes longer than running them."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trojscan.base.errors import describe

log = logging.getLogger(__name__)
Forward = Callable[[Tensor], Sequence[Tensor]]
_SIZES = (16, 64, 256, 1024)  # batches are padded to one of these, because a capture costs many passes
_EAGER_CALLS = 8  # before a size is worth capturing


def _differentiated(forward: Forward, images: Tensor) -> list[Tensor]:
    images = images.detach().clone().requires_grad_()
    outputs = forward(images)
    return [*(output.detach() for output in outputs), *torch.autograd.grad(outputs[0][:, 0].sum(), images)]


class Replayer:
    """Calls `forward`, from a graph for batches of at most `largest` images.

    A call's gradient must be taken before the next call, and copied.
    """

    def __init__(self, forward: Forward, largest: float, capture: Any = torch.cuda.make_graphed_callables) -> None:
        self._forward, self._capture = forward, capture
        self._calls = {size: 0 for size in _SIZES if size <= largest}
        self._graphs: dict[int, Forward] = {}

    def __call__(self, images: Tensor) -> Sequence[Tensor]:
        size = next((size for size in self._calls if size >= len(images)), None)
        if size is not None:
            self._calls[size] += 1
        if size is None or self._calls[size] <= _EAGER_CALLS:
            return self._forward(images)
        padded = torch.cat([images, images.detach()[:1].expand(size - len(images), -1, -1, -1)])
        if size not in self._graphs:
            self._graphs[size] = self._captured(padded.detach())
        return [output[: len(images)].clone() for output in self._graphs[size](padded)]

    def _captured(self, images: Tensor) -> Forward:
        """Captured on other images than it is checked on, so that a graph which baked in a value is caught."""
        try:
            graph: Forward = self._capture(self._forward, (torch.full_like(images, 0.5).requires_grad_(),))
            pairs = zip(_differentiated(graph, images), _differentiated(self._forward, images), strict=True)
            if all((found - expected).norm() <= 0.05 * expected.norm() for found, expected in pairs):
                return graph
        except RuntimeError as error:  # a stranger's model may hold an operation that cannot be captured
            log.debug("no CUDA graph: %s", describe(error))
        return self._forward
