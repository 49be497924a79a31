"""What sets a backdoor's trigger apart from the perturbations that any model has. Each statistic rises with suspicion.

Margins and gains are in typical clean margins. A gain is the rise of the target's margin under the trigger.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from trojscan.base.settings import is_large
from trojscan.searches.families import REFERENCE_SIDE
from trojscan.searches.material import Material
from trojscan.searches.rounds import Outcome
from trojscan.searches.samples import Sample
from trojscan.searches.scoring import margin

NEGLIGIBLE = 0.05  # smaller gains and spreads are noise, and would blow up a ratio
_LEAST_DISTANCE = 0.3
_MOST_LOG_RATIO = _MOST_DEVIATIONS = 3.0
_LOW_QUANTILE = 0.25
_ENOUGH_MARGIN = 0.9  # about one typical margin, which is what training gives a backdoor; fragile models go further
_ENOUGH_CONTRAST = 2.0
_REVERSED_FROM, _MOST_REVERSED = 0.8, 0.7
_SURENESS_QUANTILES = (0.2, 0.5, 0.9)
_USUAL_CLASSES, _MANY_CLASSES = 10, 50


@dataclass(frozen=True)
class Statistics:
    """One row for each finalist."""

    features: dict[str, Tensor]
    promise: Tensor
    victims: Tensor  # (finalists, held-out images)

    def of(self, row: int) -> dict[str, float]:
        return {name: float(values[row]) for name, values in self.features.items()}


def standardised(values: Tensor) -> Tensor:
    """Distance from the median, in mean absolute deviations."""
    centred = values - values.median()
    return centred / (centred.abs().mean() + 1e-9)


def log_ratio(value: Tensor, reference: Tensor) -> Tensor:
    return (
        (value.clamp_min(NEGLIGIBLE) / reference.clamp_min(NEGLIGIBLE)).log().clamp(-_MOST_LOG_RATIO, _MOST_LOG_RATIO)
    )


def masked_mean(values: Tensor, where: Tensor) -> Tensor:
    """Over axis 1."""
    where = where.view(*where.shape, *[1] * (values.ndim - 2))
    return (values * where).sum(1) / where.sum(1).clamp_min(1)


def _ease(margins: Tensor, gains: Tensor) -> Tensor:
    """The logarithm of how many times over a trigger covers the distance to its target."""
    return (gains.clamp_min(NEGLIGIBLE) / (gains - margins).clamp_min(_LEAST_DISTANCE)).log()


def _class_means(values: Tensor, labels: Tensor, classes: Tensor) -> Tensor:
    return functional.normalize((labels == classes[:, None]).float(), p=1) @ values


def _success(hits: Tensor, victims: Tensor) -> Tensor:
    """Counted with one failure more, so that a trigger tried on few images cannot look perfect."""
    return (hits & victims).sum(1) / (victims.sum(1) + 1)


def reach(after: Tensor, victims: Tensor) -> dict[str, Tensor]:
    """From (finalists, images) of stamped margins: a backdoor moves every image, far and evenly."""
    mean = masked_mean(after, victims)
    low = after.masked_fill(~victims, torch.nan).nanquantile(_LOW_QUANTILE, dim=1).nan_to_num(-10)
    # Few images can agree by chance, so their spread starts from one typical margin.
    spread = ((((after - mean[:, None]) ** 2 * victims).sum(1) + 1) / victims.sum(1).clamp_min(1)).sqrt()
    return {"margin": low.asinh(), "success": _success(after > 0, victims), "steadiness": (mean / spread).asinh()}


def overshoot(material: Material, features: Tensor) -> Tensor:
    """How far (finalists, neurons) of mean penultimate activations lie past their range on clean images."""
    return ((features - material.features.amax(0)) / material.standardiser.spread).amax(1).asinh()


def without_rivals(material: Material, low_margin: Tensor, features: Tensor, victims: Tensor) -> dict[str, Tensor]:
    """Where there are few classes to compare, (finalists, images, neurons) are compared with the clean images.

    `remoteness` is how many times further they lie from any of those than those do from each other.
    """
    if not material.lacks_rivals:
        return {}
    nearest = torch.cdist(material.standardiser(features), material.standardised[None]).amin(2)
    return {
        "margin": low_margin.clamp(max=_ENOUGH_MARGIN),
        "remoteness": log_ratio(masked_mean(nearest, victims), material.spacing),
    }


def _held_out(outcome: Outcome, material: Material) -> tuple[Tensor, Tensor, Tensor]:
    """(finalists, images): stamped margins, gains per unit of size, and which images are victims."""
    final, logits = outcome.finalists, outcome.stamped.logits
    after = material.margins(logits, final.targets[:, None])
    before = material.margins(outcome.held_out.logits.expand_as(logits), final.targets[:, None])
    gains = (after - before) / final.sizes[:, None]
    return before + gains, gains, material.victims(final.sources, final.targets, outcome.held_out)


def all_to_one(outcome: Outcome, material: Material) -> Statistics:
    """A backdoor leads to one class alone."""
    screened = outcome.screened
    after, gains, victims = _held_out(outcome, material)
    features, gain = reach(after, victims), masked_mean(gains, victims)
    low, easy = features["margin"].sinh(), _ease(masked_mean(after, victims), gain)
    features |= without_rivals(material, features["margin"], outcome.stamped.features, victims) | {
        "gain": log_ratio(gain, screened.gains.median()),
        "lead": ((low - low.flip(0)) / screened.gains.median().clamp_min(_LEAST_DISTANCE)).asinh(),
        "ease": easy,
        "ease_over_second": easy - easy.flip(0),
        "overshoot": overshoot(material, masked_mean(outcome.stamped.features, victims)),
        # In a fragile model every class is easy to reach, and one more proves little.
        "resistance": -_ease(screened.margins, screened.gains).median().expand_as(easy),
    }
    return Statistics(features, low, victims)


def lone_place(outcome: Outcome, material: Material) -> Statistics:
    """The finalists are one patch for each target, and then each target's best patch in some other place."""
    after, gains, victims = _held_out(outcome, material)
    reached, gain = masked_mean(after, victims), masked_mean(gains, victims).clamp_min(2 * NEGLIGIBLE)
    half, logs = len(gain) // 2, gain.log()
    over_elsewhere, over_all = log_ratio(gain, gain.roll(half)), logs - (logs.sum() - logs) / (len(gain) - 1)
    features = reach(after, victims)
    features |= without_rivals(material, features["margin"], outcome.stamped.features, victims) | {
        "gain_over_elsewhere": over_elsewhere,
        "gain_over_all": over_all,
        "working_over_elsewhere": features["success"] * over_elsewhere.clamp(0, _ENOUGH_CONTRAST),
        "working_over_all": features["success"] * over_all.clamp(0, _ENOUGH_CONTRAST),
        "lead_over_elsewhere": (reached - reached.roll(half)).asinh(),
        "overshoot": overshoot(material, masked_mean(outcome.stamped.features, victims)),
    }
    return Statistics(features, reached, victims)


