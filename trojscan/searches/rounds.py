"""Candidates of a gradient search after some steps."""

from dataclasses import dataclass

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


@dataclass(frozen=True)
class Outcome:
    family: Budgeted
    screened: Round
    finalists: Round
    held_out: Sample
    stamped: Outputs  # (finalists, held-out images, ...)
