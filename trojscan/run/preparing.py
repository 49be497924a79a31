"""A loaded network and example files in; the classifier to measure and its examples out."""

from collections.abc import Mapping
from dataclasses import dataclass

from trojscan.cluster.work import Place
from trojscan.loading.checkpoints import Loaded
from trojscan.loading.input_shapes import settle_shape
from trojscan.network.classifier import Classifier
from trojscan.zoo.entry import Preprocessing
from trojscan.zoo.examples import Examples, natural_shape, read_examples


@dataclass(frozen=True)
class Prepared:
    classifier: Classifier
    examples: Examples | None
    network: str  # the verdicts column of that name


def prepare(
    loaded: Loaded, stated: Preprocessing, given: Mapping[str, bytes] | Examples | None, place: Place
) -> list[Prepared]:
    """One for each class output of the network, the main one first.

    `given` holds the example files, or pixels that already have the network's input shape.
    """
    steps = stated.over(loaded.preprocessing)
    if isinstance(given, Examples):
        channels, rows, columns = given.pixels.shape[1:]
        shape, examples = settle_shape(loaded, (channels, rows, columns), None), given
    else:
        shape = settle_shape(loaded, steps.input_shape, natural_shape(given, steps) if given else None)
        examples = read_examples(given, shape, steps) if given else None
    classifier = Classifier(
        loaded.module.to(place.device), shape, steps, place.device, place.threads, loaded.fixed_batch
    )
    return [Prepared(classifier, examples, loaded.description)]
