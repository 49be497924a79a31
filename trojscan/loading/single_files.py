"""The networks in one file, whatever its format."""

import contextlib
import io
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial

import safetensors.torch
import torch
from torch import nn
from torch.jit._serialization import load as load_script  # torch 2.16 dropped its public name

from trojscan.base.errors import Cause, UnscannableError, describe
from trojscan.loading import architectures, contents, fitting, formats, limits, state_dicts
from trojscan.loading.allowed import Trust
from trojscan.loading.contents import Saved
from trojscan.loading.formats import Format
from trojscan.loading.keras_module import KerasModule
from trojscan.loading.loaded import Loaded
from trojscan.loading.onnx_module import OnnxModule
from trojscan.loading.pickles import Record
from trojscan.loading.saved_modules import ModuleBuilder
from trojscan.loading.state_dicts import Weights
from trojscan.loading.torch_files import TorchFile
from trojscan.loading.torchscript_module import TorchScriptModule
from trojscan.zoo.entry import Preprocessing, Shape

_OTHER_TASKS = ("detection", "segmentation", "video", "optical_flow")


@dataclass(frozen=True)
class Request:
    """What the user said about an entry."""

    architecture: str | None = None
    shape: Shape | None = None
    trust: Trust = field(default_factory=Trust)


@contextlib.contextmanager
def explained(origin: str = "", name: str = "", content: bytes = b"") -> Iterator[None]:
    """Gives any failure a cause, and says which file or key of the entry it concerns."""
    try:
        yield
    except Exception as error:  # a stranger's file can make any parser fail in any way
        if isinstance(error, UnscannableError):
            refusal = error
        elif isinstance(error, MemoryError):
            refusal = UnscannableError(Cause.CRASH, "Loading the file ran out of memory; give the worker more.")
        elif isinstance(error, RecursionError):
            refusal = UnscannableError(Cause.TOO_LARGE, "The file's nesting is past the limit, so it was not loaded.")
        else:
            refusal = formats.refusal_by_name(name, content) or UnscannableError(
                Cause.CORRUPT,
                f"The file is cut short, damaged or not a checkpoint ({describe(error)}); fetch it again.",
            )
        raise UnscannableError(refusal.cause, f"In {origin}: {refusal.reason}" if origin else refusal.reason) from error


def safetensors_weights(content: bytes) -> Weights:
    tensors = safetensors.torch.load(content)
    return state_dicts.unwrapped({name: t.float() if t.is_floating_point() else t for name, t in tensors.items()})


def networks_in(file: TorchFile) -> tuple[list[Saved], list[str]]:
    networks, left_out = contents.find_networks(file)
    if not networks:
        raise UnscannableError(
            Cause.OUT_OF_SCOPE, "The pickle holds no PyTorch module or state_dict; if it is no model, --exclude it."
        )
    return networks, left_out


def weights_in(content: bytes, trust: Trust | None = None) -> list[Saved]:
    """Each state_dict in a safetensors or pickled file, whatever classes it was saved from."""
    if formats.format_of(content) == Format.SAFETENSORS:
        return [Saved("", safetensors_weights(content))]
    return networks_in(TorchFile(content, trust))[0]


def _flattening(module: nn.Module) -> nn.Module | None:
    """The module behind a Flatten, if it takes rows of pixels and leaves the flattening to its caller."""
    weighted = [layer for layer in module.modules() if any(p.ndim > 1 for p in layer.parameters(recurse=False))]
    if not weighted or not all(isinstance(layer, nn.Linear) for layer in weighted):
        return None

    def takes(*sizes: int) -> bool:
        with contextlib.suppress(Exception), torch.no_grad():
            output = module(torch.zeros(2, *sizes))
            return bool((output[0] if isinstance(output, tuple | list) else output).ndim == 2)
        return False

    # As a column, since a linear layer would take a row of an image as it is.
    pixels = weighted[0].get_parameter("weight").shape[1]
    if not takes(pixels) or takes(1, pixels, 1):
        return None
    layers = module._modules if type(module) is nn.Sequential else {"network": module}
    return nn.Sequential(OrderedDict({"flatten_images": nn.Flatten()} | layers)).eval()


def _for_images(loaded: Loaded) -> Loaded:
    if flattening := _flattening(loaded.module):
        return replace(loaded, module=flattening, description=f"{loaded.description} on flattened images")
    return loaded


def from_weights(weights: Weights, request: Request, hint: str | None = None) -> list[Loaded]:
    """One network, or several where the keys hold averaged copies beside the model."""

    def load(part: Weights) -> Loaded:
        if request.architecture:
            return _for_images(architectures.fill(request.architecture, part, request.shape, request.trust))
        return architectures.recognise(part, request.shape, hint)

    parts = state_dicts.split_copies(weights)
    limits.check("networks", len(parts), limits.MAX_NETWORKS)
    if len(parts) == 1:
        return [load(weights)]
    if request.trust.architecture_module:
        with contextlib.suppress(UnscannableError):  # the user's class may hold them all
            return [load(weights)]
    networks: list[Loaded] = []
    for prefix, part in parts.items():
        origin = f"the keys {prefix}*" if prefix else ""
        with explained(origin):
            loaded = load(part).taken_from(origin)
        if not any(state_dicts.are_equal(loaded.module.state_dict(), n.module.state_dict()) for n in networks):
            networks.append(loaded)
    return networks


