"""The images of a search, split so that success is measured on images that it never saw."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from trojscan.searches.scoring import margin

_MOST_POOL_VALUES = 20_000_000


@dataclass(frozen=True)
class Sample:
    """Classes are the model's own predictions, so unlabelled images serve as well."""

    images: Tensor
    logits: Tensor
    indices: Tensor  # into the examples

    @property
    def labels(self) -> Tensor:
        return self.logits.argmax(1)

    def __getitem__(self, rows: Tensor | slice) -> "Sample":
        return Sample(self.images[rows], self.logits[rows], self.indices[rows])

    def __len__(self) -> int:
        return len(self.indices)

    def ranks(self) -> Tensor:
        """Each image's place within its class, from the most confident."""
        order = margin(self.logits, self.labels).argsort(descending=True, stable=True)
        same = self.labels[order, None] == self.labels[order]
        return torch.empty_like(order).scatter_(0, order, same.tril(-1).sum(1))


def split(sample: Sample) -> tuple[Sample, Sample]:
    """Three in five of each class to search on and the rest held out, each ordered so that any start mixes classes."""
    ranks = sample.ranks()
    alone = sample.labels.bincount()[sample.labels] == 1
    held_out = torch.where(alone, alone.cumsum(0) % 2 == 0, (ranks % 5 == 1) | (ranks % 5 == 3))
    order = ranks.argsort(stable=True)
    return sample[order[~held_out[order]]], sample[order[held_out[order]]]


def with_shifts(sample: Sample) -> Sample:
    """Adds shifted copies. A backdoor survives them, where a perturbation fitted to a few images does not."""
    rows, columns = sample.images.shape[2:]
    step = max(1, rows // 32)
    padded = functional.pad(sample.images, [step] * 4, mode="replicate")
    corners = [(1, 1), (0, 0), (2, 2), (0, 2), (2, 0)][: max(1, _MOST_POOL_VALUES // sample.images.numel())]
    images = torch.cat([padded[..., y * step : y * step + rows, x * step : x * step + columns] for y, x in corners])
    return Sample(images, sample.logits.repeat(len(corners), 1), sample.indices.repeat(len(corners)))
