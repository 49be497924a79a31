"""Finds the network that a bare state_dict belongs to, by its name or by the keys and shapes of the weights."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial, reduce
from importlib import resources
from typing import Any

import torch
from torch import Tensor, nn

from trojscan.base import storage
from trojscan.base.errors import Cause, UnscannableError
from trojscan.base.settings import digest
from trojscan.loading import edits, fitting, limits, quantised, state_dicts, user_code, user_sources
from trojscan.loading.allowed import Trust, import_trusted
from trojscan.loading.fitting import Architecture, Fit
from trojscan.loading.loaded import Loaded
from trojscan.loading.state_dicts import Weights
from trojscan.zoo.entry import Shape

INDEX_FILE = "architectures.json"
_SLOW_TO_INITIALISE = ("googlenet", "inception_v3")
_INT8_NETWORKS = (
    "resnet18 resnet50 mobilenet_v2 mobilenet_v3_large googlenet inception_v3 resnext101_32x8d resnext101_64x4d "
    "shufflenet_v2_x0_5 shufflenet_v2_x1_0 shufflenet_v2_x1_5 shufflenet_v2_x2_0"
).split()
_COMMON_NETWORKS = "resnet18 resnet34 resnet50 mobilenet_v2 efficientnet_b0 densenet121 vgg16_bn vit_b_16".split()
_OTHER_TASKS = {
    "a text model": re.compile(r"word_embeddings|embed_tokens|(^|\.)wte\.|token_embedding"),
    "an object detector": re.compile(r"(^|\.)(roi_heads|rpn|bbox_predictor|bbox_head|regression_head)\."),
    "a segmentation model": re.compile(r"(^|\.)(decode_head|segmentation_head)\."),
}
# Other text arguments can name files, weights or code to fetch.
_TEXT_ARGUMENTS = ("global_pool", "act_layer", "norm_layer", "pad_type", "stem_type", "pos_embed", "weight_init")
_FETCHING_ARGUMENTS = re.compile(r"pretrained|weights|checkpoint|cache|quantize|features_only|scriptable|device")
_OWN_CLASS = "give its class as `architecture`, like path/to/net.py:Net(classes=10), and pass --trust-code"


def signature(weights: Mapping[str, Tensor]) -> str:
    """Of the trunk alone, and the same for any class count, image size and stem."""

    def sizes(key: str, tensor: Tensor) -> tuple[int, ...]:
        reads_pixels = tensor.ndim == 4 and tensor.shape[1] <= 4
        return (len(tensor),) if reads_pixels else () if "pos_embed" in key else tuple(tensor.shape[1:])

    trunk = [(key, tensor) for key, tensor in weights.items() if fitting.counts(key) and not edits.is_head(key)]
    return digest(sorted((key, sizes(key, tensor)) for key, tensor in trunk))[:12]


@cache
def _index() -> dict[str, list[str]]:
    return json.loads(resources.files(__package__).joinpath(INDEX_FILE).read_text())


def _check_arguments(arguments: Mapping[str, Any]) -> None:
    for key, value in arguments.items():
        values = value if isinstance(value, list | tuple) else [value]
        kinds: tuple[type, ...] = (bool, int, float, type(None), *([str] if key in _TEXT_ARGUMENTS else []))
        if _FETCHING_ARGUMENTS.search(key) or not all(isinstance(item, kinds) for item in values):
            raise UnscannableError(Cause.UNSUPPORTED, f"The argument {key[:60]} could fetch files or code; remove it.")
        if re.search("depth|layers|blocks", key):
            limits.check("layers", sum(item for item in values if isinstance(item, int | float)), 1000)


def from_library(library: str, name: str, arguments: Mapping[str, Any] | None = None, **fixed: Any) -> Architecture:
    arguments = dict(arguments or {})
    _check_arguments(arguments)
    module, label = import_trusted(library), f"{library}:{name}"
    label += f"({', '.join(f'{key}={value!r}' for key, value in arguments.items())})" if arguments else ""
    if library == "timm" and ":" not in name and module.is_model(name):
        return Architecture(label, partial(module.create_model, name, **arguments, **fixed), library)
    if library == "torchvision":
        if name in module.models.list_models(module.models) + module.models.list_models(module.models.quantization):
            fixed |= {"init_weights": False} if name.endswith(_SLOW_TO_INITIALISE) else {}
            return Architecture(label, partial(module.models.get_model, name, **arguments | fixed), library)
        if name in module.models.list_models():
            raise UnscannableError(Cause.OUT_OF_SCOPE, f"{label} is not an image classifier.")
    raise UnscannableError(Cause.ARCHITECTURE, f"{library} has no architecture named {name}; check the spelling.")


def named(architecture: str, trust: Trust | None = None) -> Architecture:
    call, library = user_code.parse_call(architecture), architecture.partition(":")[0]
    if library in user_sources.LIBRARIES:
        if call.args:
            raise UnscannableError(Cause.ARCHITECTURE, f"Name each argument of {call.name}, like num_classes=10.")
        return from_library(library, call.name, call.keywords)
    home = user_sources.source_file(architecture) or library
    label = storage.name(home) + architecture.removeprefix(home)
    if not trust or not trust.architecture_module:
        raise UnscannableError(Cause.NEEDS_TRUST, f"Building {label} runs that code; pass --trust-code.")
    module = import_trusted(trust.architecture_module)
    factory: Any = reduce(lambda owner, name: getattr(owner, name, None), call.name.split("."), module)
    if not callable(factory):
        raise UnscannableError(Cause.ARCHITECTURE, f"{storage.name(home)} defines no {call.name}; check the spelling.")

    def make(**sizes: Any) -> nn.Module:
        with user_code.blamed(f"Building {label}"):
            built = factory(*call.args, **call.keywords, **sizes)
        if not isinstance(built, nn.Module):
            raise UnscannableError(Cause.ARCHITECTURE, f"{label} returns {type(built).__name__}, not a torch module.")
        return built

    is_open = not call.args and "num_classes" not in call.keywords and fitting.accepts(factory, "num_classes")
    return Architecture(label, make, takes_class_count=is_open)


def _is_static_int8(weights: Weights) -> bool:
    return bool(quantised.split_roundings(weights)[1])


def fill(architecture: str, weights: Weights, shape: Shape | None, trust: Trust) -> Loaded:
    if architecture.removeprefix("torchvision:") in _INT8_NETWORKS and _is_static_int8(weights):
        architecture = architecture.replace(":", ":quantized_")
    found = named(architecture, trust)
    with user_code.blamed(f"Building {found.name}"):
        fit = fitting.match(found, weights, shape)
    return replace(fit.build(), alternatives=fit.alternatives())


def _agree(fits: list[Fit], shape: Shape | None) -> bool:
    """Whether they compute one function. Libraries list many networks under several names."""
    modules = (fit.build().module for fit in fits)
    first = next(modules)
    size = shape or getattr(first, "pretrained_cfg", {}).get("input_size", (3, 224, 224))
    channels = next((weight.shape[1] for weight in first.parameters() if weight.ndim == 4), 3)
    probe = torch.rand(1, min(channels, 3), *size[1:], generator=torch.Generator().manual_seed(0))
    try:
        with torch.no_grad():
            expected = first(probe)
            return all(torch.allclose(other(probe), expected, rtol=1e-4, atol=1e-6) for other in modules)
    except (RuntimeError, AssertionError):
        return False


def _fits(names: Iterable[str], weights: Weights, shape: Shape | None) -> list[Fit]:
    """Those that need the fewest edits. If none fits, the first one's reason is raised."""
    fits, refusals = [], []
    for name in names:
        try:
            fits.append(fitting.match(named(name), weights, shape))
        except UnscannableError as refusal:
            refusals.append(refusal)
        except (TypeError, AssertionError, ValueError):  # it cannot be built at this image size
            refusals.append(UnscannableError(Cause.INPUT, f"{name} cannot take that `input_shape`; check it."))
    if not fits:
        first = refusals[0]
        advice = f" If it is your own network, {_OWN_CLASS}." if first.cause == Cause.ARCHITECTURE else ""
        raise UnscannableError(first.cause, first.reason + advice)
    return [fit for fit in fits if fit.edit_count == min(other.edit_count for other in fits)]


