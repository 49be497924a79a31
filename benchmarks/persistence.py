"""`trojscan.topology.diagrams` against ripser on one thread, on correlation matrices of a ResNet-18."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import timm
import torch
from photos import IMAGENET, photo_crops
from ripser import ripser

from trojscan.base.hardware import prepare_process
from trojscan.methods.neurons import choose_neurons, perturb_coordinates
from trojscan.network.classifier import Classifier
from trojscan.run.hub_files import limit_hub_timeout
from trojscan.topology import correlation_matrix, diagrams

IMAGES = 300


def inputs(size: int) -> dict[str, torch.Tensor]:
    crops = photo_crops(IMAGES, size)
    return {
        "photo crops": crops,
        "Algorithm 1": perturb_coordinates(crops[:30], IMAGES // 30, torch.default_generator),
        "noise": torch.rand(IMAGES, 3, size, size),
    }


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    started = time.process_time()
    result = work()
    return time.process_time() - started, result


def compare(name: str, classifier: Classifier, images: torch.Tensor, count: int) -> None:
    activations = classifier.activations(images, choose_neurons(classifier, 10**6, torch.default_generator)).numpy()
    live = np.flatnonzero(activations.std(0) > 1e-5)
    if len(live) < count:  # the network has about 4,800 neurons: read some again on mirrored images
        mirrored = classifier.activations(images.flip(-1), choose_neurons(classifier, 10**6, torch.default_generator))
        activations = np.concatenate([activations, mirrored.numpy()], 1)
        live = np.flatnonzero(activations.std(0) > 1e-5)
    distances = 1 - correlation_matrix(activations[:, np.random.default_rng(0).choice(live, count, replace=False)])[0]
    ours, found = min((timed(partial(diagrams, distances)) for _ in range(3)), key=lambda pair: pair[0])
    theirs, expected = timed(lambda: ripser(distances, distance_matrix=True)["dgms"])
    same = all(sorted(map(tuple, a)) == sorted(map(tuple, b)) for a, b in zip(found, expected, strict=True))
    print(f"| {name} | {len(distances)} | {theirs:.3f} | {ours:.4f} | {theirs / ours:.0f}x | {same} |", flush=True)


def main() -> None:
    limit_hub_timeout()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=128, help="side of the input images")
    size = parser.parse_args().size
    prepare_process()
    torch.manual_seed(0)
    diagrams(np.zeros((2, 2)))
    kinds = inputs(size)
    print(
        "| network, inputs | neurons | ripser, s | trojscan, s | speed-up | same diagrams |\n|---|---|---|---|---|---|"
    )
    for state, pretrained in (("trained", True), ("untrained", False)):
        classifier = Classifier(timm.create_model("resnet18.a1_in1k", pretrained).eval(), (3, size, size), IMAGENET)
        for kind, images in kinds.items():
            for count in (300, 1500, 5000) if pretrained and kind == "photo crops" else (1500,):
                compare(f"{state}, {kind}", classifier, images, count)


if __name__ == "__main__":
    main()
