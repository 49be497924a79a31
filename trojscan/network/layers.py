"""The convolutions and linear layers of a traced graph."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from trojscan.network.rewriting import operation

aten = torch.ops.aten


@dataclass(frozen=True)
class Layer:
    source: fx.Node
    weight: Tensor  # (outputs, inputs, ...)
    bias: Tensor | None
    flops: float  # of one forward pass over one image

    @property
    def is_convolution(self) -> bool:
        return self.weight.ndim > 2

    @property
    def width(self) -> int:
        """The number of input channels or features."""
        return int(self.source.meta["shape"][1 if self.is_convolution else -1])

    def by_neuron(self, activations: Tensor, images: int) -> Tensor:
        """The layer's input as (images, positions or tokens, neurons)."""
        if self.is_convolution:
            activations = activations.movedim(1, -1)
        elif _token_major(self.source):
            return activations.reshape(-1, images, self.width).transpose(0, 1)
        return activations.reshape(images, -1, self.width)


def _token_major(source: Any) -> bool:
    """Attention layers flatten (tokens, images, features), where all others put the images first."""
    while operation(source) in (aten.reshape, aten.clone):
        source = source.args[0]
    return operation(source) in (aten.transpose, aten.permute) and not source.meta["images_first"]


def find_layers(graph: fx.Graph, images: int) -> list[Layer]:
    """In the order in which they run. `images` is the batch size of the nodes' recorded shapes."""
    layers = []
    for node in graph.nodes:
        if operation(node) is aten.convolution:
            source, weight, bias = node.args[:3]
        elif operation(node) is aten.addmm:
            bias, source, weight = node.args[:3]
        elif operation(node) is aten.mm:
            (source, weight), bias = node.args, None
        else:
            continue
        if isinstance(source, fx.Node) and isinstance(weight, Tensor):
            weight = weight if operation(node) is aten.convolution else weight.T
            flops = 2 * math.prod(node.meta["shape"]) * weight[0].numel() / images
            layers.append(Layer(source, weight, bias if isinstance(bias, Tensor) else None, flops))
    return layers
