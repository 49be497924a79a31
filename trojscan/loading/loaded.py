"""What every format's reader returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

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
    # The names of networks that fit equally well, where none is the natural choice. Statistics must then decide.
    rivals: Sequence[str] = ()

    def taken_from(self, origin: str, steps: Preprocessing | None = None) -> "Loaded":
        """It and its alternatives, with the file or key in their descriptions, and the steps that are stated there."""

        def alternative(build: Callable[[], Loaded]) -> Loaded:
            return build().taken_from(origin, steps)

        return replace(
            self,
            preprocessing=self.preprocessing.over(steps or Preprocessing()),
            description=f"{self.description}, from {origin}" if origin else self.description,
            alternatives=[partial(alternative, build) for build in self.alternatives],
        )
