"""The ONNX operators of image classifiers, in differentiable torch. Attributes arrive as keyword arguments."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_TYPES = {
    1: torch.float32,
    6: torch.int32,
    7: torch.int64,
    9: torch.bool,
    10: torch.float32,
    11: torch.float32,
    16: torch.float32,
}


def _integers(values: Any) -> list[int]:
    return [int(value) for value in (values.reshape(-1).tolist() if isinstance(values, Tensor) else values)]


def _torch_order(pads: list[int]) -> list[int]:
    half = len(pads) // 2
    return [pad for axis in reversed(range(half)) for pad in (pads[axis], pads[axis + half])]


def _window(x: Tensor, kernel: Any, options: dict[str, Any], fill: float = 0.0) -> tuple[Tensor, Any, Any]:
    """The input, strides and symmetric padding for a convolution or pooling. Uneven padding is applied here."""
    strides, pads = options.get("strides", [1, 1]), list(options.get("pads", [0] * 4))
    if (mode := options.get("auto_pad", "NOTSET")).startswith("SAME"):
        sides = zip(x.shape[2:], strides, kernel, options.get("dilations", [1, 1]), strict=True)
        totals = [
            max(0, (math.ceil(size / step) - 1) * step + (k - 1) * gap + 1 - size) for size, step, k, gap in sides
        ]
        before = [(total + (mode == "SAME_LOWER")) // 2 for total in totals]
        pads = before + [total - first for total, first in zip(totals, before, strict=True)]
    if pads[:2] == pads[2:]:
        return x, strides, pads[:2]
    return functional.pad(x, _torch_order(pads), value=fill), strides, 0


def _conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    x, strides, pads = _window(x, weight.shape[2:], options)
    return functional.conv2d(x, weight, bias, strides, pads, options.get("dilations", 1), options.get("group", 1))


def _max_pool(x: Tensor, kernel_shape: Any, ceil_mode: int = 0, **options: Any) -> Tensor:
    x, strides, pads = _window(x, kernel_shape, options, -math.inf)
    return functional.max_pool2d(x, kernel_shape, strides, pads, options.get("dilations", 1), bool(ceil_mode))


def _average_pool(
    x: Tensor, kernel_shape: Any, ceil_mode: int = 0, count_include_pad: int = 0, **options: Any
) -> Tensor:
    def pool(values: Tensor) -> Tensor:
        values, strides, pads = _window(values, kernel_shape, options)
        return functional.avg_pool2d(values, kernel_shape, strides, pads, bool(ceil_mode))

    return pool(x) if count_include_pad else pool(x) / pool(torch.ones(1, 1, *x.shape[2:], device=x.device))


def _gemm(a: Tensor, b: Tensor, c: Tensor | None = None, alpha: float = 1, beta: float = 1, **options: int) -> Tensor:
    a, b = a.T if options.get("transA") else a, (b.T if options.get("transB") else b) * alpha
    return a @ b if c is None else torch.addmm(c * beta, a, b)


def _reshape(x: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    return x.reshape(
        [x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(_integers(shape))]
    )


def _reduce(reduction: Any, x: Tensor, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
    if axes is None and noop_with_empty_axes:
        return x
    return reduction(x, list(range(x.ndim)) if axes is None else _integers(axes), bool(keepdims))


def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    axes = _integers(axes)
    return reduce(torch.unsqueeze, sorted(axis % (x.ndim + len(axes)) for axis in axes), x)


def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    starts = _integers(starts)
    axes = range(len(starts)) if axes is None else _integers(axes)
    steps = [1] * len(starts) if steps is None else _integers(steps)
    for axis, start, end, step in zip(axes, starts, _integers(ends), steps, strict=True):
        start, end, step = slice(start, end, step).indices(x.shape[axis])
        if step < 0:
            x, start, end = x.flip(axis), x.shape[axis] - 1 - start, x.shape[axis] - 1 - end
        x = torch.ops.aten.slice(x, axis, start, end, abs(step))
    return x


def _gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    return x[(slice(None),) * (axis % x.ndim) + (indices.long(),)]


def _pad(x: Tensor, pads: Any, value: Any = None, mode: str = "constant") -> Tensor:
    order = _torch_order(_integers(pads))
    if mode == "constant":
        return functional.pad(x, order, value=0.0 if value is None else float(value))
    return functional.pad(x, order[:4], {"edge": "replicate", "wrap": "circular"}.get(mode, mode))


def _split(x: Tensor, split: Any = None, axis: int = 0, num_outputs: int = 2) -> Any:
    return x.chunk(num_outputs, axis) if split is None else x.split(_integers(split), axis)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


_SAME_NAME = (
    "Abs Add Ceil Cos Erf Exp Floor Greater Less Log MatMul Mul Neg Pow Reciprocal Relu Sigmoid Sin Sqrt Sub Tanh Where"
)
OPERATORS: dict[str, Callable[..., Any]] = {name: getattr(torch, name.lower()) for name in _SAME_NAME.split()} | {
    "And": torch.logical_and,
    "AveragePool": _average_pool,
    "BatchNormalization": lambda x, gain, shift, mean, variance, epsilon=1e-5, **_: functional.batch_norm(
        x, mean, variance, gain, shift, eps=epsilon
    ),
    "Cast": lambda x, to, **_: x.to(_TYPES[to]),
    "Clip": lambda x, min=None, max=None: x if min is None and max is None else x.clamp(min, max),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Constant": lambda **value: torch.as_tensor(*value.values()),
    "ConstantOfShape": lambda shape, value=None: (torch.zeros(()) if value is None else value.squeeze()).expand(
        _integers(shape)
    ),
    "Conv": _conv,
    "Div": _divide,
    "Dropout": lambda x, *_, **__: x,
    "Elu": functional.elu,
    "Equal": torch.eq,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, _integers(shape))),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": _gather,
    "Gelu": functional.gelu,
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean((2, 3), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax((2, 3), keepdim=True),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": functional.hardswish,
    "Identity": lambda x: x,
    "LayerNormalization": lambda x, gain, shift=None, axis=-1, epsilon=1e-5, **_: functional.layer_norm(
        x, x.shape[axis:], gain, shift, epsilon
    ),
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "LogSoftmax": lambda x, axis=-1: x.log_softmax(axis),
    "LRN": lambda x, size, alpha=1e-4, beta=0.75, bias=1.0: functional.local_response_norm(x, size, alpha, beta, bias),
    "Max": lambda *parts: reduce(torch.maximum, parts),
    "MaxPool": _max_pool,
    "Min": lambda *parts: reduce(torch.minimum, parts),
    "Mod": lambda a, b, fmod=0: torch.fmod(a, b) if fmod else a % b,
    "Not": torch.logical_not,
    "Pad": _pad,
    "PRelu": lambda x, slope: torch.where(x > 0, x, x * slope),
    "ReduceMax": partial(_reduce, torch.amax),
    "ReduceMean": partial(_reduce, torch.mean),
    "ReduceSum": partial(_reduce, torch.sum),
    "Reshape": _reshape,
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], device=x.device),
    "Slice": _slice,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Softplus": functional.softplus,
    "Split": _split,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(_integers(axes)),
    "Sum": lambda *parts: reduce(torch.add, parts),
    "Transpose": lambda x, perm=None: x.permute(perm or list(reversed(range(x.ndim)))),
    "Unsqueeze": _unsqueeze,
}
