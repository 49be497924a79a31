"""Spends a budget of passes on many candidates: all are screened cheaply, and the best get the rest."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from trojscan.base.hardware import upload
from trojscan.network.classifier import Classifier, Outputs
from trojscan.searches.engine import State, descend, draw_picks, select, stamped_outputs
from trojscan.searches.families import Budgeted
from trojscan.searches.goals import ReachAll, Scramble, margin
from trojscan.searches.samples import Sample, split, with_shifts

ANY_SOURCE = -1
_LEAST_SCREENING = 24  # passes for one candidate, below which its score is noise
_SCREENING_SHARE = 0.62


@dataclass(frozen=True)
class Round:
    """Candidates after some steps. Margins and gains are means over their last steps, in typical clean margins."""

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


def standardised(values: Tensor) -> Tensor:
    """Distance from the median, in mean absolute deviations."""
    centred = values - values.median()
    return centred / (centred.abs().mean() + 1e-9)


def ease(margins: Tensor, gains: Tensor) -> Tensor:
    """The logarithm of how many times over a trigger covers the distance to its target."""
    return (gains.clamp_min(0.05) / (gains - margins).clamp_min(0.3)).log()


def victims(sources: Tensor, targets: Tensor, labels: Tensor) -> Tensor:
    """(candidates, images): which images each candidate should move."""
    return torch.where(sources[:, None] == ANY_SOURCE, labels != targets[:, None], labels == sources[:, None])


def _schedule(passes: float) -> tuple[int, int]:
    """Steps, and images in each."""
    each = max(1, round(math.sqrt(passes / 8)))
    return max(4, int(passes / each)), each


class Searcher:
    def __init__(self, classifier: Classifier, sample: Sample, generator: torch.Generator, scale: float) -> None:
        """Margins are measured in units of `scale`."""
        self.classifier, self.generator, self.scale = classifier, generator, scale
        searched, self.held_out = split(sample)
        self.pool = with_shifts(searched)
        self._sample = sample

    @cached_property
    def clean_features(self) -> Tensor:
        return self.classifier.outputs(self._sample.images).features

    def _start(self, family: Budgeted, count: int) -> State:
        state = family.start(count, self.generator)
        return {name: upload(tensor, self.classifier.device) for name, tensor in state.items()}

    def _advance(
        self, family: Budgeted, state: State, sources: Tensor, targets: Tensor, passes: float, span: tuple[float, float]
    ) -> Round:
        steps, each = _schedule(passes / len(targets))
        picks = draw_picks(victims(sources, targets, self.pool.labels), steps, each, self.generator).to(targets.device)
        state, seen = descend(
            self.classifier, family, state, ReachAll(targets, self.scale), self.pool.images, picks, span, leaky=True
        )
        last = max(2, steps // 4)
        before = margin(self.pool.logits[picks[-last:]], targets[:, None]) / self.scale
        sizes = state.get("size", torch.ones_like(seen[0, :, 0]))
        gains = (seen[-last:] - before).mean((0, 2)) / sizes
        return Round(sources, targets, state, sizes, before.mean((0, 2)) + gains, gains)

    def held_out_within(self, passes: float, candidates: int, first: Tensor | None = None) -> Sample:
        """As many held-out images as the passes allow, starting with those of the classes in `first`."""
        held_out = self.held_out
        if first is not None:
            held_out = held_out[(~torch.isin(held_out.labels, first)).int().argsort(stable=True)]
        return held_out[: max(8, int(2 * passes / candidates))]

    def reach(self, family: Budgeted, sources: Tensor, targets: Tensor, passes: float, finalists: int) -> Outcome:
        """Candidates come most likely first; those that the budget cannot screen are left out."""
        count = max(min(3, len(targets)), int(_SCREENING_SHARE * passes / _LEAST_SCREENING))
        sources, targets = sources[:count], targets[:count]
        screened = self._advance(
            family, self._start(family, len(targets)), sources, targets, _SCREENING_SHARE * passes, (0, 0.7)
        )
        promise = standardised(screened.margins) + standardised(screened.gains)
        best = promise.argsort(descending=True, stable=True)[:finalists]
        held_out = self.held_out_within(0.08 * passes, len(best), sources[best])
        rest = (1 - _SCREENING_SHARE) * passes - len(best) * len(held_out) / 2
        final = self._advance(family, select(screened.state, best), sources[best], targets[best], rest, (0.6, 1))
        return Outcome(
            family, screened, final, held_out, stamped_outputs(self.classifier, family, final.state, held_out.images)
        )

    def scramble(self, family: Budgeted, passes: float, restarts: int) -> tuple[State, Sample, Tensor]:
        """Triggers that move every class, each to a different place; the held-out images; and their stamped logits."""
        held_out = self.held_out_within(0.1 * passes, restarts)
        passes = passes / restarts - len(held_out) / 2
        classes = self.pool.labels.unique()
        each = min(len(classes), 10, max(2, int(passes / 16)))
        steps = max(4, int(passes / each))
        # Every step sees different classes, so that a common shift of the logits cancels.
        order = torch.rand(steps * restarts, len(classes), generator=self.generator).argsort(1)[:, :each].flatten()
        picks = draw_picks(self.pool.labels == classes[order, None], 1, 1, self.generator).reshape(
            steps, restarts, each
        )
        goal = Scramble(self.pool.labels, self.scale)
        state, _ = descend(
            self.classifier, family, self._start(family, restarts), goal, self.pool.images, picks, leaky=True
        )
        return state, held_out, stamped_outputs(self.classifier, family, state, held_out.images).logits