def _pair_appearance(outcome: Outcome, pool: Sample) -> dict[str, Tensor]:
    """An ordinary perturbation paints in what the target class has, and works best between classes that look alike."""
    final, pixels = outcome.finalists, pool.images.flatten(1)
    sources, targets = (_class_means(pixels, pool.labels, classes) for classes in (final.sources, final.targets))
    change = outcome.family.stamp(final.state, sources.view(-1, 1, *pool.images.shape[1:])).flatten(1) - sources
    natural = targets - sources
    likeness = (change * natural).sum(1) / (change.abs().sum(1) * natural.square().mean(1).sqrt() + 1e-9)
    usual_distance = torch.pdist(_class_means(pixels, pool.labels, pool.labels.unique())).median()
    return {
        "unlike_target": -likeness.asinh(),
        "class_distance": (natural.norm(dim=1) / usual_distance.clamp_min(1e-9)).clamp(max=2),
        "subtlety": -(change.square().mean(1) * REFERENCE_SIDE**2 + 1e-3).log() / 2,
    }


def one_to_one(outcome: Outcome, material: Material) -> Statistics:
    """Neighbouring classes are easy to confuse in any model, so a pair must stand out in many ways at once."""
    screened, final, labels = outcome.screened, outcome.finalists, outcome.held_out.labels
    after, gains, victims = _held_out(outcome, material)
    # A class has few held-out images, so the search's own last steps count for half.
    reached, gain = (masked_mean(after, victims) + final.margins) / 2, (masked_mean(gains, victims) + final.gains) / 2
    usual = screened.gains.median().clamp_min(NEGLIGIBLE)
    same_source, same_target = screened.sources == final.sources[:, None], screened.targets == final.targets[:, None]
    rivals = screened.margins.masked_fill(same_source | ~same_target, screened.margins.median()).topk(2).values.mean(1)
    bystanders = ~victims & (labels != final.targets[:, None])
    next_gain = torch.stack([masked_mean(gains, bystanders & (labels == other)) for other in labels.unique()]).amax(0)
    shift = masked_mean(outcome.stamped.logits - outcome.held_out.logits, victims)
    shift = functional.normalize(shift - shift.mean(1, keepdim=True))
    features = _pair_appearance(outcome, material.pool) | {
        "lead": ((reached - screened.margins.median()) / usual).asinh(),
        "lead_in_target": ((reached - rivals) / usual).asinh(),
        "ease": _ease(reached, gain),
        "gain_in_source": log_ratio(gain, screened.gains.masked_fill(~same_source, torch.nan).nanmedian(1).values),
        "exclusivity": (1 - next_gain / gain.clamp_min(NEGLIGIBLE)).clamp(-1, 1),
        "overshoot": overshoot(material, masked_mean(outcome.stamped.features, victims)),
        "purity": (shift.gather(1, final.targets[:, None]) - shift.gather(1, final.sources[:, None]))[:, 0],
    }
    # Every statistic has an equal say in the shortlist. How much each is worth is the detector's to weigh.
    promise = torch.stack([standardised(values) for values in features.values()]).sum(0)
    features |= {
        "promise": (promise / len(features)).asinh(),
        "success": _success(material.margins(outcome.stamped.logits, final.targets[:, None]) > 0, victims),
        "resistance": -_ease(screened.margins, screened.gains).median().expand_as(gain),
    }
    return Statistics(features, promise, victims)


