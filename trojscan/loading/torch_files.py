"""The files of `torch.save` and `pickle.dump` as descriptions and tensors, read without running any of their code."""

import io
import math
import re
import zipfile
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trojscan.base.errors import Cause, UnscannableError
from trojscan.loading import hostility, limits, quantised
from trojscan.loading.allowed import Trust
from trojscan.loading.pickles import Persistent, Reader, Record

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
STORAGE_TYPES = {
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
    "ComplexFloatStorage": torch.complex64,
    "QInt8Storage": torch.int8,
    "QUInt8Storage": torch.uint8,
    "QInt32Storage": torch.int32,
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


def read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    # Without a size, zipfile inflates all there is before it notices that the declared size was a lie.
    with archive.open(name) as member:
        return member.read(archive.getinfo(name).file_size)


def is_layer(value: Any) -> bool:
    return isinstance(value, Record) and (value.is_layer or quantised.is_quantised_layer(value.maker))


def is_tensor(value: Any) -> bool:
    return isinstance(value, Record) and value.maker.name.startswith("_rebuild_")


def _once(read: Callable[[], bytes | memoryview]) -> Callable[[], Tensor]:
    """A storage is read when the first tensor needs it."""
    return cache(lambda: torch.from_numpy(np.frombuffer(read(), np.uint8).copy()))


class Stored(NamedTuple):
    """The bytes of one storage, and where they lie: in an archive's member, or at a place in a stream."""

    raw: Callable[[], Tensor]
    member: str = ""
    stream: bytes = b""
    start: int = 0


class TorchFile:
    """`root` describes the saved object; `tensor` turns the description of a tensor into the real thing."""

    def __init__(self, content: bytes, trust: Trust | None = None) -> None:
        self.trust = trust or Trust()
        self._reader = Reader()
        self._room = limits.unpacked_room(len(content))
        self._tensor_bytes = 0
        self._tensors: dict[Record, Tensor] = {}
        self._storages: dict[int, Stored] = {}
        try:
            self.root = self._read_archive(content) if content.startswith(b"PK") else self._read_stream(content)
            self._nested = {}
            for record in self._reader.records:  # it grows meanwhile, by the records of the nested streams
                if record.maker.name == "_load_from_bytes":
                    nested = self._bytes(record.args[0])
                    self._spend(len(nested))
                    self._nested[record] = self._read_stream(nested)
        finally:
            # A pickle runs as it is read, so a broken one is as hostile as its first part.
            hostility.check(self._reader, self.trust)

    @property
    def embeds_code(self) -> bool:
        return self._reader.embeds_code

    @property
    def storages(self) -> list[Stored]:
        return list({id(stored): stored for stored in self._storages.values()}.values())

    def views(self) -> list[Tensor]:
        """The dense tensors in their own types. Writing to one changes its storage.

        A layer's plain attributes are left out: there pruning keeps a weight that every pass computes anew.
        """
        records = self._reader.records
        plain = {id(value) for record in records if record.is_layer for value in record.state.values()}
        kinds = ((one.maker.name.removeprefix("_rebuild_"), one.args) for one in records if id(one) not in plain)
        return [self._view(kind, args) for kind, args in kinds if kind in ("tensor", "tensor_v2", "tensor_v3")]

    def _read_archive(self, content: bytes) -> Any:
        archive = open_archive(content)
        folder = archive.namelist()[0].partition("/")[0]
        root = self._reader.read(io.BytesIO(read_member(archive, f"{folder}/data.pkl")))
        if f"{folder}/byteorder" in archive.namelist() and read_member(archive, f"{folder}/byteorder") != b"little":
            raise UnscannableError(Cause.UNSUPPORTED, "The file was saved on a big-endian machine; save it again.")
        members = {storage.key[2]: f"{folder}/data/{storage.key[2]}" for storage in self._reader.persistents}
        stored = {key: Stored(_once(partial(read_member, archive, name)), name) for key, name in members.items()}
        self._attach(self._reader.persistents, stored)
        return root

    def _read_stream(self, content: bytes) -> Any:
        stream, known = io.BytesIO(content), len(self._reader.persistents)
        first = self._reader.read(stream)
        if first != _LEGACY_MAGIC:
            # Further pickles may follow, for a program that loads again.
            more = [first]
            while content[stream.tell() : stream.tell() + 1] == b"\x80":
                more.append(self._reader.read(stream))
            return first if len(more) == 1 else more
        _, _, root, keys = (self._reader.read(stream) for _ in range(4))
        storages = self._reader.persistents[known:]
        widths = {storage.key[2]: STORAGE_TYPES[storage.key[1].name].itemsize for storage in storages}
        position, stored = stream.tell(), {}
        for key in keys:
            start = position + 8
            position = start + int.from_bytes(content[position:start], "little") * widths[key]
            if position > len(content):
                raise EOFError("the file ends inside its weights")
            stored[key] = Stored(_once(memoryview(content)[start:position].toreadonly), "", content, start)
        self._attach(storages, stored)
        return root

    def _attach(self, storages: list[Persistent], stored: dict[str, Stored]) -> None:
        self._storages |= {id(storage): stored[storage.key[2]] for storage in storages if storage.key[2] in stored}

    def _spend(self, count: int) -> None:
        self._tensor_bytes += count
        limits.check("bytes of tensors", self._tensor_bytes, self._room)

    def _spend_on(self, shape: Any) -> None:
        if len(shape) > 16 or not all(type(size) is int and size >= 0 for size in shape):
            raise ValueError("a tensor's shape is not a short list of whole numbers")
        self._spend(4 * math.prod(shape))

    def _bytes(self, value: Any) -> bytes:
        """Protocol 2 spells bytes as a call that encodes text."""
        value = value.args[0] if isinstance(value, Record) and value.maker.name == "encode" else value
        return value.encode("latin-1") if isinstance(value, str) else bytes(memoryview(value))

    def _storage(self, value: Any) -> Tensor:
        value = self._nested[value] if isinstance(value, Record) else value
        raw, dtype = self._storages[id(value)].raw(), STORAGE_TYPES[value.key[1].name]
        return raw.view(dtype) if len(raw) else torch.empty(0, dtype=dtype)

    def array(self, record: Record) -> Any:
        """A NumPy scalar or array of numbers. Any other is None."""
        is_scalar = record.maker.name == "scalar"
        shape, dtype, fortran, raw = ((), record.args[0], False, record.args[1]) if is_scalar else record.state[1:]
        if not re.fullmatch(r"[bfiu]\d", dtype.args[0]):
            return None
        values = np.frombuffer(self._bytes(raw), dtype.state[1] + dtype.args[0])
        self._spend(values.nbytes)
        return values.reshape(shape, order="F" if fortran else "C").copy()[()]

    def tensor(self, record: Record) -> Tensor:
        """Dense, and in float32 unless it holds integers."""
        if record not in self._tensors:
            found = self._tensor(record.maker.name.removeprefix("_rebuild_"), record.args)
            self._tensors[record] = (found.float() if found.is_floating_point() else found).contiguous()
        return self._tensors[record]

    def _tensor(self, kind: str, args: tuple[Any, ...]) -> Tensor:
        if kind.startswith("from_type"):
            return self.tensor(Record(args[0], args[2], True))
        if kind == "device_tensor_from_numpy":
            return torch.as_tensor(self.array(args[0]))
        if kind == "meta_tensor_no_storage":
            raise UnscannableError(Cause.CORRUPT, "The file was saved from the meta device, and holds no weights.")
        if kind == "sparse_tensor":
            return self._dense(args[0].args[0], args[1])
        if "tensor" not in kind or kind.startswith("device"):
            return self.tensor(args[0])
        tensor = self._view(kind, args)
        if kind == "qtensor":
            scheme: list[Any] = [self.tensor(part) if is_tensor(part) else part for part in args[4]]
            return quantised.dequantised(tensor, *scheme)
        return tensor

    def _view(self, kind: str, args: tuple[Any, ...]) -> Tensor:
        offset, shape, strides = args[1:4]
        self._spend_on(shape)
        source = self._storage(args[0])
        source = source.view(vars(torch)[args[6].name]) if kind == "tensor_v3" else source
        return source.as_strided(shape, strides, offset)

    def _dense(self, layout: str, data: tuple[Any, ...]) -> Tensor:
        parts = [self.tensor(part) for part in data if is_tensor(part)]
        shape = data[len(parts)]
        self._spend_on(shape)
        if layout == "torch.sparse_coo":
            return torch.sparse_coo_tensor(parts[0], parts[1], shape, check_invariants=True).to_dense()
        kind = vars(torch)[layout.removeprefix("torch.")]
        return torch.sparse_compressed_tensor(
            parts[0], parts[1], parts[2], shape, layout=kind, check_invariants=True
        ).to_dense()
