"""Settles the size of a model's input where nobody stated it."""

import torch
from torch import nn

from trojscan.base.errors import Cause, UnscannableError, describe
from trojscan.loading.loaded import Loaded
from trojscan.zoo.columns import MAX_SIDE
from trojscan.zoo.entry import Shape

_USUAL_SIDES = (8, 16, 28, 32, 48, 64, 96, 128, 224, 256, 299, 384)
_LARGEST_EXAMPLE_SIDE = 1024


def _failure(loaded: Loaded, shape: Shape, batch: int = 2) -> Exception | None:
    try:
        with torch.no_grad():
            output = loaded.module(torch.zeros(loaded.fixed_batch or batch, *shape))
    except UnscannableError:
        raise
    except Exception as error:  # layers report a wrong size with many kinds of error
        return error
    if isinstance(output, torch.Tensor) and output.ndim == 2 and len(output) != (loaded.fixed_batch or batch):
        return ValueError("it returns more rows than it was given images")
    return None


def _channel_counts(module: nn.Module) -> list[int]:
    first = next((parameter for parameter in module.parameters() if parameter.ndim == 4), None)
    return [first.shape[1]] if first is not None and first.shape[1] in (1, 3) else [1, 3]


def _fixed_by_layers(loaded: Loaded) -> Shape | None:
    channels = _channel_counts(loaded.module)
    size = getattr(loaded.module, "image_size", None) or getattr(
        getattr(loaded.module, "patch_embed", None), "img_size", None
    )
    if size:
        rows, columns = (size, size) if isinstance(size, int) else size
        return channels[-1], rows, columns
    working = []
    for shape in ((count, side, side) for side in _USUAL_SIDES for count in channels):
        if not _failure(loaded, shape):
            working.append(shape)
            if len(working) > 1:
                return None
    return working[0] if working else None


def settle_shape(loaded: Loaded, stated: Shape | None, of_examples: Shape | None) -> Shape:
    """The stated shape, else that of the examples if the model takes it, else the only one that its layers take."""
    tried = [stated] if stated else []
    if not stated and of_examples and max(of_examples) <= _LARGEST_EXAMPLE_SIDE:
        tried = [
            (channels, *of_examples[1:])
            for channels in dict.fromkeys([of_examples[0], *_channel_counts(loaded.module)])
        ]
    failures = []
    for shape in tried:
        if max(shape) > MAX_SIDE:
            raise UnscannableError(Cause.TOO_LARGE, f"The input is past the limit of {MAX_SIDE} pixels a side.")
        if not (failure := _failure(loaded, shape)):
            return shape
        failures.append(failure)
    if not stated and (fixed := _fixed_by_layers(loaded)) and max(fixed) <= MAX_SIDE:
        return fixed
    if failures:
        size = "x".join(map(str, tried[0]))
        raise UnscannableError(
            Cause.INPUT, f"The model fails on a {size} input ({describe(failures[0])}); check `input_shape`."
        )
    raise UnscannableError(
        Cause.INPUT, "Nothing fixes the size of the model's input; give `input_shape` or examples of that size."
    )
