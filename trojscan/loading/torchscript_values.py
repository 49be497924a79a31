"""The values of TorchScript code that Python has no type for."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

from torch import Tensor

from trojscan.base.errors import Cause, UnscannableError
from trojscan.loading.torchscript_code import Class, needs_trust


def keeps_state(what: str) -> UnscannableError:
    return UnscannableError(
        Cause.UNSUPPORTED,
        f"The model changes {what[:100]} from one call to the next, so a later call could differ from those scanned; "
        "export it in eval mode, or review its code.",
    )


@dataclass(eq=False, repr=False)
class Instance:
    kind: Class
    attributes: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, repr=False)
class Member:
    """Of an enumeration."""

    kind: Class
    name: str
    value: Any


class Fields(tuple[Any, ...]):
    """A named tuple."""

    names: list[str]


@dataclass(eq=False, repr=False)
class Quantised:
    """`values` are the real numbers that the integers stand for. Weights have no further use for their scale."""

    values: Tensor
    scale: float = 1.0
    zero: int = 0
    dtype: int = 13


@dataclass(frozen=True, eq=False, repr=False)
class Packed:
    """The weights of a quantised layer, with a convolution's stride, padding, dilation and groups."""

    weight: Tensor
    bias: Tensor | None
    options: tuple[Any, ...] = ()


class Message:
    """Text that TorchScript might spell in another way, so that it can be raised but not compared."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text

    def __eq__(self, other: object) -> NoReturn:
        raise needs_trust("a comparison of formatted text")
