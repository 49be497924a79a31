"""The everyday edits to a library's network: another head, a small or grey stem, no pooling after the stem."""

import math
import re
from collections import OrderedDict
from dataclasses import dataclass
from itertools import product

from torch import nn

from trojscan.loading.state_dicts import Weights

_HEADS = ("fc", "classifier", "head", "heads", "head_dist", "last_linear", "classif")


def is_auxiliary(key: str) -> bool:
    return key.lower().startswith("aux")


def is_head(key: str) -> bool:
    return key.partition(".")[0] in _HEADS or is_auxiliary(key)


def _below(weights: Weights, name: str) -> Weights:
    return {key.removeprefix(f"{name}."): tensor for key, tensor in weights.items() if key.startswith(f"{name}.")}


def _children(keys: Weights) -> list[str]:
    return list(dict.fromkeys(key.partition(".")[0] for key in keys if "." in key))


def _resize(layer: nn.Linear | nn.Conv2d, own: Weights) -> None:
    weight = own["weight"]
    layer.weight = nn.Parameter(layer.weight.new_zeros(weight.shape))
    layer.register_parameter("bias", nn.Parameter(layer.weight.new_zeros(len(weight))) if "bias" in own else None)
    if isinstance(layer, nn.Linear):
        layer.out_features, layer.in_features = weight.shape
    else:
        layer.out_channels, layer.in_channels = len(weight), weight.shape[1] * layer.groups


def _new_layer(own: Weights) -> nn.Module | None:
    weight = own.get("weight")
    if weight is None or _children(own) or weight.ndim > 2:
        return None
    if weight.ndim == 2:
        return nn.Linear(weight.shape[1], len(weight), "bias" in own)
    return nn.BatchNorm1d(len(weight)) if "running_mean" in own else nn.LayerNorm(len(weight))


def _new_head(own: Weights) -> nn.Module | None:
    """Layers without weights leave only a gap in the numbering. One between two linear layers is taken for a ReLU."""
    if "weight" in own:
        return _new_layer(own)
    names = _children(own)
    if all(re.search(r"\d+$", name) for name in names):  # safetensors files sort their keys as text
        names.sort(key=lambda name: int(re.findall(r"\d+", name)[-1]))
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    linear_so_far, previous = False, ""
    for name in names:
        if not (layer := _new_layer(_below(own, name))):
            return None
        adjacent = name.isdigit() and previous.isdigit() and int(name) == int(previous) + 1
        if linear_so_far and not adjacent and (name.isdigit() or isinstance(layer, nn.Linear)):
            layers[f"relu_before_{name}"], linear_so_far = nn.ReLU(), False
        layers[name], previous = layer, name
        linear_so_far = linear_so_far or isinstance(layer, nn.Linear)
    return nn.Sequential(layers) if layers else None


def _fit_head(parent: nn.Module, name: str, own: Weights) -> list[str]:
    """Keeps as much of the library's own head as the keys allow, since that knows its activations."""
    part = parent.get_submodule(name)
    if isinstance(part, nn.Linear | nn.Conv2d) and "weight" in own and own["weight"].ndim == part.weight.ndim:
        _resize(part, own)
        return []
    expected = part.state_dict()
    if set(_children(own)) == set(_children(expected)) and ("weight" in own) == ("weight" in expected):
        return [edit for child in _children(own) for edit in _fit_head(part, child, _below(own, child))]
    if not isinstance(part, nn.Linear | nn.Sequential) or not (head := _new_head(own)):
        return []
    parent.add_module(name, head)
    guessed = any(isinstance(layer, nn.ReLU) for layer in head.children())
    return ["a replaced head (ReLU assumed between its layers)" if guessed else "a replaced head"]


def _first_linear(module: nn.Module) -> nn.Linear | None:
    return next((m for name, m in module.named_modules() if is_head(name) and isinstance(m, nn.Linear)), None)


def fit_heads(module: nn.Module, weights: Weights) -> list[str]:
    """Edits the module in place, and says what it did."""
    before = getattr(_first_linear(module), "in_features", 0)
    heads = [name for name, _ in module.named_children() if is_head(name) and _below(weights, name)]
    done = [edit for name in heads for edit in _fit_head(module, name, _below(weights, name))]
    after, pool = getattr(_first_linear(module), "in_features", 0), getattr(module, "avgpool", None)
    if before != after and isinstance(pool, nn.AdaptiveAvgPool2d) and isinstance(pool.output_size, tuple):
        side = max(1, round(math.sqrt(after / before) * (pool.output_size[0] or 1)))  # VGG and AlexNet on small images
        pool.output_size = (side, side)
        done.append(f"pooling to {side}x{side}")
    return done


def _stem(module: nn.Module) -> tuple[str, nn.Conv2d] | None:
    return next(((name, layer) for name, layer in module.named_modules() if isinstance(layer, nn.Conv2d)), None)


def _cuts_patches(stem: nn.Conv2d) -> bool:
    return stem.stride == stem.kernel_size


def fit_stem(module: nn.Module, weights: Weights) -> list[str]:
    if not (found := _stem(module)):
        return []
    stem, own = found[1], _below(weights, found[0])
    if stem.groups != 1 or "weight" not in own or own["weight"].ndim != 4 or len(own["weight"]) != stem.out_channels:
        return []
    _, channels, rows, columns = own["weight"].shape
    resized = (rows, columns) != stem.kernel_size
    if resized and _cuts_patches(stem):
        return []
    done = [] if channels == stem.in_channels else ["a grey stem" if channels == 1 else f"{channels} input channels"]
    _resize(stem, own)
    if resized:
        stem.kernel_size, stem.padding = (rows, columns), (rows // 2, columns // 2)
        done.append(f"a {rows}x{columns} stem")
    return done


def _stem_pool(module: nn.Module) -> str | None:
    layers = [(name, layer) for name, layer in module.named_modules() if isinstance(layer, nn.Conv2d | nn.MaxPool2d)]
    return layers[1][0] if len(layers) > 1 and isinstance(layers[1][1], nn.MaxPool2d) else None


@dataclass(frozen=True)
class Variation:
    """Edits that leave no trace in the keys and shapes of the weights."""

    unit_stride: bool = False
    no_pool: bool = False
    transform_input: bool = False

    def apply(self, module: nn.Module) -> list[str]:
        done = []
        if self.unit_stride and (found := _stem(module)):
            found[1].stride = (1, 1)
            done.append("stem stride 1")
        if self.no_pool and (name := _stem_pool(module)):
            module.set_submodule(name, nn.Identity())
            done.append("no max-pool")
        if self.transform_input:
            vars(module)["transform_input"] = True
            done.append("transform_input")
        return done


def variations(module: nn.Module, small_stem: bool) -> list[Variation]:
    """The likeliest first. Whoever shrinks the stem's kernel does so for small images, and keeps their resolution."""
    stem = found[1] if (found := _stem(module)) else None
    either = (True, False) if small_stem else (False, True)
    strides = either if stem and stem.stride != (1, 1) and not _cuts_patches(stem) else (False,)
    pools = either if _stem_pool(module) else (False,)
    transforms = (False, True) if getattr(module, "transform_input", None) is False else (False,)
    return [Variation(*choice) for choice in product(strides, pools, transforms)]
