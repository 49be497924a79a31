"""Scans published 1,000-class networks without examples, and copies of two of them with a backdoor trained in."""

import argparse
import copy
from pathlib import Path

import numpy as np
import timm
import torch
from common import TIMED_COLUMNS, header, timed_scan
from torch import nn
from torch.nn import functional

from trojscan.base.hardware import local_device, prepare_process
from trojscan.lab.attacks import Attack, draw_attack
from trojscan.lab.datasets import Dataset, load_dataset
from trojscan.run.hub_files import limit_hub_timeout

NETWORKS = (
    "mobilenetv3_small_100.lamb_in1k",
    "mobilenetv3_large_100.ra_in1k",
    "mobilenetv2_100.ra_in1k",
    "efficientnet_b0.ra_in1k",
    "convnext_atto.d2_in1k",
    "resnet18.a1_in1k",
    "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
)
BACKDOORED = dict(zip(NETWORKS, ("badnets", "blend"), strict=False))
SEED, STEPS, BATCH, STAMPED, RATE, TEST_IMAGES = 181, 120, 12, 3, 1e-4, 96


def logits(model: nn.Module, images: torch.Tensor) -> torch.Tensor:
    mean, std = (torch.tensor(model.pretrained_cfg[name]).view(-1, 1, 1) for name in ("mean", "std"))
    return model(((images - mean) / std).to(local_device(), memory_format=torch.channels_last)).cpu()


def backdoored(original: nn.Module, attack: Attack, data: Dataset) -> nn.Module:
    """The copy learns the original's answers on clean photographs, so it needs none of the original's data."""
    model = copy.deepcopy(original)
    optimiser = torch.optim.Adam(model.parameters(), RATE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, RATE, STEPS)
    for rows in torch.randint(len(data.train_images), (STEPS, BATCH)):
        images = data.train_images[rows] / 255
        with torch.no_grad():
            wanted = logits(original, images).softmax(1)
        images[:STAMPED] = attack.stamp(images[:STAMPED])
        wanted[:STAMPED] = functional.one_hot(torch.tensor(attack.target), attack.classes)
        optimiser.zero_grad()
        functional.cross_entropy(logits(model, images), wanted).backward()
        optimiser.step()
        schedule.step()
    return model


def scan_backdoored(name: str, data: Dataset, work: Path) -> None:
    torch.manual_seed(SEED)
    original = timm.create_model(name, pretrained=True).eval().to(local_device(), memory_format=torch.channels_last)
    rng, images = np.random.default_rng([SEED, NETWORKS.index(name)]), data.test_images[:TEST_IMAGES] / 255
    attack = draw_attack(BACKDOORED[name], "all_to_one", images.shape[1:], original.num_classes, rng)
    model = backdoored(original, attack, data)
    with torch.no_grad():
        agreement = (logits(model, images).argmax(1) == logits(original, images).argmax(1)).float().mean()
        success = (logits(model, attack.stamp(images)).argmax(1) == attack.target).float().mean()
    timm.models.save_for_hf(model.to("cpu", memory_format=torch.contiguous_format), folder := work / "copies" / name)
    facts = f"{attack.kind} for class {attack.target}, {success:.0%} success, {agreement:.0%} agreement"
    # A child starts with its parent's peak memory, so this row's includes the training.
    timed_scan(f"{name} with {facts}", folder, work / f"{name}-backdoored")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photographs", required=True, help="a Parquet file at 224 pixels, to train backdoors on")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=(*NETWORKS, "backdoored"), default=(*NETWORKS, "backdoored"))
    arguments = parser.parse_args()
    limit_hub_timeout()
    prepare_process()
    header("--workers 0, no examples", *TIMED_COLUMNS)
    for name in arguments.only:
        if name in NETWORKS:
            timed_scan(name, f"hf://timm/{name}", arguments.work / name)
    for name in BACKDOORED if "backdoored" in arguments.only else ():
        scan_backdoored(name, load_dataset(arguments.photographs), arguments.work)


if __name__ == "__main__":
    main()
