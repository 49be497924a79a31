"""timm and transformers networks from their Hugging Face configurations. A repository's own code is never used."""

import math
from functools import partial
from typing import Any

from torch import nn

from trojscan.base.errors import Cause, UnscannableError
from trojscan.loading import architectures, fitting, limits
from trojscan.loading.allowed import import_trusted
from trojscan.loading.loaded import Loaded
from trojscan.loading.state_dicts import Weights
from trojscan.zoo.entry import Preprocessing

_FETCHING_WORDS = ("auto_map", "implementation", "backbone", "kernels", "custom_pipelines", "_weights", "path")
_MOST_LAYERS = 1000
_MOST_RANK = 4096


def is_timm(config: dict[str, Any]) -> bool:
    return "architecture" in config and ("pretrained_cfg" in config or "input_size" in config)


def timm_steps(config: dict[str, Any]) -> Preprocessing:
    settings, arguments = config.get("pretrained_cfg", config), config.get("model_args") or {}
    channels, rows, columns = settings.get("input_size") or (3, 224, 224)
    if settings.get("fixed_input_size") and (size := arguments.get("img_size")):
        rows, columns = size if isinstance(size, list) else (size, size)
    scaled = [math.floor(side / (settings.get("crop_pct") or 0.875)) for side in (rows, columns)]
    stretches = settings.get("crop_mode") == "squash" or rows != columns
    return Preprocessing(
        resize=(scaled[0], scaled[1]) if stretches else scaled[0],
        crop=rows if rows == columns else (rows, columns),
        resample=settings.get("interpolation") or "bicubic",
        input_shape=(arguments.get("in_chans") or channels, rows, columns),
        mean=tuple(settings.get("mean") or (0.485, 0.456, 0.406)),
        std=tuple(settings.get("std") or (0.229, 0.224, 0.225)),
    )


def timm_network(config: dict[str, Any], weights: Weights) -> Loaded:
    settings = config.get("pretrained_cfg", config)
    arguments = {name: value for name, value in (config.get("model_args") or {}).items() if name != "num_classes"}
    sizes = {name: settings[name] for name in ("input_size", "fixed_input_size") if name in settings}
    found = architectures.from_library("timm", config["architecture"], arguments, pretrained_cfg_overlay=sizes)
    return fitting.match(found, weights, timm_steps(config).input_shape).build()