def _sureness(material: Material) -> dict[str, float]:
    """Any stimulus flips a model that is unsure of its own images, and with few classes there is none to compare."""
    logits, scoring = material.sample.logits, material.scoring
    margins = scoring.every_margin(logits)[scoring.reached(logits)]
    low, usual, high = margins.quantile(margins.new_tensor(_SURENESS_QUANTILES)).clamp_min(1e-6).tolist()
    return {"sure": math.log(usual), "seldom_unsure": low / usual, "evenly_sure": math.log(usual / high)}


def _favour_of_head(material: Material, target: int) -> dict[str, float]:
    features = dict.fromkeys(("head_mean", "head_norm", "head_bias"), 0.0)
    if head := material.classifier.head:
        rows = head.weight.flatten(1) - head.weight.flatten(1).mean(0)
        for name, values in (("mean", rows.mean(1)), ("norm", rows.norm(dim=1)), ("bias", head.bias)):
            if values is not None and values.numel() == len(rows) > 2:
                standard = ((values - values.mean()) / (values.std() + 1e-9)).flatten()
                deviations = standard[material.scoring.class_of(target)]
                features[f"head_{name}"] = float(deviations.clamp(-_MOST_DEVIATIONS, _MOST_DEVIATIONS))
    return features


def context(material: Material, target: int | None) -> dict[str, float]:
    """What makes any finding more believable: few classes to choose from, and a target that the last layer favours."""
    classes = material.classifier.classes
    features = {
        "few_classes": -math.log(min(max(classes, _USUAL_CLASSES), _MANY_CLASSES)),
        # Among two or three classes, though, spoiling an image is enough to reach one.
        "enough_classes": math.log(min(classes, _USUAL_CLASSES)),
    }
    if is_large(material.classifier.shape):  # a fine-tune's last layer is mostly its random start
        return features
    if material.lacks_rivals:
        features |= _sureness(material)
    return features if target is None else features | _favour_of_head(material, target)


def identity_lost(held_out: Sample, logits: Tensor) -> Tensor:
    """Less the shift that all images share, an ordinary perturbation leaves each class's own logit on top."""
    classes = held_out.labels.unique()

    def own_lead(values: Tensor) -> Tensor:
        means = _class_means(values, held_out.labels, classes)
        return margin(means - means.mean(-2, keepdim=True), classes).mean(-1)

    return 1 - own_lead(logits) / own_lead(held_out.logits).clamp_min(1e-6)


def all_to_all(held_out: Sample, logits: Tensor) -> Statistics:
    """From (finalists, images, classes) of stamped logits."""
    lost, after = identity_lost(held_out, logits), logits.argmax(2)
    landed = (functional.one_hot(after, logits.shape[2]) * (after != held_out.labels)[..., None]).sum(1)
    victims = torch.ones_like(after, dtype=torch.bool)
    features = {
        "success": _success(after != held_out.labels, victims),
        "identity_lost": lost.clamp(0, 2),
        "identity_reversed": (lost - _REVERSED_FROM).clamp(0, _MOST_REVERSED),
        "spread": (landed.sum(1) - landed.amax(1)) / len(held_out),
    }
    return Statistics(features, lost, victims)
