"""Named arrays as the bytes of an `.npz` file that carries the format version."""

import io
from collections.abc import Mapping

import numpy as np

from trojscan.base.settings import FORMAT_VERSION


def pack_arrays(arrays: Mapping[str, np.ndarray]) -> bytes:
    sink = io.BytesIO()
    np.savez_compressed(sink, allow_pickle=False, format_version=FORMAT_VERSION, **arrays)
    return sink.getvalue()


def unpack_arrays(content: bytes) -> dict[str, np.ndarray]:
    with np.load(io.BytesIO(content)) as stored:
        return {name: stored[name] for name in stored if name != "format_version"}