@cache
def _trunk(name: str) -> dict[str, torch.Size]:
    shapes = fitting.shapes_of(fitting.skeleton(named(name).make))
    return {key: size for key, size in shapes.items() if len(size) > 1 and not edits.is_head(key)}


def _resembling(names: Iterable[str], weights: Weights) -> Iterator[tuple[float, str]]:
    """The share of each trunk's layers that it has in common with the weights."""
    options = list(state_dicts.variants(weights))
    for name in names:
        trunk, best = _trunk(name), 0.0
        for option in options:
            layers = {key for key in state_dicts.matrices(option) if not edits.is_head(key)}
            alike = sum(option[key].shape == trunk[key] for key in layers & trunk.keys())
            best = max(best, alike / len(layers | trunk.keys()))
        yield best, name


def _nearest(weights: Weights) -> str:
    for task, pattern in _OTHER_TASKS.items():
        if key := next(filter(pattern.search, weights), None):
            raise UnscannableError(Cause.OUT_OF_SCOPE, f"These are weights of {task} ({key[:80]}), not a classifier.")
    int8 = _is_static_int8(weights)
    names = [f"quantized_{name}" for name in _INT8_NETWORKS] if int8 else _COMMON_NETWORKS
    share, name = 0.0, ""
    if len(state_dicts.matrices(weights)) > 8:  # none of them is as small
        for option in _resembling((f"torchvision:{name}" for name in names), weights):
            share, name = max((share, name), option)
            if share == 1:
                break
    if share < 0.5:
        raise UnscannableError(
            Cause.ARCHITECTURE,
            f"These are bare weights of no torchvision or timm network (first key {next(iter(weights), '')[:80]}); "
            f"{_OWN_CLASS}. For a Hugging Face model, give its folder as `uri`.",
        )
    return name


