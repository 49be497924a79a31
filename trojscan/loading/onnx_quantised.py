"""The operators of quantised ONNX graphs, as float operations between roundings."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trojscan.loading import onnx_windows
from trojscan.loading.onnx_operators import gemm, global_average, matmul, softmax
from trojscan.loading.onnx_values import FLOATS, INT32, QUANTISED_RANGES, UINT8, Levels, kind_of, plain, unsupported


def _spread(parameter: Any, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or zero point for the whole of `x`, for each slice along `axis`, or for each block."""
    values = plain(parameter).float()
    if block_size:
        return values.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    if values.numel() == 1:
        return values.reshape(())
    return values.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if values.ndim == 1 else values


def _centred(x: Any, zero: Any, axis: int = 1, block_size: int = 0) -> Tensor:
    values = plain(x).float()
    return values if zero is None else values - _spread(zero, values, axis, block_size)


def dequantise(
    x: Any, scale: Tensor, zero: Any = None, axis: int = 1, *, block_size: int = 0, output_dtype: int = 0
) -> Tensor:
    if output_dtype and output_dtype not in FLOATS:
        raise unsupported(f"the element type numbered {output_dtype}")
    return _centred(x, zero, axis, block_size) * _spread(scale, plain(x), axis, block_size)


def quantise(
    x: Tensor,
    scale: Tensor,
    zero: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Levels:
    kind = output_dtype or (UINT8 if zero is None else kind_of(zero))
    if kind not in QUANTISED_RANGES:
        raise unsupported(f"quantisation to the element type numbered {kind}")
    levels = (x / _spread(scale, x, axis, block_size)).round()
    if zero is not None:
        levels = levels + _spread(zero, x, axis, block_size)
    return Levels(levels.clamp(*QUANTISED_RANGES[kind]), kind)


def _quantise_dynamically(x: Tensor) -> tuple[Levels, Tensor, Levels]:
    """The scale joins the graph again after the layer, so a clamp or a comparison in it would look like a gate."""
    with_zero = functional.pad(x.flatten(), [0, 1])
    low = with_zero.amin()
    scale = (with_zero.amax() - low) / 255
    scale = scale + 1e-18 / (scale + 1e-18)  # 1 where all values are 0, and otherwise unchanged
    zero = Levels((-low / scale).round(), UINT8)
    return quantise(x, scale, zero), scale, zero


def _real(operand: tuple[Any, ...], axis: int) -> Tensor:
    levels, scale, zero = operand
    return dequantise(levels, scale, zero, axis)


def _bias(bias: Tensor | None, x_scale: Tensor, weight_scale: Tensor) -> Tensor | None:
    return None if bias is None else bias * (x_scale * weight_scale)


def _conv(*inputs: Any, **options: Any) -> Levels:
    x, weight, result, bias = inputs[:3], inputs[3:6], inputs[6:8], (*inputs, None)[8]
    values = onnx_windows.conv(dequantise(*x), _real(weight, 0), _bias(bias, x[1], weight[1]), **options)
    return quantise(values, *result)


def _gemm(*inputs: Any, alpha: float = 1.0, transA: int = 0, transB: int = 0) -> Tensor | Levels:
    a, b, (bias, scale, zero) = inputs[:3], inputs[3:6], (*inputs, None, None, None)[6:9]
    a_values, b_values = dequantise(*a), _real(b, 0 if transB else 1)
    values = gemm(a_values, b_values, _bias(bias, a[1], b[1]), alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return values if scale is None else quantise(values, scale, zero, output_dtype=kind_of(a[0]))


def _between_roundings(operation: Callable[..., Tensor], *axes: int) -> Callable[..., Levels]:
    """Takes (levels, scale, zero point) for each operand, quantised along its axis, then those two for the result."""

    def run(*inputs: Any, **options: Any) -> Levels:
        operands = [_real(inputs[3 * index : 3 * index + 3], axis) for index, axis in enumerate(axes)]
        return quantise(operation(*operands, **options), *inputs[3 * len(axes) :], output_dtype=kind_of(inputs[0]))

    return run


def _pooling(pool: Callable[..., Tensor]) -> Callable[..., Levels]:
    def run(x: Tensor, channels_last: int = 0, **options: Any) -> Tensor:
        return pool(x.movedim(-1, 1), **options).movedim(1, -1) if channels_last else pool(x, **options)

    return _between_roundings(run, 1)


def _concat(scale: Tensor, zero: Any, *inputs: Any, axis: int) -> Levels:
    parts = [dequantise(*inputs[index : index + 3]) for index in range(0, len(inputs), 3)]
    return quantise(torch.cat(parts, axis), scale, zero)


QUANTISED_OPERATORS: dict[str, Callable[..., Any]] = {
    "QuantizeLinear": quantise,
    "DequantizeLinear": dequantise,
    "DynamicQuantizeLinear": _quantise_dynamically,
    "QLinearConv": _conv,
    "QLinearMatMul": _between_roundings(matmul, -2, -1),
    "ConvInteger": lambda x, weight, x_zero=None, weight_zero=None, **options: Levels(
        onnx_windows.conv(_centred(x, x_zero), _centred(weight, weight_zero, 0), **options), INT32
    ),
    "MatMulInteger": lambda a, b, a_zero=None, b_zero=None: Levels(
        matmul(_centred(a, a_zero, -2), _centred(b, b_zero, -1)), INT32
    ),
    # What onnxruntime's quantiser writes where the standard has no operator.
    "com.microsoft.QuantizeLinear": quantise,
    "com.microsoft.DequantizeLinear": dequantise,
    "com.microsoft.QGemm": _gemm,
    "com.microsoft.QLinearAdd": _between_roundings(lambda a, b: a + b, 1, 1),
    "com.microsoft.QLinearMul": _between_roundings(lambda a, b: a * b, 1, 1),
    "com.microsoft.QLinearSigmoid": _between_roundings(lambda x: x.sigmoid(), 1),
    "com.microsoft.QLinearLeakyRelu": _between_roundings(lambda x, alpha=0.01: functional.leaky_relu(x, alpha), 1),
    "com.microsoft.QLinearSoftmax": _between_roundings(
        lambda x, opset, axis=-1: softmax(torch.softmax)(x, axis=axis, version=opset), 1
    ),
    "com.microsoft.QLinearAveragePool": _pooling(onnx_windows.average_pool),
    "com.microsoft.QLinearGlobalAveragePool": _pooling(global_average),
    "com.microsoft.QLinearConcat": _concat,
}
