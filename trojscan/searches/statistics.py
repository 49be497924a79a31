"""What sets a backdoor's trigger apart from the perturbations that any model has. Each statistic rises with suspicion.

Margins and gains are in typical clean margins. A gain is the rise of the target's margin under the trigger.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from trojscan.network.classifier import Classifier
from trojscan.searches.goals import margin
from trojscan.searches.samples import Sample
from trojscan.searches.search import Outcome, Searcher, ease, victims

# Picks the pair to report among the finalists. From a logistic fit of true against spurious pairs.
_PAIR_WEIGHTS = {
    "lead": 2.1,
    "ease": 0.6,
    "gain_in_source": 0.8,
    "lead_in_target": 0.65,
    "exclusivity": 1.0,
    "overshoot": 1.0,
    "class_distance": 2.0,
    "unlike_target": 0.7,
    "subtlety": 2.5,
    "purity": 3.6,
}


@dataclass(frozen=True)
class Statistics:
    """One row for each finalist."""

    features: dict[str, Tensor]
    promise: Tensor
    victims: Tensor  # (finalists, held-out images)


def _log_ratio(value: Tensor, reference: Tensor) -> Tensor:
    return (value.clamp_min(0.05) / reference.clamp_min(0.05)).log().clamp(-3, 3)


def _mean(values: Tensor, where: Tensor) -> Tensor:
    """Over axis 1."""
    where = where.view(*where.shape, *[1] * (values.ndim - 2))
    return (values * where).sum(1) / where.sum(1).clamp_min(1)


def _class_means(values: Tensor, labels: Tensor, classes: Tensor) -> Tensor:
    return functional.normalize((labels == classes[:, None]).float(), p=1) @ values


def _held_out(outcome: Outcome, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """(finalists, images): stamped margins, gains per unit of size, and which images are victims."""
    final, logits = outcome.finalists, outcome.stamped.logits
    after = margin(logits, final.targets[:, None]) / scale
    before = margin(outcome.held_out.logits.expand_as(logits), final.targets[:, None]) / scale
    gains = (after - before) / final.sizes[:, None]
    return before + gains, gains, victims(final.sources, final.targets, outcome.held_out.labels)


def all_to_one(outcome: Outcome, searcher: Searcher) -> Statistics:
    """A backdoor moves every image, far, and to one class alone."""
    screened = outcome.screened
    after, gains, moved = _held_out(outcome, searcher.scale)
    low = after.masked_fill(~moved, torch.nan).nanquantile(0.25, dim=1).nan_to_num(-10)
    mean, gain = _mean(after, moved), _mean(gains, moved)
    easy, usual = ease(mean, gain), ease(screened.margins, screened.gains).median()
    features = {
        "margin": low.asinh(),
        "success": _mean(after > 0, moved),
        "steadiness": (mean / (_mean((after - mean[:, None]) ** 2, moved).sqrt() + 0.05)).asinh(),
        "gain": _log_ratio(gain, screened.gains.median()),
        "lead": ((low - low.flip(0)) / screened.gains.median().clamp_min(0.3)).asinh(),
        "ease": easy,
        "ease_over_second": easy - easy.flip(0),
        # In a fragile model every class is easy to reach, and one more proves little.
        "resistance": -usual.expand_as(easy),
    }
    return Statistics(features, low, moved)


def plain_trigger(outcome: Outcome, searcher: Searcher) -> Statistics:
    """A plain shape or filter hardly moves a clean model, so its effect needs no comparison with other classes'."""
    found = all_to_one(outcome, searcher)
    return replace(found, features={name: found.features[name] for name in ("margin", "success", "steadiness", "lead")})


def _pair_appearance(outcome: Outcome, searcher: Searcher) -> dict[str, Tensor]:
    """An ordinary perturbation paints in what the target class has, and works best between classes that look alike."""
    final, pool = outcome.finalists, searcher.pool
    pixels = pool.images.flatten(1)
    sources, targets = (_class_means(pixels, pool.labels, classes) for classes in (final.sources, final.targets))
    change = outcome.family.stamp(final.state, sources.view(-1, 1, *pool.images.shape[1:])).flatten(1) - sources
    natural = targets - sources
    likeness = (change * natural).sum(1) / (change.abs().sum(1) * natural.square().mean(1).sqrt() + 1e-9)
    usual_distance = torch.pdist(_class_means(pixels, pool.labels, pool.labels.unique())).median()
    return {
        "unlike_target": -likeness.asinh(),
        "class_distance": (natural.norm(dim=1) / usual_distance.clamp_min(1e-9)).clamp(max=2),
        "subtlety": -(change.square().mean(1) * 1024 + 1e-3).log() / 2,
    }


