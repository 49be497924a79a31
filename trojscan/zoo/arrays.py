"""Examples that are already in memory."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from trojscan.base.errors import TrojscanError
from trojscan.zoo.examples import MAX_EXAMPLES, Examples


def examples_in_memory(examples: Any) -> Examples:
    """Images, or (images, labels)."""
    images, labels = examples if isinstance(examples, tuple | list) and len(examples) == 2 else (examples, None)
    images = (
        torch.stack(list(images))
        if isinstance(images, list) and isinstance(images[0], Tensor)
        else torch.as_tensor(images)
    )
    pixels = (images / 255 if images.dtype == torch.uint8 else images).detach().float().cpu().numpy()
    if pixels.ndim != 4 or pixels.shape[1] not in (1, 3) or not len(pixels):
        raise TrojscanError(f"examples must be (images, 1 or 3 channels, rows, columns), not {pixels.shape}")
    if not -1e-3 <= pixels.min() <= pixels.max() <= 1 + 1e-3:
        raise TrojscanError("examples must hold pixels in [0, 1]; give any normalisation as mean and std")
    if labels is not None and np.shape(labels := torch.as_tensor(labels).cpu().numpy()) != (len(pixels),):
        raise TrojscanError(
            f"{len(pixels)} examples need as many class numbers, not an array of shape {np.shape(labels)}"
        )
    kept = np.random.default_rng(0).permutation(len(pixels))[:MAX_EXAMPLES]
    return Examples([str(index) for index in kept], pixels[kept].clip(0, 1), None if labels is None else labels[kept])
