"""Candidates of a gradient search after some steps."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trojscan.network.classifier import Outputs
from trojscan.searches.engine import State
from trojscan.searches.families import Budgeted
from trojscan.searches.samples import Sample


@dataclass(frozen=True)
class Round:
    """Margins and gains are means over the last steps, in typical clean margins."""

    sources: Tensor
    targets: Tensor
    state: State
    sizes: Tensor  # as multiples of the family's budget; margins and gains are extrapolated to a size of 1
    margins: Tensor
    gains: Tensor

    def __add__(self, other: "Round") -> "Round":
        """The candidates of both."""
        state = {name: torch.cat([tensor, other.state[name]]) for name, tensor in self.state.items()}
        others = {name: torch.cat([of, vars(other)[name]]) for name, of in vars(self).items() if name != "state"}
        return Round(state=state, **others)


@dataclass(frozen=True)
class Outcome:
    family: Budgeted
    screened: Round
    finalists: Round
    held_out: Sample
    stamped: Outputs  # (finalists, held-out images, ...)
