"""Searches each trigger family for a small change that moves unseen images as only a backdoor would."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from trojscan.base.settings import is_large
from trojscan.methods.subject import Brief, Evidence, Finding, Subject, class_scores, preview
from trojscan.searches import statistics
from trojscan.searches.engine import State, select
from trojscan.searches.families import Additive, Budgeted, Colour, Mask, Warp
from trojscan.searches.probing import Bred, Filter, Polygon, probe
from trojscan.searches.samples import Sample
from trojscan.searches.search import ANY_SOURCE, Outcome, Searcher
from trojscan.searches.statistics import Statistics
from trojscan.searches.suspects import ranked_pairs, ranked_targets
from trojscan.triggers.trigger import TRIGGER_PARTS
from trojscan.zoo.entry import Shape

_PREVIEWS = 4
_USUAL_MARGIN = 5.0  # of a trained classifier on its own images, in logits


@dataclass(frozen=True)
class _Result:
    features: dict[str, float]
    trigger: State  # of one candidate
    images: Sample  # the held-out images that it should move
    after: Tensor  # their classes once stamped
    target: int | None = None
    source: int | None = None
    scores: dict[str, float] | None = None
    targets_searched: int | None = None


def _best(found: Statistics, state: State, held_out: Sample, logits: Tensor) -> tuple[int, _Result | None]:
    best = int(found.promise.masked_fill(~found.victims.any(1), -torch.inf).argmax())
    if not (moved := found.victims[best]).any():
        return best, None
    features = {name: float(values[best]) for name, values in found.features.items()}
    return best, _Result(features, select(state, slice(best, best + 1)), held_out[moved], logits[best, moved].argmax(1))


def _best_finalist(found: Statistics, outcome: Outcome) -> _Result | None:
    final, screened = outcome.finalists, outcome.screened
    best, result = _best(found, final.state, outcome.held_out, outcome.stamped.logits)
    source = None if final.sources[best] == ANY_SOURCE else int(final.sources[best])
    scores = class_scores(screened.targets, screened.margins)
    searched = len(screened.targets.unique())
    return result and replace(
        result, target=int(final.targets[best]), source=source, scores=scores, targets_searched=searched
    )


def _all_to_one(searcher: Searcher, family: Budgeted, passes: float, targets: Tensor) -> _Result | None:
    outcome = searcher.reach(family, torch.full_like(targets, ANY_SOURCE), targets, passes, finalists=2)
    return _best_finalist(statistics.all_to_one(outcome, searcher), outcome)


def _one_to_one(searcher: Searcher, family: Budgeted, passes: float, _: Tensor) -> _Result | None:
    searched = searcher.pool.labels.unique()
    sources = searched[torch.isin(searched, searcher.held_out.labels)]
    if len(sources) < 2 or searcher.classifier.classes < 3:
        return None
    outcome = searcher.reach(family, *ranked_pairs(searcher.classifier, searcher.pool, sources), passes, finalists=12)
    return _best_finalist(statistics.one_to_one(outcome, searcher), outcome)


def _all_to_all(searcher: Searcher, family: Budgeted, passes: float, _: Tensor) -> _Result | None:
    state, held_out, logits = searcher.scramble(family, passes, restarts=max(1, round(math.sqrt(passes / 120))))
    return _best(statistics.all_to_all(held_out, logits), state, held_out, logits)[1]


def _probed(searcher: Searcher, family: Budgeted, passes: float, _: Tensor) -> _Result | None:
    assert isinstance(family, Bred)
    outcome = probe(searcher, family, passes)
    return _best_finalist(statistics.plain_trigger(outcome, searcher), outcome)


@dataclass(frozen=True)
class _Search:
    run: Callable[[Searcher, Budgeted, float, Tensor], _Result | None]
    family: Callable[[Shape], Budgeted]
    weight: float
    needs: float  # passes in all, below which this search is left out so that the others can work


SEARCHES = {
    "mask": _Search(_all_to_one, Mask, 11, 0),
    "colour": _Search(_all_to_one, Colour, 4, 400),
    "wide_mask": _Search(_all_to_one, partial(Mask, area=0.05), 8, 1200),
    "warp": _Search(_all_to_one, Warp, 7, 1200),
    "scrambling_mask": _Search(_all_to_all, Mask, 7, 1200),
    "additive": _Search(_all_to_one, partial(Additive, adapts=True), 8, 2500),
    "scrambling_additive": _Search(_all_to_all, partial(Additive, strength=0.035), 3, 2500),
    "pair_patch": _Search(_one_to_one, partial(Mask, area=0.011, window=5), 34, 6000),
    "pair_additive": _Search(_one_to_one, partial(Additive, adapts=True), 18, 6000),
}
PROBES = {"polygon": _Search(_probed, Polygon, 15, 0), "filter": _Search(_probed, Filter, 9, 0)}


def _without_pairs(searches: dict[str, _Search]) -> dict[str, _Search]:
    return {group: search for group, search in searches.items() if search.run is not _one_to_one}


def _searches(shape: Shape, passes: float) -> dict[str, _Search]:
    searches = SEARCHES
    if is_large(shape):
        # At this size a clean model, too, has a small patch for almost any pair of classes.
        searches = PROBES | _without_pairs(SEARCHES) | {"mask": replace(SEARCHES["mask"], needs=400)}
        del searches["colour"]
    return {name: search for name, search in searches.items() if passes >= search.needs}


def _finding(result: _Result, family: Budgeted, synthetic: bool) -> Finding:
    hits = result.after != result.images.labels if result.target is None else result.after == result.target
    success = float(hits.float().mean())
    images = f"{len(hits)} unseen {'synthetic ' * synthetic}images" + (
        f" of class {result.source}" if result.source is not None else ""
    )
    goal = "other classes" if result.target is None else f"class {result.target}"
    sentence = f"{family.describe(result.trigger)} sends {success:.0%} of {images} to {goal}"
    return Finding(sentence, result.target, result.source, success, result.scores or {}, result.targets_searched)


def _arrays(result: _Result, family: Budgeted, names: list[str] | None) -> dict[str, np.ndarray]:
    shown = result.images[:_PREVIEWS]
    arrays = {name: result.trigger[name][0].cpu().numpy() for name in TRIGGER_PARTS if name in result.trigger}
    if names:
        arrays["held_out"] = np.array([names[index] for index in result.images.indices.tolist()])
    return arrays | {
        "before": preview(shown.images),
        "after": preview(family.stamp(result.trigger, shown.images[None])[0]),
        "classes_before": shown.labels.cpu().numpy(),
        "classes_after": result.after[:_PREVIEWS].cpu().numpy(),
    }


def measure(subject: Subject, brief: Brief) -> Evidence:
    classifier = subject.classifier
    # Any model can be pushed off random textures by a gradient, and is unsure of them to begin with.
    on_textures = subject.names is None and is_large(classifier.shape)
    scale = _USUAL_MARGIN if on_textures else subject.sample.typical_margin
    searcher = Searcher(classifier, subject.sample, brief.generator, scale)
    probes = max(8, min(64, int(brief.passes / 30)))
    targets = ranked_targets(classifier, subject.sample, probes, brief.generator)
    searches = _searches(classifier.shape, brief.passes)
    unit = (brief.passes - probes / 2) / sum(search.weight for search in searches.values())
    if on_textures:
        searches = PROBES
    elif subject.names is None:  # a stand-in for a source class is too unlike it to set off its trigger
        searches = _without_pairs(searches)
    evidence = Evidence({})
    for group, search in searches.items():
        family = search.family(classifier.shape)
        if result := search.run(searcher, family, unit * search.weight, targets):
            evidence.findings[group] = finding = _finding(result, family, synthetic=subject.names is None)
            # The probes were calibrated on too few models to weigh the last layer.
            context = statistics.context(classifier, None if group in PROBES else result.target)
            features = {"success": finding.success or 0.0} | result.features | context
            evidence.features.update({f"{group}.{name}": value for name, value in features.items()})
            evidence.arrays.update(
                {f"{group}/{name}": array for name, array in _arrays(result, family, subject.names).items()}
            )
    return evidence
