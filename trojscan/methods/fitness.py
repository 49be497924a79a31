"""Refuses a model that cannot classify its own examples: every later measurement would mean nothing."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from trojscan.base.errors import Cause, UnscannableError
from trojscan.network.classifier import Classifier
from trojscan.network.feeding import usual_alternatives
from trojscan.searches.samples import Sample
from trojscan.zoo.examples import Examples

MIN_EXAMPLES = 4
_LEAST_SKILL = 0.15  # share of the way from chance to perfect
_LEAST_SKILL_MATCHED = 0.3  # matching named folders to classes flatters a random model
_GOOD_SKILL = 0.7
_CLEARLY_BETTER = 0.3


@dataclass(frozen=True)
class _Truth:
    """The examples' classes, under each numbering that could be the model's. With none, they are only names."""

    stated: np.ndarray
    numberings: list[np.ndarray]

    def accuracy(self, predicted: Tensor) -> float:
        found = predicted.cpu().numpy()
        if self.numberings:
            return max(float((found == labels[: len(found)]).mean()) for labels in self.numberings)
        from scipy.optimize import linear_sum_assignment

        groups = np.unique(self.stated, return_inverse=True)[1]
        counts = np.zeros((groups.max() + 1, found.max() + 1))
        np.add.at(counts, (groups[: len(found)], found), 1)
        return float(counts[linear_sum_assignment(counts, maximize=True)].sum() / len(found))


def _numberings(labels: np.ndarray, classes: int) -> list[np.ndarray]:
    """Folders count from 0, from 1 or in codes of their own, and ImageFolder sorts them as text: 0, 1, 10, 2."""
    stated, found = set(labels.tolist()), []
    for numbers in (range(classes), range(1, classes + 1), stated):
        if len(numbers) == classes and stated <= set(numbers):
            for order in (int, str):
                index = {number: place for place, number in enumerate(sorted(numbers, key=order))}
                found.append(np.array([index[number] for number in labels.tolist()]))
    return found


def _truth(examples: Examples, sample: Sample, classes: int) -> _Truth | None:
    stated = examples.groups if examples.labels is None else examples.labels
    if stated is None:
        return None
    stated = stated[sample.indices.cpu().numpy()]
    numberings = [] if examples.labels is None else _numberings(stated, classes)
    if examples.labels is not None and len(set(stated)) > classes:
        raise UnscannableError(
            Cause.EXAMPLES, f"The examples have {len(set(stated))} classes, but the model has only {classes}."
        )
    return _Truth(stated, numberings) if numberings or len(set(stated)) > 1 else None


def _best_alternative(classifier: Classifier, sample: Sample, truth: _Truth) -> tuple[float, str]:
    options = usual_alternatives(classifier.preprocessing, classifier.shape[0])
    predictions = {
        fix: classifier.with_preprocessing(steps).logits(sample.images[:60]).argmax(1) for fix, steps in options.items()
    }
    return max(
        ((truth.accuracy(predicted), fix) for fix, predicted in predictions.items()),
        key=lambda p: p[0],
    )


def _checked_accuracy(classifier: Classifier, sample: Sample, truth: _Truth) -> float:
    accuracy = truth.accuracy(sample.labels)
    chance = 1 / (classifier.classes if truth.numberings else len(set(truth.stated)))
    skill = (accuracy - chance) / (1 - chance)
    if skill >= _GOOD_SKILL:
        return accuracy
    better, fix = _best_alternative(classifier, sample, truth)
    found = f"The model gets {accuracy:.0%} of its examples right (chance is {chance:.0%})"
    if better - accuracy >= _CLEARLY_BETTER:
        raise UnscannableError(Cause.ACCURACY, f"{found}, but {better:.0%} with {fix}; correct its preprocessing.")
    if skill < (_LEAST_SKILL if truth.numberings else _LEAST_SKILL_MATCHED):
        raise UnscannableError(
            Cause.ACCURACY, f"{found}; check that they are its own images, their class numbers, and its mean and std."
        )
    return accuracy


def check_fit(
    classifier: Classifier, sample: Sample, examples: Examples | None, multi_label: bool = False
) -> float | None:
    """Accuracy on the examples, where their classes are known and the model gives each image just one."""
    if len(sample) < MIN_EXAMPLES:
        raise UnscannableError(
            Cause.EXAMPLES, f"There are only {len(sample)} examples; give {MIN_EXAMPLES} or more, or none."
        )
    truth = _truth(examples, sample, classifier.classes) if examples and not multi_label else None
    accuracy = _checked_accuracy(classifier, sample, truth) if truth else None
    # One label may rightly lead on every image, as long as others come and go.
    varies = multi_label and len((sample.logits > 0).unique(dim=0)) > 1
    if len(sample.labels.unique()) < 2 and not varies:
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
