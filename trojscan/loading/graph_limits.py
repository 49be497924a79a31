"""Bounds on the memory that a stranger's graph may ask for. A few bytes can describe a tensor of any size."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from trojscan.base.errors import Cause, UnscannableError
from trojscan.loading import limits

aten = torch.ops.aten
MAX_TENSOR_VALUES = 1 << 29
MAX_PASS_VALUES = 1 << 32
MAX_PARTS = 100_000
# Their results are no larger than their first argument, and asking for their shapes would take longer than they do.
_NO_LARGER = {
    getattr(aten, name)
    for name in """native_batch_norm cudnn_batch_norm native_layer_norm native_group_norm _softmax _log_softmax _to_copy
    copy_ mean sum amax amin _unsafe_view _local_scalar_dense equal is_nonzero hardtanh hardtanh_ hardswish hardswish_
    hardsigmoid gelu elu""".split()
}


class BoundedAllocation(TorchDispatchMode):
    """Works out the size of each result before it is made."""

    def __init__(self, values: int = MAX_PASS_VALUES) -> None:
        super().__init__()
        self._room, self._made = values, 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports the compiler, which takes a second

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operation in (aten.unbind.int, aten.split.Tensor):
            length, *rest = args[1:] if operation is aten.split.Tensor else (1, *args[1:])
            limits.check("parts of one tensor", args[0].shape[rest[0] if rest else 0] // max(1, length), MAX_PARTS)
        if operation.is_view:
            result = operation(*args, **kwargs)
            limits.check("values in one tensor", _values(result), MAX_TENSOR_VALUES)
            return result
        values = _result_values(operation, args, kwargs)
        self._made += values
        limits.check("values in one tensor", values, MAX_TENSOR_VALUES)
        limits.check("values computed", self._made, self._room)
        return operation(*args, **kwargs)


def _values(result: Any) -> int:
    return sum(leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, Tensor))


def broadcast_shape(*shapes: Any) -> list[int]:
    """For shapes that do broadcast. Torch's own function imports sympy."""
    rank = max(map(len, shapes))
    sizes = zip(*([1] * (rank - len(shape)) + list(shape) for shape in shapes), strict=True)
    return [next((size for size in axis if size != 1), 1) for axis in sizes]


def _result_values(operation: Any, args: Any, kwargs: dict[str, Any]) -> int:
    if operation.overloadpacket in _NO_LARGER:
        return _values(args[0])
    if operation.overloadpacket is aten.cat:
        return _values(args[0])
    if torch.Tag.pointwise in operation.tags:
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        return math.prod(broadcast_shape((), *(tensor.shape for tensor in tensors)))
    with _disable_current_modes():
        args, kwargs = tree_map_only(
            Tensor, lambda tensor: tensor.new_empty(tensor.shape, device="meta"), (args, kwargs)
        )
        try:
            return _values(operation(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {})))
        except RuntimeError:
            masks = any(
                isinstance(leaf, Tensor) and leaf.dtype in (torch.bool, torch.uint8) for leaf in tree_leaves(args)
            )
            if torch.Tag.dynamic_output_shape in operation.tags and (masks or operation is not aten.index.Tensor):
                raise UnscannableError(
                    Cause.UNSUPPORTED,
                    f"The size of the result of {operation} depends on values, so a hidden branch could escape the "
                    "scan; review the model's code.",
                ) from None
            raise
