"""Which of the things that a module returns are class scores."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from trojscan.base.errors import Cause, UnscannableError
from trojscan.network.graph import Node, ancestors, descendants, operation
from trojscan.network.layers import is_layer
from trojscan.network.rewriting import before_squashing

aten = torch.ops.aten
_FEATURE_NAME = re.compile(r"feat|embed|hidden|pool|proj|latent|repr", re.IGNORECASE)
_RESHAPES = (aten.reshape, aten.clone, aten.squeeze, aten.unsqueeze, aten._to_copy)
_NORMALISES = (aten.linalg_vector_norm, aten.norm, aten.sqrt, aten.rsqrt, aten.native_layer_norm)
_EMBEDDING_WIDTHS = range(64, 1 << 20, 32)


def _named(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _named(item, (*path, str(key)))
    elif isinstance(value, list | tuple):
        yield from _named(value._asdict() if hasattr(value, "_asdict") else dict(enumerate(value)), path)
    elif not path:
        yield from _named({"logits": getattr(value, "logits", None)} | getattr(value, "__dict__", {}))


def rows_of_scores(output: Any) -> dict[str, Tensor]:
    """Whatever has the shape of class scores in a module's result, by its key or position."""
    tensors = {".".join(path): tensor for path, tensor in _named(output) if tensor.is_floating_point()}
    rows = {name: tensor for name, tensor in tensors.items() if tensor.ndim and math.prod(tensor.shape[2:]) == 1}
    if not rows:
        shapes = [tuple(tensor.shape) for tensor in tensors.values()]
        raise UnscannableError(Cause.UNSUPPORTED, f"The model returns {shapes}, not one row of class scores per image.")
    return rows


def as_logits(scores: Tensor, images: int) -> Tensor:
    """(images, classes). A single score stands for two classes."""
    logits = scores.reshape(images, -1).float()
    return torch.cat([-logits, logits], 1) / 2 if logits.shape[1] == 1 else logits


def _width(node: Node) -> int:
    return math.prod(node.shape[1:])


def _source(output: Node) -> Node:
    """The same for logits and for their softmax."""
    node = before_squashing(output)
    while operation(node) in _RESHAPES:
        node = node.args[0]
    return node


def _heads(sources: Mapping[str, Node]) -> list[str]:
    """Those that come from a layer without being normalised, and that no further layer reads."""
    nodes = ancestors(sources.values())
    layers = list(filter(is_layer, nodes))
    learned = descendants(nodes, layers)
    inner = set(ancestors(source for layer in layers for source in layer.inputs))
    heads = []
    for name, source in sources.items():
        tail = [node for node in ancestors([source], is_layer) if node in learned]
        if tail and not any(node in inner or node.operation in _NORMALISES for node in tail):
            heads.append(name)
    return heads


def class_outputs(outputs: Mapping[str, Node], images: int) -> list[str]:
    """The names of the distinct class outputs, the main one first. `images` is the traced batch size."""
    outputs = {name: node for name, node in outputs.items() if node.shape[0] == images}
    if not outputs:
        raise UnscannableError(Cause.UNSUPPORTED, "The model does not return one row of class scores per image.")
    if len(outputs) == 1:
        return list(outputs)
    sources = {name: _source(node) for name, node in outputs.items()}
    # One number that is worked out from other scores is their confidence.
    for name, source in list(sources.items()):
        if _width(source) == 1 and set(ancestors([source], is_layer)[:-1]) & set(sources.values()):
            del outputs[name], sources[name]
    squashed = {name for name, node in outputs.items() if before_squashing(node) is not node}
    heads = _heads(sources)
    heads = [name for name in heads if name in squashed or not _FEATURE_NAME.search(name)] or heads
    # A projection looks just like a class head, but for its round and greater width.
    heads = [
        name
        for name in heads
        if name in (heads[0], *squashed)
        or _width(outputs[name]) not in _EMBEDDING_WIDTHS
        or _width(outputs[name]) <= _width(outputs[heads[0]])
    ]
    # Scores are computed after the features, and after an auxiliary head.
    main = "logits" if "logits" in outputs else max(heads or outputs, key=lambda name: outputs[name].position)
    alike = [name for name in outputs if _width(outputs[name]) == _width(outputs[main]) > 1]
    distinct: dict[Node, str] = {}
    for name in (main, *(name for name in outputs if name in heads or name in alike)):
        distinct.setdefault(sources[name], name)
    return list(distinct.values())
