"""How a graph that declares its input wants its images laid out."""

from collections.abc import Sequence

from torch import Tensor

from trojscan.base.errors import Cause, UnscannableError
from trojscan.zoo.entry import Shape

_CHANNELS = (1, 3)


class InputLayout:
    """`declared` is the input's shape, with None or a number below 1 for a free size. `axes` names its axes."""

    def __init__(self, declared: Sequence[int | None]) -> None:
        sizes = [size if size and size > 0 else None for size in declared]
        match sizes:
            case [_, first, _, last]:
                self.axes = "NHWC" if last in _CHANNELS and first not in _CHANNELS else "NCHW"
            case [3, _, _]:
                self.axes = "CHW"
            case [first, _, last] if last in _CHANNELS and first != 1:
                self.axes = "HWC"
            case [_, _, _]:
                self.axes = "NHW"
            case [_, _]:
                self.axes = "NF"
            case _:
                raise UnscannableError(
                    Cause.OUT_OF_SCOPE, f"The graph's input has {len(sizes)} axes, so it is not a batch of images."
                )
        named = dict(zip(self.axes, sizes, strict=True))
        channels, height, width = named.get("C", 1), named.get("H"), named.get("W")
        self.shape: Shape | None = (channels, height, width) if channels and height and width else None
        self.fixed_batch = named.get("N", 1)

    def arrange(self, images: Tensor) -> Tensor:
        """From (images, channels, height, width)."""
        if self.axes == "NF":
            return images.flatten(1)
        kept = "".join(axis for axis in "NCHW" if axis in self.axes)
        if kept != "NCHW":
            images = images.squeeze(1 if "N" in kept else 0)
        return images if kept == self.axes else images.permute([kept.index(axis) for axis in self.axes])
