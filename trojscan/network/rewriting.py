"""Rewrites of a traced graph that expose its logits and make a pass cheaper."""

import operator
from typing import Any

import torch
from torch import Tensor, fx

aten = torch.ops.aten
RELUS = (aten.relu.default, aten.relu_.default)
_SQUASHES = (aten._softmax, aten._log_softmax, aten.sigmoid, aten.sigmoid_)
_OVER_SQUASH = (aten.log, aten.exp, aten.reshape, aten.alias, aten.clone, aten.squeeze, aten.unsqueeze, aten._to_copy)
_BATCH_NORMS = (aten.native_batch_norm, aten.cudnn_batch_norm, aten.miopen_batch_norm)


def operation(node: Any) -> Any:
    """The node's operation without its overload, or None."""
    return getattr(getattr(node, "target", None), "overloadpacket", None)


def _first(node: fx.Node) -> Any:
    return node.args[0]


def prune(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.alias.default):
        node.replace_all_uses_with(_first(node))
    graph.eliminate_dead_code()


def cut_squashing(graph: fx.Graph) -> None:
    """End the graph before a trailing softmax, log-softmax or sigmoid, which flatten the gradients."""
    output = graph.output_node()
    node = _first(output)
    while operation(node) in (*_OVER_SQUASH, *_SQUASHES):
        if operation(node) in _SQUASHES:
            output.args = (_first(node),)
        node = _first(node)


def fold_batch_norm(graph: fx.Graph) -> None:
    """Merge each batch norm into the convolution before it, or else make it one multiply-add."""
    for node in list(graph.nodes):
        if operation(node) in _BATCH_NORMS and not node.args[5]:
            source, gain, shift, mean, variance, _, _, epsilon = node.args
        elif operation(node) is aten._native_batch_norm_legit_no_training:
            source, gain, shift, mean, variance, _, epsilon = node.args
        else:
            continue
        if any(isinstance(part, fx.Node) for part in (gain, shift, mean, variance)):
            continue
        scale = (1 if gain is None else gain) * (variance + epsilon).rsqrt()
        offset = (0 if shift is None else shift) - mean * scale
        spread = (-1, *[1] * (len(source.meta["shape"]) - 2))
        plain = operation(source) is aten.convolution and isinstance(source.args[1], Tensor) and not source.args[6]
        if plain and len(source.users) == 1:
            weight, bias = source.args[1:3]
            source.update_arg(1, weight * scale.view(-1, 1, *spread[1:]))
            source.update_arg(2, offset if bias is None else offset + bias * scale)
            result = source
        else:
            with graph.inserting_before(node):
                result = graph.call_function(aten.addcmul.default, (offset.view(spread), source, scale.view(spread)))
            result.meta.update(source.meta)
        for user in list(node.users):
            user.replace_all_uses_with(result)
            graph.erase_node(user)
        graph.erase_node(node)


def pool_before_relu(graph: fx.Graph) -> None:
    """The two commute, and the ReLU then sees a quarter of the values."""
    for pool in graph.find_nodes(op="call_function", target=aten.max_pool2d_with_indices.default):
        relu = _first(pool)
        values = next(user for user in pool.users if user.target is operator.getitem)
        if relu.target in RELUS and len(relu.users) == len(_first(relu).users) == len(pool.users) == 1:
            pool.update_arg(0, _first(relu))
            graph.erase_node(relu)
            with graph.inserting_after(values):
                moved = graph.call_function(aten.relu.default, (values,))
            moved.meta.update(values.meta)
            values.replace_all_uses_with(moved, delete_user_cb=lambda user, moved=moved: user is not moved)


class _LeakyGradientRelu(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        context.save_for_backward(result := values.relu())
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return aten.leaky_relu_backward(gradient, context.saved_tensors[0], 0.2, True)


def leaky_gradient_relu(values: Tensor) -> Any:
    return _LeakyGradientRelu.apply(values)


LEAKY_GRADIENTS = dict.fromkeys(RELUS, leaky_gradient_relu)


def to_module(graph: fx.Graph, outputs: Any, dtype: torch.dtype, swaps: dict[Any, Any] | None = None) -> fx.GraphModule:
    """Runnable code that returns `outputs`, computes in `dtype`, and calls `swaps` in place of their keys."""
    constants: dict[str, Tensor] = {}
    copy = fx.Graph()
    copied: dict[fx.Node, fx.Node] = {}

    def convert(value: Any) -> Any:
        if isinstance(value, fx.Node):
            return copied[value]
        if isinstance(value, torch.dtype) and value.is_floating_point:
            return dtype
        if not isinstance(value, Tensor):
            return value
        value = value.to(dtype) if value.is_floating_point() else value
        name = f"constant{len(constants)}"
        constants[name] = value.contiguous(memory_format=torch.channels_last) if value.ndim == 4 else value
        return copy.get_attr(name)

    for node in graph.nodes:
        if node.op != "output":
            args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), convert)
            copied[node] = copy.create_node(node.op, (swaps or {}).get(node.target, node.target), args, kwargs)
    copy.output(fx.node.map_aggregate(outputs, convert))
    return fx.GraphModule(constants, copy)
