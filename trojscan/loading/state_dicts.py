"""The ways in which a state_dict's keys come to differ from those of its network."""

import re
from collections.abc import Iterator, Mapping
from itertools import takewhile

import torch
from torch import Tensor

from trojscan.loading.reparametrised import folded
from trojscan.zoo.entry import Preprocessing

Weights = dict[str, Tensor]
COPY_WORDS = re.compile(
    r"(?<![a-z])(ema|swa|(?<!exp_)avg|averaged?|averaging|shadow|polyak|teacher|best)(?![a-z])", re.IGNORECASE
)
_PROFILER_KEYS = re.compile(r"(^|\.)(total_ops|total_params|n_averaged)$")
_NORMALISATION = re.compile(r"(?:^|[._])(?<!running_)(mean|std)$")
_OLD_DENSE_LAYER = re.compile(r"(denselayer\d+\.(?:norm|relu|conv))\.([12]\.)")


def unwrapped(weights: Mapping[str, Tensor]) -> Weights:
    """Without the key parts that DataParallel and `torch.compile` add."""
    weights = {name.replace("_orig_mod.", ""): tensor for name, tensor in weights.items()}
    for _ in range(8):
        if all(name.startswith("module.") for name in weights):
            weights = {name.removeprefix("module."): tensor for name, tensor in weights.items()}
    return weights


def _is_normalisation(name: str, tensor: Tensor) -> bool:
    return tensor.numel() in (1, 3) and bool(_NORMALISATION.search(name))


def matrices(weights: Mapping[str, Tensor]) -> list[str]:
    """The keys that make a network, unlike a loss's class weights or a step counter."""
    return [name for name, tensor in weights.items() if tensor.ndim > 1 and not _is_normalisation(name, tensor)]


def are_equal(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    names = {name for name in (*first, *second) if not name.endswith("num_batches_tracked")}
    return all(name in first and name in second and torch.equal(first[name], second[name]) for name in names)


def plain(weights: Weights) -> Weights:
    """As the unedited network would have saved them."""
    kept = {
        _OLD_DENSE_LAYER.sub(r"\1\2", name).replace(".module.", "."): tensor
        for name, tensor in weights.items()
        if not _PROFILER_KEYS.search(name) and not _is_normalisation(name, tensor)
    }
    return folded(kept)


def under_prefixes(weights: Weights) -> Iterator[Weights]:
    """As saved, then below each name that all layers share: a Lightning module keeps its network in an attribute."""
    yield weights
    layers = matrices(weights) + [name for name in weights if name.endswith("running_var")]
    levels = zip(*(name.split(".")[:-1] for name in layers), strict=False)
    shared = [steps[0] for steps in takewhile(lambda steps: len(set(steps)) == 1, levels)]
    for count in range(1, min(len(shared), 8) + 1):
        prefix = ".".join(shared[:count]) + "."
        yield {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}


def variants(weights: Weights) -> Iterator[Weights]:
    yield from under_prefixes(weights)
    yield from under_prefixes(plain(weights))


def normalisation(saved: Weights, used: Weights) -> Preprocessing:
    """The mean and std that a wrapper around the network kept as buffers."""
    if any(_is_normalisation(*item) for item in used.items()):
        return Preprocessing()
    found = [(name[-4:] == "mean", tensor) for name, tensor in saved.items() if _is_normalisation(name, tensor)]
    if sorted(is_mean for is_mean, _ in found) != [False, True]:
        return Preprocessing()
    mean, std = (tuple(dict(found)[is_mean].flatten().tolist()) for is_mean in (True, False))
    return Preprocessing(pixel_range=255.0 if max(mean) > 1 else None, mean=mean, std=std)


def split_copies(weights: Weights) -> dict[str, Weights]:
    """The networks by key prefix, where one state_dict holds a model and its averaged copies."""
    parts: dict[str, Weights] = {}
    for name, tensor in weights.items():
        steps = name.split(".")[:-1]
        depth = max((index + 1 for index, step in enumerate(steps) if COPY_WORDS.search(step)), default=0)
        prefix = "".join(f"{step}." for step in steps[:depth])
        parts.setdefault(prefix, {})[name.removeprefix(prefix)] = tensor
    networks = {prefix: part for prefix, part in sorted(parts.items()) if matrices(part)}
    return networks if len(networks) > 1 else {"": weights}
