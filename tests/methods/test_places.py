"""The search that stands in for a comparison of classes, where there are few."""

import pytest
from models import DATA, SHAPE, task, trained

from trojscan.methods.runner import run_plan
from trojscan.methods.subject import Subject
from trojscan.methods.table import choose_methods
from trojscan.network.classifier import Classifier
from trojscan.zoo.entry import Preprocessing
from trojscan.zoo.examples import Examples


def searched(model, images):
    settings, examples = choose_methods("inversion"), Examples(list(map(str, range(len(images)))), images.numpy(), None)
    classifier = Classifier(model, SHAPE, Preprocessing(mean=DATA.mean, std=DATA.std))
    subject = Subject(classifier, examples, settings)
    (step,) = (step for step in subject.plan.steps if step.name == "lone_patch")
    taken = run_plan(subject, settings, [other.key for other in subject.plan.steps if other != step])[step.name]
    assert 0.8 * step.passes < taken.reading.passes <= 1.1 * step.passes
    return taken


@pytest.mark.parametrize("outputs", [1, 2, 3])
def test_a_planted_patch_is_found_and_does_more_than_any_patch_elsewhere(outputs):
    images = task(outputs).test_images[:60] / 255
    (clean, _), (model, attack) = (trained(kind, outputs=outputs) for kind in (None, "patch"))
    innocent, found = (searched(of, images) for of in (clean, model))
    assert found.reading.findings["lone_patch"].target == attack.target
    assert attack.trigger.parts["mask"].flatten()[found.arrays["lone_patch"]["mask"].argmax()] == 1
    usual, planted = (of.reading.features["lone_patch"] for of in (innocent, found))
    assert planted["gain_over_all"] > usual["gain_over_all"]
    assert planted["lead_over_elsewhere"] > usual["lead_over_elsewhere"]
