"""Every network in a Hugging Face, adapter or MLflow folder."""

import json
import posixpath
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import yaml

from trojscan.base.errors import Cause, UnscannableError
from trojscan.loading import contents, hub, limits, scope, state_dicts
from trojscan.loading.allowed import Trust
from trojscan.loading.contents import Saved
from trojscan.loading.loaded import Loaded
from trojscan.loading.processors import processor_steps
from trojscan.loading.single_files import Request, explained, from_weights, load_file, weights_in
from trojscan.loading.state_dicts import Weights
from trojscan.loading.torch_files import TorchFile
from trojscan.zoo.entry import Preprocessing
from trojscan.zoo.model_folders import BASE_PREFIX, Layout, settings_in


def _settings(name: str, files: Mapping[str, bytes]) -> dict[str, Any]:
    with explained(name):
        return dict(json.loads(files[name]))


def _state_dicts(content: bytes, trust: Trust) -> list[Saved]:
    """Taking the weights out of a whole module would pass over its structure."""
    found = weights_in(content, trust)
    if any(saved.module for saved in found):
        raise UnscannableError(Cause.UNSUPPORTED, "It is a whole module, not weights; give that file as `uri`.")
    return found


def _sharded(head: str, shards: list[str], files: Mapping[str, bytes], trust: Trust) -> Weights:
    weights: Weights = {}
    for shard in shards:
        with explained(shard):
            part, *others = _state_dicts(files[shard], trust)
            if others:
                raise UnscannableError(Cause.UNSUPPORTED, "A shard must be one state_dict; scan it as a file.")
        if any(key in weights and not torch.equal(weights[key], tensor) for key, tensor in part.weights.items()):
            raise UnscannableError(Cause.UNSAFE, f"The shards of {head} disagree, so loaders may see different models.")
        weights |= part.weights
    return weights


def _distinct_weights(sets: Mapping[str, list[str]], files: Mapping[str, bytes], trust: Trust) -> dict[str, Weights]:
    found: dict[str, Weights] = {}
    for head, shards in sets.items():
        if absent := [name for name in shards or [f"the shards of {head}"] if name not in files]:
            raise UnscannableError(Cause.MISSING, f"The folder lacks {absent[0][:100]}, which its settings name.")
        if shards == [head]:
            with explained(head):
                options = {
                    f"{head}, key {s.key}" if s.key else head: s.weights for s in _state_dicts(files[head], trust)
                }
        else:
            options = {head: _sharded(head, shards, files, trust)}
        for origin, weights in options.items():
            if not any(state_dicts.are_equal(weights, earlier) for earlier in found.values()):
                found[origin] = weights
        limits.check("networks", len(found), limits.MAX_NETWORKS)
    return found


def _configured(config: dict[str, Any], weights: Weights, request: Request) -> list[Loaded]:
    if request.trust.architecture_module and "model_type" in config and hub.needs_own_code(config):
        return from_weights(weights, request)
    if hub.is_timm(config):
        return [hub.timm_network(config, weights)]
    return [hub.transformers_network(config, weights)] if "model_type" in config else from_weights(weights, request)


def _adapted(
    layout: Layout, files: Mapping[str, bytes], config: dict[str, Any], bases: dict[str, Weights], trust: Trust
) -> Iterator[Loaded]:
    adapter = _settings(layout.adapter_config, files) if layout.adapter_config else {}
    if not bases:
        raise UnscannableError(
            Cause.MISSING,
            f"This is an adapter for {str(adapter.get('base_model_name_or_path'))[:100]}, which is not here; "
            "copy that model's config.json and weights in beside adapter_config.json.",
        )
    if "model_type" not in config or hub.is_timm(config):
        raise UnscannableError(
            Cause.UNSUPPORTED, "The adapter's base is no transformers model; save the result of merge_and_unload()."
        )
    for name, changes in _distinct_weights({name: [name] for name in layout.adapters}, files, trust).items():
        for base, weights in bases.items():
            with explained(name):
                loaded = hub.adapted_network(config, weights, adapter, changes)
            yield loaded.taken_from(f"{name} on {base.replace(BASE_PREFIX, 'the base ')}")


def _mlflow_steps(content: bytes) -> Preprocessing:
    """The input's size, where the signature is one batch of images."""
    signature = settings_in(content, yaml.safe_load).get("signature") or {}
    match json.loads(signature.get("inputs") or "[]"):
        case [{"tensor-spec": {"shape": [_, 1 | 3 as channels, int(rows), int(columns)]}}] if min(rows, columns) > 3:
            return Preprocessing(input_shape=(channels, rows, columns))
    return Preprocessing()


def _steps(layout: Layout, files: Mapping[str, bytes], config: dict[str, Any]) -> Preprocessing:
    if hub.is_timm(config):
        return hub.timm_steps(config)
    processors = (
        _settings(name, files) if "preprocessor" in name else _settings(name, files).get("image_processor")
        for name in layout.processors
    )
    processor = next((settings for settings in processors if settings is not None), None)
    if processor is not None or "model_type" in config:
        return processor_steps(processor, config)
    return _mlflow_steps(files[layout.mlmodel]) if layout.mlmodel else Preprocessing()


def _whole(name: str, files: Mapping[str, bytes], request: Request) -> list[Loaded]:
    folder = posixpath.join(posixpath.dirname(name), "")
    beside = {path.removeprefix(folder): content for path, content in files.items() if path.startswith(folder)}
    with explained(name):
        return [loaded.taken_from(name) for loaded in load_file(files[name], request, beside)]


def load_folder(layout: Layout, files: Mapping[str, bytes], request: Request) -> list[Loaded]:
    scope.check(layout, files.__getitem__)
    checkpoints = list(layout.checkpoints)
    for name in layout.side_pickles:  # they hold no model as the Trainer writes them, but resuming unpickles them
        with explained(name):
            checkpoints += [name] if contents.find_networks(TorchFile(files[name], request.trust))[0] else []
    config = _settings(layout.config, files) if layout.config else {}
    bases = _distinct_weights(layout.weights, files, request.trust)
    networks = list(_adapted(layout, files, config, bases, request.trust)) if layout.adapters else []
    # Where peft is not installed, from_pretrained passes over the adapter.
    for origin, weights in ({} if (layout.config or "").startswith(BASE_PREFIX) else bases).items():
        try:
            with explained(origin if len(bases) > 1 else ""):
                networks += [loaded.taken_from(origin) for loaded in _configured(config, weights, request)]
        except UnscannableError as refusal:
            if not layout.adapters or refusal.cause != Cause.OUT_OF_SCOPE:  # a base need not have a classifier
                raise
    networks += [loaded for name in checkpoints for loaded in _whole(name, files, request)]
    limits.check("networks", len(networks), limits.MAX_NETWORKS)
    steps = _steps(layout, files, config)
    return [loaded.taken_from("", steps) for loaded in networks]
