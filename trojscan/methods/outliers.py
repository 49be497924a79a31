"""How far the top class stands out from the others."""

import torch
from torch import Tensor

LEAST_CLASSES = 4  # among fewer, none can stand out


def mad_scores(values: Tensor) -> Tensor:
    """Deviations from the median in units of 1.4826 MAD. Where most values tie, the mean deviation stands in."""
    deviations = values - values.quantile(0.5)
    spread = 1.4826 * deviations.abs().quantile(0.5)
    return deviations / torch.where(spread > 0, spread, 1.2533 * deviations.abs().mean() + 1e-12)


def prominence(values: Tensor) -> float:
    """The top value's lead over the others in their standard deviations, less what chance gives so many classes."""
    if len(values) < LEAST_CLASSES:
        return 0.0
    others = values.sort().values[:-1]
    by_chance = torch.special.ndtri(torch.tensor(1 - 0.5 / len(values)))
    return float(torch.asinh((values.max() - others.mean()) / (others.std() + 1e-12) - by_chance))
