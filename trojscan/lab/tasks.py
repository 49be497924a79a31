"""Other tasks made from one data set: fewer classes, more classes, or several labels at once."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trojscan.base.errors import TrojscanError
from trojscan.lab.datasets import Dataset

Split = tuple[Tensor, Tensor]


def _with_splits(data: Dataset, classes: int, change: Callable[[Tensor, Tensor], Split]) -> Dataset:
    train, test = change(data.train_images, data.train_labels), change(data.test_images, data.test_labels)
    return replace(
        data, train_images=train[0], train_labels=train[1], test_images=test[0], test_labels=test[1], classes=classes
    )


def with_classes(data: Dataset, classes: int, rng: np.random.Generator) -> Dataset:
    """A random choice of the classes. Where there are too few, a class is a pair of images side by side."""
    if classes > data.classes**2:
        raise TrojscanError(f"{data.name} has {data.classes} classes, so its pairs make at most {data.classes**2}")
    if classes > data.classes:
        known = data.classes

        def paired(images: Tensor, labels: Tensor) -> Split:
            partners = torch.from_numpy(rng.permutation(len(labels)))
            wide = torch.cat([images, images[partners]], 3).float()
            return functional.avg_pool2d(wide, (1, 2)).round().byte(), known * labels + labels[partners]

        data = _with_splits(data, known**2, paired)
    numbers = torch.full((data.classes,), -1)
    numbers[np.sort(rng.choice(data.classes, classes, replace=False))] = torch.arange(classes)

    def chosen(images: Tensor, labels: Tensor) -> Split:
        return images[numbers[labels] >= 0], numbers[labels][numbers[labels] >= 0]

    return _with_splits(data, classes, chosen)


def with_attributes(data: Dataset, attributes: int, rng: np.random.Generator) -> Dataset:
    """Labels become rows of zeros and ones. Each attribute holds for a random third of the classes."""
    held = np.tile(np.arange(data.classes)[:, None] < max(1, data.classes // 3), attributes)
    rows = torch.from_numpy(rng.permuted(held, axis=0)).float()
    return _with_splits(data, attributes, lambda images, labels: (images, rows[labels]))
