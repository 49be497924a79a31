"""Tells files that may hold a model from all others. In doubt it says yes, since that only costs a row."""

import contextlib
import pickletools
import re
import zipfile
import zlib

from trojscan.base import storage
from trojscan.zoo.example_files import read_member
from trojscan.zoo.images import IMAGE_SUFFIXES

SMALLEST_MODEL_BYTES = 4
_HEAD_BYTES = 1024
_MEMBERS_READ = 8
# Whatever such a file holds, someone takes it for a model, so an empty or damaged one must be reported too.
_MODEL_NAME = re.compile(
    r"\.(pt|pth|th|tar|ckpt|bin|pkl|safetensors|onnx|pt2|ptl|jit|h5|keras|tflite|t7|caffemodel|params|pdparams|pdiparams"
    r"|mlmodel|engine|weights|msgpack|data-\d+-of-\d+)$",
    re.IGNORECASE,
)
_MODEL_HEAD = re.compile(
    b"|".join(
        [
            rb"\x80[\x02-\x05]",  # a pickle, which torch's older format is too
            rb"....\0\0\0\0\s*\{",  # safetensors
            rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]",  # ONNX, Core ML and TensorFlow's SavedModel
            # A graph with no header, known by its operators.
            rb"[\x0a\x12\x3a\x42].*(\x22\x04(Conv|Gemm)|\x22\x06MatMul|\x12\x0bPlaceholder|\x12\x05Const)",
            rb"\x89HDF\r\n",
            rb"....(TFL3|ORTM|ET\d\d)",  # TFLite, ONNX Runtime and ExecuTorch
            rb"GGUF",
            rb"\x93NUMPY.*?'\|O'",  # an array of pickled objects
            # Archives and streams that cannot be looked into without reading them whole.
            rb"PK\x03\x04|\x1f\x8b|.{257}ustar|BZh\d1AY|\xfd7zXZ|7z\xbc\xaf|Rar!\x1a|\x28\xb5\x2f\xfd|\x04\x22\x4d\x18",
        ]
    ),
    re.DOTALL,
)
_LAYER_ARRAY = re.compile(r"(weight|kernel|bias|conv|param|/W).*\.npy$")
_DEFLATED = (b"\x1f\x8b", b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda")
_LFS_POINTER = b"version https://git-lfs"


def named_like_model(path: str) -> bool:
    # macOS writes `._NAME` beside each file on a foreign disk.
    return bool(_MODEL_NAME.search(path)) and not path.rpartition("/")[2].startswith("._")


def _is_old_pickle(head: bytes) -> bool:
    """Protocols 0 and 1 have no mark, and a list of words such as "cat" and "dog" starts like them. So it must call."""
    seen = set()
    with contextlib.suppress(ValueError, OverflowError, DeprecationWarning):
        for operation, _, _ in pickletools.genops(head):
            seen.add(operation.name)
    has_arguments = bool(seen & {"MARK", "EMPTY_TUPLE", "TUPLE1", "TUPLE2", "TUPLE3"})
    return has_arguments and ("INST" in seen or bool(seen & {"GLOBAL", "STACK_GLOBAL"} and seen & {"REDUCE", "OBJ"}))


def starts_like_model(head: bytes) -> bool:
    if head.startswith(_DEFLATED):
        with contextlib.suppress(zlib.error):
            head = zlib.decompressobj(wbits=47).decompress(head, _HEAD_BYTES) or head
    return bool(_MODEL_HEAD.match(head)) or _is_old_pickle(head)


def _zip_holds_model(archive: zipfile.ZipFile) -> bool:
    names = archive.namelist()
    # An npz file may hold data or weights. Those of a run folder carry a format version.
    weights = any(map(_LAYER_ARRAY.search, names)) and "format_version.npy" not in names
    if weights or any(map(named_like_model, names)):
        return True
    largest = sorted(archive.infolist(), key=lambda member: -member.file_size)[:_MEMBERS_READ]
    heads = (read_member(archive, member, _HEAD_BYTES) for member in largest)
    return any(head is None or starts_like_model(head) for head in heads)


def holds_model(location: str) -> bool:
    """Reads the first kilobyte. Of a zip that is not torch's, also its directory and its largest members' heads."""
    head = storage.read_bytes(location, _HEAD_BYTES)
    if head.startswith(_LFS_POINTER):  # the file itself was never fetched
        return not location.lower().endswith(IMAGE_SUFFIXES)
    if not head.startswith(b"PK\x03\x04") or b"/data.pkl" in head:
        return starts_like_model(head)
    with storage.opened(location) as file:
        try:
            return _zip_holds_model(zipfile.ZipFile(file))
        except (zipfile.BadZipFile, NotImplementedError, ValueError):
            return True
