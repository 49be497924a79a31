"""Builds a pickled module from its description, without calling a constructor."""

from enum import Enum
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import nn

from trojscan.base.errors import Cause, UnscannableError
from trojscan.loading import allowed, limits, quantised, reparametrised
from trojscan.loading.old_releases import upgrade
from trojscan.loading.pickles import Global, Record
from trojscan.loading.torch_files import TorchFile, is_layer, is_tensor

_NAMESPACES = ("argparse.Namespace", "types.SimpleNamespace")
_PLAIN_ATTENTION = ("eager", "sdpa")  # any other name can be a kernel to fetch
_PRUNING_SETTINGS = {"_tensor_name", "_pruning_methods", "amount", "n", "dim", "mask"}
_NORMS = {
    "torch.nn.utils.weight_norm": reparametrised.fold_weight_norm,
    "torch.nn.utils.spectral_norm": reparametrised.fold_spectral_norm,
}


class _Settings(dict[Any, Any]):
    """Stands for dictionaries whose entries are attributes too, such as Lightning's hyper-parameters."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class _Untrusted:
    """Stands for a function of the author's code, which only matters if the model calls it."""

    def __init__(self, refusal: UnscannableError) -> None:
        self._cause, self._reason = refusal.cause, refusal.reason

    def __call__(self, *args: Any, **keywords: Any) -> NoReturn:
        raise UnscannableError(self._cause, self._reason)


