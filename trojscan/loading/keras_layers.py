"""Keras's layers at inference, in differentiable torch. Each takes its configuration, weights and input."""

from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from trojscan.base.errors import Cause, UnscannableError
from trojscan.loading import onnx_windows as windows
from trojscan.loading.onnx_operators import gemm

Config = Mapping[str, Any]
Weights = list[Tensor]

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **{name: getattr(functional, name) for name in "elu gelu mish relu relu6 selu silu softplus softsign".split()},
    "exponential": torch.exp,
    "hard_sigmoid": functional.hardsigmoid,
    "hard_silu": functional.hardswish,
    "hard_swish": functional.hardswish,
    "leaky_relu": partial(functional.leaky_relu, negative_slope=0.2),
    "linear": lambda x: x,
    "log_softmax": lambda x: x.log_softmax(-1),
    "sigmoid": torch.sigmoid,
    "softmax": lambda x: x.softmax(-1),
    "swish": functional.silu,
    "tanh": torch.tanh,
    "keras_2_hard_sigmoid": lambda x: (0.2 * x + 0.5).clamp(0, 1),
}


def unsupported(what: str) -> UnscannableError:
    return UnscannableError(
        Cause.UNSUPPORTED, f"The Keras model uses {what[:200]}, which is not supported; export it to ONNX."
    )


def _channels_last(config: Config) -> bool:
    return bool(config.get("data_format") != "channels_first")


def _on_images(run: Callable[[Config, Weights, Tensor], Tensor]) -> Callable[[Config, Weights, Tensor], Tensor]:
    def arranged(config: Config, weights: Weights, x: Tensor) -> Tensor:
        return (
            run(config, weights, x.movedim(-1, 1)).movedim(1, -1) if _channels_last(config) else run(config, weights, x)
        )

    return arranged


def _pair(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value, value]


def _placing(config: Config) -> dict[str, Any]:
    return {
        "strides": _pair(config.get("strides") or config.get("pool_size", 1)),
        "dilations": _pair(config.get("dilation_rate", 1)),
        "auto_pad": {"same": windows.TENSORFLOW_SAME, "valid": "VALID"}[config.get("padding", "valid").lower()],
    }


def _conv(config: Config, weights: Weights, x: Tensor) -> Tensor:
    kernel = weights[0].permute(3, 2, 0, 1)
    return windows.conv(x, kernel, *weights[1:], group=config.get("groups", 1), **_placing(config))


def _depthwise(config: Config, weights: Weights, x: Tensor) -> Tensor:
    kernel = weights[0].flatten(2).permute(2, 0, 1)[:, None]
    return windows.conv(x, kernel, *weights[1:], group=x.shape[1], **_placing(config))


def _pool(pool: Callable[..., Tensor]) -> Callable[[Config, Weights, Tensor], Tensor]:
    return _on_images(lambda config, _, x: pool(x, kernel_shape=_pair(config["pool_size"]), **_placing(config)))


def _global_pool(pool: Callable[..., Tensor]) -> Callable[[Config, Weights, Tensor], Tensor]:
    return lambda config, _, x: pool(x, (1, 2) if _channels_last(config) else (2, 3), config.get("keepdims", False))


def _axes(config: Config, x: Tensor) -> list[int]:
    axes = config.get("axis", -1)
    return sorted(axis % x.ndim for axis in (axes if isinstance(axes, list) else [] if axes is None else [axes]))


def _along(values: Any, axes: list[int], x: Tensor) -> Tensor:
    values = torch.as_tensor(values, dtype=torch.float32, device=x.device)
    return values.reshape([size if axis in axes and values.numel() > 1 else 1 for axis, size in enumerate(x.shape)])


def _gain_and_shift(config: Config, weights: Weights) -> tuple[Tensor | None, Tensor | None]:
    rest = iter(weights)
    return next(rest) if config.get("scale", True) else None, next(rest) if config.get("center", True) else None


