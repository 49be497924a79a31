"""Folders that are one model: Hugging Face's and MLflow's."""

import json
import posixpath
from collections.abc import Callable, Collection
from typing import Any

MARKERS = ("config.json", "adapter_config.json", "MLmodel")  # a model folder has one of these at its top
_HUB_SETTINGS = ("config.json", "preprocessor_config.json", "adapter_config.json")
_HUB_WEIGHTS = ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin")
_HUB_INDICES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
_MLFLOW_WEIGHTS = ("data/model.pth", "data/model.pt2", "model.onnx", "data/model.keras", "data/model.h5")


def _mapping(content: bytes) -> dict[str, Any]:
    """A damaged file names nothing here. The loader reports it."""
    try:
        found = json.loads(content)
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def _shards(index: bytes) -> list[str]:
    places = _mapping(index).get("weight_map")
    return sorted({posixpath.normpath(str(file)) for file in places.values()}) if isinstance(places, dict) else []


def _hub_weights(names: Collection[str], read: Callable[[str], bytes]) -> list[str]:
    weights = [name for name in (*_HUB_WEIGHTS, *_HUB_INDICES) if name in names]
    # Only where another file could be meant, since a request for each folder would slow an unchanged audit.
    others = (name for name in names if name.endswith((".safetensors", ".index.json")) and name not in weights)
    if "config.json" in names and any(others):
        chosen = posixpath.normpath(str(_mapping(read("config.json")).get("transformers_weights")))
        weights = [chosen, *weights] if chosen in names else weights
    shards = [shard for index in weights if index.endswith(".index.json") for shard in _shards(read(index))]
    return weights + [shard for shard in shards if shard in names]


def own_files(names: Collection[str], read: Callable[[str], bytes]) -> list[str]:
    """The files that the folder's own entry reads, or none if it is no model folder.

    `names` are the paths of all the files below the folder, and `read` fetches one of them. Every network in the
    result must be scanned, since these files get no row of their own.
    """
    if "MLmodel" in names:
        weights, settings = [name for name in _MLFLOW_WEIGHTS if name in names][:1], ["MLmodel"]
    else:
        settings = [name for name in _HUB_SETTINGS if name in names]
        weights = _hub_weights(names, read) if set(settings) & set(MARKERS) else []
    return list(dict.fromkeys(weights + settings)) if weights else []