class ModuleBuilder:
    def __init__(self, file: TorchFile) -> None:
        self._file, self._trust = file, file.trust
        self._built: dict[int, Any] = {}
        self._layer_counts: dict[int, int] = {}
        self._depths = {"layers": 0, "containers": 0}

    def build(self, value: Any) -> Any:
        if is_tensor(value):
            return self._file.tensor(value)
        if isinstance(value, Global):
            return self._named(value)
        if not isinstance(value, dict | list | tuple | Record):
            return value
        if id(value) not in self._built:
            kind = "layers" if is_layer(value) else "containers"
            limits.check(f"nesting of {kind}", self._depths[kind], limits.MAX_NESTING)
            self._depths[kind] += 1
            self._built[id(value)] = self._layer(value) if kind == "layers" else self._container(value)
            self._depths[kind] -= 1
        return self._built[id(value)]

    def _named(self, named: Global) -> Any:
        if named.module == "torch" and isinstance(dtype := vars(torch).get(named.name), torch.dtype):
            return dtype
        own = None if named.package == "torch" else allowed.trusted_object(named, self._trust)
        return (
            allowed.activation_function(named) or own or _Untrusted(allowed.needs_trust(named, self._trust, "function"))
        )

    def _container(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.build(item) for key, item in value.items()}
        if not isinstance(value, Record):
            return type(value)([self.build(item) for item in value])
        name = str(value.maker)
        if name == "timm.layers.format.Format":
            return value.args[0]  # an enumeration of strings, which compares equal to them
        if value.maker.name == "_make_function" and isinstance(value.state, str):
            return self._named(Global("__main__", value.state))
        if value.maker.package == "numpy" and value.maker.name in ("scalar", "_reconstruct"):
            return self._file.array(value)
        if name == "builtins.slice":
            return slice(*self.build(value.args))
        if value.called and value.args and (member := self._member(value)) is not None:
            return member
        if name == "torch.device":
            return torch.device("cpu")
        if name == "torch.ScriptObject":
            return SimpleNamespace(state=self.build(value.state))
        if value.entries:
            return _Settings(self.build(value.entries))
        return self._instance(value) if isinstance(value.state, dict) else value

    def _member(self, record: Record) -> Enum | None:
        """An enumeration's member is pickled by its value or, in some releases of Python, by its name."""
        by_name = str(record.maker) == "builtins.getattr" and isinstance(record.args[0], Global)
        named = record.args[0] if by_name else record.maker
        is_library = named.module == "torchvision.transforms.functional"
        kind = allowed.library_class(named) if is_library else allowed.trusted_object(named, self._trust)
        if not isinstance(kind, type) or not issubclass(kind, Enum):
            return None
        return kind[record.args[1]] if by_name else kind(record.args[0])

    def _instance(self, record: Record) -> Any:
        """Settings that layers keep. Any other object stays a description."""
        named = record.maker
        is_config = named.package == "transformers" and ".configuration_" in named.module
        if str(named) in _NAMESPACES:
            kind: Any = SimpleNamespace
        else:
            kind = allowed.library_class(named) if is_config else allowed.trusted_object(named, self._trust)
        if not isinstance(kind, type):
            return record
        instance: Any = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
        self._built[id(record)] = instance
        vars(instance).update(self.build(record.state))
        if is_config and vars(instance).get("_attn_implementation_internal") not in _PLAIN_ATTENTION:
            vars(instance)["_attn_implementation_internal"] = "eager"
        return instance

    def _layer(self, record: Any) -> nn.Module:
        is_int8 = quantised.is_quantised_layer(record.maker)
        is_wrapper = allowed.is_wrapper(record.maker)
        kind = nn.Module if is_int8 or is_wrapper else allowed.module_class(record.maker, self._trust)
        if is_int8 and isinstance(record.state, tuple):
            module = quantised.float_layer(record.maker, self.build(record.state))
            self._layer_counts[id(module)] = 1
            return module
        module = kind.__new__(kind)
        nn.Module.__init__(module)
        internals = set(vars(module)) | {"_compiled_call_impl"}
        if shadowing := [n for n in record.state if n not in internals and callable(getattr(kind, n, None))]:
            raise UnscannableError(
                Cause.UNSAFE, f"The file replaces the method {record.maker.name}.{shadowing[0]}; nothing was run."
            )
        self._built[id(record)] = module  # its attributes may refer back to it
        state = self._own_state(record, internals)
        count = 1
        for name, child in record.state["_modules"].items():
            state["_modules"][name] = built = self.build(child)
            if child is not None and id(built) not in self._layer_counts:
                raise ValueError(f"the child {name} is no layer, or holds itself")
            count += self._layer_counts.get(id(built), 0)
        # Layers may be shared, so a small file can describe an enormous tree.
        limits.check("layers", count, limits.MAX_MODULES)
        if is_int8 or is_wrapper:
            module = state["_modules"]["module"] if is_wrapper else quantised.float_layer(record.maker, state)
        else:
            module.__setstate__(state)
            upgrade(module)
        self._layer_counts[id(module)] = count
        return module

    def _own_state(self, record: Record, internals: set[str]) -> dict[str, Any]:
        """All but its children, with pruning and weight normalisation done for good."""
        state = {name: self.build(value) for name, value in record.state.items() if name not in internals}
        buffers = self.build(record.state.get("_buffers", {}))
        tensors = self.build(record.state.get("_parameters", {})) | buffers
        if record.state.get("_forward_hooks"):
            raise _stored_hook(record, next(iter(record.state["_forward_hooks"].values())))
        for hook in record.state.get("_forward_pre_hooks", {}).values():
            state.pop(_fold(record, hook, tensors), None)
        parameters = {
            name: None if tensor is None else nn.Parameter(tensor, requires_grad=False)
            for name, tensor in tensors.items()
            if name not in buffers
        }
        kept = {name: tensor for name, tensor in tensors.items() if name in buffers}
        transient = {name for name in record.state.get("_non_persistent_buffers_set", ()) if isinstance(name, str)}
        return state | {
            "_parameters": parameters,
            "_buffers": kept,
            "_non_persistent_buffers_set": transient,
            "_modules": {},
        }


def _fold(layer: Record, hook: Any, tensors: dict[str, Any]) -> str:
    """Computes the weight that a hook of torch's own would set before each pass, and returns its name."""
    home = hook.maker.module if isinstance(hook, Record) and isinstance(hook.state, dict) else ""
    if home == "torch.nn.utils.prune" and set(hook.state) <= _PRUNING_SETTINGS:
        reparametrised.fold_pruning(tensors, hook.state["_tensor_name"])
        return hook.state["_tensor_name"]
    if home in _NORMS and set(hook.state) <= {"name", "dim", "n_power_iterations", "eps"}:
        _NORMS[home](tensors, hook.state["name"], hook.state["dim"])
        return hook.state["name"]
    raise _stored_hook(layer, hook)


def _stored_hook(layer: Record, hook: Any) -> UnscannableError:
    if isinstance(hook, Global) and hook.module == "torch.ao.quantization.quantize":
        return UnscannableError(
            Cause.UNSUPPORTED, "The model is only prepared for quantisation; convert it, and save it again."
        )
    return UnscannableError(
        Cause.UNSAFE, f"A {layer.maker.name} layer stores forward hooks, which were not run and could hide a trojan."
    )
