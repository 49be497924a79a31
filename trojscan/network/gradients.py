"""Gradients where the true ones are zero. Values stay exact; only the backward pass changes."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trojscan.network.graph import Node, descendants, leaves, map_leaves
from trojscan.network.layers import is_layer
from trojscan.network.program import Swaps
from trojscan.network.switches import activation_masks, is_elementwise, is_float, is_step
from trojscan.network.tracing import put_at

aten = torch.ops.aten
Surrogate = Callable[..., Any]


class _LeakyGradientRelu(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        context.save_for_backward(result := values.relu())
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return aten.leaky_relu_backward(gradient, context.saved_tensors[0], 0.2, True)


def leaky_relus(nodes: Sequence[Node]) -> Swaps:
    return {node: _LeakyGradientRelu.apply for node in nodes if node.operation is aten.relu and is_float(node)}


class _Through(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, surrogate: Tensor, value: Tensor) -> Tensor:
        return value

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return gradient, None


@dataclass(frozen=True)
class _Shadowed:
    """Integers and booleans carry no gradient, so a float copy travels with them."""

    value: Tensor
    shadow: Tensor


def _exact(value: Any) -> Any:
    return value.value if isinstance(value, _Shadowed) else value


def as_float(value: Any) -> Any:
    """With its gradient, if it has one."""
    if isinstance(value, _Shadowed):
        return value.shadow
    return value.float() if isinstance(value, Tensor) else value


def _attached(result: Any, surrogate: Tensor | None) -> Any:
    if surrogate is None or not surrogate.requires_grad:
        return result
    values = result.dequantize() if result.is_quantized else result.float()
    shadow = _Through.apply(surrogate.expand_as(values), values)
    return shadow if result.is_floating_point() else _Shadowed(result, shadow)


def identity(values: Tensor, *_: Any, **__: Any) -> Tensor:
    return values


def _where(condition: Tensor, chosen: Any, otherwise: Any) -> Tensor:
    jump = (chosen - otherwise).detach().nan_to_num(0, 0, 0)
    return torch.where(condition > 0, chosen, otherwise) + condition * jump


def _index_put(values: Tensor, indices: list[Tensor], new: Tensor, accumulate: bool = False) -> Tensor:
    """`values[mask] = number`, as a choice."""
    return _where(indices[0].reshape(*indices[0].shape, *[1] * (values.ndim - indices[0].ndim)), new, values)


def _looked_up(table: Tensor, *rest: Any) -> Tensor:
    """As if the table rose evenly from its first entry to its last."""
    return leaves(rest)[-1] * (table[-1] - table[0]) / max(1, len(table) - 1)


def _mean(values: Tensor, dims: Any = None, keep: bool = False) -> Tensor:
    return values.mean(dims, keep)


# Each takes float copies of an operation's arguments.
SURROGATES: dict[Any, Surrogate] = {
    **dict.fromkeys((aten.floor, aten.ceil, aten.round, aten.trunc, aten.bucketize, aten._to_copy), identity),
    **dict.fromkeys((aten.sign, aten.sgn, aten.heaviside, aten.quantize_per_tensor, aten.dequantize), identity),
    **dict.fromkeys((aten.div, aten.floor_divide), lambda a, b, **_: a / b),
    **dict.fromkeys((aten.gt, aten.ge), operator.sub),
    **dict.fromkeys((aten.lt, aten.le), lambda a, b: b - a),
    aten.eq: lambda a, b: -(a - b).abs(),
    aten.ne: lambda a, b: (a - b).abs(),
    **dict.fromkeys((aten.logical_and, aten.logical_or, aten.bitwise_and, aten.bitwise_or), operator.add),
    **dict.fromkeys((aten.logical_xor, aten.bitwise_xor), lambda a, b: a + b - 2 * a * b),
    **dict.fromkeys((aten.logical_not, aten.bitwise_not, aten.signbit), operator.neg),
    **dict.fromkeys((aten.any, aten.all), _mean),
    **dict.fromkeys((aten.__rshift__, aten.bitwise_right_shift), lambda a, b: a / 2**b),
    **dict.fromkeys((aten.__lshift__, aten.bitwise_left_shift), lambda a, b: a * 2**b),
    aten.where: _where,
    aten.masked_fill: lambda values, mask, fill: _where(mask, fill, values),
}
_WORK_ON_FLOATS = {
    *(aten.cat, aten.stack, aten.flip, aten.roll, aten.repeat, aten.constant_pad_nd, aten.sum, aten.mean, aten.prod),
    *(aten.amax, aten.amin, aten.max, aten.min, aten.max_pool2d_with_indices, aten.avg_pool2d, aten.cumsum),
    *(aten.convolution, aten.mm, aten.addmm, aten.bmm),
}
# Where their indices are, which must stay integers.
_INDEXING = {aten.index: 1, aten.take: 1, aten.index_select: 2, aten.gather: 2, aten.index_put: 1, put_at: 1}


def _surrogate(node: Node, surrogates: Mapping[Any, Surrogate]) -> tuple[Surrogate | None, int | None]:
    """The function whose gradient stands in for the node's, and the argument that it needs exactly."""
    if node.operation in surrogates:
        return surrogates[node.operation], None
    if node.operation not in _INDEXING:
        generic = is_elementwise(node) or node.operation in _WORK_ON_FLOATS or getattr(node.target, "is_view", False)
        return node.target if generic else None, None
    table, indices = node.args[0], leaves(node.args[_INDEXING[node.operation]])
    if node.operation is aten.index_put:
        is_mask = len(indices) == 1 and indices[0].dtype is torch.bool and not node.args[2].shape
        return (_index_put, None) if is_mask else (node.target, 1)
    if isinstance(table, Tensor) and table.ndim == 1 and node.operation is not put_at:
        return _looked_up, None
    return node.target, _INDEXING[node.operation]


