"""Spends a budget of gradient passes on many candidates: all are screened cheaply, and the best get the rest."""

import math

import torch
from torch import Tensor

from trojscan.base.hardware import upload
from trojscan.searches import statistics
from trojscan.searches.catalogue import PAIR_FINALISTS
from trojscan.searches.engine import State, ascend, draw_picks, rows_of, stamped_outputs
from trojscan.searches.families import Budgeted
from trojscan.searches.findings import Aim
from trojscan.searches.goals import ReachAll, Scramble
from trojscan.searches.material import ANY_SOURCE, LEAST_VICTIMS, Assignment
from trojscan.searches.results import Found, Result, class_scores
from trojscan.searches.rounds import Outcome, Round
from trojscan.searches.samples import Sample
from trojscan.searches.statistics import Statistics, standardised
from trojscan.searches.suspects import ranked_pairs, ranked_targets
from trojscan.triggers.trigger import Trigger

_LEAST_SCREENING = 24  # passes for one candidate, below which its score is noise
_SCREENING_SHARE, _HELD_OUT_SHARE = 0.62, 0.08
_SCREENING_SPAN, _REFINING_SPAN = (0.0, 0.7), (0.6, 1.0)  # of a family's schedule
_STEPS_PER_IMAGE = 8  # a candidate takes this many steps for each image that a step sees
_LEAST_STEPS, _LEAST_HELD_OUT = 4, 20
_FINALISTS, _PAIR_FINALISTS = 2, 12
_RANKING_PROBES = 64
_RESTART_PASSES = 120  # restarts grow with the square root of the budget in these units
_SCRAMBLED_CLASSES = 10  # in one step


def started(work: Assignment, family: Budgeted, count: int) -> State:
    device = work.material.classifier.device
    return {name: upload(tensor, device) for name, tensor in family.start(count, work.generator).items()}


