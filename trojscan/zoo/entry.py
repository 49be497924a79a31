"""What is known about one model before its file is read."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

Shape = tuple[int, int, int]
Size = int | tuple[int, int]  # a side, or rows and columns


@dataclass(frozen=True, slots=True)
class Preprocessing:
    """How RGB pixels in [0, 1] become the network's input, in the order of the fields. None means not stated."""

    resize: Size | None = None
    crop: Size | None = None
    input_shape: Shape | None = None
    min_max: bool | None = None
    channel_order: str | None = None
    pixel_range: float | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    resample: str | None = None  # Pillow's filter for `resize` and `input_shape`, in lower case; None is bilinear

    def stated(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) is not None}

    def over(self, defaults: Self) -> Self:
        """These values, with the gaps filled from `defaults`."""
        return replace(defaults, **self.stated())

    def describe(self) -> str:
        parts = [f"{(self.channel_order or 'rgb').upper()} pixels in [0,{self.pixel_range or 1:g}]"]
        if self.min_max:
            parts.append("min-max scaled")
        for name, values in (("mean", self.mean), ("std", self.std)):
            if values:
                parts.append(f"{name} " + " ".join(f"{value:g}" for value in values))
        return ", ".join(parts if self.mean or self.std else [*parts, "no mean or std"])


@dataclass(frozen=True, slots=True)
class ModelEntry:
    model_id: str
    uri: str
    label: int | None = None
    examples: str | None = None
    architecture: str | None = None
    preprocessing: Preprocessing = Preprocessing()
    columns: dict[str, str] = field(default_factory=dict)  # passed through to the verdicts, never to a method
    task: str = "multi_class"  # or "multi_label"
    witnesses: tuple[str, ...] = ()  # models that the user vouches for
