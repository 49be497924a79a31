"""Tells a file's format from its content, and names the formats that are not read."""

import io
import posixpath
import re
import tarfile
from enum import StrEnum

from trojscan.base.errors import Cause, UnscannableError
from trojscan.loading import limits
from trojscan.loading.onnx_files import is_onnx
from trojscan.loading.torch_files import open_archive


class Format(StrEnum):
    PICKLE = "pickle"
    SAFETENSORS = "safetensors"
    TORCHSCRIPT = "TorchScript"
    EXPORT = "torch.export"
    ONNX = "ONNX"
    KERAS = "Keras"


_EXPORT_IT = "export the model to ONNX"
_UNPACK_IT = "unpack it, and scan what it holds"
_NOT_READ = {
    rb"....TFL3": f"a TFLite model; {_EXPORT_IT}",
    rb"....ORTM": "an ONNX Runtime (.ort) model; scan the ONNX file that it was made from",
    rb"....ET\d\d": f"an ExecuTorch program; {_EXPORT_IT}",
    rb"GGUF": f"a GGUF model; {_EXPORT_IT}",
    rb"ftrt|ptrt": "a TensorRT engine; scan the ONNX file that it was built from",
    rb"\x93NUMPY": "a NumPy array, with no network around it; save the model itself",
    rb"\x08\x01\x12": "a TensorFlow SavedModel; export the model to ONNX, or save it as .keras",
    rb"\x1f\x8b": f"compressed with gzip; {_UNPACK_IT}",
    rb"BZh\d": f"compressed with bzip2; {_UNPACK_IT}",
    rb"\xfd7zXZ": f"compressed with xz; {_UNPACK_IT}",
    rb"\x28\xb5\x2f\xfd": f"compressed with zstd; {_UNPACK_IT}",
    rb"\x04\x22\x4d\x18": f"compressed with LZ4; {_UNPACK_IT}",
    rb"\x78[\x01\x5e\x9c\xda]": "compressed with zlib, as joblib does; save it without compression",
    rb"7z\xbc\xaf|Rar!": f"an archive; {_UNPACK_IT}",
}
# These begin with no mark of their own, or with that of another format.
_NOT_READ_BY_NAME = {
    r"\.pb|\.data-\d+-of-\d+|\.index|\.meta": "TensorFlow",
    r"\.mlmodel": "Core ML",
    r"\.caffemodel": "Caffe",
    r"\.t7": "Lua Torch",
    r"\.params": "MXNet",
    r"\.pd(i?params|model)": "PaddlePaddle",
    r"\.engine|\.plan|\.trt": "TensorRT",
    r"\.msgpack": "Flax",
    r"\.weights": "Darknet",
}
_LEFT_BY_A_FAILED_FETCH = {
    rb"\Z": "empty; fetch it again",
    rb"version https://git-lfs": "a Git LFS pointer; run `git lfs pull`",
    rb"\s*<(!|\?xml|html|Error)": "a web page or XML, as a failed download leaves; fetch it again",
}
_OLD_TORCH_MEMBERS = {"sys_info", "pickle", "storages", "tensors"}


def _unsupported(what: str) -> UnscannableError:
    return UnscannableError(Cause.UNSUPPORTED, f"The file is {what}.")


def _of_archive(content: bytes) -> Format:
    paths = open_archive(content).namelist()
    names = {path.partition("/")[2] for path in paths}
    if "constants.pkl" in names:
        return Format.TORCHSCRIPT
    if "archive_format" in names or "models/model.json" in names or "serialized_exported_program.json" in paths:
        return Format.EXPORT
    if "data.pkl" in names:
        return Format.PICKLE
    if "model.weights.h5" in paths:
        return Format.KERAS
    if "model.json" in names:
        raise _unsupported(f"TorchScript of torch 1.2 or earlier; {_EXPORT_IT} with that release")
    if ".data/version" in names:
        raise _unsupported(f"a torch.package archive, which holds code; {_EXPORT_IT}")
    if paths and all(path.endswith(".npy") for path in paths):
        raise _unsupported("a NumPy .npz archive, with no network around its arrays; save the model itself")
    raise _unsupported(f"a zip archive, but not one that torch or Keras wrote; {_UNPACK_IT}")


def _tar_refusal(content: bytes) -> UnscannableError:
    with tarfile.open(fileobj=io.BytesIO(content), mode="r:") as archive:
        for count, member in enumerate(archive):
            limits.check("members of an archive", count, limits.MAX_MODULES)
            if posixpath.normpath(member.name) in _OLD_TORCH_MEMBERS:
                return UnscannableError(
                    Cause.UNSAFE, "The file is a tar archive that torch would unpickle without restriction."
                )
    return _unsupported(f"a tar archive; {_UNPACK_IT}")


def format_of(content: bytes) -> Format:
    if content.startswith(b"PK"):
        return _of_archive(content)
    if content[8:9] == b"{" and int.from_bytes(content[:8], "little") < 1 << 27:
        return Format.SAFETENSORS
    if content[257:262] == b"ustar":
        raise _tar_refusal(content)
    if content.startswith(b"\x89HDF"):
        return Format.KERAS
    for cause, marks in ((Cause.UNSUPPORTED, _NOT_READ), (Cause.CORRUPT, _LEFT_BY_A_FAILED_FETCH)):
        for mark, what in marks.items():
            if re.match(mark, content[:64], re.DOTALL):
                raise UnscannableError(cause, f"The file is {what}.")
    return Format.ONNX if is_onnx(content) else Format.PICKLE


def refusal_by_name(name: str, content: bytes) -> UnscannableError | None:
    """For a file that no reader could make sense of, and that does not begin as torch's files do."""
    for ending, library in _NOT_READ_BY_NAME.items():
        if re.search(f"({ending})$", name.lower()) and not content.startswith((b"PK", b"\x80\x02\x8a")):
            return _unsupported(f"named like a {library} model, which is not read; {_EXPORT_IT}")
    return None
