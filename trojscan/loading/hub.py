"""Hugging Face folders: a timm or transformers configuration beside the weights. Their code is never used."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn

from trojscan.base.errors import Cause, UnscannableError
from trojscan.loading import architectures, limits
from trojscan.loading.allowed import import_trusted
from trojscan.loading.contents import Weights
from trojscan.zoo.entry import Preprocessing

# Other arguments and settings can name files, kernels or code to fetch.
_TIMM_ARGUMENTS = (
    "img_size",
    "in_chans",
    "global_pool",
    "patch_size",
    "embed_dim",
    "depth",
    "num_heads",
    "class_token",
)
_FETCHING_WORDS = (
    "auto_map",
    "implementation",
    "quantization",
    "backbone",
    "kernels",
    "custom_pipelines",
    "_weights",
    "path",
)


def _timm(config: dict[str, Any], weights: Weights) -> tuple[nn.Module, Preprocessing]:
    settings, arguments = config.get("pretrained_cfg", config), config.get("model_args", {})
    arguments = {name: value for name, value in arguments.items() if name != "num_classes"}  # the weights tell
    if unknown := set(arguments) - set(_TIMM_ARGUMENTS):
        raise UnscannableError(
            Cause.UNSUPPORTED, f"config.json sets model_args that are not supported: {sorted(unknown)}."
        )
    limits.check("layers", arguments.get("depth", 0), 1000)
    channels, rows, columns = settings["input_size"]
    architecture = f"timm:{config['architecture']}"
    make = partial(architectures.factory(architecture), **arguments)
    shape = (channels, rows, columns)
    resize = round(rows / (settings.get("crop_pct") or 1))
    steps = Preprocessing(resize, rows, shape, mean=tuple(settings["mean"]), std=tuple(settings["std"]))
    return architectures.fill(make, weights, architecture, shape), steps


def _side(size: Any) -> int:
    return int(size.get("shortest_edge") or size["height"]) if isinstance(size, dict) else int(size)


def _processor_steps(processor: dict[str, Any], config: dict[str, Any]) -> Preprocessing:
    resize = crop = None
    side = _side(processor.get("size") or config.get("image_size") or 224)
    if processor.get("do_center_crop") and processor.get("crop_size"):
        resize, crop = side, _side(processor["crop_size"])
    elif processor.get("crop_pct") and side < 384:
        resize, crop = int(side / processor["crop_pct"]), side
    normalises = processor.get("do_normalize", True) and "image_mean" in processor
    return Preprocessing(
        resize,
        crop,
        (config.get("num_channels", 3), crop or side, crop or side),
        channel_order="bgr" if processor.get("do_flip_channel_order") else None,
        pixel_range=None if processor.get("do_rescale", True) else 255.0,
        mean=tuple(processor["image_mean"]) if normalises else None,
        std=tuple(processor["image_std"]) if normalises else None,
    )


def _without_fetching(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_fetching(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not key.startswith("_") and "dtype" not in key and not any(word in key for word in _FETCHING_WORDS)
    }


def _transformers(config: dict[str, Any], weights: Weights) -> nn.Module:
    transformers = import_trusted("transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    kind = config["model_type"]
    if "auto_map" in config or kind not in transformers.CONFIG_MAPPING or kind.startswith("timm"):
        raise UnscannableError(
            Cause.UNSUPPORTED, f"The model type {kind} needs the repository's own code, which is never run."
        )
    settings = transformers.CONFIG_MAPPING[kind].from_dict(_without_fetching(config))
    if type(settings) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        raise UnscannableError(Cause.UNSUPPORTED, f"The model type {kind} is not an image classifier.")
    limits.check("layers", config.get("num_hidden_layers", 0) + sum(config.get("depths", [])), 1000)
    outline = architectures.skeleton(partial(transformers.AutoModelForImageClassification.from_config, settings))
    stored = sum(tensor.numel() for tensor in weights.values())
    limits.check("weights in config.json", sum(p.numel() for p in outline.parameters()), 2 * stored + 10**6)
    kind_of_model: Any = type(outline)
    module, report = kind_of_model.from_pretrained(None, config=settings, state_dict=weights, output_loading_info=True)
    if missing := [key for key in report["missing_keys"] if not key.endswith("num_batches_tracked")]:
        raise UnscannableError(
            Cause.ARCHITECTURE, f"The weights lack {sorted(missing)[0]}, so this is no trained classifier."
        )
    return module


def from_hub_files(files: Mapping[str, bytes], weights: Weights) -> tuple[nn.Module, Preprocessing]:
    config = json.loads(files["config.json"])
    if "architecture" in config:
        return _timm(config, weights)
    processor = json.loads(files.get("preprocessor_config.json", b"{}"))
    return _transformers(config, weights), _processor_steps(processor, config)
