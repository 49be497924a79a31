"""Runs the steps that some outputs of an ONNX graph need."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from trojscan.base.errors import Cause, UnscannableError
from trojscan.loading import limits
from trojscan.loading.graph_limits import BoundedAllocation
from trojscan.loading.onnx_graph import Graph, Step
from trojscan.loading.onnx_operators import KEEP_LEVELS, OPERATORS, READ_INPUTS
from trojscan.loading.onnx_quantised import QUANTISED_OPERATORS
from trojscan.loading.onnx_values import Levels, cast, exact, kind_of, plain, unsupported

MAX_READ_VALUES = 1 << 20
_HOST = torch.device("cpu")


def _select(condition: Tensor, first: Any, second: Any) -> Any:
    """An If on the pixels has run both branches, so that neither can hide."""
    if type(first) is not type(second) or isinstance(first, list) or plain(first).shape != plain(second).shape:
        raise unsupported("an If on the image whose branches differ in shape or type")
    chosen = torch.where(condition.reshape(()), plain(first), plain(second))
    return Levels(chosen, first.kind) if isinstance(first, Levels) else chosen


_ON_LEVELS: dict[str, Callable[..., Any]] = QUANTISED_OPERATORS | {
    "Cast": cast,
    "CastLike": lambda x, like, saturate=1, round_mode="up": cast(x, kind_of(like)),
    "If": _select,
    "Shape": lambda x, start=0, end=None: torch.tensor(plain(x).shape[start:end], dtype=torch.int64),
    "Size": lambda x: torch.tensor(plain(x).numel()),
}
SUPPORTED = OPERATORS | _ON_LEVELS
_signature = cache(inspect.signature)


def _map(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Levels):
        return Levels(function(value.values), value.kind)
    if isinstance(value, list):
        return [function(item) for item in value]
    return None if value is None else function(value)


class Program:
    """Sizes and positions are worked out on the host, and all else on the device of the inputs."""

    def __init__(self, graph: Graph, outputs: list[str]) -> None:
        steps = graph.steps_for(outputs)
        if unknown := sorted({step.kind for step in steps} - SUPPORTED.keys() - {"Constant"}):
            raise unsupported(f"the operator{'s' * (len(unknown) > 1)} {', '.join(unknown)}")
        self._outputs = outputs
        self._from_pixels = graph.from_pixels(steps)
        self._used = {name for step in steps for name in step.needs} | set(outputs)
        self._constants = {
            name: graph.tensor(proto) for name, proto in graph.initializers.items() if name in self._used
        }
        self._constants |= {step.outputs[0]: graph.constant(step) for step in steps if step.kind == "Constant"}
        self._calls = {step: _bound(step, graph) for step in steps if step.kind != "Constant"}
        self._on_host = self._steps_on_host()
        self._fold(graph.room)
        self._placed = {
            name: self._constants[name]
            for step in self._calls
            if step not in self._on_host
            for name in step.inputs
            if name in self._constants
        }

    @property
    def mixes_images(self) -> bool:
        """Whether a step takes one decision for the whole batch."""
        return any(
            step.kind in ("If", "DynamicQuantizeLinear") and step.inputs[0] in self._from_pixels for step in self._calls
        )

    def move(self, function: Callable[[Tensor], Tensor]) -> None:
        self._placed = {name: _map(function, value) for name, value in self._placed.items()}

    def run(self, inputs: Mapping[str, Tensor | Levels], device: torch.device = _HOST) -> list[Tensor]:
        values: dict[str, Any] = {"": None, **self._constants, **inputs}
        with BoundedAllocation():
            for step in self._calls:
                if all(name in self._from_pixels or _read_flag(values[name]) == side for name, side in step.guards):
                    self._run_step(step, values, _HOST if step in self._on_host else device)
        return [plain(values[name]) for name in self._outputs]

    def _steps_on_host(self) -> set[Step]:
        read: set[str] = set()
        found = set()
        for step in reversed(self._calls):
            names = [name for index, name in enumerate(step.inputs) if name and index in READ_INPUTS.get(step.kind, ())]
            if not self._from_pixels.isdisjoint(names):
                raise UnscannableError(
                    Cause.UNSUPPORTED,
                    f"The sizes or positions of the {step.kind} node that gives {step.outputs[0][:100]!r} depend on "
                    "the image's values, so a hidden branch could escape the scan; review the graph.",
                )
            if step.kind == "If" and step.inputs[0] not in self._from_pixels:
                names.append(step.inputs[0])
            if step.kind in ("Shape", "Size"):
                found.add(step)
            elif not read.isdisjoint(step.outputs):
                found.add(step)
                names += step.inputs[:1] if step.kind == "CastLike" else filter(None, step.inputs)
            read.update(names)
        return found

    def _fold(self, room: int) -> None:
        """Steps on constants alone, such as turning int8 weights into floats, run once."""
        values = {"": None, **self._constants}
        with BoundedAllocation(room):
            for step in list(self._calls):
                if not step.guards and all(name in values for name in step.inputs):
                    self._run_step(step, values, _HOST)
                    del self._calls[step]
        kept = {name for step in self._calls for name in step.needs} | set(self._outputs)
        self._constants = {name: value for name, value in values.items() if name in kept and value is not None}

    def _run_step(self, step: Step, values: dict[str, Any], device: torch.device) -> None:
        if step.kind == "If" and step.inputs[0] not in self._from_pixels:
            values[step.outputs[0]] = values[step.inputs[1 if _read_flag(values[step.inputs[0]]) else 2]]
            return
        arguments = [self._argument(step, index, values, device) for index in range(len(step.inputs))]
        kinds = [value.kind for value in arguments if isinstance(value, Levels)]
        if step.kind not in _ON_LEVELS:
            arguments = [(plain if step.kind in KEEP_LEVELS else exact)(value) for value in arguments]
        try:
            with device if step.kind in ("ConstantOfShape", "NonZero", "Range") else nullcontext():
                result = self._calls[step](*arguments)
        except TypeError as error:
            raise unsupported(f"a form of {step.kind} ({error})") from error
        results = result if type(result) is tuple else (result,)
        if kinds and step.kind in KEEP_LEVELS:
            results = tuple(Levels(part, kinds[0]) for part in results)
        if not self._used.isdisjoint(step.outputs[len(results) :]):
            raise unsupported(f"a further output of {step.kind}")
        values.update((name, part) for name, part in zip(step.outputs, results, strict=False) if name)

    def _argument(self, step: Step, index: int, values: dict[str, Any], device: torch.device) -> Any:
        name = step.inputs[index]
        value = values[name]
        if index in READ_INPUTS.get(step.kind, ()) and value is not None:
            limits.check("sizes and positions in one node", plain(value).numel(), MAX_READ_VALUES)
            return (value.values.long() if isinstance(value, Levels) else value).tolist()
        if step.kind in ("Shape", "Size") or (step.kind, index) == ("CastLike", 1):
            return value
        return _map(lambda tensor: tensor.to(device), value if device == _HOST else self._placed.get(name, value))


def _read_flag(value: Tensor) -> bool:
    (flag,) = value.flatten()[:2].tolist()
    return bool(flag)


def _bound(step: Step, graph: Graph) -> Callable[..., Any]:
    operator = SUPPORTED[step.kind]
    signature = _signature(operator)
    options = {name: graph.attribute(proto) for name, proto in step.attributes.items()}
    known = {"version": graph.version, "output_count": len(step.outputs)}
    options |= {name: value for name, value in known.items() if name in signature.parameters}
    return partial(operator, **options)
