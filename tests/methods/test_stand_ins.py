"""The images that stand in for examples."""

import copy

import pytest
from models import measure, subject_of, trained

from trojscan.methods.table import choose_methods


def stand_ins(model):
    return subject_of(model, choose_methods("inversion"), examples=False)


@pytest.mark.parametrize("kind", [None, "patch", "warp"])
def test_every_class_has_some_and_the_model_is_about_as_sure_as_of_real_images(kind):
    model = trained(kind, family="cnn" if kind == "warp" else "mlp")[0]
    blind, real = stand_ins(model), subject_of(model, choose_methods("inversion"))
    assert blind.sample.labels.bincount(minlength=10).min() >= 5
    assert 0.3 < blind.material.scale / real.material.scale < 3


def test_the_unit_of_the_logits_does_not_change_them():
    colder = copy.deepcopy(model := trained()[0])
    for parameter in colder[-1].parameters():
        parameter.data *= 16
    assert stand_ins(colder).sample.images.allclose(stand_ins(model).sample.images, atol=1e-3)


@pytest.mark.parametrize("mapping", ["all_to_one", "source_specific", "all_to_all"])
def test_they_set_off_the_true_trigger(mapping):
    model, attack = trained("patch", mapping)
    subject = stand_ins(model)
    labels, wanted = subject.sample.labels, attack.wanted(subject.sample.labels)
    after = subject.classifier.logits(attack.stamp(subject.sample.images)).argmax(1)
    assert (after == wanted)[wanted != labels].float().mean() > 0.7


def test_a_source_specific_patch_is_found_on_them():
    model, attack = trained("patch", "source_specific")
    findings = measure(model, "inversion", "standard", examples=False, only="pair_patch")["pair_patch"].reading.findings
    assert (attack.source, attack.target) in [(finding.source, finding.target) for finding in findings.values()]
