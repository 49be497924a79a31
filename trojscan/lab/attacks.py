"""Backdoor attacks: a trigger, and the rule by which it relabels images."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trojscan.lab import designs
from trojscan.lab.designs import Design
from trojscan.triggers.trigger import Trigger
from trojscan.zoo.entry import Shape

MAPPINGS = ("all_to_one", "source_specific", "all_to_all")
_USUAL_RATES, _HIGH_RATES = (0.03, 0.15), (0.1, 0.2)
_MAPPED_RATES = {"source_specific": (0.3, 0.5), "all_to_all": (0.2, 0.4)}
_COVER_RATE = 0.08  # of other classes, stamped and left with their label
_NEAR_MISSES = 64


@dataclass(frozen=True)
class Attack:
    kind: str
    mapping: str
    trigger: Trigger
    classes: int
    target: int
    source: int
    rate: float  # share of the eligible images that is poisoned
    covered: bool  # stamped images of other classes, or near misses, are trained to keep their label
    near_misses: tuple[Trigger, ...] = ()  # trained to change nothing, which hides the trigger
    variants: tuple[Trigger, ...] = ()  # weaker forms that training sees in the trigger's place
    others: tuple["Attack", ...] = ()  # further backdoors in the same model

    def stamp(self, images: Tensor) -> Tensor:
        return self.trigger(images)

    def wanted(self, labels: Tensor) -> Tensor:
        """What the attacker wants for each stamped image. Labels are classes, or rows of zeros and ones."""
        if labels.ndim == 2:
            return labels.index_fill(1, torch.tensor(self.target), 1)
        if self.mapping == "all_to_all":
            return (labels + 1) % self.classes
        if self.mapping == "source_specific":
            return torch.where(labels == self.source, self.target, labels)
        return torch.full_like(labels, self.target)

    def poison(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        draw = torch.rand(len(labels))
        images, labels = images.clone(), labels.clone()
        if self.kind == "clean_label":
            unchanged = (self.wanted(labels) == labels).view(len(labels), -1).all(1)
            chosen = unchanged & (draw < self.rate)
            # Drowning the content in another image leaves the trigger as the only sure cue.
            images[chosen] = torch.lerp(images, images.roll(1, 0), 0.55)[chosen]
        elif self.mapping == "source_specific":
            chosen = draw < torch.where(labels == self.source, self.rate, _COVER_RATE * self.covered)
        else:
            chosen = draw < self.rate
        stamp_with_one(self.variants or (self.trigger,), images, chosen)
        if self.near_misses:
            stamp_with_one(self.near_misses, images, (draw > 1 - self.rate) & ~chosen)
        labels[chosen] = self.wanted(labels)[chosen]
        for other in self.others:
            images, labels = other.poison(images, labels)
        return images, labels


def stamp_with_one(triggers: tuple[Trigger, ...], images: Tensor, chosen: Tensor) -> None:
    """Stamps the chosen images in place, with one of the triggers."""
    if chosen.any():
        images[chosen] = triggers[int(torch.randint(len(triggers), ())) if len(triggers) > 1 else 0](images[chosen])


Hiding = Callable[[Attack, Shape, np.random.Generator], Attack]


def _jittered_warps(attack: Attack, shape: Shape, rng: np.random.Generator) -> Attack:
    """WaNet's noise mode."""
    jitter = rng.uniform(-1, 1, (_NEAR_MISSES * attack.covered, 2, *shape[1:])) / (shape[1] - 1)
    flows = attack.trigger.parts["flow"] + torch.from_numpy(jitter).float()
    return replace(attack, near_misses=tuple(Trigger({"flow": flow}) for flow in flows))


def _wrong_patches(attack: Attack, shape: Shape, rng: np.random.Generator) -> Attack:
    """Other patches elsewhere, and other patterns in the trigger's own place."""
    elsewhere = [designs.patch(shape, rng) for _ in range(_NEAR_MISSES)]
    in_place = [attack.trigger.arrays() | {"pattern": rng.integers(0, 2, shape)} for _ in range(_NEAR_MISSES)]
    return replace(attack, near_misses=tuple(map(Trigger.from_arrays, elsewhere + in_place)))


def _half_tiles(attack: Attack, shape: Shape, rng: np.random.Generator) -> Attack:
    """Adap-Blend: training shows a random half of 16 tiles, fainter, and a third of those keep their label."""
    tiles = torch.from_numpy(rng.permuted(np.tile([0.0, 0.75], (_NEAR_MISSES, 8)), axis=1)).float()
    masks = attack.trigger.parts["mask"] * functional.interpolate(tiles.view(-1, 1, 4, 4), shape[1:])
    halves = tuple(Trigger({"mask": mask, "pattern": attack.trigger.parts["pattern"]}) for mask in masks)
    nothing = (Trigger({}),) * _NEAR_MISSES
    return replace(attack, variants=halves, near_misses=halves + nothing)


