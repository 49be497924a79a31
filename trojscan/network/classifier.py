"""The one interface through which every method sees a model."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, fx

from trojscan.base.errors import Cause, UnscannableError
from trojscan.base.hardware import has_fast_bfloat16, prepare_thread, upload
from trojscan.network import rewriting
from trojscan.network.layers import Layer, find_layers
from trojscan.network.replay import Forward, Replayer
from trojscan.network.tracing import main_output, trace
from trojscan.zoo.entry import Preprocessing, Shape

# Activations of one batch: on a CPU they should stay in its cache, on a GPU well inside its memory.
_CPU_BATCH_VALUES = 4_000_000
_GPU_BATCH_VALUES = 400_000_000
# Weights are read once a batch, so models with many of them want larger batches than the cache would.
_VALUES_PER_WEIGHT = 4
_LEAST_FLOPS_FOR_BFLOAT16 = 1e6  # below this, and with depthwise convolutions, float32 is faster
_FLOPS_PER_LAUNCH = 2e8  # what a GPU does in the time that launching one kernel takes


class Outputs(NamedTuple):
    logits: Tensor  # (images, classes)
    features: Tensor  # (images, features): what the last layer reads


# Takes the outputs of some images and which rows of the whole batch they are; returns one value for each.
Objective = Callable[[Outputs, slice], Tensor]


@dataclass
class Cost:
    """A pass is one image forward and backward; forward alone counts as half."""

    passes: float = 0.0
    seconds: float = 0.0


class Classifier:
    """Pixels in [0, 1] to logits, inner activations and input gradients, whatever the module's conventions.

    The module is only traced: it is not kept or called again. `group` is its batch size, if that is fixed.
    """

    def __init__(
        self,
        module: Callable[[Tensor], Any],
        shape: Shape,
        preprocessing: Preprocessing | None = None,
        device: str | torch.device = "cpu",
        threads: int = 1,
        group: int | None = None,
    ) -> None:
        self.shape = shape
        self.device = torch.device(device)
        self.cost = Cost()
        self.deadline = math.inf  # on the monotonic clock
        self._threads = threads if self.device.type == "cpu" else 1
        self._group = group or 1
        self._set_preprocessing(preprocessing or Preprocessing())

        forward = _in_groups(module, group) if group else module
        probes = torch.rand(9 * self._group, *shape, generator=torch.Generator().manual_seed(0)).to(self.device)
        two, three, four = self._normalise(probes).split([count * self._group for count in (2, 3, 4)])
        self._graph = trace(forward, two.clone(), three.clone())
        rewriting.prune(self._graph)
        rewriting.fold_batch_norm(self._graph)
        rewriting.pool_before_relu(self._graph)
        self._verify(forward, four)
        rewriting.cut_squashing(self._graph)
        rewriting.prune(self._graph)

        self.layers = find_layers(self._graph, len(two))
        if not self.layers:
            raise UnscannableError(Cause.UNSUPPORTED, "The model has no convolution or linear layer.")
        (self._scores,) = self._graph.output_node().all_input_nodes
        if self._scores.meta["shape"][0] != len(two):
            raise UnscannableError(Cause.UNSUPPORTED, "The model does not return one row of class scores per image.")
        self.classes = max(2, math.prod(self._scores.meta["shape"][1:]))
        self.flops_per_pass = 2 * sum(layer.flops for layer in self.layers)
        self.batch_size = self._fitting_batch_size(len(two))
        self._exact = self._compile(torch.float32)

    @property
    def head(self) -> Layer | None:
        """The last layer, if it has a row for each class."""
        return self.layers[-1] if len(self.layers[-1].weight) == self.classes else None

    @property
    def has_spare_core(self) -> bool:
        return self.device.type != "cpu" or self._threads > 1

    def outputs(self, images: Tensor, rough: bool = False) -> Outputs:
        """`rough` allows reduced precision, where that is faster and agrees."""
        code = self._rough if rough else self._exact
        return Outputs(*self._in_batches(images, 0.5, lambda batch, _: self._run(code, batch)))

    def logits(self, images: Tensor, rough: bool = False) -> Tensor:
        return self.outputs(images, rough).logits

    def with_preprocessing(self, preprocessing: Preprocessing) -> Self:
        """For `outputs` alone: gradients keep this one's preprocessing."""
        other = copy.copy(self)
        other._set_preprocessing(preprocessing)
        return other

    def gradient(self, images: Tensor, objective: Objective, leaky: bool = False) -> tuple[Tensor, Outputs]:
        """The gradient of each image's objective with respect to its pixels, in reduced precision where that agrees.

        `leaky` lets some gradient through inactive ReLUs. A backdoor's neurons sleep on clean images.
        """
        forward = self._leaky_forward if leaky else self._rough_forward

        def differentiate(batch: Tensor, rows: slice) -> Sequence[Tensor]:
            with torch.enable_grad():
                outputs = Outputs(*forward(batch.requires_grad_()))
                (gradient,) = torch.autograd.grad(objective(outputs, rows).sum(), batch)
            if self.device.type == "cuda":
                gradient = gradient.clone()  # a replay writes every gradient to the same memory
            return gradient, outputs.logits.detach(), outputs.features.detach()

        gradient, logits, features = self._in_batches(images, 1.0, differentiate)
        return gradient, Outputs(logits, features)

    def activations(self, images: Tensor, neurons: Sequence[Tensor]) -> Tensor:
        """(images, neurons): each layer's chosen inputs at their strongest position, reduced on the device."""

        def read(batch: Tensor, _: slice) -> Sequence[Tensor]:
            inputs, count = self._call(self._tapped, batch)
            taps = zip(self.layers, inputs, neurons, strict=True)
            return [
                torch.cat(
                    [layer.by_neuron(values, count).amax(1)[: len(batch), chosen] for layer, values, chosen in taps], 1
                )
            ]

        return self._in_batches(images, 0.5, read)[0]

    def _set_preprocessing(self, steps: Preprocessing) -> None:
        self.preprocessing = steps
        self._mean, self._std = (
            self._per_channel("mean", steps.mean or (0.0,)),
            self._per_channel("std", steps.std or (1.0,)),
        )

    def _per_channel(self, name: str, values: tuple[float, ...]) -> Tensor:
        if len(values) not in (1, self.shape[0]):
            raise UnscannableError(
                Cause.INPUT,
                f"`{name}` has {len(values)} values for {self.shape[0]} input channel(s); give one, or one each.",
            )
        return torch.tensor(values, device=self.device).view(-1, 1, 1)

    def _normalise(self, images: Tensor) -> Tensor:
        steps = self.preprocessing
        if steps.min_max:
            images = images - images.amin((1, 2, 3), keepdim=True)
            images = images / images.amax((1, 2, 3), keepdim=True).clamp_min(1e-6)
        if steps.channel_order == "bgr":
            images = images.flip(1)
        if steps.pixel_range or steps.mean or steps.std:
            images = torch.addcmul(-self._mean / self._std, images, (steps.pixel_range or 1.0) / self._std)
        return images

    def _verify(self, forward: Callable[[Tensor], Any], inputs: Tensor) -> None:
        """On a batch size and values that the trace did not see, the graph must give what the module gives."""
        with torch.enable_grad():
            expected = main_output(forward(inputs.clone().requires_grad_())).detach().float()
        if expected.isnan().any() or expected.isposinf().any():
            raise UnscannableError(Cause.NUMERIC, "The model gives NaN or infinite scores; its weights may be damaged.")
        code = rewriting.to_module(self._graph, self._graph.output_node().args[0], torch.float32)
        with torch.no_grad():
            found = code(inputs.contiguous(memory_format=torch.channels_last), len(inputs) // self._group)
        tolerance = 1e-2 * expected.nan_to_num(neginf=0).abs().max().item() + 1e-5
        if found.shape != expected.shape or not torch.allclose(found, expected, rtol=0, atol=tolerance):
            raise UnscannableError(
                Cause.UNSUPPORTED,
                "The model's scores do not repeat: it is random, keeps state or branches; review its code.",
            )

    def _fitting_batch_size(self, traced_images: int) -> int:
        values = sum(math.prod(node.meta.get("shape", (0,))) for node in self._graph.nodes) / traced_images
        weights = sum(layer.weight.numel() for layer in self.layers)
        room = _GPU_BATCH_VALUES if self.device.type == "cuda" else max(_CPU_BATCH_VALUES, _VALUES_PER_WEIGHT * weights)
        return max(2, min(4096, int(room / values)))

    def _compile(self, dtype: torch.dtype, outputs: Any = None, swaps: dict[Any, Any] | None = None) -> fx.GraphModule:
        code = rewriting.to_module(self._graph, outputs or (self._scores, self.layers[-1].source), dtype, swaps)
        code.meta["dtype"] = dtype
        return code

    @cached_property
    def _tapped(self) -> fx.GraphModule:
        return self._compile(torch.float32, [layer.source for layer in self.layers])

    @cached_property
    def _rough(self) -> fx.GraphModule:
        depthwise = any(layer.is_convolution and layer.weight.shape[1] < layer.width for layer in self.layers)
        if not has_fast_bfloat16(self.device) or self.flops_per_pass < _LEAST_FLOPS_FOR_BFLOAT16 or depthwise:
            return self._exact
        code = self._compile(torch.bfloat16)
        probes = torch.rand(2, *self.shape, generator=torch.Generator().manual_seed(1)).to(self.device)
        with torch.no_grad():
            exact = self._run(self._exact, probes).logits
            try:
                error = (self._run(code, probes).logits - exact).std()
            except RuntimeError:  # an operation without a bfloat16 kernel
                return self._exact
        return code if error < 0.1 * exact.std() else self._exact

    @cached_property
    def _rough_forward(self) -> Forward:
        return self._replayed(self._rough)

    @cached_property
    def _leaky_forward(self) -> Forward:
        return self._replayed(self._compile(self._rough.meta["dtype"], swaps=rewriting.LEAKY_GRADIENTS))

    def _replayed(self, code: fx.GraphModule) -> Forward:
        forward = partial(self._run, code)
        launch_bound = _FLOPS_PER_LAUNCH * len(self._graph.nodes) / self.flops_per_pass
        return Replayer(forward, min(launch_bound, self.batch_size)) if self.device.type == "cuda" else forward

    def _call(self, code: fx.GraphModule, images: Tensor) -> tuple[Any, int]:
        """The code's result and its number of images, which a fixed batch size may have raised."""
        inputs = self._normalise(images).to(code.meta["dtype"], memory_format=torch.channels_last, copy=True)
        if missing := -len(images) % self._group:
            inputs = torch.cat([inputs, inputs.new_zeros(missing, *self.shape)])
        return code.forward(inputs, len(inputs) // self._group), len(inputs)

    def _run(self, code: fx.GraphModule, images: Tensor) -> Outputs:
        (scores, features), count = self._call(code, images)
        logits = scores.reshape(count, -1)[: len(images)].float()
        if logits.shape[1] == 1:
            logits = torch.cat([-logits, logits], 1) / 2
        return Outputs(logits, self.layers[-1].by_neuron(features, count)[: len(images)].mean(1, dtype=torch.float32))

    def _in_batches(
        self, images: Tensor, passes: float, work: Callable[[Tensor, slice], Sequence[Tensor]]
    ) -> list[Tensor]:
        """Threads take whole batches, and batches never depend on the thread count, so neither do the results."""
        if time.monotonic() > self.deadline:
            raise UnscannableError(Cause.TIMEOUT, "It did not finish in time; raise --timeout or lower --effort.")
        started = time.perf_counter()
        images = upload(images.detach(), self.device)
        count = math.ceil(len(images) / self.batch_size)
        size = math.ceil(len(images) / (count + (count > 1 and count % 2)))

        def run(start: int) -> Sequence[Tensor]:
            with torch.no_grad():
                return work(images[start : start + size].detach(), slice(start, start + size))

        starts = range(0, len(images), size)
        try:
            if self._threads > 1 and len(starts) > 1:
                results = list(self._executor.map(run, starts))
            else:
                results = [run(start) for start in starts]
        except torch.OutOfMemoryError:
            if self.batch_size == 1:
                raise
            self.batch_size = max(1, size // 2)
            return self._in_batches(images, passes, work)
        self.cost.passes += passes * len(images)
        self.cost.seconds += time.perf_counter() - started
        return [torch.cat(parts) if len(parts) > 1 else parts[0] for parts in zip(*results, strict=True)]

    @cached_property
    def _executor(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(self._threads, initializer=prepare_thread)


def _in_groups(module: Callable[[Tensor], Any], group: int) -> Callable[[Tensor], Tensor]:
    """A module with a fixed batch size, as one that takes any multiple of it."""
    mapped = torch.vmap(lambda images: main_output(module(images)).reshape(group, -1))
    return lambda images: mapped(images.unflatten(0, (-1, group))).flatten(0, 1)
