"""The classes and functions that a checkpoint may be built from."""

import importlib
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from trojscan.base.errors import Cause, UnscannableError
from trojscan.loading.old_releases import MOVED_CLASSES
from trojscan.loading.pickles import Global

_ACTIVATIONS = frozenset(
    "relu relu_ relu6 gelu silu elu selu celu leaky_relu hardswish hardsigmoid hardtanh sigmoid tanh mish softplus "
    "softmax log_softmax flatten".split()
)
_FUNCTION_HOMES = ("torch", "torch.nn.functional", "torch._C._nn")
_LIBRARY_LAYERS = re.compile(
    r"""torch\.nn\.modules\.[a-z]\w* | torchvision\.(models|ops)(\.\w+)+ | timm\.(models|layers)(\.\w+)+
    | torchvision\.transforms\.(transforms|functional)
    | torch\.ao\.(quantization\.stubs|nn\.intrinsic\.modules\.fused|nn\.quantized\.modules\.functional_modules)
    """,
    re.VERBOSE,
)
_TRANSFORMERS_HOMES = re.compile(r"transformers\.(activations|models\.(?P<family>\w+)\.(modeling|configuration)_\w+)")
_WRAPPERS = re.compile(
    r"""torch\.nn\.parallel\.\w+\.(Distributed)?DataParallel | torch\.optim\.swa_utils\.AveragedModel
    | timm\.utils\.model_ema\.ModelEmaV\d""",
    re.VERBOSE,
)
_EXTRAS = {"timm": "timm", "onnx": "onnx", "h5py": "keras"} | dict.fromkeys(
    ("transformers", "peft", "huggingface_hub"), "huggingface"
)


@dataclass(frozen=True)
class Trust:
    granted: bool = False  # --trust-code
    modules: tuple[str, ...] = ()
    architecture_module: str | None = None  # it stands in for whichever module the file's classes were saved from
    neighbours: tuple[str, ...] = ()  # the modules that came with the architecture's file

    def covers(self, module: str) -> bool:
        is_named = any(f"{module}.".startswith(f"{trusted}.") for trusted in self.modules)
        return (is_named or module in self.neighbours) and "__" not in module


def import_trusted(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        extra = _EXTRAS.get(name)
        advice = f"run `pip install 'trojscan[{extra}]'`" if extra else "install what is missing on every worker"
        raise UnscannableError(Cause.MISSING, f"The module {name} cannot be imported ({error}); {advice}.") from None


def activation_function(named: Global) -> Callable[..., Any] | None:
    if named.module in _FUNCTION_HOMES and named.name in _ACTIVATIONS:
        return getattr(torch if named.module == "torch" else nn.functional, named.name, None)
    return None


def is_wrapper(named: Global) -> bool:
    """Whether the class only calls its child `module`."""
    return bool(_WRAPPERS.fullmatch(str(named)))


def image_families() -> dict[str, str]:
    """The module under `transformers.models` of each model type that has an image classifier."""
    auto = import_trusted("transformers").models.auto
    kinds = auto.modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
    return {kind: auto.configuration_auto.model_type_to_module_name(kind) for kind in kinds}


def library_class(named: Global) -> type | None:
    """The class, if it is one of torch, torchvision, timm or transformers. None for any other module."""
    home, _, name = MOVED_CLASSES.get(str(named), str(named)).rpartition(".")
    home = home.replace("timm.models.layers.", "timm.layers.")
    if "__" in home:
        return None
    if match := _TRANSFORMERS_HOMES.fullmatch(home):
        if match["family"] and match["family"] not in image_families().values():
            raise UnscannableError(Cause.OUT_OF_SCOPE, f"The model is built on {name}, which classifies no images.")
        found = getattr(import_trusted("transformers").models, match["family"], None) if match["family"] else None
        module = getattr(found or import_trusted("transformers"), home.rpartition(".")[2], None)
    elif _LIBRARY_LAYERS.fullmatch(home):
        import_trusted(named.package)
        module = sys.modules.get(home)  # only what the library has already imported: a file does not choose an import
    else:
        return None
    if not isinstance(kind := getattr(module, "__dict__", {}).get(name), type):
        raise UnscannableError(
            Cause.UNSUPPORTED,
            f"The file was saved by a release of {named.package} that had the class {named}, which the installed one "
            "lacks; export the model to ONNX with that release.",
        )
    return kind


def trusted_object(named: Global, trust: Trust) -> Any:
    """What the user's own code has under that name, if anything."""
    if not all(part.isidentifier() for part in str(named).split(".")):
        return None
    if trust.covers(named.module):
        homes = [named.module]
    else:
        homes = [trust.architecture_module] if trust.architecture_module else []
        homes += trust.modules if named.module == "__main__" else ()
        homes += [name for name in trust.neighbours if name in sys.modules]  # another could be a training script
    found = (vars(import_trusted(home)).get(named.name) for home in homes)
    return next((value for value in found if value is not None), None)


def needs_trust(named: Global, trust: Trust, kind: str = "class") -> UnscannableError:
    """Says how to supply a class or function of the author's own code."""
    if trust.architecture_module:
        advice = f"the code that `architecture` names defines no {named.name}, so add or import it there."
    else:
        advice = (
            "if you trust that code, pass --trust-code and give the file that defines it as `architecture`, "
            f"like path/to/net.py:{named.name}"
        )
        advice += "." if named.module == "__main__" else f" (or, if it is installed, --trust-module {named.module})."
    return UnscannableError(Cause.NEEDS_TRUST, f"The model uses {named}, a {kind} from its author's code; {advice}")


def module_class(named: Global, trust: Trust) -> type[nn.Module]:
    found = (None if trust.covers(named.module) else library_class(named)) or trusted_object(named, trust)
    if found is None and named.package in ("torch", "torchvision", "timm"):
        raise UnscannableError(Cause.UNSUPPORTED, f"The layer {named} is not supported; export the model to ONNX.")
    if not isinstance(found, type) or not issubclass(found, nn.Module):
        raise needs_trust(named, trust)
    if issubclass(found, torch.fx.GraphModule | torch.jit.ScriptModule):
        raise UnscannableError(Cause.UNSAFE, f"{named} would compile source code from the file; nothing was run.")
    return found
