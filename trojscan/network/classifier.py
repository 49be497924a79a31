"""The one interface through which every method sees a model."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from trojscan.base.errors import Cause, UnscannableError
from trojscan.base.hardware import FULL_FLOAT32, has_fast_bfloat16, prepare_thread, upload
from trojscan.network import gradients, rewriting
from trojscan.network.feeding import Feed
from trojscan.network.fusing import fuse
from trojscan.network.graph import Graph, Node
from trojscan.network.layers import Layer, find_layers
from trojscan.network.outputs import as_logits, class_outputs, rows_of_scores
from trojscan.network.program import Constants, Program, Swaps
from trojscan.network.recording import agree, differs_alone, record, refuse_scripted_reads
from trojscan.network.replay import Forward, Replayer
from trojscan.network.tracing import trace
from trojscan.zoo.entry import Preprocessing, Shape

# Activations of one batch: on a CPU they should stay in its cache, on a GPU well inside its memory.
_CPU_BATCH_VALUES = 4_000_000
_GPU_BATCH_VALUES = 400_000_000
# Weights are read once a batch, so models with many of them want larger batches than the cache would.
_VALUES_PER_WEIGHT = 4
# A forward pass keeps few activations, so with large images the cost of each call matters more than the cache.
_LARGE_PIXELS, _FORWARD_BATCH_PIXELS = 96 * 96, 8 * 224 * 224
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
    `output` picks one of `output_names`, the module's class outputs; the first is its main one.
    `differs_alone` says that the module is another function on a single image, which `group=1` would capture.
    """

    def __init__(
        self,
        module: Callable[[Tensor], Any],
        shape: Shape,
        preprocessing: Preprocessing | None = None,
        device: str | torch.device = "cpu",
        threads: int = 1,
        group: int | None = None,
        output: int = 0,
    ) -> None:
        self.shape = shape
        self.device = torch.device(device)
        self.cost = Cost()
        self.deadline = math.inf  # on the monotonic clock
        self.feed = Feed(preprocessing or Preprocessing(), shape, group or 1, self.device)
        self._threads = threads if self.device.type == "cpu" else 1
        self._float32 = Constants(torch.float32)

        refuse_scripted_reads(module)
        forward = _in_groups(module, group) if group else lambda images: rows_of_scores(module(images))
        two, three, four = self._probes(9 * self.feed.group, 0).split([n * self.feed.group for n in (2, 3, 4)])
        with FULL_FLOAT32, torch.no_grad():
            traced = trace(forward, self.feed.normalise(two), self.feed.normalise(three))
            self.output_names = class_outputs(traced.outputs, len(two))
            self.graph = Graph(traced.images, traced.groups, traced.outputs[self.output_names[output]])
            self.norms = rewriting.fold_batch_norm(self.graph)
            rewriting.pool_before_relu(self.graph)
            rewriting.let_torch_choose_attention(self.graph)
            reference = record(forward, self.feed.normalise(four))
            self._verify(four, reference.values[self.output_names[output]])
            self.differs_alone = not group and differs_alone(forward, self.feed.normalise(four), reference)
        self.graph.output = rewriting.before_squashing(self.graph.output)

        self.layers = find_layers(self.graph.nodes, len(two))
        if not self.layers:
            raise UnscannableError(Cause.UNSUPPORTED, "The model has no convolution or linear layer.")
        if self.graph.output.shape[0] != len(two):
            raise UnscannableError(Cause.UNSUPPORTED, "The model does not return one row of class scores per image.")
        self.classes = max(2, math.prod(self.graph.output.shape[1:]))
        self.flops_per_pass = 2 * sum(layer.flops for layer in self.layers)
        self.batch_size = self._fitting_batch_size(len(two))
        self._exact, self._least_forward_batch = self._scoring(self._float32), 1
        if self.device.type == "cpu" and (pixels := shape[1] * shape[2]) >= _LARGE_PIXELS:
            self._least_forward_batch = min(8, _FORWARD_BATCH_PIXELS // pixels)
            if torch.backends.mkldnn.is_available():
                self._exact = Program(self.graph, fuse([self.graph.output, self.layers[-1].source]), self._float32)

    @property
    def preprocessing(self) -> Preprocessing:
        return self.feed.steps

    @property
    def head(self) -> Layer | None:
        """The last layer, if it has a row for each class."""
        return self.layers[-1] if len(self.layers[-1].weight) == self.classes else None

    @property
    def has_spare_core(self) -> bool:
        return self.device.type != "cpu" or self._threads > 1

    @cached_property
    def has_gradient(self) -> bool:
        """Whether a gradient search can move the pixels at all. Finding out is not added to `cost`."""
        with FULL_FLOAT32, torch.enable_grad():
            probes = self._probes(2, 1).requires_grad_()
            program = self._scoring(self._float32, self._straight_through | gradients.leaky_relus(self.graph.nodes))
            logits = self._run(program, probes).logits
            if not logits.requires_grad:
                return False
            (gradient,) = torch.autograd.grad(logits.log_softmax(1).amin(1).sum(), probes)
        return bool(gradient.nan_to_num(0).any())

    def outputs(self, images: Tensor, rough: bool = False) -> Outputs:
        """`rough` allows reduced precision, where that is faster and agrees."""
        program = self._rough if rough else self._exact
        return Outputs(
            *self._in_batches(images, 0.5, lambda batch, _: self._run(program, batch), self._least_forward_batch)
        )

    def logits(self, images: Tensor, rough: bool = False) -> Tensor:
        return self.outputs(images, rough).logits

    def with_preprocessing(self, preprocessing: Preprocessing) -> Self:
        """For `outputs` alone: gradients may keep this one's preprocessing."""
        other = copy.copy(self)
        other.feed = Feed(preprocessing, self.shape, self.feed.group, self.device)
        return other

    def gradient(self, images: Tensor, objective: Objective, leaky: bool = False) -> tuple[Tensor, Outputs]:
        """The gradient of each image's objective with respect to its pixels, in reduced precision where that agrees.

        It passes straight through rounding and thresholds. `leaky` also lets some through inactive ReLUs: a
        backdoor's neurons sleep on clean images.
        """
        forward = self._leaky_forward if leaky else self._rough_forward

        def differentiate(batch: Tensor, rows: slice) -> Sequence[Tensor]:
            with torch.enable_grad():
                outputs = Outputs(*forward(batch.requires_grad_()))
                if not outputs.logits.requires_grad:
                    raise UnscannableError(Cause.UNSUPPORTED, "No gradient leads from the model's scores to its input.")
                (gradient,) = torch.autograd.grad(objective(outputs, rows).sum(), batch)
            if self.device.type == "cuda":
                gradient = gradient.clone()  # a replay writes every gradient to the same memory
            return gradient, outputs.logits.detach(), outputs.features.detach()

        gradient, logits, features = self._in_batches(images, 1.0, differentiate)
        return gradient, Outputs(logits, features)

    def activations(self, images: Tensor, neurons: Sequence[Tensor]) -> Tensor:
        """(images, neurons): each layer's chosen inputs at their strongest position, reduced on the device."""

        def read(batch: Tensor, _: slice) -> Sequence[Tensor]:
            inputs, count = self.feed.run(self._tapped, batch)
            taps = zip(self.layers, inputs, neurons, strict=True)
            return [
                torch.cat(
                    [layer.by_neuron(values, count).amax(1)[: len(batch), chosen] for layer, values, chosen in taps], 1
                )
            ]

        return self._in_batches(images, 0.5, read)[0]

    def mean_inputs(self, images: Tensor, layer: Layer) -> Tensor:
        """(images, neurons): the layer's input, averaged over positions."""
        program = self.program([layer.source])

        def read(batch: Tensor, _: slice) -> Sequence[Tensor]:
            (inputs,), count = self.feed.run(program, batch)
            return [layer.by_neuron(gradients.as_float(inputs), count)[: len(batch)].mean(1, dtype=torch.float32)]

        return self._in_batches(images, 0.5, read)[0]

    def program(self, outputs: Sequence[Node], swaps: Swaps | None = None, given: Sequence[Node] = ()) -> Program:
        """Any nodes of `graph` in float32, to be run by `feed`. Only a program with `swaps` has gradients."""
        return Program(self.graph, outputs, self._float32, swaps is not None, swaps, given)

    def check_deadline(self) -> None:
        if time.monotonic() > self.deadline:
            raise UnscannableError(Cause.TIMEOUT, "It did not finish in time; raise --timeout or lower --effort.")

    def _probes(self, count: int, seed: int) -> Tensor:
        return torch.rand(count, *self.shape, generator=torch.Generator().manual_seed(seed)).to(self.device)

    def _verify(self, images: Tensor, expected: Tensor) -> None:
        """On a batch size and values that the trace did not see, the graph must give what the module gives."""
        if expected.isnan().any() or expected.isposinf().any():
            raise UnscannableError(Cause.NUMERIC, "The model gives NaN or infinite scores; its weights may be damaged.")
        (found,), _ = self.feed.run(self.program([self.graph.output]), images)
        if not agree(found, expected):
            raise UnscannableError(
                Cause.UNSUPPORTED,
                "The model's scores do not repeat: it is random, keeps state or branches; review its code.",
            )

    def _fitting_batch_size(self, traced_images: int) -> int:
        values = sum(math.prod(node.shape) for node in self.graph.nodes) / traced_images
        weights = sum(layer.weight.numel() for layer in self.layers)
        room = _GPU_BATCH_VALUES if self.device.type == "cuda" else max(_CPU_BATCH_VALUES, _VALUES_PER_WEIGHT * weights)
        return max(2, min(4096, int(room / values)))

    def _scoring(self, constants: Constants, swaps: Swaps | None = None) -> Program:
        """Only a program with `swaps` has gradients."""
        return Program(self.graph, (self.graph.output, self.layers[-1].source), constants, swaps is not None, swaps)

    @cached_property
    def _tapped(self) -> Program:
        return self.program([layer.source for layer in self.layers])

    @cached_property
    def _straight_through(self) -> Swaps:
        return gradients.straight_through(self.graph.nodes)

    @cached_property
    def _rough_constants(self) -> Constants:
        depthwise = any(layer.is_convolution and layer.weight.shape[1] < layer.width for layer in self.layers)
        slower = not has_fast_bfloat16(self.device) or self.flops_per_pass < _LEAST_FLOPS_FOR_BFLOAT16 or depthwise
        if slower or self._straight_through:  # bfloat16 would move the steps
            return self._float32
        constants, probes = Constants(torch.bfloat16), self._probes(2, 1)
        with FULL_FLOAT32, torch.no_grad():
            exact = self._run(self._exact, probes).logits
            try:
                error = (self._run(self._scoring(constants), probes).logits - exact).std()
            except RuntimeError:  # an operation without a bfloat16 kernel
                return self._float32
        return constants if error < 0.1 * exact.std() else self._float32

    @cached_property
    def _rough(self) -> Program:
        return self._exact if self._rough_constants is self._float32 else self._scoring(self._rough_constants)

    @cached_property
    def _rough_forward(self) -> Forward:
        return self._differentiable(self._straight_through)

    @cached_property
    def _leaky_forward(self) -> Forward:
        return self._differentiable(self._straight_through | gradients.leaky_relus(self.graph.nodes))

    def _differentiable(self, swaps: Swaps) -> Forward:
        # A bound method would make a cycle, which keeps the weights and the CUDA graphs until a full collection.
        forward = partial(_outputs, self.feed, self.layers[-1], self._scoring(self._rough_constants, swaps))
        launch_bound = _FLOPS_PER_LAUNCH * len(self.graph.nodes) / self.flops_per_pass
        return Replayer(forward, min(launch_bound, self.batch_size)) if self.device.type == "cuda" else forward

    def _run(self, program: Program, images: Tensor) -> Outputs:
        return _outputs(self.feed, self.layers[-1], program, images)

    def _in_batches(
        self, images: Tensor, passes: float, work: Callable[[Tensor, slice], Sequence[Tensor]], least_batch: int = 1
    ) -> list[Tensor]:
        """Threads take whole batches, and batches never depend on the thread count, so neither do the results."""
        self.check_deadline()
        started = time.perf_counter()
        images = upload(images.detach(), self.device)

        def run(rows: slice) -> Sequence[Tensor]:
            with torch.no_grad():
                return work(images[rows].detach(), rows)

        results, most = None, max(self.batch_size, least_batch)
        # The retry begins after the handler has ended: an exception holds the tensors of the batch that failed.
        while results is None:
            count = math.ceil(len(images) / most)
            size = math.ceil(len(images) / (count + (count > 1 and count % 2)))
            batches = [slice(start, start + size) for start in range(0, len(images), size)]
            try:
                with FULL_FLOAT32 if self.device.type == "cuda" else nullcontext():
                    results = list((self._executor.map if self._threads > 1 and count > 1 else map)(run, batches))
            except torch.OutOfMemoryError:
                if size == 1:
                    raise
                self.batch_size = most = size // 2
        self.cost.passes += passes * len(images)
        self.cost.seconds += time.perf_counter() - started
        return [torch.cat(parts) if len(parts) > 1 else parts[0] for parts in zip(*results, strict=True)]

    @cached_property
    def _executor(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(self._threads, initializer=prepare_thread)


def _outputs(feed: Feed, last: Layer, program: Program, images: Tensor) -> Outputs:
    (scores, features), count = feed.run(program, images)
    logits = as_logits(scores, count)[: len(images)]
    features = features if isinstance(features, Tensor) else gradients.as_float(features)
    return Outputs(logits, last.by_neuron(features, count)[: len(images)].mean(1, dtype=torch.float32))


def _in_groups(module: Callable[[Tensor], Any], group: int) -> Callable[[Tensor], dict[str, Tensor]]:
    """A module with a fixed batch size, as one that takes any multiple of it."""

    def one_group(images: Tensor) -> dict[str, Tensor]:
        outputs = rows_of_scores(module(images)).items()
        return {name: rows.reshape(group, -1) for name, rows in outputs if rows.numel() % group == 0}

    mapped = torch.vmap(one_group)
    return lambda images: {name: rows.flatten(0, 1) for name, rows in mapped(images.unflatten(0, (-1, group))).items()}
