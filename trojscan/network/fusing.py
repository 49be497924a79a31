"""Faster layers for float32 forward passes over large images on a CPU.

On one thread, torch gives 1x1 convolutions and linear layers to its BLAS, and lays a depthwise filter out anew at
each call. oneDNN does them faster, and applies the activation while the values are still in the cache.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch

from trojscan.network.graph import Node, ancestors, map_leaves, users_of
from trojscan.network.layers import is_layer, layer_parts

aten = torch.ops.aten
_Activation = tuple[str, list[float], str]  # oneDNN's name for it, its numbers and its variant
_NONE: _Activation = ("none", [], "")
_PLAIN_ACTIVATIONS = {aten.relu: "relu", aten.silu: "swish", aten.hardswish: "hardswish"}


def _activation(node: Node) -> _Activation | None:
    if node.operation is aten.hardtanh and len(node.args) == 3:
        return "hardtanh", list(node.args[1:]), ""
    return (_PLAIN_ACTIVATIONS[node.operation], [], "") if node.operation in _PLAIN_ACTIVATIONS else None


def _convolution(node: Node) -> tuple[Any, ...] | None:
    source, weight, bias, stride, padding, dilation, transposed, _, groups = node.args
    if transposed or not len(stride) == len(padding) == len(dilation) == weight.ndim - 2 == 2:
        return None
    if groups == 1 and weight.shape[2:] != (1, 1):  # these go to oneDNN already
        return None
    layout = padding, stride, dilation, groups
    packed = torch.ops.mkldnn._reorder_convolution_weight(weight, *layout, source.shape)
    return torch.ops.mkldnn._convolution_pointwise.default, source, packed, bias, *layout


def _linear(node: Node) -> tuple[Any, ...] | None:
    source, weight, bias = layer_parts(node)
    if node.kwargs or not (bias is None or bias.shape == weight.shape[1:]) or not weight.T.is_contiguous():
        return None
    # Not packed: that would be a second copy of a transformer's weights.
    return torch.ops.mkldnn._linear_pointwise.default, source, weight.T, bias


def fuse(outputs: Sequence[Node]) -> list[Node]:
    """The outputs of a copy of their graph, which has no gradients."""
    nodes = ancestors(outputs)
    users = users_of(nodes)
    copies = {node: node for node in nodes if node.target is None}
    for node in nodes:
        if node in copies:
            continue
        copies[node] = new = copy.copy(node)
        new.args, new.kwargs = map_leaves(lambda a: copies[a] if isinstance(a, Node) else a, (node.args, node.kwargs))
        if not is_layer(node) or len(node.inputs) > 1 or node.dtype is not torch.float32:
            continue
        if call := (_convolution if node.operation is aten.convolution else _linear)(new):
            activation = _activation(users[node][0]) if len(users[node]) == 1 and node not in outputs else None
            new.become(*call, *activation or _NONE)
            if activation:
                copies[users[node][0]] = new
    return [copies[node] for node in outputs]
