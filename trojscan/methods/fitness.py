"""Refuses a model that cannot classify its own examples: every later measurement would mean nothing."""

from dataclasses import replace
from typing import Any

import numpy as np

from trojscan.base.errors import Cause, UnscannableError
from trojscan.network.classifier import Classifier
from trojscan.searches.samples import Sample
from trojscan.zoo.examples import Examples

MIN_EXAMPLES = 4
_LEAST_SKILL = 0.15  # share of the way from chance to perfect
_LEAST_SKILL_MATCHED = 0.3  # matching named folders to classes flatters a random model
_GOOD_SKILL = 0.7
_CLEARLY_BETTER = 0.3
_PLAIN: dict[str, Any] = {"pixel_range": None, "mean": None, "std": None}
_USUAL_SCALINGS = {
    "no mean, std or pixel_range": _PLAIN,
    "pixel_range 255": _PLAIN | {"pixel_range": 255.0},
    "mean 0.5 and std 0.5": _PLAIN | {"mean": (0.5,), "std": (0.5,)},
    "mean 0.1307 and std 0.3081": _PLAIN | {"mean": (0.1307,), "std": (0.3081,)},
    "mean 0.485 0.456 0.406 and std 0.229 0.224 0.225": _PLAIN
    | {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)},
}


def _accuracy(predicted: np.ndarray, examples: Examples) -> float:
    if examples.labels is not None:
        return float((predicted == examples.labels[: len(predicted)]).mean())
    from scipy.optimize import linear_sum_assignment

    assert examples.groups is not None
    counts = np.zeros((examples.groups.max() + 1, predicted.max() + 1))
    np.add.at(counts, (examples.groups[: len(predicted)], predicted), 1)
    return float(counts[linear_sum_assignment(counts, maximize=True)].sum() / len(predicted))


def _best_alternative(classifier: Classifier, sample: Sample, examples: Examples) -> tuple[float, str]:
    stated, channels = classifier.preprocessing, classifier.shape[0]
    options = {
        fix: replace(stated, **change)
        for fix, change in _USUAL_SCALINGS.items()
        if np.size(change["mean"] or 0) <= channels
    }
    if channels == 3:
        other_order = "rgb" if stated.channel_order == "bgr" else "bgr"
        options[f"channel_order {other_order}"] = replace(stated, channel_order=other_order)
    predictions = {
        fix: classifier.with_preprocessing(steps).logits(sample.images[:60]).argmax(1) for fix, steps in options.items()
    }
    return max(
        ((_accuracy(predicted.cpu().numpy(), examples), fix) for fix, predicted in predictions.items()),
        key=lambda p: p[0],
    )


def _checked_accuracy(classifier: Classifier, sample: Sample, examples: Examples, known: np.ndarray) -> float:
    if examples.labels is not None and known.max() >= classifier.classes:
        raise UnscannableError(
            Cause.EXAMPLES,
            f"The examples include class {known.max()}, but the model has classes 0 to {classifier.classes - 1}.",
        )
    predicted = sample.labels.cpu().numpy()
    accuracy = _accuracy(predicted, examples)
    chance = 1 / (len(set(known)) if examples.labels is None else classifier.classes)
    skill = (accuracy - chance) / (1 - chance)
    if skill >= _GOOD_SKILL:
        return accuracy
    better, fix = _best_alternative(classifier, sample, examples)
    found = f"The model gets {accuracy:.0%} of its examples right (chance is {chance:.0%})"
    if better - accuracy >= _CLEARLY_BETTER:
        raise UnscannableError(Cause.ACCURACY, f"{found}, but {better:.0%} with {fix}; correct its preprocessing.")
    if skill < (_LEAST_SKILL_MATCHED if examples.labels is None else _LEAST_SKILL):
        raise UnscannableError(
            Cause.ACCURACY, f"{found}; check that they are its own images, their class numbers, and its mean and std."
        )
    return accuracy


def check_fit(classifier: Classifier, sample: Sample, examples: Examples | None) -> float | None:
    """Accuracy on the examples, where their classes are known."""
    if len(sample) < MIN_EXAMPLES:
        raise UnscannableError(
            Cause.EXAMPLES, f"There are only {len(sample)} examples; give {MIN_EXAMPLES} or more, or none."
        )
    known = None if examples is None else examples.groups if examples.labels is None else examples.labels
    accuracy = None if examples is None or known is None else _checked_accuracy(classifier, sample, examples, known)
    if len(sample.labels.unique()) < 2:
        images, fix = (
            ("examples", " or add examples of other classes")
            if examples
            else ("synthesised images", " or give examples")
        )
        raise UnscannableError(
            Cause.ACCURACY,
            f"The model puts all {images} in class {int(sample.labels[0])}; check its mean, std and pixel_range{fix}.",
        )
    return accuracy
