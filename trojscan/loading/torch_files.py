"""Tensors and modules from the files of `torch.save` and `pickle.dump`, built without running any of their code."""

import io
import math
import zipfile
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trojscan.base.errors import Cause, UnscannableError
from trojscan.loading import allowed, limits
from trojscan.loading.old_releases import upgrade
from trojscan.loading.pickles import Global, Persistent, Reader, Record

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_TYPES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "UntypedStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


def open_archive(content: bytes) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(io.BytesIO(content))
    limits.check(
        "unpacked bytes", sum(member.file_size for member in archive.infolist()), limits.unpacked_room(len(content))
    )
    if len({name.lower() for name in archive.namelist()}) < len(archive.namelist()):
        raise UnscannableError(
            Cause.UNSAFE, "The archive holds two members of one name, so loaders may see different models."
        )
    return archive


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    # Without a size, zipfile inflates all there is before it notices that the declared size was a lie.
    with archive.open(name) as member:
        return member.read(archive.getinfo(name).file_size)


def is_layer(value: Any) -> bool:
    return isinstance(value, Record) and isinstance(value.state, dict) and isinstance(value.state.get("_modules"), dict)


def is_tensor(value: Any) -> bool:
    return isinstance(value, Record) and value.maker.name.startswith("_rebuild_")


