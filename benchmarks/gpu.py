"""Scans a few models on the GPU and on the CPU, and compares the time and the result. It needs no data and no Ray.

The weights are random but for the head, which is fitted to the examples.
"""

import argparse
import time

import timm
import torch
from common import header, row
from torch import Tensor, nn

import trojscan
from trojscan.base.hardware import prepare_process, require_gpu, usable_cores
from trojscan.lab.architectures import FAMILIES

CLASSES, EXAMPLES = 10, 100
SMALL = ("lenet", "vgg", "resnet")
LARGE = ("mobilenetv3_small_100", "resnet18", "resnet50", "vit_small_patch16_224", "swin_tiny_patch4_window7_224")
ALSO_ON_CPU = (*SMALL, "mobilenetv3_small_100")  # the others would take minutes there


def examples(side: int) -> tuple[Tensor, Tensor]:
    """Each class is a smooth picture, with smooth noise on it."""
    labels = torch.arange(EXAMPLES) % CLASSES
    coarse = 0.8 * torch.rand(CLASSES, 3, 4, 4)[labels] + 0.2 * torch.rand(EXAMPLES, 3, 4, 4)
    return nn.functional.interpolate(coarse, side, mode="bilinear"), labels


@torch.no_grad()
def fitted(model: nn.Module, images: Tensor, labels: Tensor) -> nn.Module:
    """With the norms' statistics from the images, and a head that picks the nearest class mean."""
    torch.optim.swa_utils.update_bn([images], model)
    head = [layer for layer in model.modules() if isinstance(layer, nn.Linear)][-1]
    inputs: list[Tensor] = []
    with head.register_forward_pre_hook(lambda _, given: inputs.append(given[0])):
        model.eval()(images)
    means = torch.stack([inputs[0][labels == label].mean(0) for label in range(CLASSES)])
    centred = means - means.mean(0)
    scale = 8 / centred.square().sum(1).mean()
    head.weight.copy_(scale * centred)
    head.bias.copy_(-scale * (centred @ means.mean(0) + centred.square().sum(1) / 2))
    return model


def scan(model: nn.Module, given: tuple[Tensor, Tensor], device: str, seconds: float, effort: str | None) -> None:
    """Prints the rest of a row."""
    verdict = trojscan.scan_model(model.to(device), given, effort=effort, timeout=seconds)
    result = verdict.reason if verdict.verdict == "unscanned" else f"{verdict.verdict} at {verdict.probability:.3f}"
    peak = f"{torch.cuda.max_memory_allocated() / 1e9:.1f}" if device == "cuda" else ""
    row(device, f"{verdict.seconds:.1f}", f"{verdict.passes:.0f}", peak, result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=(*SMALL, *LARGE), default=(*SMALL, *LARGE))
    parser.add_argument("--effort")
    parser.add_argument("--seconds", type=float, default=240, help="scans that would end later are left out")
    arguments = parser.parse_args()
    require_gpu()
    prepare_process()
    torch.manual_seed(0)
    deadline = time.monotonic() + arguments.seconds
    print(f"{torch.cuda.get_device_name()}, {usable_cores()} cores, torch {torch.__version__}")
    header("model", "device", "seconds", "passes", "peak GPU GB", "verdict")
    runs = [(name, "cuda") for name in (arguments.only[0], *arguments.only)]  # the first pays for starting CUDA
    runs += [(name, "cpu") for name in arguments.only if name in ALSO_ON_CPU]
    for name, device in runs:
        if (left := deadline - time.monotonic()) < 1:
            row(name, device, "", "", "", "left out for lack of time")
            continue
        torch.manual_seed(0)
        images, labels = examples(32 if name in SMALL else 224)
        model = (
            FAMILIES[name]((3, 32, 32), CLASSES, 16) if name in SMALL else timm.create_model(name, num_classes=CLASSES)
        )
        model = fitted(model.to(device), images.to(device), labels.to(device))
        torch.cuda.reset_peak_memory_stats()
        print("|", name, end=" ")
        scan(model, (images, labels), device, left, arguments.effort)


if __name__ == "__main__":
    main()
