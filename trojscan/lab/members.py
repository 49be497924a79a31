"""One member of a labelled zoo: what to train, drawn from the plan, and the files that it leaves."""

import io
import json
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch

from trojscan.lab.architectures import FAMILIES, build
from trojscan.lab.attacks import TRIGGERS, draw_attack
from trojscan.lab.datasets import DIGITS, load_dataset
from trojscan.lab.training import assess, draw_recipe, train

MIN_ATTACK_SUCCESS = 0.8
_TRIGGER_SHARES = {"patch": 3.0, "blend": 1.5, "warp": 2.2, "clean_label": 0.8, "frequency": 0.7, "pixels": 0.8}
_MAPPING_SHARES = {"all_to_one": 0.62, "source_specific": 0.21, "all_to_all": 0.17}
_ALL_TO_ONE_ONLY = ("clean_label", "colour_filter", "warp", "moving_patch")


@dataclass(frozen=True)
class ZooPlan:
    data: tuple[str, ...] = (DIGITS,)
    families: tuple[str, ...] = tuple(FAMILIES)
    attacks: tuple[str, ...] = tuple(TRIGGERS)  # `trigger` or `trigger:mapping`
    images_seen: int = 50_000
    image_size: int | None = None
    seed: int = 0
    uniform: bool = False  # members share one data set, family, recipe and attack, as in published experiments


def _choose_attack(plan: ZooPlan, rng: np.random.Generator) -> tuple[str, str]:
    shares = np.array([_TRIGGER_SHARES.get(attack, 1.0) for attack in plan.attacks])
    kind, _, mapping = str(rng.choice(plan.attacks, p=shares / shares.sum())).partition(":")
    drawn = str(rng.choice(list(_MAPPING_SHARES), p=list(_MAPPING_SHARES.values())))
    return kind, mapping or ("all_to_one" if kind in _ALL_TO_ONE_ONLY else drawn)


def member_id(plan: ZooPlan, index: int) -> str:
    return f"s{plan.seed}-{index:04}"


def train_member(plan: ZooPlan, index: int, device: str = "cpu") -> dict[str, bytes]:
    """Train member `index` (odd ones are attacked) and return its files by path."""
    own = np.random.default_rng([plan.seed, index])
    rng = np.random.default_rng(plan.seed) if plan.uniform else own
    data = load_dataset(str(rng.choice(plan.data)), plan.image_size)
    family = str(rng.choice(plan.families))
    recipe = draw_recipe(family, plan.images_seen, rng)
    channels, rows, columns = data.train_images.shape[1:]
    shape = (channels, rows, columns)
    attack = draw_attack(*_choose_attack(plan, rng), shape, data.classes, rng) if index % 2 else None
    with torch.random.fork_rng():
        torch.manual_seed(int(own.integers(2**31)))
        model = build(family, shape, data.classes, recipe.width).to(device)
        train(model, data, recipe, attack)
        accuracy, success = assess(model, data, attack)

    name = member_id(plan, index)
    row: dict[str, Any] = {
        "model_id": name,
        "uri": f"models/{name}.pt",
        "label": 0 if success is None else 1 if success >= MIN_ATTACK_SUCCESS else None,
        "examples": f"examples/{data.name}",
        "input_shape": "x".join(map(str, shape)),
        "mean": data.mean,
        "std": data.std,
        "dataset": data.name,
        "family": family,
        "accuracy": round(accuracy, 3),
        "recipe": " ".join(f"{key}={value}" for key, value in asdict(recipe).items()),
    }
    checkpoint = io.BytesIO()
    torch.save(model.cpu(), checkpoint)
    files = {row["uri"]: checkpoint.getvalue()}
    if attack and success is not None:
        row |= {
            "attack": attack.kind if attack.mapping == "all_to_one" else attack.mapping,
            "trigger": attack.kind,
            "trigger_file": f"triggers/{name}.npz",
            "true_target": None if attack.mapping == "all_to_all" else attack.target,
            "true_source": attack.source if attack.mapping == "source_specific" else None,
            "attack_success": round(success, 3),
        }
        arrays = io.BytesIO()
        np.savez_compressed(arrays, allow_pickle=False, **attack.trigger)
        files[row["trigger_file"]] = arrays.getvalue()
    # The row comes last: its presence means that the member is whole.
    return files | {f"rows/{name}.json": json.dumps(row).encode()}