def _batch_norm(config: Config, weights: Weights, x: Tensor) -> Tensor:
    (axis,), epsilon = _axes(config, x), config.get("epsilon", 1e-3)
    gain, shift = _gain_and_shift(config, weights)
    return functional.batch_norm(x.movedim(axis, 1), weights[-2], weights[-1], gain, shift, eps=epsilon).movedim(
        1, axis
    )


def _layer_norm(config: Config, weights: Weights, x: Tensor) -> Tensor:
    axes = _axes(config, x)
    last = list(range(-len(axes), 0))
    x = x.movedim(axes, last)
    x = functional.layer_norm(x, x.shape[last[0] :], *_gain_and_shift(config, weights), config.get("epsilon", 1e-3))
    return x.movedim(last, axes)


def _group_norm(config: Config, weights: Weights, x: Tensor) -> Tensor:
    (axis,), groups = _axes(config, x), config.get("groups", 32)
    groups = x.shape[axis] if groups == -1 else groups
    x = torch.group_norm(x.movedim(axis, 1), groups, *_gain_and_shift(config, weights), config.get("epsilon", 1e-3))
    return x.movedim(1, axis)


def _normalisation(config: Config, weights: Weights, x: Tensor) -> Tensor:
    stated = weights[:2] or (config["mean"], config["variance"])
    mean, variance = (_along(values, _axes(config, x), x) for values in stated)
    deviation = variance.sqrt().clamp_min(1e-7)
    return x * deviation + mean if config.get("invert") else (x - mean) / deviation


def _relu(config: Config, _: Weights, x: Tensor) -> Tensor:
    slope, top, threshold = config.get("negative_slope", 0), config.get("max_value"), config.get("threshold", 0)
    above = functional.threshold(x, threshold, 0) if threshold else x.relu()
    above = above if top is None else above.clamp_max(top)
    return above - slope * (threshold - x).relu() if slope else above


def _edges(key: str, sign: int) -> Callable[[Config, Weights, Tensor], Tensor]:
    def run(config: Config, _: Weights, x: Tensor) -> Tensor:
        rows, columns = map(_pair, _pair(config[key]))
        return functional.pad(x, [sign * amount for amount in columns + rows])

    return _on_images(run)


def _resized(config: Config, x: Tensor, sizes: list[int], default: str) -> Tensor:
    mode = {"nearest": "nearest-exact", "bilinear": "bilinear"}.get(config.get("interpolation", default))
    if not mode or any(config.get(key) for key in ("crop_to_aspect_ratio", "pad_to_aspect_ratio", "antialias")):
        raise unsupported("resizing that is not plain nearest or bilinear")
    return functional.interpolate(x, sizes, mode=mode)


def _upsampled(config: Config, _: Weights, x: Tensor) -> Tensor:
    return _resized(config, x, [a * b for a, b in zip(x.shape[2:], _pair(config["size"]), strict=True)], "nearest")


def _merge(combine: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Config, Weights, list[Tensor]], Tensor]:
    def run(config: Config, _: Weights, parts: list[Tensor]) -> Tensor:
        """An input with fewer axes gains them after the batch."""
        rank = max(part.ndim for part in parts)
        return reduce(combine, [part[(slice(None), *[None] * (rank - part.ndim))] for part in parts])

    return run