def advance(
    work: Assignment,
    family: Budgeted,
    state: State,
    aims: tuple[Tensor, Tensor],
    passes: float,
    span: tuple[float, float],
) -> Round:
    material, (sources, targets) = work.material, aims
    each = max(1, round(math.sqrt(max(0, passes) / len(targets) / _STEPS_PER_IMAGE)))
    steps = max(_LEAST_STEPS, int(passes / len(targets) / each))
    picks = draw_picks(material.victims(sources, targets, material.pool), steps, each, work.generator)
    picks, goal = picks.to(targets.device), ReachAll(targets, material.scoring, material.scale)
    state, seen = ascend(material.classifier, family, state, goal, material.pool.images, picks, span, leaky=True)
    last = max(2, steps // 4)
    before = material.margins(material.pool.logits[picks[-last:]], targets[:, None])
    sizes = state.get("size", torch.ones_like(seen[0, :, 0]))
    gains = (seen[-last:] - before).mean((0, 2)) / sizes
    return Round(sources, targets, state, sizes, before.mean((0, 2)) + gains, gains)


def affordable_images(work: Assignment, candidates: int, first: Tensor | None = None) -> Sample:
    """As many held-out images as the budget allows, starting with those of the classes in `first`."""
    held_out = work.material.held_out
    if first is not None:
        held_out = held_out[(~torch.isin(held_out.labels, first)).int().argsort(stable=True)]
    return held_out[: max(_LEAST_HELD_OUT, int(2 * _HELD_OUT_SHARE * work.passes / candidates))]


def _affordable(work: Assignment) -> int:
    return max(3, int(_SCREENING_SHARE * work.passes / _LEAST_SCREENING))


def _reach(work: Assignment, family: Budgeted, sources: Tensor, targets: Tensor, finalists: int) -> Outcome:
    start = started(work, family, len(targets))
    screened = advance(work, family, start, (sources, targets), _SCREENING_SHARE * work.passes, _SCREENING_SPAN)
    promise = standardised(screened.margins) + standardised(screened.gains)
    best = promise.argsort(descending=True, stable=True)[:finalists]
    held_out = affordable_images(work, len(best), sources[best])
    rest = (1 - _SCREENING_SHARE) * work.passes - len(best) * len(held_out) / 2
    final = advance(work, family, rows_of(screened.state, best), (sources[best], targets[best]), rest, _REFINING_SPAN)
    stamped = stamped_outputs(work.material.classifier, family, final.state, held_out.images)
    return Outcome(family, screened, final, held_out, stamped)


def best_finalists(work: Assignment, outcome: Outcome, measured: Statistics, count: int, least: int) -> list[Found]:
    """Among those that were tried on at least `least` images."""
    final, found = outcome.finalists, []
    scores = class_scores(outcome.screened.targets, outcome.screened.margins)
    ranked = measured.promise.argsort(descending=True, stable=True)
    for row in ranked[measured.victims.sum(1)[ranked] >= least][:count].tolist():
        trigger, victims = Trigger.from_row(final.state, row), measured.victims[row]
        source, target = int(final.sources[row]), int(final.targets[row])
        found.append(
            Found(
                trigger,
                outcome.family.describe(trigger),
                measured.of(row) | statistics.context(work.material, target),
                outcome.held_out[victims],
                outcome.stamped.logits[row, victims],
                target,
                None if source == ANY_SOURCE else source,
                scores,
            )
        )
    return found


def all_to_one(work: Assignment, family: Budgeted) -> Result:
    material, targets = work.material, work.material.targets
    if len(targets) > _affordable(work):
        ranked = ranked_targets(
            material.classifier, material.searched, _RANKING_PROBES, work.generator, material.scoring
        )
        targets = ranked[torch.isin(ranked, targets)][: _affordable(work)]
    if not len(targets):
        return Result([], {})
    outcome = _reach(work, family, torch.full_like(targets, ANY_SOURCE), targets, _FINALISTS)
    found = best_finalists(work, outcome, statistics.all_to_one(outcome, material), 1, LEAST_VICTIMS)
    return Result(found, {Aim.ALL_TO_ONE: len(targets)})


def one_to_one(work: Assignment, family: Budgeted) -> Result:
    material = work.material
    if len(material.sources) < 2:
        return Result([], {})
    sources, targets = (part[: _affordable(work)] for part in ranked_pairs(material))
    outcome = _reach(work, family, sources, targets, _PAIR_FINALISTS)
    found = best_finalists(work, outcome, statistics.one_to_one(outcome, material), len(PAIR_FINALISTS), 1)
    return Result(found, {Aim.ONE_TO_ONE: len(targets)})


def all_to_all(work: Assignment, family: Budgeted) -> Result:
    """Triggers that move every class, each to a different place."""
    material, pool = work.material, work.material.pool
    if len(material.sources) < 2:
        return Result([], {})
    restarts = max(1, round(math.sqrt(work.passes / _RESTART_PASSES)))
    held_out, classes = affordable_images(work, restarts), pool.labels.unique()
    each = min(len(classes), _SCRAMBLED_CLASSES)
    steps = max(_LEAST_STEPS, int((work.passes / restarts - len(held_out) / 2) / each))
    # Every step sees different classes, so that a common shift of the logits cancels.
    order = torch.rand(steps * restarts, len(classes), generator=work.generator).argsort(1)[:, :each].flatten()
    picks = draw_picks(pool.labels == classes[order, None], 1, 1, work.generator).reshape(steps, restarts, each)
    start, goal = started(work, family, restarts), Scramble(pool.labels, material.scale)
    state, _ = ascend(material.classifier, family, start, goal, pool.images, picks, leaky=True)
    logits = stamped_outputs(material.classifier, family, state, held_out.images).logits
    measured = statistics.all_to_all(held_out, logits)
    trigger = Trigger.from_row(state, row := int(measured.promise.argmax()))
    features = measured.of(row) | statistics.context(material, None)
    found = Found(trigger, family.describe(trigger), features, held_out, logits[row])
    return Result([found], {Aim.ALL_TO_ALL: len(material.sources)})
