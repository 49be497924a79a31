"""The cost of one model, small and large. Run it on an idle machine."""

import argparse
import tempfile
import time
from pathlib import Path

import pandas as pd
import timm
import torch
from common import TIMED_COLUMNS, command, header, labelled, row, timed_scan
from photos import IMAGENET, photo_crops
from torch import nn
from torchvision.transforms import v2

import trojscan
from trojscan.base.hardware import local_device, prepare_process, single_threaded
from trojscan.base.settings import Execution
from trojscan.lab.building import build_zoo, make_plan
from trojscan.run.hub_files import limit_hub_timeout

BACKBONES = (
    "mobilenetv3_small_100.lamb_in1k",
    "mobilenetv3_large_100.ra_in1k",
    "efficientnet_b0.ra_in1k",
    "resnet18.a1_in1k",
    "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
)
PUBLISHED = ("microsoft/resnet-50", "google/vit-base-patch16-224")


def small_model(family: str, work: Path) -> pd.Series:
    plan = make_plan(None, family, None, 4000, 32, 0)
    return labelled(build_zoo(plan, [0], str(work / family), Execution(workers=0))).iloc[0]


def plain_mm_bd(model: nn.Module) -> list[float]:
    """Each class's largest margin, from 30 noise images and 300 steps."""
    margins = []
    for target in range(10):
        images = torch.rand(30, 1, 32, 32, device=local_device(), requires_grad=True)
        optimiser = torch.optim.SGD([images], 0.01, momentum=0.2, maximize=True)
        for _ in range(300):
            optimiser.zero_grad()
            logits = model(images.clamp(0, 1))
            lead = logits[:, target] - logits.roll(-target, 1)[:, 1:].amax(1)
            lead.sum().backward(inputs=[images])
            optimiser.step()
        margins.append(lead.max().item())
    return margins


def against_mm_bd(work: Path) -> None:
    header("ten classes, 32 pixels, one thread", "plain MM-BD, s", "default scan, s", "speed-up")
    for family in ("lenet", "vgg", "resnet"):
        entry = small_model(family, work)
        model = torch.load(entry.uri, weights_only=False).to(local_device(), memory_format=torch.contiguous_format)
        options = {"examples": entry.examples, "mean": entry["mean"], "std": entry["std"]}
        trojscan.scan_model(model, effort="quick", **options)  # imports and compiles, as a worker does once
        ours = trojscan.scan_model(model, **options).seconds
        started = time.perf_counter()
        with single_threaded():
            plain_mm_bd(model)
        theirs = time.perf_counter() - started
        row(family, f"{theirs:.1f}", f"{ours:.2f}", f"{theirs / ours:.1f}x")


def example_images() -> torch.Tensor:
    return photo_crops(100, 224).clamp(0, 1)


def _seconds_for_a_pass(model: nn.Module) -> float:
    """As MM-BD makes it: in eager float32, 30 images at a time."""
    images, times = torch.rand(30, 3, 224, 224, device=local_device(), requires_grad=True), []
    for _ in range(3):
        started = time.process_time()
        model(images)[:, 0].sum().backward(inputs=[images])
        times.append(time.process_time() - started)
    return min(times) / len(images)


def backbones(work: Path) -> None:
    images = example_images()
    header("ten classes, 224 pixels, one thread", "MM-BD's 90,000 passes, s", "default scan, s", "speed-up")
    for name in BACKBONES:
        model = timm.create_model(name, pretrained=True).eval().requires_grad_(False)
        head = model.get_classifier()
        with torch.no_grad():  # the ten classes that these images reach most, so that the searches have work to do
            kept = model((images - 0.45) / 0.23).argmax(1).bincount(minlength=1000).topk(10).indices
        head.weight.data, head.bias.data = head.weight[kept], head.bias[kept]
        started = time.process_time()
        found = trojscan.scan_model(model, images, mean=IMAGENET.mean, std=IMAGENET.std)
        ours, theirs = time.process_time() - started, 90_000 * _seconds_for_a_pass(model)
        assert found.verdict != "unscanned", found.reason
        row(name, f"{theirs:.0f}", f"{ours:.1f}", f"{theirs / ours:.0f}x")


def published(work: Path) -> None:
    header("--workers 0, no examples", *TIMED_COLUMNS)
    for name in PUBLISHED:
        timed_scan(name, f"hf://{name}", work / name)


def with_examples(work: Path) -> None:
    (folder := work / "crops").mkdir()
    for number, image in enumerate(example_images()):
        v2.functional.to_pil_image(image).save(folder / f"{number}.png")
    header("--workers 0, 100 photo crops", *TIMED_COLUMNS)
    timed_scan(PUBLISHED[0], f"hf://{PUBLISHED[0]}", work / "with-examples", "--examples", folder)


def start_up(work: Path) -> None:
    manifest = Path(small_model("vgg", work).uri).parents[1] / "manifest.csv"
    header("start to exit, best of three", "seconds")
    row("trojscan --help", f"{min(command('--help')[0] for _ in range(3)):.2f}")
    for name, workers in (("--workers 0", 0), ("on Ray", 1)):
        times = [command("scan", manifest, "--out", work / f"{workers}-{n}", "--workers", workers)[0] for n in range(3)]
        row(f"one small model, {name}", f"{min(times):.1f}")


PARTS = {part.__name__: part for part in (start_up, published, with_examples, against_mm_bd, backbones)}


def main() -> None:
    limit_hub_timeout()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--float32", action="store_true", help="as on a processor without bfloat16")
    arguments = parser.parse_args()
    if arguments.float32:
        torch.cpu._is_avx512_bf16_supported = lambda: False
    prepare_process()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as work:
        for name in arguments.only:
            PARTS[name](Path(work))


if __name__ == "__main__":
    main()
