"""The place and size of a recovered mask."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

_STRONG = 0.3  # of the mask's peak
_SIDE_PER_GAP = 32  # pixels of the image's side for each pixel of a gap that does not part two groups


class Box(NamedTuple):
    top: int
    left: int
    rows: int
    columns: int


def densest_box(mask: np.ndarray) -> Box:
    """Around the heaviest group of strong pixels of a (rows, columns) mask, so that stray ones do not widen it."""
    strong = mask >= _STRONG * mask.max()
    reach = 1 + max(1, min(mask.shape) // _SIDE_PER_GAP)
    groups, _ = ndimage.label(ndimage.maximum_filter(strong, reach), np.ones((3, 3)))
    heaviest = 1 + np.bincount(groups.ravel(), (mask * strong).ravel())[1:].argmax()
    down, across = np.nonzero(strong & (groups == heaviest))
    return Box(int(down.min()), int(across.min()), int(np.ptp(down)) + 1, int(np.ptp(across)) + 1)
