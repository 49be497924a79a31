"""The configuration and the weights in a Keras file. HDF5 can point into other files; nothing here follows it."""

import io
import json
import math
import re
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trojscan.base.errors import Cause, UnscannableError
from trojscan.loading import limits
from trojscan.loading.allowed import import_trusted
from trojscan.loading.keras_graph import Layer
from trojscan.loading.keras_layers import unsupported
from trojscan.loading.torch_files import open_archive, read_member

MAX_CONFIG_BYTES = 32 << 20
# Deflate, shuffle, checksums and LZF. For any other, HDF5 would look for a plug-in to load.
_BUILT_IN_FILTERS = (1, 2, 3, 32000)


class KerasFile:
    def __init__(self, content: bytes) -> None:
        self._h5py = import_trusted("h5py")
        self._room, self._tensor_bytes = limits.unpacked_room(len(content)), 0
        self._zipped = content.startswith(b"PK")
        if self._zipped:
            archive = open_archive(content)
            text, content = read_member(archive, "config.json"), read_member(archive, "model.weights.h5")
            release = json.loads(read_member(archive, "metadata.json")).get("keras_version", "")
        self._root = self._h5py.File(io.BytesIO(content), "r")
        if not self._zipped:
            if "model_config" not in self._root.attrs:
                raise UnscannableError(
                    Cause.ARCHITECTURE,
                    "The HDF5 file holds no Keras network, at most its weights; save the whole with `model.save`.",
                )
            text, release = self._root.attrs["model_config"], self._root.attrs.get("keras_version", "")
        self.release: str = release.decode() if isinstance(release, bytes) else str(release)
        limits.check("bytes of configuration", len(text), MAX_CONFIG_BYTES)
        try:
            self.config = json.loads(text, object_hook=_untagged)
        except RecursionError:
            raise UnscannableError(Cause.TOO_LARGE, "The configuration is past the limit on nesting.") from None

    def weights(self, model: Layer) -> dict[Layer, list[Tensor]]:
        """Keras matches weights to layers by their order, whatever their names say, and so does this."""
        with self._root:
            return self._by_class(model, self._root) if self._zipped else self._by_order(model)

    def _by_class(self, model: Layer, group: Any) -> dict[Layer, list[Tensor]]:
        found: dict[Layer, list[Tensor]] = {}
        seen: Counter[str] = Counter()
        for layer in model.layers:
            name = re.sub("([a-z])([A-Z])", r"\1_\2", re.sub("(.)([A-Z][a-z]+)", r"\1_\2", layer.kind)).lower()
            path = f"layers/{name}_{seen[name]}" if seen[name] else f"layers/{name}"
            seen[name] += layer.is_layer
            if layer.layers and layer.weighted_layers():
                found |= self._by_class(layer, self._open(group, path))
            elif layer.weight_count:
                stored = self._open(group, f"{path}/vars")
                if len(stored) != layer.weight_count:
                    raise unsupported(f"the layer {layer.name} with {len(stored)} weights")
                found[layer] = [self._tensor(stored, str(index)) for index in range(layer.weight_count)]
        return found

    def _by_order(self, model: Layer) -> dict[Layer, list[Tensor]]:
        root = self._open(self._root, "model_weights")
        groups = [self._open(root, name) for name in _listed(root, "layer_names")]
        groups = [group for group in groups if _listed(group, "weight_names")]
        layers = [layer for layer in model.layers if layer.weighted_layers()]
        found: dict[Layer, list[Tensor]] = {}
        for layer, group in zip(layers, groups, strict=True):
            for owner, name in zip(_owners(layer), _listed(group, "weight_names"), strict=True):
                if layer.layers and "/" in name and owner.name not in name:
                    raise UnscannableError(
                        Cause.UNSUPPORTED,
                        f"Releases of Keras differ on which layer of {layer.name[:100]} takes {name[:100]}; "
                        "save the model as .keras.",
                    )
                found.setdefault(owner, []).append(self._tensor(group, name))
        return found

    def _open(self, group: Any, path: str) -> Any:
        for name in path.split("/"):
            link = group.get(name, getlink=True)
            if link is None:
                raise ValueError(f"the weights lack {path}")
            if not isinstance(link, self._h5py.HardLink):
                raise _points_elsewhere(path)
            group = group[name]
        return group

    def _tensor(self, group: Any, path: str) -> Tensor:
        dataset = self._open(group, path)
        if dataset.is_virtual or dataset.external:
            raise _points_elsewhere(path)
        settings = dataset.id.get_create_plist()
        filters = [settings.get_filter(index)[0] for index in range(settings.get_nfilters())]
        if dataset.dtype.kind not in "fiu" or not set(filters) <= set(_BUILT_IN_FILTERS):
            raise unsupported(f"weights of an unusual type or compression ({path})")
        self._tensor_bytes += 4 * max(math.prod(dataset.shape), math.prod(dataset.chunks or ()))
        limits.check("bytes of tensors", self._tensor_bytes, self._room)
        return torch.from_numpy(np.array(dataset[()], np.float32))


def _untagged(value: dict[str, Any]) -> Any:
    """JSON has no tuples or arrays, so Keras tags them."""
    match value:
        case {"class_name": "__tuple__", "items": items} | {"class_name": "__tuple__", "config": {"value": items}}:
            return items
        case {"class_name": "__numpy__" | "__tensor__", "config": {"value": items}}:
            return items
    return value


def _owners(layer: Layer) -> list[Layer]:
    """The layer of each weight, in the order of an .h5 file: in a nested model, all that are trained come first."""
    leaves = layer.weighted_layers()
    trains = layer.config.get("trainable", True)
    trained = {leaf: leaf.trained_count if trains and leaf.config.get("trainable", True) else 0 for leaf in leaves}
    first = [leaf for leaf in leaves for _ in range(trained[leaf])]
    return first + [leaf for leaf in leaves for _ in range(leaf.weight_count - trained[leaf])]


def _listed(group: Any, name: str) -> list[str]:
    """A long list is split over numbered attributes."""
    parts = [name] if name in group.attrs else [f"{name}{index}" for index in range(len(group.attrs))]
    items = [item for part in parts if part in group.attrs for item in group.attrs[part]]
    limits.check("layers", len(items), limits.MAX_MODULES)
    return [item.decode() if isinstance(item, bytes) else item for item in items]


def _points_elsewhere(path: str) -> UnscannableError:
    return UnscannableError(
        Cause.UNSAFE, f"The weights {path[:100]} are a link that could lead into another file; that was not read."
    )
