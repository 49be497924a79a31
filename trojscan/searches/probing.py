"""The funnel for plain stimuli, without gradients: screen many, race the best, breed the winners, examine one.

A backdoor answers to far more than its own trigger, and each forward pass scores every target at once. On large images
a gradient would lead to fine adversarial noise instead.

Margins are in typical clean margins, and a gain is the rise of the target's margin.
"""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from trojscan.base.hardware import upload
from trojscan.network.classifier import Outputs
from trojscan.searches import examination
from trojscan.searches.engine import draw_picks, groups_of
from trojscan.searches.findings import Aim
from trojscan.searches.material import ANY_SOURCE, Assignment
from trojscan.searches.results import Found, Result, class_scores
from trojscan.searches.statistics import NEGLIGIBLE
from trojscan.searches.stimuli import Stimuli

_SPLITTING_SHARE, _RACE_SHARE = 0.2, 0.3  # of a stage's forwards; breeding gets the rest
_RACE_IMAGES, _BREEDING_IMAGES, _BYSTANDERS = 4, 3, 2
_ONE_AIM_SHARE = 0.3  # of the race at most, so that one easy class or image cannot fill it
_PARENTS = 3
_GENERATIONS = ((2, 0.25), (1, 0.2), (1, 0.15), (1, 0.1))  # aims kept, and the size of mutations
_MUTATED_SHARE = 0.4  # of the genes, so that a child rarely loses all that its parent had right
_HOPELESS_MARGIN = -0.6  # breeding cannot make a trigger of less, so its passes are saved
# Poisoning leaves a source class near its target, so a pair is judged mostly by where it ends and little by its gain.
_PAIR_GAIN_WEIGHT = 0.3
_SHAKEN_COPIES = 3
_BREADTH_QUANTILE = 0.9


@dataclass(frozen=True)
class Funnel:
    """Each stage's share of the forwards. The examination takes the rest."""

    screen: float
    all_to_one: float = 0.0
    one_to_one: float = 0.0
    all_to_all: bool = False  # whether to try the best pair's trigger as an all-to-all one


class _Effect(NamedTuple):
    margins: Tensor
    gains: Tensor
    unexplained: Tensor

    def fitness(self, pairs: bool) -> Tensor:
        reach = self.margins + _PAIR_GAIN_WEIGHT * self.gains if pairs else self.gains
        return reach + self.unexplained


@dataclass(frozen=True)
class _Screen:
    genes: Tensor  # (trials, stimuli on the image, genes)
    images: Tensor
    effect: _Effect  # (trials, targets)
    told: Tensor  # whether the trial's image says anything about that target


@dataclass(frozen=True)
class _Line:
    """The best stimuli so far for one source and target, and the mean margin that the first reached."""

    source: int
    target: int
    genes: Tensor
    margin: float
    fitness: float


def _spread_over_aims(order: Tensor, aims: Tensor, count: int) -> Tensor:
    """The first `count` of `order`, with no more than a share from one row of `aims`."""
    seen: Counter[tuple[int, ...]] = Counter()
    kept = []
    for place, aim in enumerate(map(tuple, aims[order].tolist())):
        seen[aim] += 1
        if seen[aim] <= max(_PARENTS, _ONE_AIM_SHARE * count):
            kept.append(place)
    return order[kept[:count]]


