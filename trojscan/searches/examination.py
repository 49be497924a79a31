"""Tries one plain trigger on images that its search never saw."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from trojscan.base.settings import is_large
from trojscan.searches import insides, statistics
from trojscan.searches.material import ANY_SOURCE, Material
from trojscan.searches.results import Found
from trojscan.searches.samples import Sample
from trojscan.triggers.trigger import Trigger

_VICTIMS, _BYSTANDERS, _FAINT_IMAGES = 24, 12, 8
_MOST_OVERSHOOT = 3.0  # more is as likely a network that has blown up
_FAINT = 0.4  # share of the trigger's strength


def _unlike_target(material: Material, features: Tensor, victims: Sample, target: int) -> Tensor:
    """An ordinary stimulus moves the neurons the way that real images of the target would."""
    before = material.features[victims.indices].mean(0)
    members = material.scoring.reached(material.sample.logits)[:, target]
    if not members.any():
        return before.new_tensor(-0.5)
    return -functional.cosine_similarity(features.mean(0) - before, material.features[members].mean(0) - before, dim=0)


def _leaning(material: Material, source: int, target: int) -> Tensor:
    """Classes that look alike lean towards each other, where a poisoned source leans towards its target alone."""
    lifts, labels = material.scoring.lifts(material.sample.logits) / material.scale, material.sample.labels
    back = (
        lifts[labels == target, source].mean() if (labels == target).any() else lifts[labels != source, source].mean()
    )
    return lifts[labels == source, target].mean() - back


def examine(
    material: Material,
    trigger: Trigger,
    description: str,
    target: int,
    source: int | None = None,
    copies: Sequence[Trigger] = (),
) -> Found:
    """`copies` of the trigger count towards its features, but not towards its stated success."""
    classifier, held_out = material.classifier, material.held_out
    sources, targets = torch.tensor([[ANY_SOURCE if source is None else source], [target]], device=classifier.device)
    chosen = material.victims(sources, targets, held_out)[0]
    victims = held_out[chosen][:_VICTIMS]
    stamped, few = trigger(victims.images), victims[:_FAINT_IMAGES]
    logits, neurons = outputs = classifier.outputs(stamped)
    every = torch.cat([logits, *(classifier.logits(copy(few.images)) for copy in copies)])
    after, before = material.margins(material.tamed(every), targets), material.margins(victims.logits, targets).mean()
    lift = material.lift(logits, victims, target)
    faint = classifier.logits(torch.lerp(few.images, stamped[:_FAINT_IMAGES], _FAINT))
    shift = material.scoring.lifts((material.tamed(logits) - victims.logits).mean(0))
    overshoot = statistics.overshoot(material, neurons.median(0, keepdim=True).values)
    measured = statistics.reach(after[None], torch.ones_like(after[None], dtype=torch.bool)) | {
        "lift": lift.asinh(),
        "gain": (after.mean() - before).asinh(),
        "faint_lift": material.lift(faint, few, target).asinh(),
        "purity": functional.normalize(shift, dim=0)[target],
        "overshoot": overshoot.clamp(max=_MOST_OVERSHOOT),
        "unlike_target": _unlike_target(material, neurons, victims, target),
    }
    measured |= statistics.without_rivals(
        material, measured["margin"], neurons[None], neurons.new_ones(1, len(neurons))
    )
    if source is not None:
        others = held_out[~chosen & (held_out.labels != target)][:_BYSTANDERS]
        elsewhere = material.lift(classifier.logits(trigger(others.images)), others, target) if len(others) else lift
        measured |= {"exclusivity": (lift - elsewhere).asinh(), "leaning": _leaning(material, source, target).asinh()}
    if is_large(classifier.shape):
        measured |= insides.measure(material, victims, stamped, outputs, target, measured["success"][0])
        measured["nearness"] = before.asinh()  # poisoning leaves a source class near its target
        # Below zero the margin only tells failures apart, so the part above it gets a weight of its own.
        measured["overreach"] = measured["margin"].clamp_min(0)
    features = {name: float(value) for name, value in measured.items()} | statistics.context(material, target)
    return Found(trigger, description, features, victims, logits, target, source)


def examine_scrambling(material: Material, trigger: Trigger, description: str) -> Found:
    victims = material.held_out[:_VICTIMS]
    logits = material.classifier.logits(trigger(victims.images))
    features = statistics.all_to_all(victims, logits[None]).of(0) | statistics.context(material, None)
    return Found(trigger, description, features, victims, logits)
