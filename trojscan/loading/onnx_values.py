"""ONNX's element types in torch."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trojscan.base.errors import Cause, UnscannableError

FLOAT, UINT8, INT8, INT32, INT64 = 1, 2, 3, 6, 7
# All four are computed in float32.
FLOATS = {FLOAT: torch.float32, 10: torch.float16, 11: torch.float32, 16: torch.bfloat16}
INTEGERS = {UINT8: torch.uint8, INT8: torch.int8, 5: torch.int16, INT32: torch.int32, INT64: torch.int64, 9: torch.bool}
QUANTISED_RANGES = {
    UINT8: (0, 255),
    INT8: (-128, 127),
    4: (0, 65535),
    5: (-32768, 32767),
    21: (0, 15),
    22: (-8, 7),
    25: (0, 3),
    26: (-2, 1),
}


class Levels(NamedTuple):
    """Integers of the element type `kind`, held as floats so that gradients can pass through a quantised graph."""

    values: Tensor
    kind: int


def unsupported(what: str) -> UnscannableError:
    return UnscannableError(Cause.UNSUPPORTED, f"The ONNX graph uses {what[:300]}, which is not supported.")


def integer_type(kind: int) -> torch.dtype:
    if kind not in INTEGERS:
        raise unsupported(f"the element type numbered {kind}")
    return INTEGERS[kind]


def from_array(array: Any, kind: int) -> Tensor | Levels:
    if kind in FLOATS or kind in QUANTISED_RANGES:
        values = torch.from_numpy(np.array(array, np.float32))
        return values if kind in FLOATS else Levels(values, kind)
    dtype = integer_type(kind)
    return torch.from_numpy(np.array(array)).to(dtype)


def plain(value: Any) -> Any:
    """Levels as their floats."""
    return value.values if isinstance(value, Levels) else value


def exact(value: Any) -> Any:
    """Levels as true integers, which wrap and truncate."""
    return value.values.to(integer_type(value.kind)) if isinstance(value, Levels) else value


def kind_of(value: Tensor | Levels) -> int:
    if isinstance(value, Levels):
        return value.kind
    return next((kind for kind, dtype in INTEGERS.items() if dtype == value.dtype), FLOAT)


def cast(value: Tensor | Levels, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor | Levels:
    """The last two attributes only concern 8-bit floats, which are refused."""
    if to in FLOATS:
        return plain(value).to(FLOATS[to]).float()
    return value if to == kind_of(value) else exact(value).to(integer_type(to))