def relaxed(
    node: Node, surrogates: Mapping[Any, Surrogate], adjust: Callable[[Tensor, Tensor], Tensor] = identity
) -> Callable[..., Any]:
    """The node's own result, with its surrogate's gradient. `adjust` takes the surrogate and the result."""
    target, (surrogate, exact_argument) = node.target, _surrogate(node, surrogates)

    def run(*args: Any, **kwargs: Any) -> Any:
        exact = map_leaves(_exact, args)
        if surrogate is None:
            return target(*exact, **map_leaves(_exact, kwargs))
        with torch.no_grad():
            result = target(*exact, **kwargs)
        floats = [exact[i] if i == exact_argument else map_leaves(as_float, value) for i, value in enumerate(args)]
        soft = surrogate(*floats, **{name: value for name, value in kwargs.items() if name != "dtype"})
        if isinstance(result, Tensor):
            return _attached(result, adjust(soft, result))
        return list(map(_attached, result, soft))

    return run


def with_readers(nodes: Sequence[Node], starts: set[Node]) -> list[Node]:
    """The starts, and every node that may be handed a shadowed value because of them."""
    found, shadowed = [], set[Node]()
    for node in nodes:
        if node in starts or not shadowed.isdisjoint(node.pixel_inputs):
            if node.target is not operator.getitem:
                found.append(node)
            if not is_float(node):
                shadowed.add(node)
    return found


def straight_through(nodes: Sequence[Node]) -> Swaps:
    """Passes gradients through rounding, comparisons and integer arithmetic. Empty for an ordinary network."""
    steps = set(filter(is_step, nodes))
    if steps:
        # An activation written with a comparison has a true gradient already.
        steps -= activation_masks(nodes) & descendants(nodes, filter(is_layer, nodes))
    return {node: relaxed(node, SURROGATES) for node in with_readers(nodes, steps)} if steps else {}