def _built(name: str, weights: Weights, shape: Shape | None) -> Loaded:
    return _fits([name], weights, shape)[0].build()


def recognise(weights: Weights, shape: Shape | None = None, hint: str | None = None) -> Loaded:
    """The torchvision network with these keys and shapes, or else the timm one."""
    signatures = (signature(quantised.split_roundings(option)[0]) for option in state_dicts.variants(weights))
    matches = next(filter(None, map(_index().get, signatures)), None) or [_nearest(weights)]
    preferred = [name for name in matches if name.startswith("torchvision:")] or matches
    preferred = [name for name in matches if name.partition(":")[2] == hint][:1] or preferred
    try:
        first, *rest = fits = _fits(preferred, weights, shape)
    except UnscannableError as refusal:
        if refusal.cause != Cause.ARCHITECTURE or preferred == matches:
            raise
        first, *rest = fits = _fits(preferred := matches, weights, shape)
    rivals = [fit.architecture.name for fit in fits] if rest and not _agree(fits, shape) else []
    if rivals and not first.has_statistics:
        raise UnscannableError(
            Cause.ARCHITECTURE, f"The weights fit several networks: {', '.join(rivals)}; name one as `architecture`."
        )
    twin = first.architecture.name.replace("torchvision:", "timm:")
    others = [name for name in matches if name not in preferred and name != twin and first.has_statistics]
    alternatives: list[Callable[[], Loaded]] = [
        *(fit.build for fit in rest if rivals),
        *first.alternatives(),
        *(partial(_built, name, weights, shape) for name in others),
    ]
    return replace(first.build(), alternatives=alternatives, rivals=rivals)