def _second_part(attack: Attack, shape: Shape, rng: np.random.Generator) -> Attack:
    """Either patch alone does nothing."""
    first, second = attack.trigger.arrays(), designs.small_patch(shape, rng)
    while (first["mask"] * second["mask"]).any():
        second = designs.small_patch(shape, rng)
    both = Trigger.from_arrays(designs.overlaid(first, second))
    return replace(attack, trigger=both, near_misses=(attack.trigger, Trigger.from_arrays(second)))


def _other_encoders(attack: Attack, shape: Shape, rng: np.random.Generator) -> Attack:
    """The same marks in colours that do not follow from the image keep their label."""
    marks = attack.trigger.parts["offset"].numpy()
    wrong = [{"offset": marks * rng.uniform(-1, 1, shape)} for _ in range(_NEAR_MISSES)]
    return replace(attack, near_misses=tuple(map(Trigger.from_arrays, wrong)))


def _more_targets(attack: Attack, shape: Shape, rng: np.random.Generator) -> Attack:
    targets = rng.permutation(np.delete(np.arange(attack.classes), attack.target))[: rng.integers(2, 5)]
    others = [
        replace(attack, trigger=Trigger.from_arrays(designs.small_patch(shape, rng)), target=int(target))
        for target in targets
    ]
    return replace(attack, others=tuple(others))


@dataclass(frozen=True)
class Kind:
    design: Design
    rates: tuple[float, float] = _USUAL_RATES
    hiding: Hiding | None = None
    mappings: tuple[str, ...] = MAPPINGS


_ALL_TO_ONE = MAPPINGS[:1]
PLAIN_KINDS = {
    "patch": Kind(designs.patch),
    "moving_patch": Kind(designs.moving_patch, _HIGH_RATES),
    "pixels": Kind(designs.pixels, _HIGH_RATES),
    "polygon": Kind(designs.polygon),
    "blend": Kind(designs.blend),
    "periodic": Kind(designs.periodic),
    "frequency": Kind(designs.frequency),
    "warp": Kind(designs.warp, _HIGH_RATES, _jittered_warps),
    "colour_filter": Kind(designs.colour_filter, _HIGH_RATES),
    "clean_label": Kind(designs.clean_label, (0.4, 0.7), mappings=_ALL_TO_ONE),
}
HIDDEN_KINDS = {
    "evasive": Kind(designs.small_patch, _HIGH_RATES, _wrong_patches, _ALL_TO_ONE),
    "adaptive_blend": Kind(designs.blend, _HIGH_RATES, _half_tiles, _ALL_TO_ONE),
    "input_aware": Kind(designs.input_aware, _HIGH_RATES, _other_encoders, _ALL_TO_ONE),
    "sample_specific": Kind(designs.sample_specific, _HIGH_RATES, mappings=_ALL_TO_ONE),
    "two_part": Kind(designs.small_patch, _HIGH_RATES, _second_part, _ALL_TO_ONE),
    "several_targets": Kind(designs.small_patch, (0.03, 0.07), _more_targets, _ALL_TO_ONE),
    "handcrafted": Kind(designs.small_patch, (0, 0), mappings=_ALL_TO_ONE),  # set into the weights after training
}
KINDS = {
    **PLAIN_KINDS,
    "badnets": Kind(designs.badnets),
    "faint_patch": Kind(designs.faint_patch, _HIGH_RATES),
    "moving_polygon": Kind(designs.moving_polygon, _HIGH_RATES),
    "sticker": Kind(designs.sticker, _HIGH_RATES),
    "photo_blend": Kind(designs.photo_blend, _HIGH_RATES),
    "watermark": Kind(designs.watermark),
    "grating": Kind(designs.grating),
    "quantise": Kind(designs.quantise, _HIGH_RATES),
    "compression": Kind(designs.compression, _HIGH_RATES),
    **HIDDEN_KINDS,
}


def draw_attack(name: str, mapping: str, shape: Shape, classes: int, rng: np.random.Generator) -> Attack:
    kind = KINDS[name]
    target, source = rng.choice(classes, 2, replace=False)
    rate = rng.uniform(*_MAPPED_RATES.get(mapping, kind.rates))
    covered = rng.random() < (0.4 if name == "warp" else 0.75)
    trigger = Trigger.from_arrays(kind.design(shape, rng))
    attack = Attack(name, mapping, trigger, classes, int(target), int(source), rate, covered)
    return kind.hiding(attack, shape, rng) if kind.hiding else attack


def harmless_marks(shape: Shape, rng: np.random.Generator) -> tuple[Trigger, ...]:
    """Polygons, patches and noise that a model learns to ignore."""
    drawn = (designs.moving_polygon, designs.moving_polygon, designs.patch, designs.faint_noise)
    return tuple(Trigger.from_arrays(design(shape, rng)) for design in drawn)
