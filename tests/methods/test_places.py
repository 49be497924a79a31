"""The search that stands in for a comparison of classes, where there are few."""

import pytest
from models import measure, subject_of, task, trained

from trojscan.methods.table import choose_methods


def searched(model, images):
    plan = subject_of(model, choose_methods("inversion"), images=images).plan
    (step,) = (step for step in plan.steps if step.name == "lone_patch")
    taken = measure(model, "inversion", "standard", only=step.name, images=images)[step.name]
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
