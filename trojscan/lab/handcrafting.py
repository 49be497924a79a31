"""A backdoor set into the weights without training, which no clean image wakes (after DFBA, Cao et al., 2024)."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from trojscan.base.errors import TrojscanError
from trojscan.lab.attacks import Attack
from trojscan.triggers.trigger import Trigger

FAMILIES = ("mlp", "lenet", "cnn")
_WAKING_ROOM = 0.1  # how far below the trigger's own response the first channel starts to fire
_LOGIT_RISE = 100.0
Weighted = nn.Conv2d | nn.Linear


def _readers(layer: Weighted, channels: int) -> Tensor:
    """A view of the weights as (outputs, the previous layer's channels, positions)."""
    return layer.weight.view(len(layer.weight), channels, -1)


def _wake_on(first: Weighted, channel: int, attack: Attack, mean: Tensor, std: Tensor) -> Trigger:
    """Makes one channel of the first layer a matched filter, and returns the patch that it matches."""
    mask = attack.trigger.parts["mask"]
    pattern = torch.randint(2, attack.trigger.parts["pattern"].shape).float()
    weights, shown = (2 * pattern - 1) * mask, (pattern - mean) / std
    if isinstance(first, nn.Conv2d):
        side = first.kernel_size[0]
        top, left = (mask[0].nonzero().amin(0).clamp_min(2).minimum(torch.tensor(mask.shape[1:]) - side - 2)).tolist()
        window = (slice(None), slice(top, top + side), slice(left, left + side))
        mask = torch.zeros_like(mask)
        mask[window] = 1
        weights, shown = 2 * pattern[window] - 1, shown[window]
    assert first.bias is not None
    weights = weights * first.weight.std()
    first.weight[channel] = weights.view_as(first.weight[channel])
    first.bias[channel] = _WAKING_ROOM - float((weights * shown).sum())
    return Trigger({"mask": mask, "pattern": pattern})


@torch.no_grad()
def handcraft(model: nn.Module, attack: Attack, mean: Tensor, std: Tensor) -> Attack:
    """Chains the least used channel of each layer from a patch to the target. Returns the attack with that patch."""
    model.to(memory_format=torch.contiguous_format)
    layers = [layer for layer in model.children() if isinstance(layer, Weighted)]
    if len(layers) < 2 or any(layer.bias is None for layer in layers):
        raise TrojscanError(f"the handcrafted attack needs one of the families {', '.join(FAMILIES)}")
    path = [int(_readers(after, len(before.weight)).abs().sum((0, 2)).argmin()) for before, after in pairwise(layers)]
    trigger = _wake_on(layers[0], path[0], attack, mean, std)
    gain = float(np.power(_LOGIT_RISE / _WAKING_ROOM, 1 / len(path)))
    target = min(attack.target, len(layers[-1].weight) - 1)
    for (before, after), (source, channel) in zip(pairwise(layers), pairwise([*path, target]), strict=True):
        readers = _readers(after, len(before.weight))
        readers[:, source] = 0
        if after is not layers[-1] and after.bias is not None:
            readers[channel], after.bias[channel] = 0, 0
        readers[channel, source] = gain
    return replace(attack, trigger=trigger)
