"""Untrusted bytes in, a module out. The format is told from the content."""

import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import safetensors.torch
import torch
from torch import nn

from trojscan.base.errors import Cause, UnscannableError, describe
from trojscan.loading import architectures, contents, hub
from trojscan.loading.contents import Weights
from trojscan.loading.loaded import Loaded
from trojscan.loading.onnx_module import OnnxModule
from trojscan.loading.torch_files import TorchFile, is_layer, open_archive
from trojscan.zoo.entry import Preprocessing, Shape

__all__ = ["Loaded", "load_checkpoint", "load_networks", "read_weights"]

_NOT_CHECKPOINTS = {
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull`",
    b"\x89HDF": "an HDF5 (Keras) file; export it to ONNX",
    b"\x1f\x8b": "compressed with gzip; unpack it",
    b"<": "a web page or XML, as a failed download leaves",
}


def _format(content: bytes) -> str:
    if content.startswith(b"PK"):
        names = {name.partition("/")[2] for name in open_archive(content).namelist()}
        if "constants.pkl" in names:
            return "TorchScript"
        return "torch.export" if "archive_format" in names or "models/model.json" in names else "pickle"
    if content[8:9] == b"{" and int.from_bytes(content[:8], "little") < 1 << 27:
        return "safetensors"
    if content[257:262] == b"ustar":
        raise UnscannableError(
            Cause.UNSAFE, "The file is a tar archive, which torch would unpickle without restriction."
        )
    for start, what in _NOT_CHECKPOINTS.items():
        if content.startswith(start):
            raise UnscannableError(Cause.CORRUPT, f"The file is {what}.")
    return "onnx" if content.startswith(b"\x08") else "pickle"


def read_weights(content: bytes) -> Weights:
    """The state_dict in a safetensors or pickled file, whatever classes it was saved from."""
    if _format(content) == "safetensors":
        return contents.unwrapped(
            {name: t.float() if t.is_floating_point() else t for name, t in safetensors.torch.load(content).items()}
        )
    file = TorchFile(content)
    return contents.weights_of(file, contents.find_model(file))


def _exported(content: bytes) -> Loaded:
    program = torch.export.load(io.BytesIO(content))
    (name,) = program.graph_signature.user_inputs
    batch, *sizes = next(node for node in program.graph.nodes if node.name == name).meta["val"].shape
    shape = (sizes[0], sizes[1], sizes[2]) if [type(size) for size in sizes] == [int] * 3 else None
    return Loaded(
        program.module(check_guards=False), Preprocessing(input_shape=shape), batch if type(batch) is int else None
    )


def _from_weights(
    weights: Weights, architecture: str | None, shape: Shape | None, trust_code: bool, hint: Any = None
) -> nn.Module:
    if architecture:
        return architectures.fill(architectures.factory(architecture, trust_code), weights, architecture, shape)
    return architectures.recognise(weights, hint)


def _load(
    files: Mapping[str, bytes], architecture: str | None, shape: Shape | None, trust_code: bool, trusted: Sequence[str]
) -> Loaded:
    if "config.json" in files and len(files) > 1:
        shards = [read_weights(content) for name, content in files.items() if not name.endswith(".json")]
        module, preprocessing = hub.from_hub_files(
            files, {name: tensor for shard in shards for name, tensor in shard.items()}
        )
        return Loaded(module.eval(), preprocessing)
    content, *companions = files.values()
    kind = _format(content)
    if kind == "onnx":
        network = OnnxModule(content, *companions)
        return Loaded(network, Preprocessing(input_shape=network.input_shape), network.fixed_batch)
    if kind == "safetensors":
        return Loaded(_from_weights(read_weights(content), architecture, shape, trust_code))
    if kind != "pickle":
        if not trust_code:
            raise UnscannableError(
                Cause.NEEDS_TRUST, f"Loading a {kind} file can run its code; pass --trust-code if you trust it."
            )
        if kind == "torch.export":
            return _exported(content)
        return Loaded(torch.jit.load(io.BytesIO(content), map_location="cpu").eval().float())
    if (
        trust_code
        and architecture
        and not architecture.startswith(tuple(f"{name}:" for name in architectures.LIBRARIES))
    ):
        trusted = [*trusted, architecture.partition(":")[0]]
    file = TorchFile(content, trusted)
    model = contents.find_model(file)
    hint, stated_shape = contents.backdoorbench_settings(file)
    # A saved module is never rebuilt from its weights: that would erase a trojan in its structure.
    if is_layer(model):
        return Loaded(file.build(model).eval())
    module = _from_weights(contents.weights_of(file, model), architecture, shape, trust_code, hint)
    return Loaded(module, Preprocessing(input_shape=stated_shape))


def load_checkpoint(
    files: Mapping[str, bytes],
    architecture: str | None = None,
    shape: Shape | None = None,
    trust_code: bool = False,
    trusted_modules: Sequence[str] = (),
) -> Loaded:
    """`files` is one checkpoint, an ONNX file and its data, or the files of a Hugging Face folder."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return _load(files, architecture, shape, trust_code, trusted_modules)
    except UnscannableError:
        raise
    except MemoryError:
        raise UnscannableError(Cause.CRASH, "Loading the file ran out of memory; give the worker more.") from None
    except Exception as error:  # a stranger's file can make any parser fail in any way
        raise UnscannableError(
            Cause.CORRUPT, f"The file is cut short, damaged or not a checkpoint ({describe(error)}); fetch it again."
        ) from error


def load_networks(
    files: Mapping[str, bytes],
    architecture: str | None = None,
    shape: Shape | None = None,
    trust_code: bool = False,
    trusted_modules: Sequence[str] = (),
) -> list[Loaded]:
    """Every network that a standard loader could take from an entry, the likeliest to be deployed first."""
    return [load_checkpoint(files, architecture, shape, trust_code, trusted_modules)]
