"""A loaded network and example files in; the classifiers to measure and their examples out."""

import math
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from trojscan.base.errors import Cause, UnscannableError
from trojscan.base.text import printable
from trojscan.cluster.work import Place
from trojscan.loading.input_shapes import settle_shape
from trojscan.loading.loaded import Loaded
from trojscan.network.classifier import Classifier
from trojscan.network.replay import CAPTURE_LOCK
from trojscan.run.choosing import choose, stated_classes
from trojscan.zoo.entry import Preprocessing, Shape
from trojscan.zoo.examples import Examples, natural_shape, read_examples

MAX_CLASS_OUTPUTS = 16
_IMAGES_TO_PLACE_CLASSES = 100


@dataclass(frozen=True)
class Prepared:
    classifier: Classifier
    examples: Examples | None
    network: str  # the verdicts column of that name
    source: Loaded | None = None  # only on request, since it weighs as much as the classifier


def _settled(loaded: Loaded, stated: Shape | None, of_examples: Shape | None) -> tuple[Loaded, Shape]:
    try:
        return loaded, settle_shape(loaded, stated, of_examples)
    except UnscannableError as refusal:
        if refusal.cause is Cause.INPUT and not loaded.fixed_batch:
            # Exports often declare any batch size, yet reshape to the single image that they were traced on.
            with suppress(UnscannableError):
                single = replace(loaded, fixed_batch=1)
                return single, settle_shape(single, stated, of_examples)
        raise


def _classifier(shape: Shape, steps: Preprocessing, place: Place, loaded: Loaded, output: int = 0) -> Classifier:
    module = loaded.module.to(place.device)
    return Classifier(module, shape, steps, place.device, place.threads, loaded.fixed_batch, output)


def _agreement(classifier: Classifier, pixels: np.ndarray, classes: np.ndarray) -> float:
    """How much more often two images get one class if they are of one class, however the classes are numbered."""
    predicted = classifier.logits(torch.from_numpy(pixels)).argmax(1).cpu().numpy()
    first, second = np.triu_indices(len(predicted), 1)
    together, alike = predicted[first] == predicted[second], classes[first] == classes[second]
    return float(together[alike].sum() / max(1, alike.sum()) - together[~alike].sum() / max(1, (~alike).sum()))


def _examples_by_output(classifiers: list[Classifier], examples: Examples | None) -> list[Examples | None]:
    """Heads may answer different questions, so only the one that follows the examples' classes is held to them."""
    if len(classifiers) == 1 or examples is None or (classes := stated_classes(examples)) is None:
        return [examples] * len(classifiers)
    pixels = examples.pixels[:_IMAGES_TO_PLACE_CLASSES]
    owner = max(classifiers, key=partial(_agreement, pixels=pixels, classes=classes))
    return [examples if found is owner else replace(examples, labels=None, groups=None) for found in classifiers]


def prepare(
    loaded: Loaded,
    stated: Preprocessing,
    given: Mapping[str, bytes] | Examples | None,
    place: Place,
    keep_source: bool = False,
) -> list[Prepared]:
    """One for each class output of the network, the main one first; again for single images, if those fare otherwise.

    `given` holds the example files, or pixels that already have the network's input shape.
    It may run on one thread while another searches an earlier model.
    """
    steps = stated.over(loaded.preprocessing)
    examples: Examples | None
    if isinstance(given, Examples):
        channels, rows, columns = given.pixels.shape[1:]
        (loaded, shape), examples = _settled(loaded, (channels, rows, columns), None), given
    else:
        natural = natural_shape(given, steps) if given else None
        # One row of as many values as an example has means that image flattened, and not stretched to a line.
        flattened = natural and steps.input_shape == (1, 1, math.prod(natural))
        loaded, shape = _settled(loaded, natural if flattened else steps.input_shape, natural)
        examples = read_examples(given, shape, steps) if given else None

    build = partial(_classifier, shape, steps, place)
    with CAPTURE_LOCK if torch.device(place.device).type == "cuda" else nullcontext():
        loaded, main, remark = choose(loaded, build, examples)
        ways = [("", loaded, main)]
        if main.differs_alone:
            single = replace(loaded, fixed_batch=1)
            ways.append(("one image at a time", single, build(single)))
        prepared = []
        for way, network, first in ways:
            if len(names := first.output_names) > MAX_CLASS_OUTPUTS:
                raise UnscannableError(
                    Cause.TOO_LARGE, f"The model has {len(names)} class outputs; the limit is {MAX_CLASS_OUTPUTS}."
                )
            classifiers = [first, *(build(network, n) for n in range(1, len(names)))]
            for name, classifier, own in zip(
                names, classifiers, _examples_by_output(classifiers, examples), strict=True
            ):
                output = f"output {printable(name[:40])}" if len(names) > 1 else ""
                parts, source = (loaded.description, output, way, remark), network if keep_source else None
                prepared.append(Prepared(classifier, own, "; ".join(filter(None, parts)), source))
    return prepared
