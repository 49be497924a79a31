"""Runs the part of a graph that some outputs need."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trojscan.network.graph import Graph, Node, ancestors, leaves, map_leaves, users_of

aten = torch.ops.aten
Swaps = dict[Node, Callable[..., Any]]
# Their results are new tensors, which their own gradients do not need.
_FRESH = ("convolution", "addmm", "mm", "add", "mul", "addcmul", "_convolution_pointwise", "_linear_pointwise")
_IN_PLACE_WITH_GRADIENTS: dict[Any, Any] = {aten.relu.default: aten.relu_.default, aten.add.Tensor: aten.add_.Tensor}
_IN_PLACE = _IN_PLACE_WITH_GRADIENTS | {
    aten.hardswish.default: aten.hardswish_.default,
    aten.hardtanh.default: aten.hardtanh_.default,
    aten.silu.default: aten.silu_.default,
    aten.gelu.default: aten.gelu_.default,
    aten.leaky_relu.default: aten.leaky_relu_.default,
    aten.mul.Tensor: aten.mul_.Tensor,
}


class Constants:
    """A graph's constants in one precision, converted once for all of its programs."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._converted: dict[tuple[int, bool], tuple[Tensor, Tensor]] = {}

    def get(self, value: Any, is_filter: bool = False) -> Any:
        if isinstance(value, torch.dtype) and value.is_floating_point:
            return self.dtype
        if not isinstance(value, Tensor):
            return value
        if (key := (id(value), is_filter)) not in self._converted:
            converted = value.to(self.dtype) if value.is_floating_point() else value
            # Only filters: attention kernels refuse a bias in this layout.
            if is_filter and value.ndim == 4:
                converted = converted.contiguous(memory_format=torch.channels_last)
            self._converted[key] = value, converted  # keeping the original keeps its id from being reused
        return self._converted[key][1]


@dataclass(frozen=True, slots=True)
class _Slot:
    index: int


class _Step(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    nested: bool  # whether a slot lies inside a list or among the keywords
    finished: list[int]  # slots that no later step reads


class Program:
    """Takes normalised images, their number of groups and a value for each `given` node; returns the outputs.

    `swaps` holds functions to call in place of some nodes' own.
    """

    def __init__(
        self,
        graph: Graph,
        outputs: Sequence[Node],
        constants: Constants,
        gradients: bool = False,
        swaps: Swaps | None = None,
        given: Sequence[Node] = (),
    ) -> None:
        self.dtype, swaps = constants.dtype, swaps or {}
        inputs = [graph.images, graph.groups, *given]
        nodes = [node for node in ancestors(outputs, inputs.__contains__) if node not in inputs]
        slots = {node: _Slot(index) for index, node in enumerate([*inputs, *nodes])}
        users, kept = users_of(nodes), {*outputs, *inputs}
        self._outputs = [slots[node].index for node in outputs]
        self._steps = []

        def may_overwrite(source: Any, node: Node) -> bool:
            while isinstance(source, Node) and source not in kept and source not in swaps and len(users[source]) == 1:
                if source.operation is not aten.reshape or gradients:
                    return source.operation.__name__ in _FRESH and source.from_pixels and source.dtype == node.dtype
                source = source.args[0]
            return False

        def convert(value: Any) -> Any:
            return slots[value] if isinstance(value, Node) else constants.get(value)

        for node in nodes:
            function, args = swaps.get(node, node.target), node.args
            in_place = (_IN_PLACE_WITH_GRADIENTS if gradients else _IN_PLACE).get(function)
            if in_place and may_overwrite(args[0], node) and args[0].shape == node.shape:
                function = in_place
            if node.operation is aten.convolution and isinstance(args[1], Tensor):
                args = (convert(args[0]), constants.get(args[1], is_filter=True), *map_leaves(convert, args[2:]))
            else:
                args = map_leaves(convert, args)
            kwargs = map_leaves(convert, node.kwargs)
            inner = leaves([kwargs, *(value for value in args if not isinstance(value, _Slot))])
            finished = [slots[n].index for n in node.inputs if users[n][-1] is node and n not in kept]
            self._steps.append(_Step(function, args, kwargs, _Slot in map(type, inner), finished))

    def __call__(self, *inputs: Any) -> list[Any]:
        values = list(inputs)

        def filled(value: Any) -> Any:
            return values[value.index] if type(value) is _Slot else value

        for function, args, kwargs, nested, finished in self._steps:
            if nested:
                values.append(function(*map_leaves(filled, args), **map_leaves(filled, kwargs)))
            else:
                values.append(function(*map(filled, args), **kwargs))
            for index in finished:
                values[index] = None
        return [values[index] for index in self._outputs]
