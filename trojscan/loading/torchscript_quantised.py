"""Torch's int8 operators as float operations between roundings, which have gradients and run on any device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trojscan.loading.torchscript_code import needs_trust
from trojscan.loading.torchscript_values import Packed, Quantised

_RANGES = {12: (-128, 127), 13: (0, 255)}  # qint8 and quint8, by torch's numbers
# These give their result the scale and zero point of their input.
KEEP_SCALE = frozenset(
    """adaptive_avg_pool2d avg_pool2d chunk clamp clone contiguous flatten hardtanh max_pool2d mean pad permute relu
    relu6 reshape select slice squeeze transpose unsqueeze upsample_nearest2d view""".split()
)


def quantise(x: Tensor, scale: Any, zero: Any, dtype: int = 13) -> Quantised:
    scale, zero, (low, high) = float(scale), int(zero), _RANGES[dtype]
    return Quantised((x / scale).round().clamp(low - zero, high - zero) * scale, scale, zero, dtype)


def like(source: Quantised, result: Any) -> Any:
    if isinstance(result, list):
        return [like(source, part) for part in result]
    return quantise(result, source.scale, source.zero, source.dtype)


def unpickled(name: str, state: Any) -> Packed:
    """The state of one of torch's built-in classes."""
    match name.removeprefix("__torch__.torch.classes.quantized."), state:
        case "LinearPackedParamsBase", (Quantised() as weight, bias):
            return Packed(weight.values, bias)
        case "Conv2dPackedParamsBase", ("2", [Tensor() as settings, Quantised() as weight], [bias]):
            numbers = settings[:12].tolist()
        case "Conv2dPackedParamsBase", (3, numbers, [_, Quantised() as weight, bias]):
            pass
        case _:
            raise needs_trust(f"the class {name}")
    if numbers[0] != 2 or numbers[10]:
        raise needs_trust("a transposed quantised convolution")
    return Packed(weight.values, bias, (numbers[1:3], numbers[3:5], numbers[5:7], numbers[9]))


def _linear(x: Tensor, layer: Packed) -> Tensor:
    return functional.linear(x, layer.weight, layer.bias)


def _rounded(operation: Callable[..., Tensor], relu: bool = False) -> Callable[..., Quantised]:
    """Takes the operands, then the scale and zero point of the result."""

    def run(*inputs: Any) -> Quantised:
        result = operation(*(part.values if isinstance(part, Quantised) else part for part in inputs[:-2]))
        return quantise(result.relu() if relu else result, inputs[-2], inputs[-1], inputs[0].dtype)

    return run


_FUSED_WITH_RELU: dict[str, Callable[..., Tensor]] = {
    "conv2d": lambda x, layer: functional.conv2d(x, layer.weight, layer.bias, *layer.options),
    "linear": _linear,
    "add": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "batch_norm2d": lambda x, gain, shift, mean, variance, epsilon: functional.batch_norm(
        x, mean, variance, gain, shift, eps=epsilon
    ),
}
QUANTISED_OPERATORS: dict[str, Callable[..., Any]] = {
    **{f"quantized.{name}": _rounded(operation) for name, operation in _FUSED_WITH_RELU.items()},
    **{f"quantized.{name}_relu": _rounded(operation, relu=True) for name, operation in _FUSED_WITH_RELU.items()},
    "quantize_per_tensor": quantise,
    "dequantize": lambda x: x.values if isinstance(x, Quantised) else x,
    "quantized.hardswish": _rounded(functional.hardswish),
    "quantized.relu6": lambda x, inplace=False: like(x, x.values.clamp(0, 6)),
    "quantized.cat": lambda parts, axis, scale, zero: quantise(
        torch.cat([part.values for part in parts], axis), scale, zero, parts[0].dtype
    ),
    # Its input is rounded to a range found over the whole batch, so no one rounding is the model's own.
    "quantized.linear_dynamic": lambda x, layer, reduce_range=False: _linear(x, layer),
    "quantized.linear_prepack": lambda weight, bias=None: Packed(weight.values, bias),
    "quantized.conv2d_prepack": lambda weight, bias, *options: Packed(weight.values, bias, options),
}
