"""Records the tensor operations of any module as one kind of graph, valid at every batch size.

A dispatch mode sees eager, traced and scripted modules alike. Recording at two batch sizes shows which integers
follow the batch, and whatever follows neither the batch nor the pixels is folded into a constant.
"""

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from trojscan.base.errors import Cause, UnscannableError

aten = torch.ops.aten
MAX_OPERATIONS = 50_000
# `view` fails on channels-last tensors, and a `detach` would hide a path from the search.
_REPLACEMENTS = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten.detach.default: aten.alias.default,
}
_READS_VALUES = (aten._local_scalar_dense.default, aten.is_nonzero.default, aten.equal.default, aten.allclose.default)


class _Call(NamedTuple):
    operation: Any
    arguments: Any
    result: Any


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports the compiler, which takes a second

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(self.calls) > MAX_OPERATIONS:
            raise UnscannableError(
                Cause.TOO_LARGE, f"One pass takes more than the limit of {MAX_OPERATIONS:,} operations."
            )
        if operation is aten._convolution.default:  # what traced TorchScript calls, with extra backend flags
            operation, args = aten.convolution.default, args[:9]
        result = operation(*args, **(kwargs or {}))
        self.calls.append(_Call(operation, (args, kwargs or {}), result))
        return result


def main_output(output: Any) -> Tensor:
    """The class scores among whatever a model returns."""
    if isinstance(output, Mapping):
        output = output.get("logits", list(output.values()))
    output = getattr(output, "logits", output)
    tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    scores = [tensor for tensor in tensors if tensor.ndim and all(size == 1 for size in tensor.shape[2:])]
    if not scores:
        shapes = [tuple(tensor.shape) for tensor in tensors]
        raise UnscannableError(Cause.UNSUPPORTED, f"The model returns {shapes}, not one row of class scores per image.")
    # Models return (scores, features) and (features, scores); the scores are computed last. Auxiliary heads come
    # after the main one in the tuple, and before it in time.
    return max(scores, key=lambda tensor: tensor.grad_fn._sequence_nr() if tensor.grad_fn else -1)


def _record(forward: Callable[[Tensor], Any], images: Tensor) -> tuple[list[_Call], Tensor]:
    # Asking for gradients keeps attention off its fused path, which has none.
    with torch.enable_grad(), torch.jit.optimized_execution(False), _Recorder() as recorder:  # type: ignore[attr-defined]
        output = forward(images.requires_grad_())
    return recorder.calls, main_output(output)


def _branches_on_input() -> UnscannableError:
    return UnscannableError(
        Cause.UNSUPPORTED,
        "The model's control flow depends on its input, so a hidden branch could escape the scan; review its code.",
    )


def trace(forward: Callable[[Tensor], Any], two: Tensor, three: Tensor) -> fx.Graph:
    """`two` and `three` hold that many groups of images. Constants are bare tensors among the nodes' arguments.

    Each node's `meta["shape"]` is its shape on `two`.
    """
    (calls, output), (other_calls, _) = _record(forward, two), _record(forward, three)
    if [call.operation for call in calls] != [call.operation for call in other_calls]:
        raise _branches_on_input()
    graph = fx.Graph()
    images, groups = graph.placeholder("images"), graph.placeholder("groups")
    images.meta.update(shape=two.shape, images_first=True)
    nodes, from_pixels = {id(two): images}, {images}

    def argument(first: Any, second: Any) -> Any:
        if isinstance(first, Tensor):
            return nodes.get(id(first), first.detach())
        if type(first) is int and first != second:
            scaled = graph.call_function(operator.mul, (groups, second - first))
            return graph.call_function(operator.add, (scaled, 3 * first - 2 * second))
        return first

    for call, other in zip(calls, other_calls, strict=True):
        leaves, structure = tree_flatten(call.arguments)
        leaves = [argument(*pair) for pair in zip(leaves, tree_leaves(other.arguments), strict=True)]
        inputs = [leaf for leaf in leaves if isinstance(leaf, fx.Node)]
        if not inputs:
            continue
        node = graph.call_function(
            _REPLACEMENTS.get(call.operation, call.operation), *tree_unflatten(leaves, structure)
        )
        several = isinstance(call.result, tuple | list)
        results = zip(call.result, other.result, strict=True) if several else [(call.result, other.result)]
        for index, (result, larger) in enumerate(results):
            if isinstance(result, Tensor):
                nodes[id(result)] = graph.call_function(operator.getitem, (node, index)) if several else node
                nodes[id(result)].meta.update(shape=result.shape, images_first=result.shape[:1] != larger.shape[:1])
                if not from_pixels.isdisjoint(inputs):
                    from_pixels.add(nodes[id(result)])
        if call.operation in _READS_VALUES and not from_pixels.isdisjoint(inputs):
            raise _branches_on_input()
    if nodes.get(id(output)) not in from_pixels:
        raise UnscannableError(
            Cause.UNSUPPORTED, "The model's output does not follow from its input by tensor operations."
        )
    graph.output(nodes[id(output)])
    return graph