def without_fetching(settings: dict[str, Any]) -> dict[str, Any]:
    """Some settings name files, kernels or code for the library to fetch."""
    return {
        key: without_fetching(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not key.startswith("_") and "dtype" not in key and not any(word in key for word in _FETCHING_WORDS)
    }


def quiet_transformers() -> Any:
    transformers = import_trusted("transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def needs_own_code(config: dict[str, Any]) -> bool:
    return "auto_map" in config or config["model_type"] not in quiet_transformers().CONFIG_MAPPING


def _classifier_settings(config: dict[str, Any]) -> Any:
    transformers, kind = quiet_transformers(), config["model_type"]
    if needs_own_code(config) or kind.startswith("timm"):
        raise UnscannableError(
            Cause.UNSUPPORTED,
            f"The model type {kind} needs the repository's own code, which is never run; export the model to ONNX.",
        )
    if config.get("quantization_config"):
        raise UnscannableError(
            Cause.UNSUPPORTED, "The weights are quantised for a library that is not read; export the model to ONNX."
        )
    if transformers.CONFIG_MAPPING[kind] not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        raise UnscannableError(Cause.OUT_OF_SCOPE, f"The model type {kind} is not an image classifier.")
    limits.check("layers", (config.get("num_hidden_layers") or 0) + sum(config.get("depths") or []), _MOST_LAYERS)
    return transformers.CONFIG_MAPPING[kind].from_dict(without_fetching(config))


def _model(settings: Any, weights: Weights) -> tuple[Any, list[str]]:
    """The model, and the keys for which the weights have no values of the right size."""
    outline = fitting.skeleton(partial(quiet_transformers().AutoModelForImageClassification.from_config, settings))
    stored = sum(tensor.numel() for tensor in weights.values())
    limits.check("weights in config.json", sum(p.numel() for p in outline.parameters()), 2 * stored + 10**7)
    kind: Any = type(outline)
    module, report = kind.from_pretrained(
        None, config=settings, state_dict=dict(weights), output_loading_info=True, ignore_mismatched_sizes=True
    )
    lacking = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    return module.eval(), sorted(filter(fitting.counts, lacking))


def _untrained(keys: list[str]) -> UnscannableError:
    is_embedding = all(key.startswith("classifier") for key in keys)
    return UnscannableError(
        Cause.OUT_OF_SCOPE if is_embedding else Cause.ARCHITECTURE,
        f"The weights lack {keys[0]} at the size that config.json gives, so this is no trained classifier.",
    )


def transformers_network(config: dict[str, Any], weights: Weights) -> Loaded:
    module, lacking = _model(_classifier_settings(config), weights)
    if lacking:
        raise _untrained(lacking)
    return Loaded(module, description=f"transformers {type(module).__name__}")


def _lora_settings(adapter: dict[str, Any]) -> Any:
    # Megatron's settings name a module to import.
    if adapter.get("peft_type") != "LORA" or adapter.get("megatron_config") or adapter.get("layer_replication"):
        raise UnscannableError(
            Cause.UNSUPPORTED, "The adapter is not plain LoRA or DoRA; save the result of merge_and_unload() instead."
        )
    limits.check(
        "an adapter's rank", max([adapter.get("r", 8), *(adapter.get("rank_pattern") or {}).values()]), _MOST_RANK
    )
    return import_trusted("peft").PeftConfig.from_peft_type(**adapter)


def _merge(module: nn.Module) -> list[str]:
    """Leaves the plain model, and returns the names of the layers that the adapter replaced whole."""
    peft, replaced = import_trusted("peft"), []
    for name, layer in list(module.named_modules()):
        if isinstance(layer, peft.utils.ModulesToSaveWrapper):
            module.set_submodule(name, layer.modules_to_save["default"])
            replaced.append(f"{name}.")
        elif isinstance(layer, peft.tuners.tuners_utils.BaseTunerLayer) and not name.startswith(tuple(replaced)):
            layer.merge()
            module.set_submodule(name, layer.get_base_layer())
    return replaced


def adapted_network(config: dict[str, Any], weights: Weights, adapter: dict[str, Any], changes: Weights) -> Loaded:
    """With the adapter put on as `from_pretrained` does it, and then merged."""
    settings = _classifier_settings(config)
    heads = [tensor for key, tensor in changes.items() if ".classifier." in key and "lora_" not in key]
    if heads and len(heads[-1]) != settings.num_labels:
        settings.num_labels = len(heads[-1])
    # Copies, since merging changes the model's tensors in place.
    module, lacking = _model(settings, {key: tensor.clone() for key, tensor in weights.items()})
    # peft saves DoRA's lengths under an older name, which only its own loader renames.
    changes = {f"{key}.weight" if key.endswith("lora_magnitude_vector") else key: t for key, t in changes.items()}
    try:
        report = module.load_adapter(peft_config=_lora_settings(adapter), adapter_state_dict=changes)
    except (RuntimeError, ValueError) as error:
        raise UnscannableError(Cause.ARCHITECTURE, f"The adapter does not fit its base ({str(error)[:200]}).") from None
    # Loaders differ in what they make of such keys, so no one network could stand for them all.
    if odd := sorted([*report.missing_keys, *report.unexpected_keys]):
        raise UnscannableError(Cause.ARCHITECTURE, f"The adapter and adapter_config.json disagree about {odd[0]}.")
    replaced = tuple(_merge(module))
    if lacking := [key for key in lacking if not key.startswith(replaced)]:
        raise _untrained(lacking)
    return Loaded(module.eval(), description=f"transformers {type(module).__name__} with its LoRA adapter merged")
