"""Finds every network among whatever else was saved with it."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from trojscan.base.errors import Cause, UnscannableError
from trojscan.loading import allowed, limits, state_dicts
from trojscan.loading.pickles import Record
from trojscan.loading.state_dicts import COPY_WORDS, Weights, matrices
from trojscan.loading.torch_files import TorchFile, is_layer, is_tensor
from trojscan.zoo.entry import Shape

_MODEL_KEYS = "state_dict model_state_dict model_state model net netC classifier network module".split()
_TRAINING_STATE = re.compile(r"optim|sched|scaler|criterion|loss|callback", re.IGNORECASE)
# These have a tensor for each of the model's, and yet are no network.
_PER_PARAMETER = re.compile(r"(?<![a-z])(exp_avg|momentum|grad(ient)?s?|fisher|masks?)(?![a-z])", re.IGNORECASE)
_OTHER_JOBS = re.compile(r"(^|\.|_)(net_?)?[GDM]($|\.|_)|(?i:generator|discriminator|decoder|projector)")
_COLLECTIONS = ("torch.nn.modules.container.ModuleDict", "torch.nn.modules.container.ModuleList")
_OVERRIDES = ("forward", "_call_impl", "_forward_hooks", "_forward_pre_hooks")
_PACKED = "_packed_params._packed_params"
_MOST_CANDIDATES = 10_000


@dataclass(frozen=True)
class Saved:
    key: str  # where in the file; empty for the file's own object
    weights: Weights
    module: Record | None = None  # the description, if a whole module was saved


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, Record):
        state = value.state if isinstance(value.state, dict) else {"state": value.state}
        return state["_modules"] if value.is_layer else value.entries | state | dict(enumerate(value.items))
    return dict(enumerate(value)) if isinstance(value, list | tuple) else value


def _tensors(entries: dict[Any, Any]) -> dict[str, Record]:
    found: dict[str, Any] = {}
    for name, item in entries.items():
        if isinstance(name, str) and name.endswith(_PACKED) and isinstance(item, tuple):  # an int8 linear layer
            found |= {name.removesuffix(_PACKED) + part: t for part, t in zip(("weight", "bias"), item, strict=False)}
        elif isinstance(name, str):
            found[name] = item
    return {name: item for name, item in found.items() if is_tensor(item)}


def _is_state_dict(value: Any) -> bool:
    entries = value.entries if isinstance(value, Record) else value if isinstance(value, dict) else {}
    tensors = _tensors(entries)
    return 2 * len(tensors) > len(entries) and any("weight" in name or "." in name for name in tensors)


def _candidates(root: Any) -> Iterator[tuple[str, Any]]:
    """Modules, state_dicts and lists of tensors at any depth, the shallowest first."""
    waiting, seen = deque([("", root, 0)]), set()
    while waiting:
        key, value, depth = waiting.popleft()
        if not isinstance(value, dict | list | tuple | Record) or is_tensor(value) or id(value) in seen:
            continue
        seen.add(id(value))
        limits.check("nesting of containers", depth, limits.MAX_NESTING)
        if isinstance(value, Record) and is_layer(value) and str(value.maker) not in _COLLECTIONS:
            yield key, value
            continue
        if _is_state_dict(value) or (isinstance(value, list | tuple) and value and all(map(is_tensor, value))):
            yield key, value
        for name, item in _parts(value).items():
            if isinstance(item, dict | list | tuple | Record):
                step = str(name)[:60] if isinstance(name, str) or (isinstance(name, int) and name < 1e9) else "?"
                waiting.append((f"{key}.{step}"[-200:] if key else step, item, depth + 1))


def _layer_tensors(root: Record) -> dict[str, Record]:
    found: dict[str, Any] = {}
    waiting, visits = [("", root, 0)], 0
    while waiting:
        prefix, layer, depth = waiting.pop()
        visits += 1
        limits.check("layers", visits, limits.MAX_MODULES)
        limits.check("nesting of layers", depth, limits.MAX_NESTING)
        if not layer.is_layer:  # an int8 layer, whose state is a tuple
            found[f"{prefix}weight"] = next(filter(is_tensor, layer.state), None)
            continue
        if isinstance(packed := layer.state.get("_packed_params"), Record):
            found[f"{prefix}_packed_params"] = packed.state[0]
        transient = layer.state.get("_non_persistent_buffers_set", ())
        for name, value in (layer.state.get("_parameters", {}) | layer.state.get("_buffers", {})).items():
            if name not in transient:
                found[prefix + name] = value
        children = reversed(layer.state["_modules"].items())
        waiting += [(f"{prefix}{name}.", child, depth + 1) for name, child in children if is_layer(child)]
    return _tensors(found)


def _saved(file: TorchFile, key: str, value: Any) -> Saved:
    if isinstance(value, list | tuple):
        return Saved(key, {f"#{index}": file.tensor(item) for index, item in enumerate(value)})
    records = _layer_tensors(value) if is_layer(value) else _tensors(_parts(value))
    weights = state_dicts.unwrapped({name: file.tensor(record) for name, record in records.items()})
    return Saved(key, weights, value if is_layer(value) else None)


def _is_list(saved: Saved) -> bool:
    return "#0" in saved.weights


def _rank(saved: Saved) -> tuple[bool, bool, bool, int]:
    last = saved.key.rpartition(".")[2]
    named = _MODEL_KEYS.index(last) if last in _MODEL_KEYS else len(_MODEL_KEYS)
    side = any(words.search(saved.key) for words in (_TRAINING_STATE, _PER_PARAMETER, _OTHER_JOBS))
    return not matrices(saved.weights), side, bool(COPY_WORDS.search(saved.key)), named


def _innermost(weights: Weights) -> Weights:
    return list(state_dicts.under_prefixes(weights))[-1]


def _completed(copy: Saved, main: Saved) -> Saved:
    """Averaging helpers keep the parameters alone, by name or as a list, and leave the buffers to the model."""
    if _is_list(copy):
        names = [n for n, t in main.weights.items() if t.is_floating_point() and ".running_" not in f".{n}"]
        if [main.weights[name].shape for name in names] != [tensor.shape for tensor in copy.weights.values()]:
            raise UnscannableError(
                Cause.ARCHITECTURE,
                f"The tensors under the key {copy.key} look like an averaged copy, but do not match the model's "
                "parameters; save the network that you deploy alone.",
            )
        return Saved(copy.key, main.weights | dict(zip(names, copy.weights.values(), strict=True)))
    for whole in state_dicts.under_prefixes(main.weights):
        for part in state_dicts.under_prefixes(copy.weights):
            if not copy.module and part.keys() <= whole.keys():
                return Saved(copy.key, whole | part)
    return copy


def _are_alike(file: TorchFile, first: Any, second: Any, seen: set[tuple[int, int]]) -> bool:
    """Whether two descriptions make one module, structure and all."""
    if first is second or (id(first), id(second)) in seen:
        return True
    if is_tensor(first) and is_tensor(second):
        return torch.equal(file.tensor(first), file.tensor(second))
    if type(first) is not type(second) or not isinstance(first, dict | list | tuple | Record):
        return type(first) is type(second) and first == second
    seen.add((id(first), id(second)))
    limits.check("comparisons", len(seen), limits.MAX_PICKLE_OPERATIONS)
    ones, others = _fields(first), _fields(second)
    return len(ones) == len(others) and all(_are_alike(file, a, b, seen) for a, b in zip(ones, others, strict=True))


def _fields(value: Any) -> list[Any]:
    if isinstance(value, Record):
        return [value.maker, value.args, value.state, value.entries, value.items]
    if isinstance(value, dict):
        return [part for name, item in value.items() if name != "training" or is_layer(item) for part in (name, item)]
    return list(value)


def _unwrapped(module: Record | None) -> Any:
    """Without a wrapper that changes nothing."""
    if module and allowed.is_wrapper(module.maker) and not any(map(module.state.get, _OVERRIDES)):
        return module.state["_modules"].get("module")
    return module


def _repeats(file: TorchFile, later: Saved, earlier: Saved) -> bool:
    if later.module:
        return _are_alike(file, _unwrapped(later.module), _unwrapped(earlier.module), set())
    return state_dicts.are_equal(_innermost(later.weights), _innermost(earlier.weights))


def find_networks(file: TorchFile) -> tuple[list[Saved], list[str]]:
    """The distinct networks, the main one first, and the keys of weights that serve training alone."""
    found = []
    for key, value in _candidates(file.root):
        found.append(_saved(file, key, value))
        limits.check("sets of tensors", len(found), _MOST_CANDIDATES)
    if not (main := min((saved for saved in found if not _is_list(saved)), key=_rank, default=None)):
        return [], []
    networks, left_out = [main], []
    shapes = sorted(main.weights[name].shape for name in matrices(main.weights))
    for other in found:
        if other is main or not (names := matrices(other.weights)):
            continue
        alike = shapes == sorted(other.weights[name].shape for name in names)
        if COPY_WORDS.search(other.key) and (alike or not _OTHER_JOBS.search(other.key)):
            other = _completed(other, main)
        elif _is_list(other):
            continue
        elif _rank(other)[1] and not (alike and (other.module or not _PER_PARAMETER.search(other.key))):
            left_out.append(other.key)
            continue
        if not any(_repeats(file, other, earlier) for earlier in networks):
            networks.append(other)
            limits.check("networks", len(networks), limits.MAX_NETWORKS)
    return networks, left_out


def backdoorbench_settings(file: TorchFile) -> tuple[str | None, Shape | None]:
    """The architecture's name and the input shape, where a BackdoorBench result states them."""
    entries = file.root if isinstance(file.root, dict) else {}
    name, size = entries.get("model_name"), entries.get("img_size")
    if isinstance(name, str) and isinstance(size, list | tuple) and [type(side) for side in size] == [int] * 3:
        return name, (size[2], size[0], size[1])
    return None, None
