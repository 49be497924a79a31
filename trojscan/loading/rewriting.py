"""A checkpoint with other values in its tensors, and all else as it was.

Nothing is pickled, so none of the file's code runs. A loader renames, unwraps and converts what it reads, so a
network's tensor is found in the file by its values.
"""

import hashlib
import io
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

import safetensors.torch
import torch
from torch import Tensor, nn

from trojscan.base.errors import TrojscanError
from trojscan.loading import formats
from trojscan.loading.allowed import Trust
from trojscan.loading.formats import Format
from trojscan.loading.repair_marks import MARK_NAME
from trojscan.loading.torch_files import TorchFile, open_archive, read_member
from trojscan.zoo.model_folders import MARKERS, find_layout

_LEAST_WRITABLE = 0.5  # share of a network's weights


def _refusal(what: str, remedy: str) -> TrojscanError:
    return TrojscanError(f"repair cannot write {what}; {remedy}")


def _identity(tensor: Tensor) -> tuple[torch.Size, bytes]:
    return tensor.shape, hashlib.sha256(tensor.detach().float().cpu().contiguous().numpy()).digest()


class _Safetensors:
    def __init__(self, content: bytes) -> None:
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        self._metadata = header.get("__metadata__") or {}
        self._named = {name: tensor.clone() for name, tensor in safetensors.torch.load(content).items()}
        self.tensors = list(self._named.values())

    def content(self, mark: str) -> bytes:
        return safetensors.torch.save(self._named, self._metadata | {MARK_NAME: mark})


class _Pickle:
    def __init__(self, content: bytes, trust: Trust) -> None:
        self._original, self._file = content, TorchFile(content, trust)
        self.tensors = self._file.views()
        # `pickle.dump` holds each storage as a stream of its own, which old protocols spell as text.
        self._places = [content.find(stored.stream) for stored in self._file.storages]
        if -1 in self._places:
            raise _refusal("what pickle.dump wrote with protocol 2 or less", "save the model with torch.save")

    def content(self, mark: str) -> bytes:
        return self._archive(mark) if self._original.startswith(b"PK") else self._stream(mark)

    def _archive(self, mark: str) -> bytes:
        archive, sink = open_archive(self._original), io.BytesIO()
        raws = {stored.member: stored.raw for stored in self._file.storages}
        writer = torch.PyTorchFileWriter(sink)  # unlike zipfile, it aligns members for torch.load(mmap=True)
        for member in archive.namelist():
            if (name := member.partition("/")[2]) != MARK_NAME and not member.endswith("/"):
                content = raws[member]().numpy().tobytes() if member in raws else read_member(archive, member)
                writer.write_record(name, content, len(content))
        writer.write_record(MARK_NAME, mark.encode(), len(mark))
        writer.write_end_of_file()
        return sink.getvalue()

    def _stream(self, mark: str) -> bytes:
        """Loaders stop before the mark."""
        content = bytearray(self._original)
        for stored, place in zip(self._file.storages, self._places, strict=True):
            raw = stored.raw().numpy().tobytes()
            content[place + stored.start : place + stored.start + len(raw)] = raw
        return bytes(content) + mark.encode()


def weight_files(files: Mapping[str, bytes]) -> list[str]:
    """Of an entry's files. It refuses the forms that cannot be written."""
    names = [next(iter(files))]
    if names[0] in MARKERS and (layout := find_layout(files, files.__getitem__)):
        if layout.adapters:
            raise _refusal("an adapter", "save the result of merge_and_unload(), and scan and repair that")
        names = [*(shard for shards in layout.weights.values() for shard in shards), *layout.checkpoints]
    for name in names:
        if (form := formats.format_of(files[name])) not in (Format.PICKLE, Format.SAFETENSORS):
            raise _refusal(f"{form} files", "scan and repair the PyTorch checkpoint behind it, and export that again")
    return list(dict.fromkeys(names))


class Rewriter:
    """For the files of one entry, and the network that was loaded from them."""

    def __init__(self, files: Mapping[str, bytes], module: nn.Module, trust: Trust) -> None:
        self._files = {
            name: _Pickle(files[name], trust)
            if formats.format_of(files[name]) is Format.PICKLE
            else _Safetensors(files[name])
            for name in weight_files(files)
        }
        stored = defaultdict(list)
        for name, file in self._files.items():
            for tensor in filter(torch.is_floating_point, file.tensors):
                stored[_identity(tensor)].append((name, tensor))
        parameters = dict(module.named_parameters())
        identities = {name: _identity(parameter) for name, parameter in parameters.items()}
        uses = Counter(identities.values())
        # Equal tensors cannot be told apart, and a constant one may have a twin among the optimiser's.
        self._homes = {
            name: stored[identity]
            for name, identity in identities.items()
            if identity in stored and uses[identity] == 1 and parameters[name].std(correction=0) > 0
        }
        sizes = {name: parameter.numel() for name, parameter in parameters.items()}
        if sum(sizes[name] for name in self._homes) <= _LEAST_WRITABLE * sum(sizes.values()):
            raise _refusal(
                "weights that are stored quantised, pruned or reparametrised", "save them as plain floating-point ones"
            )

    @property
    def writable(self) -> Iterable[str]:
        """The names of the parameters that the files hold as they are."""
        return self._homes.keys()

    def rewritten(self, module: nn.Module, mark: str) -> dict[str, bytes]:
        """The files that hold those parameters, with their values in `module`, each in its stored type."""
        for name, homes in self._homes.items():
            for _, tensor in homes:
                tensor.copy_(module.get_parameter(name).detach())
        changed = {file for homes in self._homes.values() for file, _ in homes}
        return {name: file.content(mark) for name, file in self._files.items() if name in changed}
