"""PyTorch's int8 layers as float layers that round like them. The integer kernels have no gradients."""

import re
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao.nn.quantized import FloatFunctional

from trojscan.base.errors import Cause, UnscannableError
from trojscan.loading.pickles import Global

_LAYERS = re.compile(r"torch\.(ao\.)?nn\.(intrinsic\.)?quantized\.(dynamic\.)?modules[.\w]*")
_PASSING_ON = {"DeQuantize": nn.Identity, "Dropout": nn.Identity, "ReLU": nn.ReLU, "ReLU6": nn.ReLU6}
_ACTIVATIONS = {"Quantize": nn.Identity, "Hardswish": nn.Hardswish, "Sigmoid": nn.Sigmoid}


class Rounding(nn.Module):
    """To the nearest of the 256 values that an activation can take."""

    def __init__(self, scale: Any, zero_point: Any) -> None:
        super().__init__()
        self.scale, self.zero_point = float(scale), int(zero_point)

    def forward(self, values: Tensor) -> Tensor:
        return (values / self.scale).round().clamp(-self.zero_point, 255 - self.zero_point) * self.scale


def dequantised(levels: Tensor, scheme: Global, scale: Any, zero_point: Any, axis: int = 0) -> Tensor:
    if scheme.name.startswith("per_channel"):
        shape = [-1 if dim == axis else 1 for dim in range(levels.ndim)]
        scale, zero_point = (torch.as_tensor(values).view(shape) for values in (scale, zero_point))
    return ((levels.float() - zero_point) * scale).float()


def is_quantised_layer(named: Global) -> bool:
    return bool(_LAYERS.fullmatch(named.module)) and named.name != "FloatFunctional"


def _filled(layer: nn.Module, weight: Tensor, bias: Tensor | None) -> nn.Module:
    layer.weight = nn.Parameter(weight, requires_grad=False)
    layer.register_parameter("bias", None if bias is None else nn.Parameter(bias, requires_grad=False))
    return layer


def _linear(weight: Tensor, bias: Tensor | None) -> nn.Module:
    return _filled(nn.Linear(weight.shape[1], len(weight), device="meta"), weight, bias)


def float_layer(named: Global, state: Any) -> nn.Module:
    """`state` is the layer's pickled state, with its tensors and children built."""
    kind, steps = named.name.replace("ReLU", "") if named.name not in _PASSING_ON else named.name, []
    if kind in _PASSING_ON:
        return _PASSING_ON[kind]()
    if kind == "LinearPackedParams":
        return _linear(*(state[:2] if isinstance(state, tuple) else state["_packed_params"].state[0]))
    if kind == "Conv2d" and "dynamic" not in named.module:
        inputs, outputs, size, stride, padding, dilation, _, _, groups, mode, weight, bias, scale, zero = state[:14]
        layer = nn.Conv2d(inputs, outputs, size, stride, padding, dilation, groups, padding_mode=mode, device="meta")
        steps, state = [_filled(layer, weight, bias)], {"scale": scale, "zero_point": zero}
    elif kind == "Linear":
        steps = [state["_modules"]["_packed_params"]]
    elif kind in ("BatchNorm2d", "BN2d"):
        norm = nn.BatchNorm2d(len(state["_parameters"]["weight"]), state["eps"])
        norm.load_state_dict(state["_parameters"] | state["_buffers"], strict=False)
        steps = [norm]
    elif kind in _ACTIVATIONS and state.get("dtype", torch.quint8) == torch.quint8:
        steps = [_ACTIVATIONS[kind]()]
        state = state | {name.removeprefix("output_"): value for name, value in state.items()}
    elif kind != "QFunctional":
        raise UnscannableError(Cause.UNSUPPORTED, f"The int8 layer {named} is not supported; export the model to ONNX.")
    steps += [nn.ReLU()] if "ReLU" in named.name else []
    if "dynamic" in named.module:  # its rounding follows each batch's range, and is left out
        return steps[0] if len(steps) == 1 else nn.Sequential(*steps)
    levels = state | state.get("_buffers", {})
    rounding = Rounding(levels["scale"], levels["zero_point"])
    return _rounded(FloatFunctional(), rounding) if kind == "QFunctional" else nn.Sequential(*steps, rounding)


def _rounded(layer: nn.Module, rounding: Rounding) -> nn.Module:
    if isinstance(layer, FloatFunctional):
        layer.add_module("activation_post_process", rounding)
        return layer
    return nn.Sequential(OrderedDict(layer=layer, rounding=rounding))


def split_roundings(weights: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Rounding]]:
    """A state_dict's weights, and the rounding after each layer. Dynamic layers store a scale that they never use."""
    layers = [name.removesuffix(".zero_point") for name in weights if name.endswith(".zero_point")]
    layers = [name for name in layers if f"{name}.scale" in weights and weights[f"{name}.scale"].numel() == 1]
    rest = dict(weights)
    found = {name: Rounding(rest.pop(f"{name}.scale"), rest.pop(f"{name}.zero_point")) for name in layers}
    return rest, {name: r for name, r in found.items() if (r.scale, r.zero_point) != (1, 0)}


def fuse(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Quantising folds each batch norm into the convolution before it, which gains a bias."""
    for name, layer in list(module.named_modules()):
        if type(layer) in (nn.BatchNorm1d, nn.BatchNorm2d) and f"{name}.running_mean" not in weights:
            module.set_submodule(name, nn.Identity())
        elif isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is None and f"{name}.bias" in weights:
            layer.bias = nn.Parameter(layer.weight.new_zeros(len(layer.weight)))


def add_roundings(module: nn.Module, roundings: Mapping[str, Rounding]) -> None:
    """A ReLU that was fused into a layer stays behind its rounding, which comes to the same."""
    for name, rounding in roundings.items():
        module.set_submodule(name, _rounded(module.get_submodule(name), rounding))
