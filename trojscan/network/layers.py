"""The convolutions and linear layers of a traced graph."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trojscan.network.graph import Node, operation

aten = torch.ops.aten


@dataclass(frozen=True)
class Layer:
    source: Node
    weight: Tensor  # (outputs, inputs, ...)
    bias: Tensor | None
    flops: float  # of one forward pass over one image

    @property
    def is_convolution(self) -> bool:
        return self.weight.ndim > 2

    @property
    def width(self) -> int:
        """The number of input channels or features."""
        return self.source.shape[1 if self.is_convolution else -1]

    def by_neuron(self, activations: Tensor, images: int) -> Tensor:
        """The layer's input as (images, positions or tokens, neurons)."""
        if self.is_convolution:
            activations = activations.movedim(1, -1)
        elif _token_major(self.source):
            return activations.reshape(-1, images, self.width).transpose(0, 1)
        return activations.reshape(images, -1, self.width)


def _token_major(source: Node) -> bool:
    """Attention layers flatten (tokens, images, features), where all others put the images first."""
    while operation(source) in (aten.reshape, aten.clone):
        source = source.args[0]
    return operation(source) in (aten.transpose, aten.permute) and not source.images_first


def layer_parts(node: Node) -> tuple[Any, Any, Any]:
    """Source, weight and bias."""
    if node.operation is aten.convolution:
        return node.args[0], node.args[1], node.args[2]
    if node.operation is aten.addmm:
        return node.args[1], node.args[2], node.args[0]
    return (node.args[0], node.args[1], None) if node.operation is aten.mm else (None, None, None)


def is_layer(node: Node) -> bool:
    source, weight, _ = layer_parts(node)
    return isinstance(source, Node) and isinstance(weight, Tensor)


def find_layers(nodes: Iterable[Node], images: int) -> list[Layer]:
    """`images` is the batch size of the nodes' recorded shapes."""
    layers = []
    for node in filter(is_layer, nodes):
        source, weight, bias = layer_parts(node)
        weight = weight if node.operation is aten.convolution else weight.T
        flops = 2 * math.prod(node.shape) * weight[0].numel() / images
        layers.append(Layer(source, weight, bias if isinstance(bias, Tensor) else None, flops))
    return layers