def _whole_module(builder: ModuleBuilder, record: Record) -> Loaded:
    named = record.maker
    is_vision_task = named.module.startswith(tuple(f"torchvision.models.{task}" for task in _OTHER_TASKS))
    if is_vision_task or (named.package == "transformers" and "ForImageClassification" not in named.name):
        raise UnscannableError(Cause.OUT_OF_SCOPE, f"The model is a {named.name}, which is not an image classifier.")
    module = builder.build(record).eval()
    config = getattr(module, "config", None) if named.package == "transformers" else None
    side = getattr(config, "image_size", None)
    shape = (getattr(config, "num_channels", 3), side, side) if isinstance(side, int) else None
    return Loaded(module, Preprocessing(input_shape=shape), description=f"pickled {type(module).__name__}")


def _refilled(template: Loaded, weights: Weights) -> Loaded:
    """A state_dict that was saved beside a whole module of the same kind."""
    like = fitting.Architecture(template.description, partial(deepcopy, template.module), takes_class_count=False)
    return replace(fitting.match(like, weights).build(), preprocessing=template.preprocessing)


def _from_pickle(content: bytes, request: Request) -> list[Loaded]:
    file = TorchFile(content, request.trust)
    found, left_out = networks_in(file)
    hint, stated_shape = contents.backdoorbench_settings(file)
    builder, modules, networks = ModuleBuilder(file), {}, []
    # A saved module is never rebuilt from its weights: that would erase a trojan in its structure.
    for saved in sorted(found, key=lambda saved: not saved.module):
        origin = f"key {saved.key}" if saved.key else ""
        with explained(origin if len(found) > 1 else ""):
            if saved.module:
                modules[frozenset(saved.weights)] = whole = _whole_module(builder, saved.module)
                loaded = [_for_images(whole)]
            elif template := modules.get(frozenset(saved.weights)):
                loaded = [_for_images(_refilled(template, saved.weights))]
            else:
                loaded = from_weights(saved.weights, replace(request, shape=request.shape or stated_shape), hint)
        networks += [network.taken_from(origin, Preprocessing(input_shape=stated_shape)) for network in loaded]
    notes = [f"{', '.join(left_out)[:100]} left out as training state"] if left_out else []
    notes += ["the code embedded in the file was not run"] if file.embeds_code else []
    return [replace(n, description=f"{n.description} ({'; '.join(notes)})") if notes else n for n in networks]


def _exported(content: bytes, trust: Trust) -> Loaded:
    if not trust.granted:
        raise UnscannableError(
            Cause.NEEDS_TRUST, "Loading a torch.export file can run its code; pass --trust-code if you trust it."
        )
    program = torch.export.load(io.BytesIO(content))
    (name,) = program.graph_signature.user_inputs
    batch, *sizes = next(node for node in program.graph.nodes if node.name == name).meta["val"].shape
    shape = (sizes[0], sizes[1], sizes[2]) if [type(size) for size in sizes] == [int] * 3 else None
    fixed_batch = batch if type(batch) is int else None
    return Loaded(
        program.module(check_guards=False), Preprocessing(input_shape=shape), fixed_batch, "torch.export program"
    )


def _scripted(content: bytes, trust: Trust) -> Loaded:
    try:
        module = TorchScriptModule(content)
        if not (trust.granted and module.unlisted):
            return Loaded(module, description=module.description)
    except UnscannableError as refusal:
        if not trust.granted or refusal.cause not in (Cause.NEEDS_TRUST, Cause.UNSAFE):
            raise
    trusted = load_script(io.BytesIO(content), map_location="cpu").eval().float()
    return Loaded(trusted, description="TorchScript, run by torch")


def _graph(graph: OnnxModule | KerasModule) -> Loaded:
    steps = Preprocessing(input_shape=graph.input_shape, pixel_range=graph.pixel_max)
    return Loaded(graph, steps, graph.fixed_batch, graph.description)


def _keras(content: bytes) -> Loaded:
    try:
        return _graph(KerasModule(content))
    except (OSError, KeyError) as error:
        if not content.startswith(b"PK"):
            raise
        # The archive's checksums held, so fetching it again would not help.
        raise UnscannableError(
            Cause.UNSUPPORTED, f"The Keras archive cannot be read ({describe(error)}); export it to ONNX."
        ) from None


def load_file(content: bytes, request: Request, beside: Mapping[str, bytes]) -> list[Loaded]:
    """`beside` holds the other files of its folder, by their paths from there."""
    match formats.format_of(content):
        case Format.ONNX:
            return [_graph(OnnxModule(content, beside))]
        case Format.KERAS:
            return [_keras(content)]
        case Format.TORCHSCRIPT:
            return [_scripted(content, request.trust)]
        case Format.EXPORT:
            return [_exported(content, request.trust)]
        case Format.SAFETENSORS:
            return from_weights(safetensors_weights(content), request)
        case Format.PICKLE:
            return _from_pickle(content, request)
