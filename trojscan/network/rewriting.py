"""Rewrites of a traced graph that expose its logits and make a pass cheaper."""

import operator
from typing import NamedTuple

import torch
from torch import Tensor

from trojscan.network.graph import Graph, Node, operation, users_of

aten = torch.ops.aten
_SQUASHES = (aten._softmax, aten._log_softmax, aten.sigmoid)
_OVER_SQUASH = (aten.log, aten.exp, aten.reshape, aten.clone, aten.squeeze, aten.unsqueeze, aten._to_copy)
_BATCH_NORMS = (aten.native_batch_norm, aten.cudnn_batch_norm, aten.miopen_batch_norm)
_ATTENTIONS = (
    aten._scaled_dot_product_flash_attention_for_cpu,
    aten._scaled_dot_product_efficient_attention,
    aten._scaled_dot_product_cudnn_attention,
)


class Norm(NamedTuple):
    """A batch norm's output is `scale * input + offset`; in training, its input had this mean and variance."""

    output: Node
    scale: Tensor
    offset: Tensor
    mean: Tensor
    variance: Tensor


def before_squashing(output: Node) -> Node:
    """What a trailing softmax, log-softmax or sigmoid reads. They flatten the gradients."""
    node = output
    while operation(node) in (*_OVER_SQUASH, *_SQUASHES):
        if node.operation in _SQUASHES:
            output = node.args[0]
        node = node.args[0]
    return output


def _first_results(nodes: list[Node]) -> list[tuple[Node, Node]]:
    """Each operation with several results, and its first."""
    return [(node.args[0], node) for node in nodes if node.target is operator.getitem and node.args[1] == 0]


def fold_batch_norm(graph: Graph) -> list[Norm]:
    """Merge each batch norm into the convolution before it, or else make it one multiply-add."""
    nodes, norms, merged = graph.nodes, [], {}
    users = users_of(nodes)
    for node, result in _first_results(nodes):
        if node.operation in _BATCH_NORMS and not node.args[5]:
            source, gain, shift, mean, variance, _, _, epsilon = node.args
        elif node.operation is aten._native_batch_norm_legit_no_training:
            source, gain, shift, mean, variance, _, epsilon = node.args
        else:
            continue
        if node.inputs != [source]:
            continue
        scale = (1 if gain is None else gain) * (variance + epsilon).rsqrt()
        offset = (0 if shift is None else shift) - mean * scale
        spread = (-1, *[1] * (len(source.shape) - 2))
        plain = source.operation is aten.convolution and source.inputs == [source.args[0]] and not source.args[6]
        if plain and len(users[source]) == 1:
            inputs, weight, bias, *rest = source.args
            bias = offset if bias is None else offset + bias * scale
            source.args = (inputs, weight * scale.view(-1, 1, *spread[1:]), bias, *rest)
            merged[result] = source
        else:
            result.become(aten.addcmul.default, offset.view(spread), source, scale.view(spread))
        norms.append(Norm(merged.get(result, result), scale, offset, mean, variance))
    graph.replace(merged)
    return norms


def pool_before_relu(graph: Graph) -> None:
    """The two commute, and the ReLU then sees a quarter of the values."""
    nodes = graph.nodes
    users = users_of(nodes)
    for pool, result in _first_results(nodes):
        relu = pool.args[0]
        if pool.operation is not aten.max_pool2d_with_indices or relu.operation is not aten.relu:
            continue
        if len(users[relu]) == len(users[relu.args[0]]) == len(users[pool]) == 1:
            pool.args = (relu.args[0], *pool.args[1:])
            pooled = Node(result.position - 0.5, result.target, result.args, {}, True, result.shape, result.dtype, True)
            result.become(aten.relu.default, pooled)


def let_torch_choose_attention(graph: Graph) -> None:
    """The kernel that was recorded suits only the recorded precision, strides and alignment."""
    for node, result in _first_results(graph.nodes):
        if node.operation in _ATTENTIONS:
            names = (argument.name for argument in node.target._schema.arguments)
            given = dict(zip(names, node.args, strict=False)) | node.kwargs
            options = {name: given[name] for name in ("dropout_p", "is_causal", "scale") if name in given}
            result.become(
                aten.scaled_dot_product_attention.default,
                *node.args[:3],
                given.get("attn_mask", given.get("attn_bias")),
                enable_gqa=given["query"].shape[1] != given["key"].shape[1],
                **options,
            )
