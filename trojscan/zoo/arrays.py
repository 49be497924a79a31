"""Examples that are already in memory: arrays, PIL images, a Dataset or a DataLoader."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from trojscan.base.errors import TrojscanError
from trojscan.zoo.entry import Preprocessing
from trojscan.zoo.example_files import IMAGE_FIELDS, LABEL_FIELDS, MAX_EXAMPLES
from trojscan.zoo.examples import Examples, labels_and_groups
from trojscan.zoo.images import eight_bit, to_pixels, usual_shape

_Item = tuple[str, Any, Any]  # a name, an image, and its class or None
_MOST_INDICES = 2_000_000  # a sampler may never end
_ROUNDING = 1e-3


def _image_and_label(item: Any) -> tuple[Any, Any]:
    """Of one item of a data set, or of one batch."""
    if isinstance(item, Mapping):
        image, label = (next((item[key] for key in keys if key in item), None) for keys in (IMAGE_FIELDS, LABEL_FIELDS))
        if image is None:
            raise TrojscanError(f"examples have the keys {list(item)}, but none of {', '.join(IMAGE_FIELDS)}")
        return image, label
    if isinstance(item, tuple | list) and 1 <= len(item) <= 3:
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _chosen(indices: Sequence[int]) -> list[int]:
    """From all over the data, which is often sorted by class."""
    return [indices[place] for place in np.random.default_rng(0).permutation(len(indices))[:MAX_EXAMPLES]]


def _unbatched(batches: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    for images, labels in map(_image_and_label, batches):
        yield from zip(images, [None] * len(images) if labels is None else labels, strict=True)


def _first(pairs: Iterable[tuple[Any, Any]]) -> list[_Item]:
    return [(str(index), *pair) for index, pair in enumerate(islice(pairs, MAX_EXAMPLES))]


def _from_loader(loader: DataLoader[Any]) -> list[_Item]:
    """Keeps to the loader's sampler and `collate_fn`, and gives the same images whether or not it shuffles."""
    if loader.batch_sampler is None:
        return _first(map(_image_and_label, loader))
    if isinstance(loader.dataset, IterableDataset):
        return _first(_unbatched(loader))
    chosen = _chosen(sorted(set(map(int, islice(chain.from_iterable(loader.batch_sampler), _MOST_INDICES)))))
    batches = (loader.collate_fn([loader.dataset[index]]) for index in chosen)
    return [(str(index), *pair) for index, pair in zip(chosen, _unbatched(batches), strict=False)]


def _items(examples: Any) -> list[_Item]:
    if isinstance(examples, DataLoader):
        return _from_loader(examples)
    if isinstance(examples, Mapping) or (isinstance(examples, tuple | list) and len(examples) == 2):
        images, labels = _image_and_label(examples)
        if labels is not None and len(labels) != len(images):
            raise TrojscanError(f"{len(images)} examples need as many class numbers, not {len(labels)}")
        labels = [None] * len(images) if labels is None else list(labels)
        return [(str(index), images[index], labels[index]) for index in _chosen(range(len(images)))]
    if isinstance(examples, IterableDataset) or not hasattr(examples, "__len__"):
        return _first(map(_image_and_label, examples))
    return [(str(index), *_image_and_label(examples[index])) for index in _chosen(range(len(examples)))]


def _without_normalisation(pixels: np.ndarray, steps: Preprocessing) -> np.ndarray:
    """A data set's transform has often applied the very steps that the options state."""
    mean, std = (np.array(values, np.float32).reshape(-1, 1, 1) for values in (steps.mean or 0, steps.std or 1))
    if not {len(mean), len(std)} <= {1, pixels.shape[1]}:
        return pixels
    return ((pixels * std + mean) / (steps.pixel_range or 1))[:, :: -1 if steps.channel_order == "bgr" else 1]


def _in_unit_range(pixels: np.ndarray) -> bool:
    return bool(-_ROUNDING <= pixels.min() <= pixels.max() <= 1 + _ROUNDING)


def _from_arrays(images: list[Any], steps: Preprocessing) -> np.ndarray:
    batch = torch.stack([image if isinstance(image, Tensor) else torch.tensor(np.array(image)) for image in images])
    pixels = (batch / 255 if batch.dtype == torch.uint8 else batch).detach().float().cpu().numpy()
    if pixels.ndim == 3:
        pixels = pixels[:, None]
    elif pixels.ndim == 4 and pixels.shape[1] not in (1, 3) and pixels.shape[3] in (1, 3):
        pixels = pixels.transpose(0, 3, 1, 2)
    if pixels.ndim != 4 or pixels.shape[1] not in (1, 3):
        raise TrojscanError(f"examples must be (images, 1 or 3 channels, rows, columns), not {pixels.shape}")
    if steps.input_shape not in (None, pixels.shape[1:]) or steps.resize or steps.crop:
        raise TrojscanError("examples given as arrays are used as they are, so they must have the model's input shape")
    if not _in_unit_range(pixels) and not _in_unit_range(pixels := _without_normalisation(pixels, steps)):
        raise TrojscanError(
            "examples must hold pixels in [0, 1], or such pixels after the mean, std and pixel_range that you give"
        )
    return np.ascontiguousarray(pixels.clip(0, 1))


def _from_pil(images: list[Image.Image], steps: Preprocessing) -> np.ndarray:
    upright = eight_bit(images)
    shape = steps.input_shape or usual_shape(upright, steps)
    return np.stack([to_pixels(image, shape, steps.resize, steps.crop, steps.resample) for image in upright])


def _class_name(label: Any) -> str:
    """Empty where the label names no one class, as with several marks in a row of zeros and ones."""
    if label is None or isinstance(label, str | Mapping):
        return label if isinstance(label, str) else ""
    values = (label.detach().float().cpu().numpy() if isinstance(label, Tensor) else np.asarray(label)).ravel()
    if len(values) == 1:
        return str(int(values[0])) if values[0] >= 0 else ""
    return str(values.argmax()) if np.count_nonzero(values) == 1 else ""


def examples_in_memory(examples: Any, steps: Preprocessing | None = None) -> Examples:
    """Images, (images, labels), or any collection or loader of images, pairs or dictionaries."""
    steps = steps or Preprocessing()
    try:
        if not (items := _items(examples)):
            raise TrojscanError("the examples are empty; give some images, or None")
        names, images, labels = map(list, zip(*items, strict=True))
        pixels = (_from_pil if isinstance(images[0], Image.Image) else _from_arrays)(images, steps)
        classes = list(map(_class_name, labels))
    except (TypeError, ValueError, RuntimeError) as error:
        raise TrojscanError(f"the examples cannot be read as images of one size and their classes: {error}") from error
    return Examples(names, pixels, *(labels_and_groups(classes) if all(classes) else (None, None)))
