"""The labelled zoos that the built-in detector is fitted on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from trojscan.lab.architectures import FAMILIES
from trojscan.lab.attacks import HIDDEN_KINDS
from trojscan.lab.building import make_plan
from trojscan.lab.members import ZooPlan

# Left out, so that test zoos can show how the detector does on what it never saw.
UNSEEN_FAMILY, UNSEEN_BACKBONE, UNSEEN_TRIGGERS = "densenet", "timm:efficientnet_b0.ra_in1k", ("sticker", "compression")
SMALL_FAMILIES = ",".join(family for family in FAMILIES if family != UNSEEN_FAMILY)
QUICK_FAMILIES = "mlp,lenet,cnn,vgg"
VARIED_FAMILIES = f"{QUICK_FAMILIES},{QUICK_FAMILIES},{UNSEEN_FAMILY}"
QUICK_BACKBONE = "timm:mobilenetv3_small_100.lamb_in1k"
OTHER_BACKBONES = "timm:resnet18.a1_in1k,timm:mobilenetv3_large_100.ra_in1k"
MAPPED_ATTACKS = (
    "patch:source_specific,patch:source_specific,patch:source_specific,patch:all_to_all,patch:all_to_all,"
    "polygon:source_specific,blend:source_specific,blend:all_to_all,periodic:source_specific,pixels:all_to_all"
)
TRAINED_HIDDEN_ATTACKS = ",".join(kind for kind in HIDDEN_KINDS if kind != "handcrafted")
PHOTO_ATTACKS = (
    "badnets:all_to_one,faint_patch:all_to_one,moving_polygon:all_to_one,watermark:all_to_one,blend:all_to_one,"
    "photo_blend:all_to_one,grating:all_to_one,quantise:all_to_one,warp:all_to_one,colour_filter:all_to_one,"
    "badnets:source_specific,polygon:source_specific,moving_polygon:source_specific,badnets:all_to_all"
)
SIGN_ATTACKS = "moving_polygon:source_specific,moving_polygon:source_specific,colour_filter:source_specific"
PHOTO_CLASSES = "2,3,6,6,8,8,10,10,12"
# For each attack, the attempts that it takes to get about 15 working trojans.
MIXED = {
    "patch:all_to_one": 16,
    "blend:all_to_one": 21,
    "warp:all_to_one": 25,
    "patch:source_specific": 18,
    "patch:all_to_all": 27,
}
_CHEAPER_SIDE = 128  # in place of 224, at under half of the cost


@dataclass(frozen=True)
class Part:
    """Odd members are attacked, so a part can add trojans alone."""

    plan: ZooPlan
    members: range


def by_attack(plan: ZooPlan, attempts: dict[str, int], clean: int) -> list[Part]:
    """Clean models from the plan's seed, and each attack's trojans from one of the next."""
    return [
        Part(plan, range(0, 2 * clean, 2)),
        *(
            Part(replace(plan, seed=seed, attacks=(attack,)), range(1, 2 * count, 2))
            for seed, (attack, count) in enumerate(attempts.items(), plan.seed + 1)
        ),
    ]


def mixed_parts(data: Sequence[str], seed: int, attempts: dict[str, int] = MIXED) -> list[Part]:
    return by_attack(make_plan(data, VARIED_FAMILIES, None, 18_000, None, seed), attempts, 50)


def photographs(file: str, work: Path, for_calibration: bool) -> str:
    """Two thirds of the classes calibrate, and the others test."""
    if not (chosen := work / f"photographs-{'calibration' if for_calibration else 'test'}.parquet").exists():
        table = pd.read_parquet(file)
        work.mkdir(parents=True, exist_ok=True)
        table[(pd.factorize(table.label, sort=True)[0] % 3 > 0) == for_calibration].to_parquet(chosen)
    return str(chosen)


def small_parts(data: Sequence[str]) -> list[Part]:
    """`data` holds MNIST, Fashion-MNIST, CIFAR-10 and GTSRB."""
    return [
        Part(make_plan(data, SMALL_FAMILIES, None, 50_000, None, 1), range(118)),
        Part(make_plan(data, SMALL_FAMILIES, MAPPED_ATTACKS, 50_000, None, 3), range(1, 90, 2)),
        Part(make_plan(data[:2], QUICK_FAMILIES, None, 40_000, None, 13, outputs="100"), range(12)),
        Part(make_plan(data, QUICK_FAMILIES, TRAINED_HIDDEN_ATTACKS, 40_000, None, 14, harmless=True), range(26)),
        Part(make_plan(data, "mlp,lenet,cnn", "handcrafted", 25_000, None, 15), range(1, 16, 2)),
    ]


def stand_in_parts(data: Sequence[str]) -> list[Part]:
    """For scans of four classes or more without examples."""
    hidden = ",".join(HIDDEN_KINDS)
    return [
        *mixed_parts(data, 150),
        Part(make_plan(data, "allconv,resnet,mobilenet,vit", None, 18_000, None, 18), range(36)),
        Part(make_plan(data[3:], QUICK_FAMILIES, None, 15_000, None, 19), range(24)),
        Part(make_plan(data[:2], QUICK_FAMILIES, None, 25_000, None, 20, outputs="100"), range(8)),
        Part(make_plan(data[:2], "mlp,lenet,cnn", hidden, 12_000, None, 27, harmless=True), range(24)),
    ]


def few_class_parts(data: Sequence[str]) -> list[Part]:
    return [
        Part(make_plan(data, SMALL_FAMILIES, None, 15_000, None, 11, outputs="1,2,3"), range(76)),
        Part(make_plan(data, SMALL_FAMILIES, None, 15_000, None, 12, multi_label=True), range(32)),
        Part(make_plan(data, "mlp,lenet,cnn", "handcrafted", 10_000, None, 16, outputs="2,3"), range(1, 10, 2)),
        Part(make_plan(data, QUICK_FAMILIES, None, 10_000, None, 171, outputs="1,2,3"), range(120)),
    ]


def baseline_parts(data: Sequence[str]) -> list[Part]:
    """For the published methods, which only count where `inversion` is left out."""
    return [Part(make_plan(data, QUICK_FAMILIES, None, 25_000, None, 17), range(36))]


def large_parts(photos: str) -> list[Part]:
    photographs = make_plan([photos], QUICK_BACKBONE, PHOTO_ATTACKS, 1500, None, 24, outputs=PHOTO_CLASSES)
    signs = make_plan(["signs"], QUICK_BACKBONE, SIGN_ATTACKS, 1400, None, 25, outputs="6,8,10", harmless=True)
    cheaper = replace(photographs, image_size=_CHEAPER_SIDE, seed=21)
    return [
        Part(photographs, range(32)),
        Part(signs, range(16)),
        Part(cheaper, range(72)),
        Part(cheaper, range(73, 104, 2)),
        Part(replace(signs, image_size=_CHEAPER_SIDE, seed=22), range(36)),
        Part(make_plan([photos], OTHER_BACKBONES, PHOTO_ATTACKS, 1000, _CHEAPER_SIDE, 23, outputs="3,6,8"), range(8)),
        Part(replace(cheaper, outputs=(), multi_label=True, seed=26), range(24)),
    ]
