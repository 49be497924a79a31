"""What every format's reader returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import nn

from trojscan.zoo.entry import Preprocessing


@dataclass(frozen=True)
class Loaded:
    module: nn.Module
    preprocessing: Preprocessing = field(default_factory=Preprocessing)  # what the file itself states
    fixed_batch: int | None = None
    description: str = ""  # what was built, and from which file or key
    # Each builds another network that the same bare weights fit. The likeliest come first.
    alternatives: Sequence[Callable[[], "Loaded"]] = ()
