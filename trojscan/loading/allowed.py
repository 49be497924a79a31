"""What a checkpoint may name."""

import importlib
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from trojscan.base.errors import Cause, UnscannableError
from trojscan.loading.old_releases import MOVED_CLASSES
from trojscan.loading.pickles import Global, Reader

# These only ever describe data. The reader builds tensors from some and leaves the others as inert records.
_DATA = re.compile(
    r"""collections\.(OrderedDict|defaultdict|Counter|deque)
    | builtins\.(set|frozenset|dict|list|tuple|int|long|float|complex|bool|str)
    | builtins\.(bytes|bytearray|slice|range|xrange|object)
    | copyreg\._reconstructor | _codecs\.encode | functools\.partial
    | argparse\.Namespace | types\.SimpleNamespace | pathlib\.(_local\.)?\w*Path | datetime\.\w+ | easydict\.EasyDict
    | numpy\.(dtype|ndarray|_?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer))
    | torch\.(\w+Storage|cuda\.\w+Storage|Size|device|Tensor|b?float\d+|u?int\d+|bool|torch_version\.TorchVersion)
    | torch\.(storage\.(UntypedStorage|_load_from_bytes)|nn\.parameter\.Parameter|_tensor\._rebuild_from_type(_v2)?)
    | torch\._utils\._rebuild_(tensor(_v[23])?|parameter(_with_state)?|device_tensor_from_(numpy|cpu_tensor))
    | torch\.nn\.backends\.thnn\._get_thnn_function_backend
    | torch\.optim\.[a-z_]+\.[A-Z]\w+ | torchvision\.transforms\.(transforms|functional)\.[A-Z]\w+
    | timm\.(layers\.format\.Format|models\._?features\.FeatureInfo)
    | omegaconf\.(dictconfig|listconfig|base|nodes)\.[A-Z]\w+ | typing\.Any
    | (pytorch_lightning|lightning\.pytorch|lightning[._]fabric)\.utilities\.(parsing|data)\.AttributeDict
    """,
    re.VERBOSE,
)
_ACTIVATIONS = (
    "relu",
    "relu6",
    "gelu",
    "silu",
    "elu",
    "leaky_relu",
    "hardswish",
    "hardsigmoid",
    "sigmoid",
    "tanh",
    "mish",
)
_FUNCTION_HOMES = ("torch.nn.functional", "torch._C._nn")
_LIBRARIES = re.compile(
    r"torch\.nn\.(modules\.[a-z]\w*|parallel\.data_parallel)|torchvision\.(models|ops)(\.\w+)+|timm\.(models|layers)(\.\w+)+"
)


def is_data(named: Global) -> bool:
    return bool(_DATA.fullmatch(str(named)))


def activation_function(named: Global) -> Callable[..., Any] | None:
    if named.module in _FUNCTION_HOMES and named.name in _ACTIVATIONS:
        return getattr(nn.functional, named.name)
    return None


def import_trusted(name: str) -> Any:
    if "" not in sys.path:
        sys.path.append("")  # users keep their model code in the working directory
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UnscannableError(Cause.MISSING, f"The module {name} cannot be imported ({error}); install it.") from None


def module_class(named: Global, trusted_modules: Sequence[str]) -> type[nn.Module] | None:
    """The class, if it is a layer of torch, torchvision or timm, or of a module that the user trusts."""
    home, _, name = MOVED_CLASSES.get(str(named), str(named)).rpartition(".")
    home = home.replace("timm.models.layers.", "timm.layers.")
    if not named.name.isidentifier() or not all(part.isidentifier() for part in home.split(".")):
        return None
    if _LIBRARIES.fullmatch(home) and "__" not in home:
        import_trusted(home.partition(".")[0])
        # Only what the library has already imported: a file does not get to choose an import.
        homes = [sys.modules.get(home)]
    elif home == "__main__":
        homes = [import_trusted(module) for module in trusted_modules]
    else:
        trusted = any(f"{home}.".startswith(f"{module}.") for module in trusted_modules) and "__" not in home
        homes = [import_trusted(home)] if trusted else []
    for found in (vars(module).get(name) for module in homes if module):
        # These two compile source code that is part of their state.
        compiles = isinstance(found, type) and issubclass(found, torch.fx.GraphModule | torch.jit.ScriptModule)
        if isinstance(found, type) and issubclass(found, nn.Module) and not compiles:
            return found
    return None


def foreign_classes(reader: Reader, trusted_modules: Sequence[str]) -> list[Global]:
    """Layer classes from code that is not trusted. Anything else off the allow-list makes the file unsafe."""
    called = {record.maker for record in reader.records if record.called}
    layers = {
        record.maker for record in reader.records if isinstance(record.state, dict) and "_modules" in record.state
    }
    foreign = []
    for named in reader.globals:
        if is_data(named) or (
            named not in called and (activation_function(named) or module_class(named, trusted_modules))
        ):
            continue
        if named in called or named not in layers:
            alias = " (os.system)" if str(named) in ("posix.system", "nt.system") else ""
            raise UnscannableError(
                Cause.UNSAFE,
                f"The file would call {named}{alias}, which is not on the allow-list; nothing was run. "
                "Treat it as hostile unless its author can save the weights alone.",
            )
        foreign.append(named)
    return foreign