class TorchFile:
    """`root` describes the saved object; `build` turns any part of it into the real thing."""

    def __init__(self, content: bytes, trusted_modules: Sequence[str] = ()) -> None:
        self._reader = Reader()
        self._trusted_modules = trusted_modules
        self._room = limits.unpacked_room(len(content))
        self._tensor_bytes = 0
        self._built: dict[int, Any] = {}
        self._layer_counts: dict[int, int] = {}
        self._storages: dict[int, Callable[[], Tensor]] = {}
        try:
            self.root = self._read_archive(content) if content.startswith(b"PK") else self._read_stream(content)
            self._nested = {
                record: self._read_stream(self._bytes(record.args[0]))
                for record in list(self._reader.records)
                if record.maker.name == "_load_from_bytes"
            }
        finally:
            # A pickle runs as it is read, so a broken one is as hostile as its first part.
            self.foreign_classes = allowed.foreign_classes(self._reader, trusted_modules)

    def _read_archive(self, content: bytes) -> Any:
        archive = open_archive(content)
        folder = archive.namelist()[0].partition("/")[0]
        root = self._reader.read(io.BytesIO(_member(archive, f"{folder}/data.pkl")))
        if f"{folder}/byteorder" in archive.namelist() and _member(archive, f"{folder}/byteorder") != b"little":
            raise ValueError("big-endian checkpoints are not supported")
        self._attach(self._reader.persistents, lambda key: _member(archive, f"{folder}/data/" + key))
        return root

    def _read_stream(self, content: bytes) -> Any:
        stream, known = io.BytesIO(content), len(self._reader.persistents)
        first = self._reader.read(stream)
        if first != _LEGACY_MAGIC:
            return first
        _, _, root, keys = (self._reader.read(stream) for _ in range(4))
        storages = self._reader.persistents[known:]
        widths = {storage.key[2]: _STORAGE_TYPES[storage.key[1].name].itemsize for storage in storages}
        position, spans = stream.tell(), {}
        for key in keys:
            start = position + 8
            position = start + int.from_bytes(content[position:start], "little") * widths[key]
            if position > len(content):
                raise EOFError("the file ends inside its weights")
            spans[key] = memoryview(content)[start:position]
        self._attach(storages, spans.__getitem__)
        return root

    def _attach(self, storages: list[Persistent], read: Callable[[str], bytes | memoryview]) -> None:
        """Each storage is read once, when the first tensor needs it."""
        load = cache(lambda key: torch.from_numpy(np.frombuffer(read(key), np.uint8).copy()))
        for storage in storages:
            self._storages[id(storage)] = partial(load, storage.key[2])

    def build(self, value: Any, depth: int = 0) -> Any:
        if not isinstance(value, dict | list | tuple | Record | Global | Persistent):
            return value
        limits.check("nesting", depth, limits.MAX_NESTING)
        if id(value) not in self._built:
            self._built[id(value)] = self._build(value, depth + 1)
        return self._built[id(value)]

    def _build(self, value: Any, depth: int) -> Any:
        if isinstance(value, dict):
            return {key: self.build(item, depth) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(self.build(item, depth) for item in value)
        if isinstance(value, Global):
            dtype = vars(torch).get(value.name) if value.module == "torch" else None
            return dtype if isinstance(dtype, torch.dtype) else allowed.activation_function(value) or value
        if isinstance(value, Persistent):
            raw, dtype = self._storages[id(value)](), _STORAGE_TYPES[value.key[1].name]
            return raw.view(dtype) if len(raw) else torch.empty(0, dtype=dtype)
        if value in self._nested:
            return self.build(self._nested[value], depth)
        if is_tensor(value):
            return self._tensor(value, depth)
        if str(value.maker) == "timm.layers.format.Format":
            return value.args[0]  # an enumeration of strings, which compares equal to them
        return self._layer(value, depth) if is_layer(value) else value

    def _bytes(self, value: Any) -> bytes:
        """Protocol 2 spells bytes as a call that encodes text."""
        value = value.args[0] if isinstance(value, Record) and value.maker.name == "encode" else value
        return value.encode("latin-1") if isinstance(value, str) else bytes(memoryview(value))

    def _tensor(self, record: Record, depth: int) -> Tensor:
        kind, args = record.maker.name.removeprefix("_rebuild_"), record.args
        if kind.startswith("from_type"):
            return self._tensor(Record(args[0], args[2], True), depth + 1)
        if kind == "device_tensor_from_numpy":
            _, shape, dtype, _, raw = args[0].state
            return torch.from_numpy(np.frombuffer(self._bytes(raw), "<" + dtype.args[0]).reshape(shape).copy())
        source: Tensor = self.build(args[0], depth)
        if not kind.startswith("tensor"):
            return source.detach()
        offset, shape, strides = args[1:4]
        if len(shape) > 16 or not all(type(size) is int for size in shape):
            raise ValueError("a tensor's shape is not a short list of whole numbers")
        self._tensor_bytes += 4 * math.prod(shape)
        limits.check("bytes of tensors", self._tensor_bytes, self._room)
        source = source.view(self.build(args[6])) if kind == "tensor_v3" else source
        tensor = source.as_strided(shape, strides, offset)
        return (tensor.float() if tensor.is_floating_point() else tensor).contiguous()

    def _layer(self, record: Record, depth: int) -> nn.Module:
        kind = allowed.module_class(record.maker, self._trusted_modules)
        if kind is None:
            raise UnscannableError(
                Cause.NEEDS_TRUST,
                f"The model is made of {record.maker}, a class from its author's code; if you trust that code, "
                "pass --trust-code and name its module with --trust-module.",
            )
        if any(record.state.get(hooks) for hooks in ("_forward_hooks", "_forward_pre_hooks")):
            raise UnscannableError(
                Cause.UNSAFE,
                f"A {kind.__name__} layer stores forward hooks, which were not run and could hide a trojan.",
            )
        module = kind.__new__(kind)
        nn.Module.__init__(module)
        internals = set(vars(module)) | {"_compiled_call_impl"}
        state = self.build(record.state, depth)
        if shadowing := [name for name in state if name not in internals and callable(getattr(kind, name, None))]:
            raise UnscannableError(
                Cause.UNSAFE, f"The file replaces the method {kind.__name__}.{shadowing[0]}; nothing was run."
            )
        parameters = {
            name: None if tensor is None else nn.Parameter(tensor, requires_grad=False)
            for name, tensor in state.get("_parameters", {}).items()
        }
        kept = {
            name: value for name, value in state.items() if name not in internals or name in ("_modules", "_buffers")
        }
        module.__setstate__(kept | {"_parameters": parameters})
        upgrade(module)
        # Layers may be shared, so a small file can describe an enormous tree.
        self._layer_counts[id(module)] = 1 + sum(
            self._layer_counts.get(id(child), 0) for child in module._modules.values()
        )
        limits.check("layers", self._layer_counts[id(module)], limits.MAX_MODULES)
        return module.module if isinstance(module, nn.DataParallel) else module
