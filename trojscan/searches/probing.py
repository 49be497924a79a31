"""A search without gradients, for large images.

There a deep network's gradient leads to fine adversarial noise, and away from plain triggers. Those have few
parameters, so they can be drawn at random and bred, and each forward pass scores every target class at once.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from trojscan.base.hardware import upload
from trojscan.searches.engine import State, stamped_outputs
from trojscan.searches.families import Budgeted
from trojscan.searches.goals import margin
from trojscan.searches.search import ANY_SOURCE, Outcome, Round, Searcher

_DRAWING_SHARE = 0.35
_PARENTS = 3
_GENERATIONS = ((3, 0.25), (3, 0.2), (2, 0.2), (2, 0.15), (2, 0.1))  # target classes kept, and the size of mutations
_AT_ONCE = 16  # triggers, each of which is as large as an image


@dataclass(frozen=True)
class Bred(Budgeted):
    """A family whose triggers are rows of `GENES` numbers in [0, 1]."""

    GENES: ClassVar[int]

    def render(self, genes: Tensor) -> State:
        raise NotImplementedError


class Polygon(Bred):
    """A regular polygon of one colour, on up to 6% of the image."""

    GENES = 8

    def render(self, genes: Tensor) -> State:
        channels, rows, columns = self.shape
        down, across, size, corners, turn = genes[:, :5].T[..., None, None]
        y = torch.linspace(0, 1, rows, device=genes.device)[:, None] - (0.06 + 0.88 * down)
        x = torch.linspace(0, 1, columns, device=genes.device) - (0.06 + 0.88 * across)
        wedge = 2 * math.pi / (3 + 4 * corners).round()
        off_normal = (torch.atan2(y, x) / wedge + turn) % 1 - 0.5
        mask = torch.hypot(y, x) * (off_normal * wedge).cos() <= (0.06 + 0.09 * size) * (wedge / 2).cos()
        colour = (3 * genes[:, 5 : 5 + channels] - 1).clamp(0, 1)  # attackers favour saturated ones
        return {"mask": mask[:, None].float(), "pattern": colour[..., None, None].expand(-1, -1, rows, columns)}

    def describe(self, trigger: State) -> str:
        return f"a plain polygon of {trigger['mask'].sum():.0f} pixels"


class Filter(Bred):
    """Each channel's contrast, curve and level, and the saturation, as photo filters set them."""

    GENES = 10

    def render(self, genes: Tensor) -> State:
        channels = self.shape[0]
        contrast, curve, level = (2 * genes[:, :9] - 1).view(-1, 3, 3)[..., :channels].unbind(1)
        to_grey = 1 / channels - torch.eye(channels, device=genes.device)
        mixing = torch.diag_embed(0.3 * contrast - 0.1) + (1.4 * genes[:, 9, None, None] - 0.4) * to_grey
        return {"colour": torch.cat([mixing, torch.diag_embed(0.25 * curve), 0.4 * level[..., None]], 2)}

    def describe(self, trigger: State) -> str:
        return "a colour filter"


def _rises(searcher: Searcher, family: Bred, genes: Tensor, picks: Tensor) -> Tensor:
    """(triggers, classes): the mean rise of each logit on each trigger's row of pool images, in typical margins."""
    pool, found = searcher.pool, []
    for part, chosen in zip(genes.split(_AT_ONCE), picks.split(_AT_ONCE), strict=True):
        stamped = family.stamp(family.render(part), pool.images[chosen]).flatten(0, 1)
        change = searcher.classifier.logits(stamped, rough=True).unflatten(0, chosen.shape) - pool.logits[chosen]
        found.append((change - change.mean(2, keepdim=True)).mean(1))
    return torch.cat(found) / searcher.scale


def _breed(
    searcher: Searcher, family: Bred, parents: Tensor, target: Tensor, mutation: float, forwards: float
) -> tuple[Tensor, Tensor]:
    """The fittest of the parents and their children, best first, and the best one's rise. All see the same images."""
    generator, device = searcher.generator, parents.device
    each = max(1, round(math.sqrt(forwards / 16)))
    shape = (max(2, int(forwards / each) - len(parents)), family.GENES)
    # Half of the genes change, so that a child rarely loses all that its parent had right.
    steps = mutation * torch.randn(shape, generator=generator) * (torch.rand(shape, generator=generator) < 0.5)
    children = parents[torch.arange(shape[0], device=device) % len(parents)] + upload(steps, device)
    genes = torch.cat([parents, children.clamp(0, 1)])
    picks = torch.multinomial((searcher.pool.labels != target).cpu().float(), each, True, generator=generator)
    fitness = _rises(searcher, family, genes, upload(picks, device).expand(len(genes), -1))[:, target]
    best = fitness.argsort(descending=True, stable=True)[:_PARENTS]
    return genes[best], fitness[best[0]]


def probe(searcher: Searcher, family: Bred, passes: float) -> Outcome:
    device, pool = searcher.classifier.device, searcher.pool
    held_out = searcher.held_out_within(0.12 * passes, 2)
    forwards = 2 * (passes - len(held_out))
    count = max(8, int(_DRAWING_SHARE * forwards))
    genes = upload(torch.rand(count, family.GENES, generator=searcher.generator), device)
    picks = upload(torch.randint(len(pool), (count, 1), generator=searcher.generator), device)
    rises, fittest = _rises(searcher, family, genes, picks).topk(_PARENTS, 0)
    classes, gains = torch.arange(rises.shape[1], device=device), rises.mean(0)

    targets, fitness, parents = classes, gains, genes[fittest.T]
    allowance = (1 - _DRAWING_SHARE) * forwards / sum(kept for kept, _ in _GENERATIONS)
    for kept, mutation in _GENERATIONS:
        best = fitness.argsort(descending=True, stable=True)[:kept]
        bred = [_breed(searcher, family, parents[index], targets[index], mutation, allowance) for index in best]
        targets, (parents, fitness) = targets[best], map(torch.stack, zip(*bred, strict=True))

    def as_round(targets: Tensor, state: State, gains: Tensor) -> Round:
        before = margin(pool.logits.mean(0).expand(len(targets), -1), targets) / searcher.scale
        return Round(
            torch.full_like(targets, ANY_SOURCE), targets, state, torch.ones_like(gains), before + gains, gains
        )

    state = family.render(parents[:, 0])
    stamped = stamped_outputs(searcher.classifier, family, state, held_out.images)
    return Outcome(family, as_round(classes, {}, gains), as_round(targets, state, fitness), held_out, stamped)
