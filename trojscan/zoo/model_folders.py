"""Which files of a Hugging Face, adapter or MLflow folder a standard loader could read."""

import json
import posixpath
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import yaml

CONFIG, ADAPTER_CONFIG, MLMODEL = MARKERS = ("config.json", "adapter_config.json", "MLmodel")
BASE_PREFIX = "<base>/"  # marks the files of an adapter's base model, where that lies in another folder
_PROCESSORS = ("processor_config.json", "preprocessor_config.json")
_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
_EXPORTS = ("model.onnx", "onnx/model.onnx")
_VARIANT = r"(\.[\w-]+)?"  # as in from_pretrained(variant="fp16")
_WHOLE = re.compile(rf"model{_VARIANT}\.safetensors|pytorch_model{_VARIANT}\.bin")
_INDEX = re.compile(rf"(model\.safetensors|pytorch_model\.bin)\.index{_VARIANT}\.json")
_SHARD = re.compile(r"(.*model.*)-\d+-of-(\d+\.(?:safetensors|bin))")
_TRAINER_PICKLES = re.compile(r"training_args\.bin|(optimizer|scheduler|scaler)\.pt|rng_state(_\d+)?\.pth")
_MLFLOW_DATA = ("model.pth", "model.pt2", "model.keras", "model.h5")
_MLFLOW_PROCESSOR_FOLDERS = ("components/image_processor", "components/feature_extractor", "processor")

Read = Callable[[str], bytes]


@dataclass
class Layout:
    """Paths relative to the folder. Those in `weights` and `checkpoints` may name files that are not there."""

    mlmodel: str | None = None
    config: str | None = None
    adapter_config: str | None = None
    processors: list[str] = field(default_factory=list)
    weights: dict[str, list[str]] = field(default_factory=dict)  # each file or index, with its shards; likeliest first
    adapters: list[str] = field(default_factory=list)
    checkpoints: list[str] = field(default_factory=list)  # files that hold a whole network
    side_pickles: list[str] = field(default_factory=list)

    def files(self) -> list[str]:
        """The first is always one of the markers."""
        markers = sorted(filter(None, (self.mlmodel, self.config, self.adapter_config)), key=lambda n: n not in MARKERS)
        weights = [name for head, shards in self.weights.items() for name in (head, *shards)]
        return list(
            dict.fromkeys([*markers, *self.processors, *weights, *self.adapters, *self.checkpoints, *self.side_pickles])
        )


def settings_in(content: bytes, parse: Callable[[bytes], Any] = json.loads) -> dict[str, Any]:
    """Empty where the file is damaged; the loader then names the damage."""
    try:
        return mapping(parse(content))
    except (ValueError, RecursionError, yaml.YAMLError):
        return {}


def mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _path(folder: str, name: Any) -> str:
    return posixpath.normpath(posixpath.join(folder, name if isinstance(name, str) else "?"))


def _present(names: Collection[str], folder: str, wanted: tuple[str, ...]) -> list[str]:
    return [path for name in wanted if (path := _path(folder, name)) in names]


def _add_model(layout: Layout, names: Collection[str], read: Read, folder: str) -> None:
    if (config_name := _path(folder, CONFIG)) not in names:
        return
    config = settings_in(read(config_name))
    own = {posixpath.basename(name): name for name in sorted(names) if posixpath.dirname(name) == folder}
    heads = [name for name in own if _WHOLE.fullmatch(name) or _INDEX.fullmatch(name)]
    heads = [name for name in heads if not _SHARD.fullmatch(name)]
    heads.sort(key=lambda name: (not name.startswith(("model.safetensors", "pytorch_model.bin")), name))
    if explicit := config.get("transformers_weights"):
        heads.insert(0, explicit)
    for head in (_path(folder, name) for name in heads):
        shards = [head]
        if head.endswith(".json") and head in names:
            places = mapping(settings_in(read(head)).get("weight_map")).values()
            shards = sorted({_path(folder, place) for place in places})
        layout.weights[head] = shards
    indexed = {shard for shards in layout.weights.values() for shard in shards}
    loose: dict[tuple[str, ...], list[str]] = {}
    for name, path in own.items():
        if path not in indexed and (match := _SHARD.fullmatch(name)):
            loose.setdefault(match.groups(), []).append(path)
    layout.weights |= {shards[0]: shards for shards in loose.values()}
    if layout.weights or "model_type" in config:
        layout.config = config_name
        layout.checkpoints += _present(names, folder, _EXPORTS)
        layout.processors += _present(names, folder, _PROCESSORS)


def _add_adapter(layout: Layout, names: Collection[str], folder: str) -> None:
    if _path(folder, ADAPTER_CONFIG) in names:
        layout.adapter_config, layout.adapters = _path(folder, ADAPTER_CONFIG), _present(names, folder, _ADAPTERS)
        layout.processors += _present(names, folder, _PROCESSORS)


def mlflow_flavours(content: bytes) -> dict[str, dict[str, Any]]:
    flavours = mapping(settings_in(content, yaml.safe_load).get("flavors"))
    return {name: mapping(flavour) for name, flavour in flavours.items()}


def _mlflow(names: Collection[str], read: Read) -> Layout:
    layout, flavours = Layout(mlmodel=MLMODEL), mlflow_flavours(read(MLMODEL))
    for kind in ("pytorch", "onnx", "keras", "tensorflow", "python_function"):
        # Each flavour names its own data, and a server may take any of them.
        if data := flavours.get(kind, {}).get("model_data") or flavours.get(kind, {}).get("data"):
            data = _path("", data)
            found = [data] if data in names else _present(names, data, _MLFLOW_DATA)
            layout.checkpoints += [name for name in found if name not in layout.checkpoints]
    if (flavour := flavours.get("transformers")) is not None:
        for folder in _MLFLOW_PROCESSOR_FOLDERS:
            layout.processors += _present(names, folder, _PROCESSORS)
        _add_adapter(layout, names, _path("", flavour.get("peft_adaptor", "peft")))
        _add_model(layout, names, read, _path("", flavour.get("model_binary") or flavour.get("pipeline", "model")))
    return layout


def find_layout(names: Collection[str], read: Read) -> Layout | None:
    """`names` are the paths of all files below a folder. None if it is no model's folder."""
    if MLMODEL in names:
        return _mlflow(names, read)
    layout = Layout(side_pickles=[name for name in sorted(names) if _TRAINER_PICKLES.fullmatch(name)])
    _add_adapter(layout, names, "")
    _add_model(layout, names, read, "")
    if layout.adapter_config and not layout.config:
        _add_model(layout, names, read, BASE_PREFIX.rstrip("/"))
    return layout if layout.weights or layout.adapters or layout.checkpoints else None


def own_files(names: Collection[str], read: Read) -> list[str]:
    """The files that the folder's own entry reads. Empty if it is no model's folder."""
    layout = find_layout(names, read)
    return [name for name in layout.files() if name in names] if layout else []
