"""The ONNX operators of image classifiers, in differentiable torch.

Inputs arrive in order and attributes by keyword, so an attribute that is not understood is an error. An operator
that takes `version` or `output_count` is given the opset or its number of outputs.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trojscan.loading import onnx_windows as windows
from trojscan.loading.graph_limits import broadcast_shape
from trojscan.loading.onnx_values import Levels, plain, unsupported

Sizes = Sequence[int]


def _scalar(value: Any) -> Any:
    return value[0] if isinstance(value, list) else value


def _sizes(value: Any) -> list[int]:
    return value if isinstance(value, list) else [value]


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Against a matrix it is always one `mm`, which is how a layer is recognised."""
    return (a.flatten(0, -2) @ b).unflatten(0, a.shape[:-1]) if a.ndim > 2 and b.ndim == 2 else a @ b


def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = a.mT if transA and a.ndim > 1 else a, b.T if transB else b
    b = b if alpha == 1 else b * alpha
    if c is None:
        return matmul(a, b)
    c = c if beta == 1 else c * beta
    return torch.addmm(c, a, b) if a.ndim == 2 else matmul(a, b) + c


def global_average(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.ndim)), keepdim=True)


def softmax(along: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    """Before opset 13, it spans every axis from `axis` on."""

    def run(x: Tensor, *, version: int, axis: int | None = None) -> Tensor:
        if version >= 13:
            return along(x, -1 if axis is None else axis)
        return along(x.flatten(1 if axis is None else axis), -1).reshape(x.shape)

    return run


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return torch.zeros_like(x).scatter(axis, x.argmax(axis, keepdim=True), 1)


def _reduction(over: Callable[[Tensor, Sizes, bool], Tensor]) -> Callable[..., Tensor]:
    def run(x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        if not x.numel() and over in (torch.amax, torch.amin):
            raise unsupported("the extreme of no values")
        if axes is not None and axes != []:
            return over(x, _sizes(axes), bool(keepdims)).to(x.dtype)
        if noop_with_empty_axes:
            return over(x[None], [0], False).to(x.dtype)
        return over(x, list(range(x.ndim)), bool(keepdims)).to(x.dtype)

    return run


def _product(x: Tensor, axes: Sizes, keep: bool) -> Tensor:
    for axis in axes:
        x = x.prod(axis, keepdim=True)
    return x if keep else x.squeeze(list(axes))


def _position_of(find: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - find(x.flip(axis), axis, bool(keepdims))
        return find(x, axis, bool(keepdims))

    return run


def _top(x: Tensor, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, ...]:
    return tuple(part.narrow(axis, 0, _scalar(k)) for part in x.sort(dim=axis, descending=bool(largest), stable=True))


def _batch_norm(
    x: Tensor,
    gain: Tensor,
    shift: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    output_count: int,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    if training_mode or output_count > 1:
        raise unsupported("BatchNormalization in training mode")
    values = x if spatial else x.flatten(1)
    mean, variance, gain, shift = (part.flatten() for part in (mean, variance, gain, shift))
    result = functional.batch_norm(values, mean, variance, gain, shift, eps=epsilon)
    return result if spatial else result.reshape(x.shape)


def _layer_norm(
    x: Tensor, gain: Tensor, shift: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    shape = x.shape[axis:]
    if gain.shape == shape and (shift is None or shift.shape == shape):
        return functional.layer_norm(x, shape, gain, shift, epsilon)
    return functional.layer_norm(x, shape, eps=epsilon) * gain + (0 if shift is None else shift)


def _group_norm(
    x: Tensor, gain: Tensor, shift: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    """Opset 18 has a gain for each group, and 21 for each channel."""
    gain, shift = (part[:, None].expand(-1, x.shape[1] // len(part)).flatten() for part in (gain, shift))
    return torch.group_norm(x, num_groups, gain, shift, epsilon)


def _dropout(x: Tensor, ratio: Any = 0.5, training_mode: Any = False, *, seed: int = 0) -> Tensor:
    if _scalar(training_mode) and _scalar(ratio) != 0:
        raise unsupported("Dropout in training mode")
    return x


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float | None = None,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    softcap: float = 0.0,
    qk_matmul_output_mode: int = 0,
    softmax_precision: int = 1,
) -> Tensor:
    if softcap or is_causal:
        raise unsupported("causal or capped Attention")
    joined = query.ndim == 3
    if joined:
        heads = ((query, q_num_heads), (key, kv_num_heads), (value, kv_num_heads))
        query, key, value = (part.unflatten(2, (count, -1)).transpose(1, 2) for part, count in heads)
    if mask is not None and mask.shape[-1] != key.shape[2]:
        raise unsupported("Attention with a short mask")
    result = functional.scaled_dot_product_attention(
        query, key, value, mask, scale=scale, enable_gqa=query.shape[1] != key.shape[1]
    )
    return result.transpose(1, 2).flatten(2) if joined else result


def _reshape(x: Tensor, shape: Sizes, *, allowzero: int = 0) -> Tensor:
    return x.reshape([x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(shape)])


def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    axes = _sizes(axes)
    return reduce(torch.unsqueeze, sorted(axis % (x.ndim + len(axes)) for axis in axes), x)


def _slice(x: Tensor, starts: Sizes, ends: Sizes, axes: Sizes | None = None, steps: Sizes | None = None) -> Tensor:
    for axis, start, end, step in zip(
        axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True
    ):
        size = x.shape[axis]
        if step < 0:
            # onnxruntime reads the largest integers as "to the end", in either direction.
            end = -size - 1 if end in (2**31 - 1, 2**63 - 1) else end
            start, end, _ = slice(max(start, -size), end, step).indices(size)
            x, start, end = x.flip(axis), size - 1 - start, size - 1 - end
        x = torch.ops.aten.slice(x, axis, start, end, abs(step))
    return x


def _split(x: Tensor, split: Sizes | None = None, *, output_count: int, axis: int = 0, num_outputs: int = 0) -> Any:
    return tuple(x.split(split or math.ceil(x.shape[axis] / output_count), axis))


def _split_to_sequence(x: Tensor, split: Any = None, *, axis: int = 0, keepdims: int = 1) -> list[Tensor]:
    return list(x.unbind(axis) if split is None and not keepdims else x.split(split or 1, axis))


def _from_start(indices: Tensor, size: int) -> Tensor:
    return indices.long() % size


def _gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis %= x.ndim
    picked = x.index_select(axis, _from_start(indices.flatten(), x.shape[axis]))
    return picked.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batches = [
        torch.arange(size, device=x.device).view(-1, *[1] * (indices.ndim - 2 - axis))
        for axis, size in enumerate(x.shape[:batch_dims])
    ]
    return x[(*batches, *indices.unbind(-1))]


def _scatter(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    indices = _from_start(indices, x.shape[axis])
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    reductions = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}
    if reduction not in reductions:
        raise unsupported(f"ScatterElements with the reduction {reduction}")
    return x.scatter_reduce(axis, indices, updates, reductions[reduction])


def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    if reduction not in ("none", "add"):
        raise unsupported(f"ScatterND with the reduction {reduction}")
    return x.index_put(indices.unbind(-1), updates, accumulate=reduction == "add")


def _one_hot(indices: Tensor, depth: Any, values: Tensor, *, axis: int = -1) -> Tensor:
    classes, indices = torch.arange(int(_scalar(depth)), device=indices.device), indices.long()[..., None]
    return torch.where((indices == classes) | (indices == classes - len(classes)), values[1], values[0]).movedim(
        -1, axis
    )


def _cumulative_sum(x: Tensor, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    axis = _scalar(axis)
    sums = x.flip(axis).cumsum(axis, dtype=x.dtype).flip(axis) if reverse else x.cumsum(axis, dtype=x.dtype)
    return sums - x if exclusive else sums


def _depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return functional.pixel_shuffle(x, blocksize)


def _space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    x = functional.pixel_unshuffle(x, blocksize)
    return x.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2) if mode == "DCR" else x


def _filled(shape: Sizes, *, value: Tensor | Levels | None = None) -> Tensor | Levels:
    fill = torch.zeros((), device="cpu") if value is None else plain(value)
    filled = torch.full((), _scalar(fill.tolist()), dtype=fill.dtype).expand(shape)
    return Levels(filled, value.kind) if isinstance(value, Levels) else filled


def _grid_sample(
    x: Tensor, grid: Tensor, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Tensor:
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return functional.grid_sample(x, grid, mode, padding_mode, bool(align_corners))


def _resize(x: Tensor, *inputs: Any, version: int, **options: Any) -> Tensor:
    return (windows.upsample if version < 11 else windows.resize)(x, *inputs, **options)


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(x)


def _binary(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda a, b: function(a, b)


_UNARY: dict[str, Any] = {
    name: getattr(torch, name.lower())
    for name in """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor IsNaN Log Log1p Neg Reciprocal
    Relu Round Sigmoid Sign Sin Sinh Sqrt Tan Tanh""".split()
} | {
    "BitwiseNot": torch.bitwise_not,
    "GlobalAveragePool": global_average,
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "HardSwish": functional.hardswish,
    "Identity": lambda x: x,
    "Mish": functional.mish,
    "Not": torch.logical_not,
    "Softplus": functional.softplus,
    "Softsign": functional.softsign,
    "com.microsoft.Gelu": functional.gelu,
}
_BINARY: dict[str, Any] = {
    "Add": torch.add,
    "And": torch.logical_and,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
    "Div": lambda a, b: a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc"),
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "MatMul": matmul,
    "Mul": torch.mul,
    "Or": torch.logical_or,
    "Pow": lambda a, b: (a**b).to(a.dtype),
    # Without a comparison, which would look like a gate.
    "PRelu": lambda x, slope: slope * x + (1 - slope) * x.relu(),
    "Sub": torch.sub,
    "Xor": torch.logical_xor,
    "com.microsoft.BiasGelu": lambda x, bias: functional.gelu(x + bias),
}
_REDUCTIONS: dict[str, Any] = {
    "ReduceL1": lambda x, *over: x.abs().sum(*over),
    "ReduceL2": lambda x, *over: torch.linalg.vector_norm(x.float(), 2, *over),
    "ReduceLogSum": lambda x, *over: x.sum(*over).log(),
    "ReduceLogSumExp": torch.logsumexp,
    "ReduceMax": torch.amax,
    "ReduceMean": lambda x, *over: x.float().mean(*over),
    "ReduceMin": torch.amin,
    "ReduceProd": _product,
    "ReduceSum": torch.sum,
    "ReduceSumSquare": lambda x, *over: x.square().sum(*over),
}
OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: _unary(function) for name, function in _UNARY.items()},
    **{name: _binary(function) for name, function in _BINARY.items()},
    **{name: _reduction(function) for name, function in _REDUCTIONS.items()},
    "ArgMax": _position_of(torch.argmax),
    "ArgMin": _position_of(torch.argmin),
    "Attention": _attention,
    "AveragePool": windows.average_pool,
    "BatchNormalization": _batch_norm,
    "Celu": lambda x, alpha=1.0: functional.celu(x, alpha),
    "Clip": lambda x, min=None, max=None: x if min is None and max is None else x.clamp(min, max),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "ConcatFromSequence": lambda parts, axis, new_axis=0: (torch.stack if new_axis else torch.cat)(parts, axis),
    "ConstantOfShape": _filled,
    "Conv": windows.conv,
    "ConvTranspose": windows.conv_transpose,
    "CumSum": _cumulative_sum,
    "DepthToSpace": _depth_to_space,
    "Dropout": _dropout,
    "Einsum": lambda *parts, equation: torch.einsum(equation, *parts),
    "Elu": lambda x, alpha=1.0: functional.elu(x, alpha),
    "Expand": lambda x, shape: x.expand(broadcast_shape(x.shape, shape)),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    "Gather": _gather,
    "GatherElements": lambda x, indices, axis=0: x.gather(axis, _from_start(indices, x.shape[axis])),
    "GatherND": _gather_nd,
    "Gelu": lambda x, approximate="none": functional.gelu(x, approximate=approximate),
    "Gemm": gemm,
    "GlobalLpPool": lambda x, p=2: torch.linalg.vector_norm(x, p, list(range(2, x.ndim)), keepdim=True),
    "GridSample": _grid_sample,
    "GroupNormalization": _group_norm,
    "Hardmax": softmax(_hardmax),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "InstanceNormalization": lambda x, gain, shift, epsilon=1e-5: torch.group_norm(x, x.shape[1], gain, shift, epsilon),
    "IsInf": lambda x, detect_negative=1, detect_positive=1: (
        x.isneginf() & bool(detect_negative) | x.isposinf() & bool(detect_positive)
    ),
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "LogSoftmax": softmax(torch.log_softmax),
    "LpNormalization": lambda x, p=2, axis=-1: functional.normalize(x, p, axis, torch.finfo(x.dtype).tiny),
    "LpPool": windows.lp_pool,
    "LRN": windows.local_response,
    "Max": lambda *parts: reduce(torch.maximum, parts),
    "MaxPool": windows.max_pool,
    "Mean": lambda *parts: reduce(torch.add, parts) / len(parts),
    "MeanVarianceNormalization": lambda x, axes=(0, 2, 3), epsilon=1e-9: (
        (x - x.mean(axes, keepdim=True)) / (x.std(axes, correction=0, keepdim=True) + epsilon)
    ),
    "Min": lambda *parts: reduce(torch.minimum, parts),
    "Mod": lambda a, b, fmod=0: torch.fmod(a, b) if fmod else a % b,
    "NonZero": lambda values: torch.tensor(np.array(np.nonzero(values))),
    "OneHot": _one_hot,
    "Pad": windows.pad,
    "Range": lambda start, limit, delta, stash_type=1: torch.arange(_scalar(start), _scalar(limit), _scalar(delta)),
    "Reshape": _reshape,
    "Resize": _resize,
    "RMSNormalization": lambda x, gain, axis=-1, epsilon=1e-5, stash_type=1: (
        functional.rms_norm(x, x.shape[axis:], eps=epsilon) * gain
    ),
    "Scatter": _scatter,
    "ScatterElements": _scatter,
    "ScatterND": _scatter_nd,
    "Selu": lambda x, alpha=1.6732632, gamma=1.050701: gamma * functional.elu(x, alpha),
    "SequenceAt": lambda parts, position: parts[_scalar(position)],
    "SequenceConstruct": lambda *parts: list(parts),
    "Shrink": lambda x, bias=0.0, lambd=0.5: torch.where(x.abs() > lambd, x - bias * x.sign(), 0).to(x.dtype),
    "Slice": _slice,
    "Softmax": softmax(torch.softmax),
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "SplitToSequence": _split_to_sequence,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes in (None, []) else x.squeeze(_sizes(axes)),
    "Sum": lambda *parts: reduce(torch.add, parts),
    "Swish": lambda x, alpha=1.0: x * (alpha * x).sigmoid(),
    "ThresholdedRelu": lambda x, alpha=1.0: functional.threshold(x, alpha, 0.0),
    "Tile": lambda x, repeats: x.repeat(repeats),
    "TopK": _top,
    "Transpose": lambda x, perm=None: x.permute(perm or list(reversed(range(x.ndim)))),
    "Trilu": lambda x, k=None, upper=1: (x.triu if upper else x.tril)(_scalar(k) or 0),
    "Unsqueeze": _unsqueeze,
    "Upsample": windows.upsample,
    "Where": lambda condition, a, b: torch.where(condition, a, b),
    "com.microsoft.FastGelu": lambda x, bias=0: functional.gelu(x + bias, approximate="tanh"),
    "com.microsoft.QuickGelu": lambda x, alpha=1.702: x * (alpha * x).sigmoid(),
}
# The inputs, by position, that arrive as Python numbers and lists.
READ_INPUTS: dict[str, Sizes] = {
    **dict.fromkeys(_REDUCTIONS, (1,)),
    **dict.fromkeys(
        """CumSum Expand OneHot Reshape SequenceAt Split SplitToSequence Squeeze Tile TopK Trilu Unsqueeze
        Upsample""".split(),
        (1,),
    ),
    "ConstantOfShape": (0,),
    "Dropout": (1, 2),
    "NonZero": (0,),
    "Pad": (1, 2, 3),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
}
# These only move or pick values, so they give the same on integers that are held as floats.
KEEP_LEVELS = frozenset(
    """Clip Concat DepthToSpace Expand Flatten GlobalMaxPool Identity Max MaxPool Min Pad Relu Reshape Slice
    SpaceToDepth Split Squeeze Tile Transpose Unsqueeze""".split()
)