class _Prober:
    def __init__(self, work: Assignment, family: Stimuli) -> None:
        self.work, self.material, self.family = work, work.material, family
        self.images, self.device = work.material.searched, work.material.classifier.device
        self.before = self.material.scoring.every_margin(self.images.logits) / self.material.scale

    def effect(self, genes: Tensor, picks: Tensor) -> _Effect:
        """(trials, images, targets). `genes` are (trials, stimuli, genes), all stamped on the trial's `picks`."""
        material, found = self.material, []
        for group in groups_of(len(genes), picks.shape[1], material.classifier):
            stamped = self.images.images[picks[group]]
            for layer in genes[group].unbind(1):
                stamped = self.family.stamp(layer, stamped)
            found.append(material.classifier.outputs(stamped.flatten(0, 1), rough=True))
        outputs = Outputs(*(torch.cat(parts).unflatten(0, picks.shape) for parts in zip(*found, strict=True)))
        margins = material.scoring.every_margin(material.tamed(outputs.logits)) / material.scale
        gains = margins - self.before[picks]
        if not material.is_own_witness:
            return _Effect(margins, gains, torch.zeros_like(gains))
        unexplained = material.unexplained(outputs, self.images.indices[picks])
        # A network that blows up is unexplained in every direction, so no more than the gain counts.
        return _Effect(margins, gains, unexplained.minimum(gains.clamp_min(0)))

    def tried(self, genes: Tensor, targets: Tensor, picks: Tensor) -> _Effect:
        """Each single stimulus's mean effect on its own target."""
        rows = torch.arange(len(genes), device=self.device)
        return _Effect(*(values[rows, :, targets].mean(1) for values in self.effect(genes[:, None], picks)))

    def draw(self, eligible: Tensor, each: int) -> Tensor:
        return upload(draw_picks(eligible, 1, each, self.work.generator)[0], self.device)

    def victims(self, sources: Tensor, targets: Tensor) -> Tensor:
        return self.material.victims(sources, targets, self.images)

    def screen(self, forwards: float) -> _Screen:
        """Classes take turns, so that one source is not lost among the others."""
        count, classes = int(forwards), self.images.labels.unique()
        genes = self.work.uniform(count, self.family.TOGETHER, self.family.GENES)
        picks = self.draw(self.images.labels == classes[torch.arange(count) % len(classes), None], 1)
        effect, images = _Effect(*(values[:, 0] for values in self.effect(genes, picks))), picks[:, 0]
        searched = torch.isin(torch.arange(effect.margins.shape[1], device=self.device), self.material.targets)
        told = searched & ~self.material.scoring.reached(self.images.logits[images])
        return _Screen(genes, images, effect, told)

    def entrants(self, screen: _Screen, forwards: float, count: int, pairs: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The screen's best single stimuli: their genes, sources and targets."""
        labels, together = self.images.labels[screen.images], self.family.TOGETHER
        told = screen.told & torch.isin(labels, self.material.sources)[:, None] if pairs else screen.told
        scores, targets = screen.effect.fitness(pairs).masked_fill(~told, -torch.inf).max(1)
        aims = torch.stack([labels if pairs else torch.full_like(labels, ANY_SOURCE), targets], 1)
        order = scores.argsort(descending=True, stable=True)[: int(told.any(1).sum())]
        trials = _spread_over_aims(order, aims, max(count, int(forwards / together)) if together > 1 else count)
        genes, aims = screen.genes[trials].flatten(0, 1), aims[trials].repeat_interleave(together, 0)
        if together > 1:
            alone = self.tried(genes, aims[:, 1], screen.images[trials].repeat_interleave(together)[:, None])
            best = _spread_over_aims(alone.fitness(pairs).argsort(descending=True, stable=True), aims, count)
            genes, aims = genes[best], aims[best]
        return genes, aims[:, 0], aims[:, 1]

    def race(self, screen: _Screen, forwards: float, pairs: bool) -> list[_Line]:
        """Tries the screen's best on more images. Returns a line for each aim, best first."""
        share = _RACE_SHARE + _SPLITTING_SHARE * (self.family.TOGETHER == 1)
        count = max(2, int(forwards * share / (_RACE_IMAGES + _BYSTANDERS * pairs)))
        genes, sources, targets = self.entrants(screen, forwards * _SPLITTING_SHARE, count, pairs)
        effect = self.tried(genes, targets, self.draw(self.victims(sources, targets), _RACE_IMAGES))
        if pairs:  # what gains on every class paints the target in, and is no source-specific trigger
            others = self.victims(torch.full_like(sources, ANY_SOURCE), targets) & ~self.victims(sources, targets)
            elsewhere = self.tried(genes, targets, self.draw(others, _BYSTANDERS)).gains
            effect = effect._replace(gains=effect.gains - elsewhere.clamp_min(0))
        margins, fitness = effect.margins, effect.fitness(pairs)
        order, lines = fitness.argsort(descending=True, stable=True), []
        for source, target in dict.fromkeys(zip(sources[order].tolist(), targets[order].tolist(), strict=True)):
            best = order[(sources[order] == source) & (targets[order] == target)][:_PARENTS]
            lines.append(_Line(source, target, genes[best], float(margins[best[0]]), float(fitness[best[0]])))
        return lines

    def shaken(self, genes: Tensor, copies: int) -> Tensor:
        genes = genes.repeat_interleave(copies, 0)
        return self.family.shaken(genes, self.work.normal(*genes.shape))

    def bred(self, line: _Line, mutation: float, forwards: float) -> _Line:
        """The fittest of the parents and their children. All see the same images, and are shaken first."""
        size = (max(2, int(forwards / _BREEDING_IMAGES) - len(line.genes)), self.family.GENES)
        changes = mutation * self.work.normal(*size) * (self.work.uniform(*size) < _MUTATED_SHARE)
        children = line.genes[torch.arange(size[0], device=self.device) % len(line.genes)] + changes
        genes = torch.cat([line.genes, children.clamp(0, 1)])
        source, target = torch.tensor([[line.source], [line.target]], device=self.device)
        picks = self.draw(self.victims(source, target), _BREEDING_IMAGES).repeat(len(genes), 1).view(-1, 1)
        found = self.tried(self.shaken(genes, _BREEDING_IMAGES), target.expand(len(picks)), picks)
        effect = _Effect(*(values.view(len(genes), -1).mean(1) for values in found))
        margins, fitness = effect.margins, effect.fitness(line.source != ANY_SOURCE) - self.family.extravagance(genes)
        best = fitness.argsort(descending=True, stable=True)[:_PARENTS]
        return _Line(line.source, line.target, genes[best], float(margins[best[0]]), float(fitness[best[0]]))

    def best(self, screen: _Screen, forwards: float, pairs: bool) -> Found:
        raced = lines = self.race(screen, forwards, pairs)
        allowance = forwards * (1 - _RACE_SHARE - _SPLITTING_SHARE) / sum(kept for kept, _ in _GENERATIONS)
        for kept, mutation in _GENERATIONS if max(line.margin for line in raced) > _HOPELESS_MARGIN else ():
            lines = sorted((self.bred(line, mutation, allowance) for line in lines[:kept]), key=lambda x: -x.fitness)
        line, trigger = lines[0], self.family.trigger(lines[0].genes[0])
        # A class has few unseen images, so a pair's trigger is also tried on them shaken.
        copies = self.shaken(line.genes[:1], _SHAKEN_COPIES)
        copies = copies[(copies != line.genes[0]).any(1) & pairs]
        found = examination.examine(
            self.material,
            trigger,
            self.family.describe(trigger),
            line.target,
            line.source if pairs else None,
            [self.family.trigger(genes) for genes in copies],
        )
        best_gains = screen.effect.gains.masked_fill(~screen.told, -torch.inf).amax(0)[self.material.targets]
        found.class_scores.update(class_scores(self.material.targets, best_gains.clamp_min(0)))
        found.features.update(
            self.standing(screen, raced, line), modest=-float(self.family.extravagance(line.genes)[0])
        )
        return found

    def standing(self, screen: _Screen, raced: list[_Line], line: _Line) -> dict[str, float]:
        """How the line's aim fared against the others, before any breeding."""
        told = screen.told[:, line.target]
        if line.source != ANY_SOURCE:
            told = told & (self.images.labels[screen.images] == line.source)
        gains, usual = screen.effect.gains[told, line.target], screen.effect.gains[screen.told].square().mean().sqrt()
        own = next(other for other in raced if (other.source, other.target) == (line.source, line.target))
        rival = max((other.fitness for other in raced if other.target != line.target), default=own.fitness - 1)
        measured = {
            "raced": torch.tensor(own.margin),
            "bred": torch.tensor(line.margin),
            "lead": torch.tensor(own.fitness - rival),
            "breadth": gains.quantile(_BREADTH_QUANTILE),
            "over_usual": (gains.quantile(_BREADTH_QUANTILE) / (usual + NEGLIGIBLE)),
            "selective": gains.max() - gains.median(),
        }
        calm = -float((usual + NEGLIGIBLE).log())
        return {name: float(value.asinh()) for name, value in measured.items()} | {"calm": calm}


def probe(work: Assignment, family: Stimuli, funnel: Funnel) -> Result:
    material, forwards = work.material, 2 * work.passes
    if not len(material.targets):
        return Result([], {})
    prober = _Prober(work, family)
    screen = prober.screen(funnel.screen * forwards)
    found, covered = [], {}
    if funnel.all_to_one:
        found.append(prober.best(screen, funnel.all_to_one * forwards, pairs=False))
        covered[Aim.ALL_TO_ONE] = len(material.targets)
    if funnel.one_to_one and work.pairs and len(material.sources) > 1:
        found.append(prober.best(screen, funnel.one_to_one * forwards, pairs=True))
        covered[Aim.ONE_TO_ONE] = int((material.sources[:, None] != material.targets).sum())
        if funnel.all_to_all:
            found.append(examination.examine_scrambling(material, found[-1].trigger, found[-1].description))
            covered[Aim.ALL_TO_ALL] = len(material.sources)
    return Result(found, covered)
