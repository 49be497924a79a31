"""Puts bare weights into a network of a given architecture."""

import contextlib
import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trojscan.base.errors import Cause, UnscannableError
from trojscan.loading import edits, limits, quantised, state_dicts
from trojscan.loading.edits import Variation
from trojscan.loading.loaded import Loaded
from trojscan.loading.state_dicts import Weights
from trojscan.zoo.entry import Preprocessing, Shape

Factory = Callable[..., nn.Module]


@dataclass(frozen=True)
class Architecture:
    name: str
    make: Factory
    library: str | None = None  # None for the user's own code, which is taken as it is and never edited
    takes_class_count: bool = True


def counts(key: str) -> bool:
    return not key.endswith("num_batches_tracked")


def skeleton(make: Factory, **arguments: Any) -> nn.Module:
    """The network without memory for its weights."""
    try:
        with torch.device("meta"):
            return make(**arguments)
    except (RuntimeError, NotImplementedError):  # its constructor reads tensor values
        return make(**arguments)


def _outline(architecture: Architecture, **arguments: Any) -> nn.Module:
    with torch.random.fork_rng([]):
        return skeleton(architecture.make, **arguments) if architecture.library else architecture.make(**arguments)


def shapes_of(module: nn.Module) -> dict[str, torch.Size]:
    return {key: value.shape for key, value in module.state_dict().items() if isinstance(value, Tensor) and counts(key)}


def accepts(make: Factory, argument: str) -> bool:
    return argument in inspect.signature(make).parameters


def differences(expected: dict[str, torch.Size], weights: Weights) -> list[str]:
    found = {key: tensor.shape for key, tensor in weights.items() if counts(key)}
    return (
        [f"{key} is missing" for key in expected if key not in found]
        + [f"{key[:100]} is not part of it" for key in found if key not in expected]
        + [f"{k} is {tuple(found[k])}, not {tuple(size)}" for k, size in expected.items() if found.get(k, size) != size]
    )


def summary(problems: list[str]) -> str:
    return ", ".join(problems[:3]) + (f" ({len(problems)} differences in all)" if len(problems) > 3 else "")


@dataclass(frozen=True)
class Fit:
    architecture: Architecture
    arguments: dict[str, Any]
    weights: Weights
    roundings: dict[str, quantised.Rounding]
    preprocessing: Preprocessing
    edit_count: int
    variations: list[Variation]

    @property
    def has_statistics(self) -> bool:
        return any(key.endswith("running_var") for key in self.weights)

    def build(self, variation: Variation | None = None) -> Loaded:
        with torch.random.fork_rng([]):
            module = self.architecture.make(**self.arguments)
            done = _edit(module, self.architecture, self.weights, bool(self.roundings))
        done += (variation or self.variations[0]).apply(module)
        # With the module's own versions, since some layers take weights without any for those of an old release.
        state = OrderedDict(self.weights)
        vars(state).update(vars(module.state_dict()))
        module.load_state_dict(state, strict=False)
        quantised.add_roundings(module, self.roundings)
        done += ["int8 rounding"] if self.roundings else []
        description = self.architecture.name + (f" with {', '.join(done)}" if done else "")
        return Loaded(module.eval(), self.preprocessing, description=description)

    def alternatives(self) -> list[Callable[[], Loaded]]:
        """Only batch-norm statistics could tell them apart."""
        return [partial(self.build, variation) for variation in self.variations[1:] if self.has_statistics]


def _edit(module: nn.Module, architecture: Architecture, weights: Weights, is_int8: bool) -> list[str]:
    if is_int8:
        quantised.fuse(module, weights)
    return edits.fit_stem(module, weights) + edits.fit_heads(module, weights) if architecture.library else []


def _size_arguments(
    architecture: Architecture, outline: nn.Module, weights: Weights, shape: Shape | None
) -> dict[str, Any]:
    """The arguments that make the network's sizes those of the weights."""
    expected, library = shapes_of(outline), architecture.library
    differing = [key for key in expected if key in weights and weights[key].shape != expected[key]]
    arguments: dict[str, Any] = {}
    for key in differing:
        found = weights[key].shape
        if "pos_embed" in key and shape and library:
            arguments |= {"img_size": shape[1:]} if library == "timm" else {"image_size": shape[1]}
        elif found and found[1:] == expected[key][1:] and architecture.takes_class_count:
            arguments["num_classes"] = found[0]
    heads = [key for key in state_dicts.matrices(weights) if edits.is_head(key)]
    if library == "timm" and heads and not getattr(outline, "num_classes", 1):  # published without a classifier
        arguments["num_classes"] = len(weights[heads[-1]])
    is_fixed = library == "timm" and getattr(outline, "pretrained_cfg", {}).get("fixed_input_size")
    if is_fixed and shape and not any("pos_embed" in key for key in expected):  # such as Swin's windows
        arguments["img_size"] = shape[1:]
    if library == "torchvision" and any(map(edits.is_auxiliary, expected)) > any(map(edits.is_auxiliary, weights)):
        arguments["aux_logits"] = False
    return arguments


def _converted(outline: nn.Module, weights: Weights) -> Weights:
    """timm keeps many published weights in their authors' layout, and renames them as it loads them."""
    convert = getattr(sys.modules[type(outline).__module__], "checkpoint_filter_fn", None)
    trunk = {key for key in shapes_of(outline) if not edits.is_head(key)}
    if convert and trunk != {key for key in weights if counts(key) and not edits.is_head(key)}:
        with contextlib.suppress(Exception):  # weights of another network; the differences are listed later
            converted: Weights = convert(dict(weights), outline)
            if not any(tensor.is_meta for tensor in converted.values()):
                return converted
    return weights


def match(architecture: Architecture, saved: Weights, shape: Shape | None = None) -> Fit:
    outline = _outline(architecture)
    expected = shapes_of(outline).keys()
    weights = max(state_dicts.variants(saved), key=lambda option: (len(option.keys() & expected), -len(option)))
    steps = state_dicts.normalisation(saved, weights)
    roundings: dict[str, quantised.Rounding] = {}
    if not any(key.endswith(".zero_point") for key in expected):
        weights, roundings = quantised.split_roundings(weights)
    if architecture.library == "timm":
        weights = _converted(outline, weights)
    if arguments := _size_arguments(architecture, outline, weights, shape):
        outline = _outline(architecture, **arguments)
    limits.check("weights", sum(size.numel() for size in shapes_of(outline).values()), limits.MAX_FILE_BYTES)
    with torch.device("meta"):
        done = _edit(outline, architecture, weights, bool(roundings))
    expected_shapes = shapes_of(outline)
    problems = differences(expected_shapes, weights)
    problems += [f"it has no {name[:100]} to quantise" for name in roundings.keys() - dict(outline.named_modules())]
    headless = not any(map(edits.is_head, weights)) and len(problems) == sum(map(edits.is_head, expected_shapes))
    if problems and headless and architecture.library:
        raise UnscannableError(
            Cause.OUT_OF_SCOPE, f"These are weights of {architecture.name} without a head: it embeds, not classifies."
        )
    if problems:
        raise UnscannableError(Cause.ARCHITECTURE, f"The weights do not fit {architecture.name}: {summary(problems)}.")
    small_stem = any(edit.endswith("3x3 stem") for edit in done)
    options = edits.variations(outline, small_stem) if architecture.library else [Variation()]
    return Fit(architecture, arguments, weights, roundings, steps, len(done), options)
