"""Replays a small model's passes as CUDA graphs, since launching its kernels takes longer than running them."""

import logging
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trojscan.base.errors import describe

log = logging.getLogger(__name__)
Forward = Callable[[Tensor], Sequence[Tensor]]
_SIZES = (16, 64, 256, 1024)  # batches are padded to one of these, because a capture costs many passes
_WARM_UP_CALLS = 3
_EAGER_CALLS = 8  # before a size is worth capturing
# Held while a model is set up on the GPU. Loading a kernel or freeing cached memory there would spoil a capture.
CAPTURE_LOCK = threading.Lock()


def _differentiated(forward: Forward, images: Tensor) -> list[Tensor]:
    images = images.detach().clone().requires_grad_()
    outputs = forward(images)
    return [*(output.detach() for output in outputs), *torch.autograd.grad(outputs[0][:, 0].sum(), images)]


class _Captured:
    """A forward and a backward graph, with the tensors that they read and write.

    torch's `make_graphed_callables` keeps its graphs in a cycle, and collecting one during a capture spoils that.
    """

    def __init__(self, forward: Forward, images: Tensor) -> None:
        self.images, self.forward, self.backward = images, torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        main, side = torch.cuda.current_stream(), torch.cuda.Stream()
        side.wait_stream(main)
        capturing = partial(torch.cuda.graph, stream=side, capture_error_mode="thread_local")
        # When a capture fails, `torch.cuda.graph` leaves its stream current; this outer context restores ours.
        with torch.cuda.stream(side):
            for _ in range(_WARM_UP_CALLS):
                _differentiated(forward, images)
            with capturing(self.forward):
                outputs = list(forward(images))
            self.seeds = [torch.zeros_like(output) for output in outputs]
            with capturing(self.backward, self.forward.pool()):
                (self.gradient,) = torch.autograd.grad(outputs, images, self.seeds)
        main.wait_stream(side)
        self.outputs = [output.detach() for output in outputs]

    def __call__(self, images: Tensor) -> Sequence[Tensor]:
        return _Replay.apply(images, self)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, captured: _Captured) -> tuple[Tensor, ...]:
        context.captured = captured
        captured.images.copy_(images)
        captured.forward.replay()
        return tuple(output.detach() for output in captured.outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        for seed, gradient in zip(context.captured.seeds, gradients, strict=True):
            seed.copy_(gradient)
        context.captured.backward.replay()
        return context.captured.gradient.detach(), None


class Replayer:
    """Calls `forward`, from a graph for batches of at most `largest` images.

    A call's gradient must be taken before the next call, and copied.
    """

    def __init__(
        self, forward: Forward, largest: float, capture: Callable[[Forward, Tensor], Forward] = _Captured
    ) -> None:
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
            if not CAPTURE_LOCK.acquire(blocking=False):
                return self._forward(images)
            try:
                self._graphs[size] = self._captured(padded.detach())
            finally:
                CAPTURE_LOCK.release()
        return [output[: len(images)].clone() for output in self._graphs[size](padded)]

    def _captured(self, images: Tensor) -> Forward:
        """Captured on other images than it is checked on, so that a graph which baked in a value is caught."""
        try:
            graph = self._capture(self._forward, torch.full_like(images, 0.5).requires_grad_())
            pairs = zip(_differentiated(graph, images), _differentiated(self._forward, images), strict=True)
            if all((found - expected).norm() <= 0.05 * expected.norm() for found, expected in pairs):
                return graph
        except RuntimeError as error:  # a stranger's model may hold an operation that cannot be captured
            log.debug("no CUDA graph: %s", describe(error))
        return self._forward
