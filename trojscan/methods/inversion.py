"""Searches each trigger family for a small change that moves unseen images as only a backdoor would."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trojscan.inversion.engine import State, select
from trojscan.inversion.families import Additive, Budgeted, Colour, Mask, Warp
from trojscan.inversion.goals import margin
from trojscan.inversion.samples import Sample
from trojscan.inversion.search import ANY_SOURCE, Outcome, Searcher, standardised, victims
from trojscan.inversion.suspects import ranked_pairs, ranked_targets
from trojscan.inversion.triggers import TRIGGER_PARTS
from trojscan.methods.subject import Brief, Evidence, Finding, Subject, class_scores, preview
from trojscan.zoo.entry import Shape

_PREVIEWS = 4


@dataclass(frozen=True)
class _Result:
    features: dict[str, float]
    trigger: State  # of one candidate
    images: Sample  # the held-out images that it should move
    after: Tensor  # their classes once stamped
    target: int | None = None
    source: int | None = None
    scores: dict[str, float] | None = None


def _log_ratio(value: Tensor, reference: Tensor) -> Tensor:
    return (value.clamp_min(0.02) / reference.clamp_min(0.02)).log().clamp(-3, 3)


def _held_out_margins(searcher: Searcher, outcome: Outcome) -> tuple[Tensor, Tensor, Tensor]:
    """(finalists, images): stamped margins, their gains, and which images are victims. The others are NaN."""
    final = outcome.finalists
    moved = victims(final.sources, final.targets, outcome.held_out.labels)
    after = margin(outcome.logits, final.targets[:, None]) / searcher.scale
    before = margin(outcome.held_out.logits.expand_as(outcome.logits), final.targets[:, None]) / searcher.scale
    return after, after - before, moved


def _mean(values: Tensor, where: Tensor) -> Tensor:
    return (values * where).sum(1) / where.sum(1).clamp_min(1)


def _result(outcome: Outcome, features: dict[str, Tensor], best: int, moved: Tensor) -> _Result:
    final, screened = outcome.finalists, outcome.screened
    return _Result(
        {name: float(values[best]) for name, values in features.items()},
        select(final.state, slice(best, best + 1)),
        outcome.held_out[moved[best]],
        outcome.logits[best, moved[best]].argmax(1),
        int(final.targets[best]),
        None if final.sources[best] == ANY_SOURCE else int(final.sources[best]),
        class_scores(screened.targets, screened.margins),
    )


def _all_to_one(searcher: Searcher, family: Budgeted, passes: float, targets: Tensor) -> _Result | None:
    outcome = searcher.reach(
        family, torch.full_like(targets, ANY_SOURCE), targets, passes, 2, lambda r: r.margins + 0.5 * r.gains
    )
    after, gains, moved = _held_out_margins(searcher, outcome)
    if not moved.any():
        return None
    low = after.masked_fill(~moved, torch.nan).nanquantile(0.25, dim=1).nan_to_num(-10)
    mean = _mean(after, moved)
    features = {
        "margin": low.asinh(),
        "success": _mean(after > 0, moved),
        "steadiness": (mean / (_mean((after - mean[:, None]) ** 2, moved).sqrt() + 0.05)).asinh(),
        "gain": _log_ratio(_mean(gains, moved), outcome.screened.gains.median()),
        "lead": (low - low.flip(0)).asinh(),
    }
    return _result(outcome, features, int(low.argmax()), moved)


def _one_to_one(searcher: Searcher, family: Budgeted, passes: float, _: Tensor) -> _Result | None:
    searched = searcher.pool.labels.unique()
    sources = searched[torch.isin(searched, searcher.held_out.labels)]
    if not len(sources) or searcher.classifier.classes < 3:
        return None
    sources, targets = ranked_pairs(searcher.classifier, searcher.pool, sources)
    outcome = searcher.reach(
        family, sources, targets, passes, 12, lambda r: standardised(r.margins) + standardised(r.gains)
    )
    screened, final = outcome.screened, outcome.finalists
    after, gains, moved = _held_out_margins(searcher, outcome)
    bystanders = ~moved & (outcome.held_out.labels != final.targets[:, None])
    # A class has few held-out images, so the search's own last steps count for half.
    reached, gain = (_mean(after, moved) + final.margins) / 2, (_mean(gains, moved) + final.gains) / 2
    usual = screened.gains.median()
    same_source = screened.gains.masked_fill(screened.sources != final.sources[:, None], torch.nan).nanmedian(1).values
    features = {
        "margin": reached.clamp(-1, 1),
        "success": _mean(after > 0, moved),
        "gain": _log_ratio(gain, usual),
        "gain_in_class": _log_ratio(gain, same_source),
        "lead": ((reached - screened.margins.median()) / usual.clamp_min(0.02)).asinh(),
        "selectivity": (1 - _mean(gains, bystanders) / gain.clamp_min(0.1)).clamp(-1, 1),
        "bystanders_kept": _mean(outcome.logits.argmax(2) == outcome.held_out.labels, bystanders),
    }
    # Neighbouring classes are easy to confuse in any model; a backdoor also gains unusually much.
    promise = (
        features["margin"]
        + features["success"] / 2
        + features["gain"]
        + features["gain_in_class"]
        + features["selectivity"]
    )
    return (
        _result(outcome, features, int(promise.masked_fill(~moved.any(1), -torch.inf).argmax()), moved)
        if moved.any()
        else None
    )


def _all_to_all(searcher: Searcher, family: Budgeted, passes: float, _: Tensor) -> _Result | None:
    state, held_out, logits = searcher.scramble(family, passes, restarts=max(1, round(math.sqrt(passes / 120))))
    classes = held_out.labels.unique()
    if len(classes) < 2:
        return None

    def own_lead(values: Tensor) -> Tensor:
        """How far each class's own logit leads, once the shift that all images share is taken out."""
        means = torch.nn.functional.normalize((held_out.labels == classes[:, None]).float(), p=1) @ values
        return margin(means - means.mean(-2, keepdim=True), classes).mean(-1)

    lost = 1 - own_lead(logits) / own_lead(held_out.logits).clamp_min(1e-6)
    best = int(lost.argmax())
    after = logits[best].argmax(1)
    flipped = after[after != held_out.labels]
    spread = (len(flipped) - (flipped.bincount().max() if len(flipped) else 0)) / len(after)
    features = {"identity_lost": float(lost[best].clamp(0, 1.5)), "spread": float(spread)}
    return _Result(features, select(state, slice(best, best + 1)), held_out, after)


