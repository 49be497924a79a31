"""Turns any module into one kind of graph, valid at every batch size.

Recording at two batch sizes shows which integers follow the batch, and whatever follows neither the batch nor the
pixels is folded into a constant. Changes in place become new values, so that every flow of data is an edge.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trojscan.base.errors import Cause, UnscannableError
from trojscan.network.graph import Node, leaves, map_leaves
from trojscan.network.recording import Call, Recording, Seen, branches_on_input, record

aten = torch.ops.aten
# `view` fails on channels-last tensors.
_REPLACEMENTS = {aten.view.default: aten.reshape.default, aten._unsafe_view.default: aten.reshape.default}
_ALIASES = (aten.alias, aten.detach, aten.detach_, aten.lift_fresh)  # a `detach` would hide a path from the search
_READS_ONLY_SHAPE = (
    *(aten.zeros_like, aten.ones_like, aten.full_like, aten.empty_like, aten.fill_, aten.zero_),
    *(aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty),
)


class Trace(NamedTuple):
    images: Node
    groups: Node
    outputs: dict[str, Node]


class _Facts(NamedTuple):
    """A tensor's shapes on two and on three groups of images."""

    shape: tuple[int, ...]
    larger: tuple[int, ...]
    dtype: torch.dtype


class _View(NamedTuple):
    parent: "_Variable"
    operation: Any
    args: tuple[Any, ...]  # after the parent
    kwargs: dict[str, Any]
    item: int | None  # among several results


@dataclass(eq=False)
class _Variable:
    """One of the module's tensors, whose value may change, and with it that of its views."""

    value: Node | Tensor
    facts: _Facts
    view: _View | None = None
    changes: int = 0  # to the root, as far as `value` reflects them

    @property
    def root(self) -> "_Variable":
        variable = self
        while variable.view:
            variable = variable.view.parent
        return variable


def put_at(target: Tensor, positions: Tensor, values: Tensor) -> Tensor:
    """`target` with `values` at those positions of its flattened form."""
    return target.flatten().scatter(0, positions.flatten(), values.flatten()).reshape(target.shape)


def positions_in(sizes: list[int], device: torch.device) -> Tensor:
    return torch.arange(math.prod(sizes), device=device).view(sizes)


@cache
def _out_of_place(operation: Any) -> Any:
    def signature(overload: Any) -> list[str]:
        return [str(argument.type) for argument in overload._schema.arguments]

    name = operation.overloadpacket.__name__
    twin = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, operation.namespace), twin, None)
    for overload in (getattr(packet, name) for name in packet.overloads()) if packet else ():
        if signature(overload) == signature(operation) and not overload._schema.is_mutable:
            return overload
    raise _cannot_follow(operation)


def _cannot_follow(operation: Any) -> UnscannableError:
    return UnscannableError(
        Cause.UNSUPPORTED, f"The model calls {operation}, which cannot be followed; review its code."
    )


def _deciding_arguments(call: Call) -> Any:
    """Those whose values reach Python, or decide the shape of the result."""
    if isinstance(call.operation, str) or call.operation is aten.is_nonzero.default:
        return call.args
    if call.operation is aten.index.Tensor:
        return [index for index in call.args[1] if index and index.dtype in (torch.bool, torch.uint8)]
    if call.operation is aten.masked_select.default:
        return call.args[1]
    revealing = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return call.args if revealing.intersection(call.operation.tags) else ()


