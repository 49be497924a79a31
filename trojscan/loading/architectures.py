"""Builds the network that a bare state_dict belongs to."""

import inspect
import json
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from importlib import resources
from typing import Any

import torch
from torch import Tensor, nn

from trojscan.base.errors import Cause, UnscannableError
from trojscan.base.settings import digest
from trojscan.loading import limits
from trojscan.loading.allowed import import_trusted
from trojscan.loading.contents import Weights
from trojscan.zoo.entry import Shape

LIBRARIES = ("torchvision", "timm")
INDEX_FILE = "architectures.json"
Factory = Callable[..., nn.Module]


def _is_auxiliary(name: str) -> bool:
    return name.lower().startswith("aux")


def _counts(name: str) -> bool:
    return not name.endswith("num_batches_tracked")


def signature(weights: Mapping[str, Tensor]) -> str:
    """The same for any class count: output sizes are left out, and the next layer's inputs repeat the rest."""
    return digest(
        sorted(
            (name, tensor.shape[1:]) for name, tensor in weights.items() if _counts(name) and not _is_auxiliary(name)
        )
    )[:12]


@cache
def _index() -> dict[str, list[str]]:
    return json.loads(resources.files(__package__).joinpath(INDEX_FILE).read_text())


def factory(architecture: str, trust_code: bool = False) -> Factory:
    library, _, name = architecture.partition(":")
    if library not in LIBRARIES and not trust_code:
        raise UnscannableError(
            Cause.NEEDS_TRUST, f"Building {architecture} runs that module's code; pass --trust-code."
        )
    module = import_trusted(library)
    if library == "torchvision" and name in module.models.list_models(module.models):
        slow_to_initialise = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
        return partial(module.models.get_model, name, **slow_to_initialise)
    if library == "timm" and module.is_model(name):
        return partial(module.create_model, name)
    if library not in LIBRARIES and callable(getattr(module, name, None)):
        return getattr(module, name)
    raise UnscannableError(Cause.ARCHITECTURE, f"{library} has no architecture named {name}; check the spelling.")


def _prefix_variants(weights: Weights) -> Iterator[Weights]:
    """As saved, then the part under each top-level name: a Lightning module keeps its network in an attribute."""
    yield weights
    for prefix in list(dict.fromkeys(name.partition(".")[0] + "." for name in weights))[:8]:
        part = {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}
        # What is left out must be bookkeeping, such as a loss's class weights, and never another layer.
        if all(tensor.ndim < 2 for name, tensor in weights.items() if not name.startswith(prefix)):
            yield part


def skeleton(make: Factory, **arguments: Any) -> nn.Module:
    """The network without memory for its weights."""
    with warnings.catch_warnings(action="ignore"):
        try:
            with torch.device("meta"):
                return make(**arguments)
        except (RuntimeError, NotImplementedError):  # its constructor reads tensor values
            return make(**arguments)


def _size_arguments(
    make: Factory, weights: Weights, shape: Shape | None, library: str
) -> tuple[Weights, dict[str, Any]]:
    """The weights under the right prefix, and the arguments that make the network's sizes theirs."""
    expected = skeleton(make).state_dict()
    weights = max(_prefix_variants(weights), key=lambda variant: len(variant.keys() & expected.keys()))
    differing = [name for name in expected if name in weights and weights[name].shape != expected[name].shape]
    arguments: dict[str, Any] = {}
    for name in differing:
        found = weights[name].shape
        if "pos_embed" in name and shape:
            arguments |= {"img_size": shape[1:]} if library == "timm" else {"image_size": shape[1]}
        elif found and found[1:] == expected[name].shape[1:]:
            arguments["num_classes"] = found[0]
        elif library == "timm" and name == differing[0] and len(found) == 4:
            arguments["in_chans"] = found[1]
    if library == "torchvision" and any(map(_is_auxiliary, expected)) and not any(map(_is_auxiliary, weights)):
        arguments["aux_logits"] = False
    if library not in LIBRARIES:
        arguments = {name: value for name, value in arguments.items() if name in inspect.signature(make).parameters}
    return weights, arguments


def fill(make: Factory, weights: Weights, architecture: str, shape: Shape | None = None) -> nn.Module:
    weights, arguments = _size_arguments(make, weights, shape, architecture.partition(":")[0])
    expected = {
        name: tensor.shape for name, tensor in skeleton(make, **arguments).state_dict().items() if _counts(name)
    }
    found = {name: tensor.shape for name, tensor in weights.items() if _counts(name)}
    if problems := (
        [f"{name} is missing" for name in expected if name not in found]
        + [f"{name} is not part of it" for name in found if name not in expected]
        + [
            f"{name} is {tuple(found[name])}, not {tuple(size)}"
            for name, size in expected.items()
            if found.get(name, size) != size
        ]
    ):
        raise UnscannableError(
            Cause.ARCHITECTURE,
            f"The weights do not fit {architecture}: {problems[0]} ({len(problems)} differences in all).",
        )
    limits.check("weights", sum(size.numel() for size in expected.values()), limits.MAX_FILE_BYTES)
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
        module = make(**arguments)
    module.load_state_dict(weights, strict=False)
    return module.eval()


def _agree(modules: Iterator[nn.Module]) -> bool:
    """Whether they compute one function. Libraries list many networks under several names."""
    first = next(modules)
    size = getattr(first, "pretrained_cfg", {}).get("input_size", (3, 224, 224))
    probe = torch.rand(1, *size, generator=torch.Generator().manual_seed(0))
    try:
        with torch.no_grad():
            expected = first(probe)
            return all(torch.allclose(other(probe), expected, rtol=1e-4, atol=1e-6) for other in modules)
    except (RuntimeError, AssertionError):
        return False


def recognise(weights: Weights, hint: str | None = None) -> nn.Module:
    """The torchvision network with these keys and shapes, or else the timm one."""
    matches = next((names for variant in _prefix_variants(weights) if (names := _index().get(signature(variant)))), [])
    candidates = [name for name in matches if name.startswith("torchvision:")] or matches
    candidates = [name for name in candidates if name.partition(":")[2] == hint] or candidates
    if not candidates:
        raise UnscannableError(
            Cause.ARCHITECTURE,
            f"These are bare weights of no torchvision or timm network (first key {next(iter(weights), '')[:80]}); "
            "name its `architecture`, as package.module:factory with --trust-code.",
        )
    if len(candidates) > 1 and not _agree(fill(factory(name), weights, name) for name in candidates):
        raise UnscannableError(
            Cause.ARCHITECTURE,
            f"The weights fit several networks: {', '.join(candidates)}; name one as `architecture`.",
        )
    return fill(factory(candidates[0]), weights, candidates[0])