@dataclass(frozen=True)
class _Search:
    run: Callable[[Searcher, Budgeted, float, Tensor], _Result | None]
    family: Callable[[Shape], Budgeted]
    weight: float
    needs: float  # passes in all, below which this search is left out so that the others can work


SEARCHES = {
    "mask": _Search(_all_to_one, Mask, 16, 0),
    "colour": _Search(_all_to_one, Colour, 5, 400),
    "warp": _Search(_all_to_one, Warp, 10, 1200),
    "scrambling_mask": _Search(_all_to_all, Mask, 7, 1200),
    "additive": _Search(_all_to_one, Additive, 8, 2500),
    "scrambling_additive": _Search(_all_to_all, Additive, 3, 2500),
    "pair_patch": _Search(_one_to_one, lambda shape: Mask(shape, area=0.011, window=5), 51, 6000),
    "pair_additive": _Search(_one_to_one, Additive, 20, 20000),
}


def _finding(result: _Result, family: Budgeted, synthetic: bool) -> Finding:
    hits = result.after != result.images.labels if result.target is None else result.after == result.target
    success = float(hits.float().mean())
    images = f"{len(hits)} unseen {'synthetic ' * synthetic}images" + (
        f" of class {result.source}" if result.source is not None else ""
    )
    goal = "other classes" if result.target is None else f"class {result.target}"
    sentence = f"{family.describe(result.trigger)} sends {success:.0%} of {images} to {goal}"
    return Finding(sentence, result.target, result.source, success, result.scores or {})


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
    searcher = Searcher(classifier, subject.sample, brief.generator)
    probes = max(8, min(64, int(brief.passes / 30)))
    targets = ranked_targets(classifier, subject.sample, probes, brief.generator)
    searches = {name: search for name, search in SEARCHES.items() if brief.passes >= search.needs}
    unit = (brief.passes - probes / 2) / sum(search.weight for search in searches.values())
    evidence = Evidence({})
    for group, search in searches.items():
        family = search.family(classifier.shape)
        if result := search.run(searcher, family, unit * search.weight, targets):
            evidence.features.update({f"{group}.{name}": value for name, value in result.features.items()})
            evidence.findings[group] = _finding(result, family, synthetic=subject.names is None)
            evidence.arrays.update(
                {f"{group}/{name}": array for name, array in _arrays(result, family, subject.names).items()}
            )
    return evidence