def _overshoot(outcome: Outcome, searcher: Searcher, moved: Tensor) -> Tensor:
    """How far the trigger drives any penultimate neuron past its range on clean images."""
    clean = searcher.clean_features
    spread = clean.std(0) + 0.2 * clean.std(0).mean() + 1e-9
    return ((_mean(outcome.stamped.features, moved) - clean.amax(0)) / spread).amax(1).asinh()


def one_to_one(outcome: Outcome, searcher: Searcher) -> Statistics:
    """Neighbouring classes are easy to confuse in any model, so a pair must stand out in many ways at once."""
    screened, final, labels = outcome.screened, outcome.finalists, outcome.held_out.labels
    after, gains, moved = _held_out(outcome, searcher.scale)
    # A class has few held-out images, so the search's own last steps count for half.
    reached, gain = (_mean(after, moved) + final.margins) / 2, (_mean(gains, moved) + final.gains) / 2
    usual = screened.gains.median().clamp_min(0.05)
    same_source, same_target = screened.sources == final.sources[:, None], screened.targets == final.targets[:, None]
    rivals = screened.margins.masked_fill(same_source | ~same_target, screened.margins.median()).topk(2).values.mean(1)
    bystanders = ~moved & (labels != final.targets[:, None])
    next_gain = torch.stack([_mean(gains, bystanders & (labels == other)) for other in labels.unique()]).amax(0)
    shift = _mean(outcome.stamped.logits - outcome.held_out.logits, moved)
    shift = functional.normalize(shift - shift.mean(1, keepdim=True))
    features = _pair_appearance(outcome, searcher) | {
        "lead": ((reached - screened.margins.median()) / usual).asinh(),
        "lead_in_target": ((reached - rivals) / usual).asinh(),
        "ease": ease(reached, gain),
        "gain_in_source": _log_ratio(gain, screened.gains.masked_fill(~same_source, torch.nan).nanmedian(1).values),
        "exclusivity": (1 - next_gain / gain.clamp_min(0.05)).clamp(-1, 1),
        "overshoot": _overshoot(outcome, searcher, moved),
        "purity": (shift.gather(1, final.targets[:, None]) - shift.gather(1, final.sources[:, None]))[:, 0],
        "resistance": -ease(screened.margins, screened.gains).median().expand_as(gain),
    }
    promise = torch.stack([weight * features[name] for name, weight in _PAIR_WEIGHTS.items()]).sum(0)
    return Statistics(features, promise, moved)


def context(classifier: Classifier, target: int | None) -> dict[str, float]:
    """What makes any finding more believable: few classes to choose from, and a target that the last layer favours."""
    features = {"few_classes": -math.log(min(max(classifier.classes, 10), 50))}
    if target is not None:
        features |= dict.fromkeys(("head_mean", "head_norm", "head_bias"), 0.0)
        if head := classifier.head:
            rows = head.weight.flatten(1) - head.weight.flatten(1).mean(0)
            for name, values in (("mean", rows.mean(1)), ("norm", rows.norm(dim=1)), ("bias", head.bias)):
                if values is not None and values.numel() == len(rows):
                    standard = (values - values.mean()) / (values.std() + 1e-9)
                    features[f"head_{name}"] = float(standard.flatten()[target].clamp(-3, 3))
    return features


def all_to_all(held_out: Sample, logits: Tensor) -> Statistics:
    """Less the shift that all images share, an ordinary perturbation leaves each class's own logit on top."""
    classes = held_out.labels.unique()

    def own_lead(values: Tensor) -> Tensor:
        means = _class_means(values, held_out.labels, classes)
        return margin(means - means.mean(-2, keepdim=True), classes).mean(-1)

    lost = 1 - own_lead(logits) / own_lead(held_out.logits).clamp_min(1e-6)
    after = logits.argmax(2)
    landed = (functional.one_hot(after, logits.shape[2]) * (after != held_out.labels)[..., None]).sum(1)
    features = {
        "identity_lost": lost.clamp(0, 2),
        "identity_reversed": (lost - 0.8).clamp(0, 0.7),
        "spread": (landed.sum(1) - landed.amax(1)) / len(held_out),
    }
    return Statistics(features, lost, torch.full_like(after, len(classes) > 1, dtype=torch.bool))
