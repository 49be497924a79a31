"""The operations of a graph whose results jump or bend, and which of them are merely activation functions."""

from collections.abc import Sequence

import torch

from trojscan.network.graph import Node, users_of

aten = torch.ops.aten
COMPARISONS = frozenset(
    {aten.gt, aten.ge, aten.lt, aten.le, aten.eq, aten.ne, aten.signbit, aten.isnan, aten.isinf, aten.isin}
    | {aten.logical_and, aten.logical_or, aten.logical_xor, aten.logical_not, aten.any, aten.all}
)
SIGNS = frozenset({aten.sign, aten.sgn, aten.heaviside})
_ROUNDINGS = frozenset(
    {aten.floor, aten.ceil, aten.round, aten.trunc, aten.floor_divide, aten.bucketize, aten.quantize_per_tensor}
)
EXTREMES = frozenset({aten.amax, aten.amin, aten.max, aten.min})
# Any of these, alone or in a sum, can be flat on ordinary images and steep on others.
_BENDS = EXTREMES | {
    *(aten.relu, aten.leaky_relu, aten.elu, aten.gelu, aten.silu, aten.softplus, aten.hardswish, aten.threshold),
    *(aten.clamp, aten.clamp_min, aten.clamp_max, aten.hardtanh, aten.hardsigmoid, aten.softshrink, aten.hardshrink),
    *(aten.sigmoid, aten.tanh, aten.erf, aten._softmax, aten.exp, aten.pow, aten.reciprocal, aten.prod, aten.abs),
    *(aten.maximum, aten.minimum, aten.max_pool2d_with_indices, aten.adaptive_max_pool2d, aten.argmax, aten.argmin),
    *(aten.sort, aten.topk, aten.remainder, aten.fmod, aten.frac),
}
_SELECTIONS = (aten.where, aten.masked_fill, aten.mul, aten.index_put)


def is_float(node: Node) -> bool:
    return node.dtype is not None and node.dtype.is_floating_point


def is_elementwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or node.operation in (aten._to_copy, aten.expand)


def is_decision(node: Node) -> bool:
    """Whether it reduces values to yes or no."""
    return node.operation in COMPARISONS | SIGNS or (node.operation is aten._to_copy and node.dtype is torch.bool)


def is_step(node: Node) -> bool:
    """Whether it is flat in the pixels almost everywhere."""
    return node.from_pixels and (
        is_decision(node)
        or node.operation in _ROUNDINGS
        or bool(node.kwargs.get("rounding_mode"))
        or (node.operation is aten._to_copy and not is_float(node) and is_float(node.args[0]))
    )


def is_switch(node: Node) -> bool:
    return is_step(node) or (node.from_pixels and node.operation in _BENDS)


def activation_masks(nodes: Sequence[Node]) -> set[Node]:
    """Decisions that only choose among functions of the very value that they test, as in `where(x > 0, x, 0)`."""
    if not any(node.from_pixels and is_decision(node) for node in nodes):
        return set()
    users = users_of(nodes)
    origins: dict[Node, set[Node]] = {}
    masks: dict[Node, None] = {}
    for node in (node for node in nodes if node.from_pixels):
        inputs, elementwise = node.pixel_inputs, is_elementwise(node)
        origins[node] = set().union(*map(origins.__getitem__, inputs)) if elementwise else {node}
        if elementwise and (is_decision(node) or all(source in masks for source in inputs)):
            masks[node] = None

    def selects_itself(mask: Node, user: Node) -> bool:
        values = [source for source in user.pixel_inputs if source not in masks]
        return user.operation in _SELECTIONS and any(origins[mask] & origins[value] for value in values)

    found: set[Node] = set()
    for mask in reversed(masks):
        if users[mask] and all(user in found or selects_itself(mask, user) for user in users[mask]):
            found.add(mask)
    return found
