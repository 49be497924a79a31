"""Finds the model among whatever else was saved with it."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from trojscan.base.errors import Cause, UnscannableError
from trojscan.loading import limits
from trojscan.loading.pickles import Record
from trojscan.loading.torch_files import TorchFile, is_layer, is_tensor

_MODEL_KEYS = (
    "state_dict",
    "model_state_dict",
    "model_state",
    "model",
    "net",
    "netC",
    "classifier",
    "network",
    "module",
)
_TRAINING_KEYS = ("optim", "sched", "scaler", "rng", "criterion", "loss", "callbacks")
_SEARCH_DEPTH = 3

Weights = dict[str, Tensor]


def _entries(value: Any) -> dict[Any, Any]:
    if isinstance(value, list | tuple):
        return dict(enumerate(value[:16]))
    return value.entries if isinstance(value, Record) else value if isinstance(value, dict) else {}


def _is_weights(value: Any) -> bool:
    entries = _entries(value)
    tensors = [name for name, item in entries.items() if isinstance(name, str) and is_tensor(item)]
    return 2 * len(tensors) > len(entries) and any("weight" in name for name in tensors)


def _models(value: Any, path: str, depth: int, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if id(value) in seen:
        return
    seen.add(id(value))
    if is_layer(value) or _is_weights(value):
        yield path, value
    elif depth < _SEARCH_DEPTH:
        for key, item in _entries(value).items():
            if isinstance(key, str | int) and not any(word in str(key).lower() for word in _TRAINING_KEYS):
                yield from _models(item, f"{path}.{key}" if path else str(key), depth + 1, seen)


def find_model(file: TorchFile) -> Any:
    """The description of the file's module or state_dict."""
    found = dict(_models(file.root, "", 0, set()))
    named = [found[key] for key in _MODEL_KEYS if key in found]
    if not found:
        raise UnscannableError(Cause.CORRUPT, "The file holds neither a module nor a state_dict.")
    if len(found) > 1 and len(named) != 1:
        raise UnscannableError(
            Cause.ARCHITECTURE,
            f"The file holds several networks ({', '.join(found)[:200]}); save the classifier alone.",
        )
    return named[0] if named else next(iter(found.values()))


def _layer_weights(layer: Record, prefix: str, found: dict[str, Any], depth: int, visits: list[int]) -> None:
    visits[0] += 1
    limits.check("layers", visits[0], limits.MAX_MODULES)
    limits.check("nesting", depth, limits.MAX_NESTING)
    transient = layer.state.get("_non_persistent_buffers_set", ())
    for name, value in (layer.state.get("_parameters", {}) | layer.state.get("_buffers", {})).items():
        if name not in transient:
            found[prefix + name] = value
    for name, child in layer.state["_modules"].items():
        if is_layer(child):
            _layer_weights(child, prefix + name + ".", found, depth + 1, visits)


def weights_of(file: TorchFile, model: Any) -> Weights:
    """The state_dict, also of a module whose classes are unknown."""
    found: dict[str, Any] = {}
    if is_layer(model):
        _layer_weights(model, "", found, 0, [0])
    return unwrapped(
        {name: file.build(value) for name, value in (found or _entries(model)).items() if is_tensor(value)}
    )


def unwrapped(weights: Weights) -> Weights:
    """Without the key parts that DataParallel and `torch.compile` add."""
    weights = {name.replace("_orig_mod.", ""): tensor for name, tensor in weights.items()}
    while weights and all(name.startswith("module.") for name in weights):
        weights = {name.removeprefix("module."): tensor for name, tensor in weights.items()}
    return weights


def backdoorbench_settings(file: TorchFile) -> tuple[str | None, tuple[int, int, int] | None]:
    """The architecture's name and the input shape, where a BackdoorBench result states them."""
    entries = _entries(file.root)
    name, size = entries.get("model_name"), entries.get("img_size")
    if isinstance(name, str) and isinstance(size, list | tuple) and [type(side) for side in size] == [int] * 3:
        return name, (size[2], size[0], size[1])
    return None, None
