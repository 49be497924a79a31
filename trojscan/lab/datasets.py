"""Labelled images to train zoos on."""

import io
import os
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
import torch
import torchvision
from PIL import Image
from torch import Tensor

from trojscan.base import storage
from trojscan.base.errors import TrojscanError
from trojscan.base.secrets import redact
from trojscan.lab.signs import draw_signs
from trojscan.zoo.images import IMAGE_SUFFIXES, decode, to_pixels

DIGITS, SIGNS = "digits", "signs"


@dataclass(frozen=True)
class Dataset:
    name: str
    train_images: Tensor  # (n, channels, rows, columns), uint8
    train_labels: Tensor
    test_images: Tensor
    test_labels: Tensor
    classes: int
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def scaling(self) -> tuple[Tensor, Tensor]:
        """The mean and std, shaped for images."""
        return torch.tensor(self.mean).view(-1, 1, 1), torch.tensor(self.std).view(-1, 1, 1)


def _digits() -> tuple[list[Image.Image], list[int]]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    # A blank border, as MNIST has, leaves room for a trigger.
    enlarged = [Image.fromarray((image * 255 / 16).astype(np.uint8)).resize((12, 12)) for image in digits.images]
    return [image.crop((-2, -2, 14, 14)) for image in enlarged], digits.target.tolist()


def _torchvision(name: str) -> tuple[list[Image.Image], list[int]]:
    if not hasattr(torchvision.datasets, name):
        raise TrojscanError(f"torchvision has no data set named {name}")
    root = os.path.join(torch.hub.get_dir(), "datasets")
    images, labels = zip(*getattr(torchvision.datasets, name)(root, download=True), strict=True)
    return list(images), list(labels)


def _folder(folder: str) -> tuple[list[Image.Image], list[str]]:
    files = [file for file in storage.find(folder) if "/" in file and file.lower().endswith(IMAGE_SUFFIXES)]
    return [decode(storage.read_bytes(storage.join(folder, file))) for file in files], [f.split("/")[0] for f in files]


def _read(source: str) -> pd.DataFrame:
    """Columns `image` and `label`, and `split` where the source has one."""
    columns: tuple[list[Image.Image], list[int] | list[str]]
    if source == DIGITS:
        columns = _digits()
    elif source == SIGNS:
        columns = draw_signs()
    elif source.startswith("torchvision:"):
        columns = _torchvision(source.partition(":")[2])
    elif storage.is_folder(source):
        columns = _folder(source)
    elif not storage.exists(source):
        raise TrojscanError(f"there is no data at {redact(source)}")
    else:
        table = pd.read_parquet(io.BytesIO(storage.read_bytes(source)))
        if not {"image", "label"} <= set(table):
            raise TrojscanError(f"{source} needs the columns image (encoded bytes) and label; it has {list(table)}")
        return table.assign(image=[decode(cell["bytes"] if isinstance(cell, dict) else cell) for cell in table.image])
    return pd.DataFrame({"image": pd.Series(columns[0], dtype=object), "label": columns[1]})


def dataset_name(source: str) -> str:
    return storage.name(source).rpartition(":")[2].removesuffix(".parquet").lower()


@cache
def load_dataset(source: str, size: int | None = None) -> Dataset:
    """`source` is `digits`, `signs`, `torchvision:NAME`, a folder of class folders or a Parquet file."""
    table = _read(source)
    if table.label.nunique() < 2:
        raise TrojscanError(f"{source} holds fewer than two classes of images")
    first = table.image.iloc[0]
    channels = 1 if all(image.mode in ("1", "L") for image in table.image) else 3
    shape = (channels, size or first.height, size or first.width)
    images = torch.from_numpy(
        np.stack([(to_pixels(image, shape) * 255).round().astype(np.uint8) for image in table.image])
    )
    numbers = pd.to_numeric(table.label, errors="coerce")
    labels = torch.from_numpy(pd.factorize(table.label if numbers.hasnans else numbers, sort=True)[0])
    order = torch.from_numpy(np.random.default_rng(0).permutation(len(table)))
    held_out = torch.arange(len(table)) < min(2000, len(table) // 5)
    if "split" in table and (table.split == "test").any():
        held_out = torch.tensor((table.split == "test").to_numpy())[order]
    train, test = order[~held_out], order[held_out]
    sample = images[train[:1000]] / 255
    return Dataset(
        dataset_name(source),
        *(images[train], labels[train], images[test], labels[test]),
        classes=int(labels.max()) + 1,
        mean=(round(sample.mean().item(), 2),),
        std=(round(sample.std().item(), 2),),
    )