def _arithmetic(combine: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def run(config: Config, _: Weights, *operands: Any) -> Tensor:
        device = next(part.device for part in operands if isinstance(part, Tensor))
        return combine(*(torch.as_tensor(part, dtype=torch.float32, device=device) for part in operands))

    return run


class Kind(NamedTuple):
    run: Callable[..., Tensor]
    trained: Callable[[Config], int] = lambda config: 0  # how many weights are trained
    untrained: Callable[[Config], int] = lambda config: 0


def _kernels(count: int) -> Callable[[Config], int]:
    return lambda config: count + bool(config.get("use_bias", True))


def _affine(config: Config) -> int:
    return bool(config.get("scale", True)) + bool(config.get("center", True))


# They only act in training.
RANDOM_LAYERS = frozenset(
    """ActivityRegularization AlphaDropout Dropout GaussianDropout GaussianNoise RandomBrightness RandomContrast
    RandomFlip RandomRotation RandomTranslation RandomZoom SpatialDropout2D""".split()
)
LAYERS = {
    **dict.fromkeys((*RANDOM_LAYERS, "Activation", "Identity", "InputLayer"), Kind(lambda config, _, x: x)),
    "Dense": Kind(lambda config, weights, x: gemm(x, *weights), _kernels(1)),
    "Conv2D": Kind(_on_images(_conv), _kernels(1)),
    "DepthwiseConv2D": Kind(_on_images(_depthwise), _kernels(1)),
    "SeparableConv2D": Kind(
        _on_images(lambda config, weights, x: _conv({}, weights[1:], _depthwise(config, weights[:1], x))), _kernels(2)
    ),
    "BatchNormalization": Kind(_batch_norm, _affine, lambda config: 2),
    "LayerNormalization": Kind(_layer_norm, _affine),
    "GroupNormalization": Kind(_group_norm, _affine),
    "Normalization": Kind(_normalisation, untrained=lambda config: 3 if config.get("mean") is None else 0),
    "Rescaling": Kind(lambda config, _, x: x * x.new_tensor(config["scale"]) + x.new_tensor(config.get("offset", 0))),
    "ReLU": Kind(_relu),
    "LeakyReLU": Kind(lambda config, _, x: functional.leaky_relu(x, config.get("alpha", config.get("negative_slope")))),
    "PReLU": Kind(lambda config, weights, x: weights[0] * x + (1 - weights[0]) * x.relu(), lambda config: 1),
    "ELU": Kind(lambda config, _, x: functional.elu(x, config.get("alpha", 1.0))),
    "Softmax": Kind(lambda config, _, x: x.softmax(*_axes(config, x))),
    "MaxPooling2D": Kind(_pool(windows.max_pool)),
    "AveragePooling2D": Kind(_pool(windows.average_pool)),
    "GlobalMaxPooling2D": Kind(_global_pool(torch.amax)),
    "GlobalAveragePooling2D": Kind(_global_pool(torch.mean)),
    "Flatten": Kind(lambda config, _, x: (x if _channels_last(config) else x.movedim(1, -1)).flatten(1)),
    "Reshape": Kind(lambda config, _, x: x.reshape(len(x), *config["target_shape"])),
    "Permute": Kind(lambda config, _, x: x.permute(0, *config["dims"])),
    "ZeroPadding2D": Kind(_edges("padding", 1)),
    "Cropping2D": Kind(_edges("cropping", -1)),
    "UpSampling2D": Kind(_on_images(_upsampled)),
    "Resizing": Kind(
        _on_images(lambda config, _, x: _resized(config, x, [config["height"], config["width"]], "bilinear"))
    ),
    "Concatenate": Kind(lambda config, _, parts: torch.cat(parts, config.get("axis", -1))),
    "Add": Kind(_merge(torch.add)),
    "Subtract": Kind(_merge(torch.sub)),
    "Multiply": Kind(_merge(torch.mul)),
    "Maximum": Kind(_merge(torch.maximum)),
    "Minimum": Kind(_merge(torch.minimum)),
    "Average": Kind(lambda config, _, parts: _merge(torch.add)(config, [], parts) / len(parts)),
    # Two of keras.applications: ConvNeXt's and Inception-ResNet's.
    "LayerScale": Kind(lambda config, weights, x: x * weights[0], lambda config: 1),
    "CustomScaleLayer": Kind(lambda config, _, parts: parts[0] + parts[1] * config["scale"]),
}
# Arithmetic on a model's tensors, as in `x / 127.5 - 1`: Keras 3's class, then Keras 2's functions.
OPERATIONS = {
    name: Kind(_arithmetic(combine))
    for combine, names in (
        (torch.add, "Add __operators__.add math.add"),
        (torch.sub, "Subtract math.subtract"),
        (torch.mul, "Multiply math.multiply"),
        (torch.div, "Divide TrueDivide math.divide math.truediv"),
    )
    for name in names.split()
}
