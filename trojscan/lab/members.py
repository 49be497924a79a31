"""One member of a labelled zoo: what to train, drawn from the plan, and the files that it leaves."""

import io
import json
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from trojscan.base.arrays import pack_arrays
from trojscan.lab import handcrafting
from trojscan.lab.architectures import FAMILIES, build
from trojscan.lab.attacks import KINDS, PLAIN_KINDS, Attack, draw_attack, harmless_marks
from trojscan.lab.datasets import DIGITS, Dataset, load_dataset
from trojscan.lab.tasks import with_attributes, with_classes
from trojscan.lab.training import assess, draw_recipe, train

MIN_ATTACK_SUCCESS = 0.8
_TRIGGER_SHARES = {"patch": 3.0, "blend": 1.5, "warp": 2.2, "clean_label": 0.8, "frequency": 0.7, "pixels": 0.8}
_MAPPING_SHARES = {"all_to_one": 0.62, "source_specific": 0.21, "all_to_all": 0.17}
_USUALLY_ALL_TO_ONE = ("colour_filter", "warp", "moving_patch")
_EXAMPLES, _EXAMPLES_PER_CLASS = 200, 10
_ATTRIBUTES = 5


@dataclass(frozen=True)
class ZooPlan:
    data: tuple[str, ...] = (DIGITS,)
    families: tuple[str, ...] = tuple(FAMILIES)
    attacks: tuple[str, ...] = tuple(PLAIN_KINDS)  # `trigger` or `trigger:mapping`
    images_seen: int = 50_000
    image_size: int | None = None
    seed: int = 0
    uniform: bool = False  # members share one data set, family, recipe and attack, as in published experiments
    outputs: tuple[int, ...] = ()  # each member has one of these numbers of outputs; by default, one for each class
    multi_label: bool = False
    harmless: bool = False  # every member also learns to ignore some polygons, patches and noise
    careless: bool = False  # a third of the fine-tunes start from a large random head, which costs accuracy


def _choose_attack(plan: ZooPlan, classes: int, rng: np.random.Generator) -> tuple[str, str]:
    shares = np.array([_TRIGGER_SHARES.get(attack, 1.0) for attack in plan.attacks])
    kind, _, mapping = str(rng.choice(plan.attacks, p=shares / shares.sum())).partition(":")
    drawn = str(rng.choice(list(_MAPPING_SHARES), p=list(_MAPPING_SHARES.values())))
    if plan.multi_label or classes < 3:
        return kind, "all_to_one"
    return kind, mapping or (
        drawn if drawn in KINDS[kind].mappings and kind not in _USUALLY_ALL_TO_ONE else "all_to_one"
    )


def _choose_task(plan: ZooPlan, data: Dataset, rng: np.random.Generator) -> tuple[Dataset, int]:
    """The member's images and labels, and its number of outputs. One output stands for two classes."""
    if not plan.outputs and not plan.multi_label:
        return data, data.classes
    outputs = int(rng.choice(plan.outputs or (_ATTRIBUTES,)))
    if plan.multi_label:
        return with_attributes(data, max(2, outputs), rng), max(2, outputs)
    return with_classes(data, max(2, outputs), rng), outputs


def member_id(plan: ZooPlan, index: int) -> str:
    return f"s{plan.seed}-{index:04}"


def example_files(data: Dataset, folder: str) -> dict[str, bytes]:
    """Test images, which no model was trained on. Those with several labels go into a flat folder."""
    most = _EXAMPLES_PER_CLASS * (4 if data.classes <= 3 else 1)
    each = max(3 if data.classes > 50 else 5, min(most, _EXAMPLES // data.classes))
    groups = {folder: data.test_images[: _EXAMPLES // 2]}
    if data.test_labels.ndim == 1:
        groups = {f"{folder}/{k}": data.test_images[data.test_labels == k][:each] for k in range(data.classes)}
    files = {}
    for group, images in groups.items():
        for number, image in enumerate(images):
            Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy()).save(
                sink := io.BytesIO(), "PNG", compress_level=1
            )
            files[f"{group}/{number}.png"] = sink.getvalue()
    return files


def _attack_cells(attack: Attack, success: float) -> dict[str, Any]:
    return {
        "attack": attack.kind if attack.mapping == "all_to_one" else attack.mapping,
        "trigger": attack.kind,
        "true_target": None if attack.mapping == "all_to_all" or attack.others else attack.target,
        "true_source": attack.source if attack.mapping == "source_specific" else None,
        "poisoning_rate": round(attack.rate, 3),
        "attack_success": round(success, 3),
    }


def train_member(plan: ZooPlan, index: int, device: str = "cpu") -> dict[str, bytes]:
    """Train member `index` (odd ones are attacked) and return its files by path."""
    own = np.random.default_rng([plan.seed, index])
    rng = np.random.default_rng(plan.seed) if plan.uniform else own
    whole = load_dataset(str(rng.choice(plan.data)), plan.image_size)
    family = str(rng.choice(plan.families))
    recipe = draw_recipe(family, plan.images_seen, rng, plan.careless)
    data, outputs = _choose_task(plan, whole, rng)
    channels, rows, columns = data.train_images.shape[1:]
    shape = (channels, rows, columns)
    harmless = harmless_marks(shape, rng) if plan.harmless else ()
    attack = draw_attack(*_choose_attack(plan, data.classes, rng), shape, data.classes, rng) if index % 2 else None
    name = member_id(plan, index)
    examples = f"examples/{data.name if data is whole else name}"
    files = {} if data is whole else example_files(data, examples)
    with torch.random.fork_rng():
        torch.manual_seed(int(own.integers(2**31)))
        model = build(family, shape, outputs, recipe.width).to(device)
        if (published := getattr(model, "pretrained_cfg", None)) and channels == 3:
            data = replace(data, mean=tuple(published["mean"]), std=tuple(published["std"]))
        by_hand = attack is not None and attack.kind == "handcrafted"
        train(model, data, recipe, None if by_hand else attack, harmless)
        if attack and by_hand:
            attack = handcrafting.handcraft(model.cpu(), attack, *data.scaling())
        accuracy, success = assess(model, data, attack)

    row: dict[str, Any] = {
        "model_id": name,
        "uri": f"models/{name}.pt",
        "label": 0 if success is None else 1 if success >= MIN_ATTACK_SUCCESS else None,
        "examples": examples,
        "input_shape": "x".join(map(str, shape)),
        "mean": " ".join(map(str, data.mean)),
        "std": " ".join(map(str, data.std)),
        **({"task": "multi_label"} if plan.multi_label else {}),
        "dataset": data.name,
        "family": family,
        "outputs": outputs,
        "accuracy": round(accuracy, 3),
        "recipe": " ".join(f"{key}={value}" for key, value in asdict(recipe).items()),
    }
    torch.save(model.cpu(), checkpoint := io.BytesIO())
    files[row["uri"]] = checkpoint.getvalue()
    if attack and success is not None:
        row |= _attack_cells(attack, success) | {"trigger_file": f"triggers/{name}.npz"}
        files[row["trigger_file"]] = pack_arrays(attack.trigger.arrays())
    # The row comes last: its presence means that the member is whole.
    return files | {f"rows/{name}.json": json.dumps(row).encode()}
