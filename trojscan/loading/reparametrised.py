"""Pruned, weight-normalised and spectrally normalised weights, as the plain weights that they stand for."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

Weights = dict[str, Tensor]
_PARAMETRISATION = re.compile(r"(.*?)parametrizations\.(\w+)\.(original[01]?|0\._[uv])")
_OLDER_SUFFIXES = {"original0": "_g", "original1": "_v", "original": "_orig", "0._u": "_u", "0._v": "_v"}


def fold_pruning(weights: Weights, name: str) -> None:
    weights[name] = weights.pop(f"{name}_orig") * weights.pop(f"{name}_mask")


def fold_weight_norm(weights: Weights, name: str, dim: int | None = None) -> None:
    length, direction = weights.pop(f"{name}_g"), weights.pop(f"{name}_v")
    if dim is None:
        dim = max(range(length.ndim), key=length.size, default=-1)
    weights[name] = torch._weight_norm(direction, length, dim)


def fold_spectral_norm(weights: Weights, name: str, dim: int | None = None) -> None:
    weight, left, right = (weights.pop(f"{name}_{part}") for part in ("orig", "u", "v"))
    if dim is None:
        dim = int(len(left) != len(weight))
    weights[name] = weight / (left @ weight.movedim(dim, 0).flatten(1) @ right)


def folded(saved: Mapping[str, Tensor]) -> Weights:
    """A state_dict in which each such group of tensors is one. A group beside its own plain weight is left."""
    weights = {
        f"{match[1]}{match[2]}{_OLDER_SUFFIXES[match[3]]}" if (match := _PARAMETRISATION.fullmatch(name)) else name: t
        for name, t in saved.items()
    }
    for fold, suffixes in (
        (fold_pruning, ("_mask", "_orig")),
        (fold_spectral_norm, ("_u", "_v", "_orig")),
        (fold_weight_norm, ("_g", "_v")),
    ):
        for name in [key.removesuffix(suffixes[0]) for key in weights if key.endswith(suffixes[0])]:
            if name not in weights and all(name + suffix in weights for suffix in suffixes):
                fold(weights, name)
    return weights
