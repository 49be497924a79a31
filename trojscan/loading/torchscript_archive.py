"""The code and the saved objects of a TorchScript archive."""

import io
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trojscan.base.errors import Cause, UnscannableError
from trojscan.loading import limits, torchscript_quantised
from trojscan.loading.pickles import Global, Persistent, Reader, Record
from trojscan.loading.torch_files import STORAGE_TYPES, open_archive, read_member
from trojscan.loading.torchscript_code import MAX_CODE_BYTES, Code, needs_trust
from trojscan.loading.torchscript_interpreter import Interpreter, Script
from trojscan.loading.torchscript_operators import FILE_OPERATORS
from trojscan.loading.torchscript_values import Instance, Quantised

_QUANTISED_STORAGE = {"QInt8Storage": torch.int8, "QUInt8Storage": torch.uint8, "QInt32Storage": torch.int32}
_TAGGED_LISTS = ("restore_type_tag", "build_intlist", "build_doublelist", "build_boollist", "build_tensorlist")


class _Reader(Reader):
    def _record(self, maker: Any, args: Any, called: bool) -> Any:
        """An enumeration's class is called with a bare value."""
        return super()._record(maker, args if isinstance(args, tuple) else (args,), called)


class Archive:
    """`root` is the saved module. Each `__setstate__` is interpreted, like all the other code."""

    def __init__(self, content: bytes) -> None:
        self._zip = open_archive(content)
        self._folder = self._zip.namelist()[0].partition("/")[0] + "/"
        self._room, self._tensor_bytes = limits.unpacked_room(len(content)), 0
        self._storages: dict[str, Tensor] = {}
        self._built: dict[int, tuple[Any, Any]] = {}
        names = {name.removeprefix(self._folder) for name in self._zip.namelist() if name.startswith(self._folder)}
        if "bytecode.pkl" in names:
            raise UnscannableError(
                Cause.UNSUPPORTED,
                "The file holds bytecode for the mobile runtime, which need not match its code; scan the TorchScript "
                "file that it was made from.",
            )
        if "byteorder" in names and self._member("byteorder") != b"little":
            raise ValueError("big-endian archives are not supported")
        version = int(self._member(".data/version" if ".data/version" in names else "version"))
        self.script = Script(self._code(names), version)
        self._interpreter = Interpreter(self.script)
        self.script.constants = self._unpickle("constants")
        self.root = self._unpickle("data")

    def _member(self, name: str) -> bytes:
        return read_member(self._zip, self._folder + name)

    def _code(self, names: set[str]) -> Code:
        files = sorted(name for name in names if name.startswith("code/") and name.endswith(".py"))
        size = sum(self._zip.getinfo(self._folder + name).file_size for name in files)
        limits.check("bytes of code", size, MAX_CODE_BYTES)
        # Torch finds `a.b` in a/b.py alone, so a.b.py must not pass for it.
        code = Code({name[5:-3].replace("/", "."): self._member(name) for name in files if "." not in name[:-3]})
        if found := sorted(code.operators & FILE_OPERATORS):
            raise _unsafe(f"the operator {found[0]}")
        return code

    def _unpickle(self, name: str) -> Any:
        return self._build(_Reader().read(io.BytesIO(self._member(f"{name}.pkl"))), name, 0)

    def _build(self, value: Any, folder: str, depth: int) -> Any:
        if not isinstance(value, dict | list | tuple | Record):
            return value
        limits.check("nesting", depth, limits.MAX_NESTING)
        if id(value) not in self._built:
            self._built[id(value)] = value, self._make(value, folder, depth + 1)
        return self._built[id(value)][1]

    def _make(self, value: Any, folder: str, depth: int) -> Any:
        if isinstance(value, dict):
            return {key: self._build(item, folder, depth) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(self._build(item, folder, depth) for item in value)
        args, maker = self._build(value.args, folder, depth), value.maker
        if maker.module.partition(".")[0] == "__torch__":
            return self._instance(str(maker), args, self._build(value.state, folder, depth))
        match maker.module, maker.name:
            case "torch.jit._pickle", name if name in _TAGGED_LISTS:
                return args[0]
            case "torch", "device":
                return torch.device(args[0])
            case "torch._utils", "_rebuild_tensor_v2":
                return self._tensor(folder, *args[:4])
            case "torch._utils", "_rebuild_qtensor":
                return _dequantised(self._tensor(folder, *args[:4]), *args[4])
            case "torch._utils" | "torch._tensor" | "builtins", name if name.startswith(("_rebuild_", "complex")):
                raise needs_trust(str(maker))
        raise _unsafe(str(maker))

    def _instance(self, name: str, args: tuple[Any, ...], state: Any) -> Any:
        if name.startswith("__torch__.torch.classes."):
            return torchscript_quantised.unpickled(name, state)
        kind, run = self.script.code.find_class(name), self._interpreter
        if kind.base == "Enum":
            (member,) = [member for member in run.members(kind) if member.value == args[0]][:1]
            return member
        instance = Instance(kind)
        if "__setstate__" in kind.methods and "__getstate__" in kind.methods:
            declared = kind.methods["__setstate__"].args.args[1].annotation
            run.call_method(instance, "__setstate__", run.conformed(state, declared) if declared else state)
            state = dict.fromkeys(kind.attributes) | instance.attributes
        instance.attributes = {
            attribute: None if state[attribute] is None else run.conformed(state[attribute], declared)
            for attribute, declared in kind.attributes.items()
        }
        return instance

    def _tensor(self, folder: str, storage: Persistent, offset: int, shape: Any, strides: Any) -> Tensor:
        _, kind, key = storage.key[:3]
        if len(shape) > 16 or not all(type(size) is int and size >= 0 for size in shape):
            raise ValueError("a tensor's shape is not a short list of whole numbers")
        self._tensor_bytes += 4 * math.prod(shape)
        limits.check("bytes of tensors", self._tensor_bytes, self._room)
        dtype = (STORAGE_TYPES | _QUANTISED_STORAGE).get(kind.name)
        if dtype is None:
            raise needs_trust(str(kind))
        name = f"{folder}/{key}"
        if name not in self._storages:
            self._storages[name] = torch.from_numpy(np.frombuffer(self._member(name), np.uint8).copy())
        raw = self._storages[name]
        tensor = (raw.view(dtype) if len(raw) else torch.empty(0, dtype=dtype)).as_strided(shape, strides, offset)
        # A lone double is a Python number of the traced code, and may decide a size.
        return tensor.float() if tensor.is_floating_point() and (shape or dtype != torch.float64) else tensor


def _dequantised(levels: Tensor, scheme: Global, scale: Any, zero: Any, axis: int | None = None) -> Quantised:
    if axis is None:
        return Quantised((levels.float() - zero) * scale, scale, zero, 12 if levels.dtype == torch.int8 else 13)
    spread = [len(scale) if index == axis else 1 for index in range(levels.ndim)]
    if len(scale) != levels.shape[axis]:
        raise ValueError("a quantised tensor does not have one scale for each channel")
    return Quantised((levels.float() - zero.view(spread)) * scale.float().view(spread))


def _unsafe(what: str) -> UnscannableError:
    return UnscannableError(
        Cause.UNSAFE,
        f"The TorchScript file would call {what}, which can touch files or run other code; nothing was run. "
        "Treat it as hostile.",
    )