class _Builder:
    def __init__(self, images: Seen, larger: Seen, device: torch.device) -> None:
        self._device, self._positions = device, count()
        facts = _Facts(images.shape, larger.shape, images.dtype)
        self.groups = Node(next(self._positions))
        self.images = self._described(Node(next(self._positions), from_pixels=True), facts)
        self._variables = {images: _Variable(self.images, facts)}

    def add(self, call: Call, other: Call) -> None:
        name = call.operation if isinstance(call.operation, str) else call.operation.overloadpacket.__name__
        if any(getattr(self.value(leaf), "from_pixels", False) for leaf in leaves(_deciding_arguments(call))):
            raise branches_on_input(f"it reads values with {'item' if name == '_local_scalar_dense' else name}")
        if not any(isinstance(leaf, Seen) for leaf in leaves(call.result)):
            return
        operation, packet = call.operation, call.operation.overloadpacket
        if packet in _ALIASES:
            self._variables[call.result] = self._variable(call.args[0])
            return
        others = iter(leaves((other.args, other.kwargs)))
        args, kwargs = map_leaves(lambda leaf: self._argument(leaf, next(others)), (call.args, call.kwargs))
        if packet in _READS_ONLY_SHAPE:
            facts = self._variable(call.args[0]).facts
            blank = self._call(aten.empty.memory_format, self._sizes(facts), dtype=facts.dtype, device=self._device)
            args = (blank, *args[1:])
        written = [a.name for a in operation._schema.arguments if a.alias_info and a.alias_info.is_write]
        if torch.Tag.inplace_view in operation.tags:
            operation = _out_of_place(operation)
        elif written == ["self"]:
            self._change(call, args, kwargs)
            return
        elif written and packet is not aten.rrelu_with_noise:  # which writes only in training
            raise _cannot_follow(operation)
        parent = self._variable(call.args[0]) if operation.is_view else None
        operation = _REPLACEMENTS.get(operation, operation)
        result, several = self._call(operation, *args, **kwargs), not isinstance(call.result, Seen)
        for index, (seen, larger) in enumerate(zip(leaves(call.result), leaves(other.result), strict=True)):
            if isinstance(seen, Seen):
                facts = _Facts(seen.shape, larger.shape, seen.dtype)
                value = self._described(self._item(result, index if several else None), facts)
                view = _View(parent, operation, args[1:], kwargs, index if several else None) if parent else None
                self._variables[seen] = _Variable(value, facts, view, parent.root.changes if parent else 0)

    def value(self, argument: Any) -> Any:
        return self._current(self._variable(argument)) if isinstance(argument, Seen) else argument

    def _variable(self, seen: Seen) -> _Variable:
        if seen not in self._variables:
            assert seen.value is not None
            self._variables[seen] = _Variable(seen.value, _Facts(seen.shape, seen.shape, seen.dtype))
        return self._variables[seen]

    def _current(self, variable: _Variable) -> Node | Tensor:
        if variable.view and variable.changes != (root := variable.root).changes:
            variable.value, variable.changes = self._viewed(variable, root.value), root.changes
        return variable.value

    def _viewed(self, variable: _Variable, whole: Node | Tensor) -> Any:
        """The part of `whole` that the variable is of its root."""
        if not (view := variable.view):
            return whole
        result = self._call(view.operation, self._viewed(view.parent, whole), *view.args, **view.kwargs)
        return self._described(self._item(result, view.item), variable.facts._replace(dtype=whole.dtype))  # type: ignore[arg-type]

    def _change(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        variable = self._variables[call.result] = self._variable(call.args[0])
        facts, root = variable.facts, variable.root
        if call.operation is aten.copy_.default:
            value = self._call(aten._to_copy.default, args[1], dtype=facts.dtype)
            value = self._described(value, facts._replace(shape=call.args[1].shape))
            value = self._call(aten.expand.default, value, self._sizes(facts))
        else:
            operation = _out_of_place(call.operation)
            value = self._call(operation, *args, **kwargs)
            # In place, a comparison keeps its tensor's type, and so does arithmetic with a wider one.
            result = _result_type(operation, call) or facts.dtype
            if result != facts.dtype:
                value = self._described(value, facts._replace(dtype=result))
                value = self._call(aten._to_copy.default, value, dtype=facts.dtype)
        variable.value = self._described(value, facts)
        if variable is not root:
            whole = self._call(positions_in, self._sizes(root.facts), self._device)
            positions = self._viewed(variable, self._described(whole, root.facts._replace(dtype=torch.int64)))
            root.value = self._described(self._call(put_at, root.value, positions, value), root.facts)
        variable.changes = root.changes = root.changes + 1

    def _argument(self, first: Any, second: Any) -> Any:
        if isinstance(first, torch.ScriptObject):
            raise UnscannableError(Cause.UNSUPPORTED, "The model runs packed kernels, which give no gradients.")
        if type(first) is int and first != second:
            scaled = self._call(operator.mul, self.groups, second - first)
            return self._call(operator.add, scaled, 3 * first - 2 * second)
        return self.value(first)

    def _sizes(self, facts: _Facts) -> list[Any]:
        return [self._argument(*pair) for pair in zip(facts.shape, facts.larger, strict=True)]

    def _call(self, target: Any, *args: Any, **kwargs: Any) -> Any:
        node = Node(0, target, args, kwargs)
        if not node.inputs:
            return target(*args, **kwargs)
        node.position, node.from_pixels = next(self._positions), bool(node.pixel_inputs)
        return node

    def _item(self, result: Any, index: int | None) -> Any:
        if index is None:
            return result
        return self._call(operator.getitem, result, index) if isinstance(result, Node) else result[index]

    @staticmethod
    def _described(value: Any, facts: _Facts) -> Any:
        if isinstance(value, Node):
            value.shape, value.dtype, value.images_first = facts.shape, facts.dtype, facts.shape[:1] != facts.larger[:1]
        return value


def _result_type(operation: Any, call: Call) -> torch.dtype | None:
    """Of an elementwise operation, found by running it on one value."""
    if torch.Tag.pointwise not in operation.tags:
        return None

    def small(leaf: Any) -> Any:
        return torch.ones([1] * len(leaf.shape), dtype=leaf.dtype) if isinstance(leaf, Seen) else leaf

    return operation(*map_leaves(small, call.args), **map_leaves(small, call.kwargs)).dtype


def _outline(recording: Recording) -> list[tuple[Any, int]]:
    return [(call.operation, len(leaves(call[1:]))) for call in recording.calls]


def trace(forward: Callable[[Tensor], dict[str, Tensor]], two: Tensor, three: Tensor) -> Trace:
    """`two` and `three` hold that many groups of images. Outputs that do not follow from them are left out."""
    first, second = record(forward, two), record(forward, three)
    if _outline(first) != _outline(second):
        first = record(forward, two)  # the first call may have filled a cache
        if _outline(first) != _outline(second):
            raise branches_on_input("its operations change with the images or their number")
    builder = _Builder(first.images, second.images, two.device)
    for call, other in zip(first.calls, second.calls, strict=True):
        builder.add(call, other)
    outputs = {name: builder.value(seen) for name, seen in first.outputs.items()}
    outputs = {name: node for name, node in outputs.items() if isinstance(node, Node) and node.from_pixels}
    if not outputs:
        raise UnscannableError(
            Cause.UNSUPPORTED, "The model's output does not follow from its input by tensor operations."
        )
    return Trace(builder.images, builder.groups, outputs)
