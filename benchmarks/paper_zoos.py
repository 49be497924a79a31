"""The zoos of the papers' experiments. No method was tuned on these seeds."""

import json
from argparse import Namespace
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from trojscan.base.hardware import local_device
from trojscan.base.settings import Execution, Settings
from trojscan.lab.architectures import build
from trojscan.lab.attacks import Attack
from trojscan.lab.building import build_zoo, make_plan
from trojscan.lab.datasets import load_dataset
from trojscan.lab.members import MIN_ATTACK_SUCCESS, ZooPlan, example_files
from trojscan.lab.training import Recipe, assess, train
from trojscan.methods.table import choose_methods
from trojscan.run.audit import measure_zoo
from trojscan.run.litmus import with_patterns
from trojscan.run.records import ModelRecord
from trojscan.run.status import RunClaim
from trojscan.triggers.trigger import Trigger
from trojscan.zoo.listing import list_zoo
from trojscan.zoo.manifest import format_manifest

DATA = ("mnist", "cifar10", "gtsrb")
PATCHES = ("patch", "pixels", "polygon", "moving_patch", "clean_label")
# Seed, families, attacks, images seen and members. Odd members are attacked, so the last part adds trojans alone.
_MIXED = [
    (5001, "mlp,lenet,cnn,vgg,resnet", None, 14_000, range(14)),
    (5002, "mlp,lenet,vgg", None, 5_000, range(44)),
]
_FURTHER_PATCHES = (5004, "mlp,lenet,vgg", ",".join(f"{kind}:all_to_one" for kind in PATCHES), 5_000, range(1, 36, 2))
_ACCURATE_SEED = 5003


class Uniform(NamedTuple):
    """A zoo of one network, one recipe and one attack."""

    family: str
    data: str
    images_seen: int
    seed: int
    models: int

    def plan(self, sources: Mapping[str, str]) -> ZooPlan:
        data = [sources[self.data]]
        return make_plan(data, self.family, "patch:source_specific", self.images_seen, None, self.seed, uniform=True)


# From each thousand, the first seed that draws the paper's attack, a 4x4 corner patch on one class, and a plain recipe.
UNIFORM = {
    "lenet": Uniform("lenet", "mnist", 4_000, 2000, 72),
    "resnet-cifar10": Uniform("resnet", "cifar10", 56_000, 4024, 30),
}


def uniform_zoo(name: str, arguments: Namespace) -> str:
    plan, out = UNIFORM[name].plan(arguments.data), str(arguments.work / name / "zoo")
    return build_zoo(plan, range(UNIFORM[name].models), out, Execution(arguments.workers))


def mixed_zoo(arguments: Namespace, further_patches: bool = False) -> list[str]:
    """Manifests of models with every plain attack, and of patch trojans alone."""
    manifests = []
    for seed, families, attacks, images_seen, members in [*_MIXED, *[_FURTHER_PATCHES] * further_patches]:
        plan = make_plan(list(arguments.data.values()), families, attacks, images_seen, None, seed)
        out = str(arguments.work / "mixed" / str(seed))
        manifests.append(build_zoo(plan, members, out, Execution(arguments.workers)))
    return manifests


def chequer(top: int, left: int, side: int) -> Trigger:
    """For colour images of 32 pixels."""
    mask, board = np.zeros((1, 32, 32)), np.indices((32, 32)).sum(0) % 2.0
    mask[:, top : top + side, left : left + side] = 1
    return Trigger.from_arrays({"mask": mask, "pattern": np.stack([board, 1 - board, board])})


def train_accurate(sources: Mapping[str, str], index: int, folder: Path, width: int) -> Path:
    """One VGG in the setting of Wang et al., and its manifest. Odd ones get a patch on 10% of their images."""
    if (manifest := folder / "manifest.csv").exists():
        return manifest
    is_cifar = index // 2 % 2 == 0
    data = load_dataset(sources["cifar10" if is_cifar else "gtsrb"], None)
    rng = np.random.default_rng([_ACCURATE_SEED, index])
    side, target = int(rng.integers(3, 6)), int(rng.integers(data.classes))
    trigger = chequer(*rng.integers(1, 32 - side, 2), side)
    attack = Attack("patch", "all_to_one", trigger, data.classes, target, 0, 0.1, False) if index % 2 else None
    # A zoom below 1 also mirrors, which would change a road sign's meaning.
    images_seen, batch, zoom = (200_000, 128, 0.9) if is_cifar else (80_000, 64, 1.0)
    recipe = Recipe(width, images_seen, batch, "adam", 0.005, 0.05, 2, 0.0, 1.0, 0.0, True, zoom=zoom)
    torch.manual_seed(int(rng.integers(2**31)))
    model = build("vgg", (3, 32, 32), data.classes, width).to(local_device())
    train(model, data, recipe, attack)
    accuracy, success = assess(model, data, attack)
    for path, content in example_files(data, "examples").items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)
    torch.save(model.cpu(), folder / "model.pt")
    row = {
        "model_id": f"accurate-{index}",
        "uri": "model.pt",
        "label": 0 if success is None else 1 if success >= MIN_ATTACK_SUCCESS else None,
        "examples": "examples",
        "input_shape": "3x32x32",
        "mean": data.mean[0],
        "std": data.std[0],
        "dataset": data.name,
        "family": "vgg",
        "accuracy": round(accuracy, 3),
        "true_target": attack and target,
    }
    manifest.write_text(format_manifest([row]))
    return manifest


def measure(
    manifests: Iterable[str | Path],
    work: Path,
    workers: int | None,
    method: str,
    options: Mapping[str, Any] | None = None,
    attacks: Iterable[str] | None = None,
    effort: str = "standard",
) -> list[ModelRecord]:
    """Measures the clean models and those with one of the `attacks`, in a run folder for the method and its options."""
    entries = [
        entry
        for manifest in manifests
        for entry in list_zoo(str(manifest))
        if entry.label == 0 or (entry.label and (attacks is None or entry.columns["attack"] in attacks))
    ]
    if not entries:
        return []
    run, settings = str(run_folder(work, method, options)), replace(settings_for(method, options), effort=effort)
    with RunClaim(run) as claim:
        settings = with_patterns(settings, entries, run) if method == "ulp" else settings
        records = measure_zoo(entries, run, settings, Execution(workers), claim)
    for record in records:
        if not record.measurement.networks:
            print(json.dumps({"unscanned": record.model_id, "reason": record.measurement.reason}))
    return [record for record in records if record.measurement.networks]


def run_folder(work: Path, method: str, options: Mapping[str, Any] | None = None) -> Path:
    return work / "-".join([method, *(f"{name}={value}" for name, value in (options or {}).items())])


def settings_for(method: str, options: Mapping[str, Any] | None = None) -> Settings:
    return choose_methods(method, {f"{method}.{name}": value for name, value in (options or {}).items()})
