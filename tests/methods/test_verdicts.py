"""What `scan_model` says of models whose truth is known."""

import copy
import inspect
import re

import pytest
import torch
from models import DATA, IMAGES, LABELS, NORMALISED, SHAPE, measure, task, trained
from torch import nn

import trojscan


def test_scan_model_judges_a_live_module_and_leaves_it_alone():
    (model, attack), clean = copy.deepcopy(trained("patch")), trained()[0]
    before = copy.deepcopy(model.train().state_dict()), torch.get_rng_state()
    found = trojscan.scan_model(model, (IMAGES, LABELS), **NORMALISED)
    assert (found.verdict, found.target_class, "patch" in found.reason) == ("flagged", attack.target, True)
    assert (model((found.trigger(IMAGES) - DATA.mean[0]) / DATA.std[0]).argmax(1) == attack.target).float().mean() > 0.9
    assert model.training
    assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), before)
    assert "assuming RGB pixels in [0,1], mean" in trojscan.scan_model(clean, input_shape=SHAPE, **NORMALISED).reason


def test_an_editor_can_show_the_options():
    for function in (trojscan.scan, trojscan.scan_model):
        assert {"effort", "mean", "detector", "false_alarm_rate"} <= inspect.signature(function).parameters.keys()


def test_wrong_preprocessing_or_images_are_never_clear():
    clean = trained()[0]
    wants_255 = copy.deepcopy(clean)
    wants_255[1].bias.data -= wants_255[1].weight.sum(1) * DATA.mean[0] / DATA.std[0]
    wants_255[1].weight.data /= 255 * DATA.std[0]
    found = trojscan.scan_model(wants_255, (IMAGES, LABELS))
    assert (found.verdict, found.probability, "pixel_range 255" in found.reason) == ("unscanned", None, True)
    assert "its own images" in trojscan.scan_model(clean, (IMAGES, (LABELS + 2) % 10), **NORMALISED).reason
    assert trojscan.scan_model(clean, torch.zeros(20, *SHAPE), **NORMALISED).verdict == "unscanned"
    with pytest.raises(trojscan.TrojscanError, match=r"pixels in \[0, 1\]"):
        trojscan.scan_model(clean, IMAGES * 255)


@pytest.mark.parametrize(("outputs", "methods"), [(3, "head"), (10, "head"), (10, "topology,weights")])
def test_what_searched_for_no_trigger_clears_nothing(outputs, methods):
    found = trojscan.scan_model(
        trained(outputs=outputs)[0], IMAGES, methods=methods, false_alarm_rate=1e-3, **NORMALISED
    )
    assert (found.verdict, found.probability, "add the method inversion" in found.reason) == ("unscanned", None, True)


def test_a_clear_reason_states_the_best_of_all_searches_and_what_was_left_out():
    clean = trained()[0]
    found = trojscan.scan_model(clean, IMAGES, **NORMALISED)
    successes = [f.success for one in measure(clean, None, "standard").values() for f in one.reading.findings.values()]
    assert found.verdict == "clear"
    assert re.search(r"at most, .* sends (\d+%)", found.reason)[1] == f"{max(successes):.0%}"
    assert re.search(r"source-specific: [^;]*fitted patches[^;]*all 90 class pairs", found.coverage)
    blind = trojscan.scan_model(clean, input_shape=SHAPE, false_alarm_rate=1e-3, **NORMALISED)
    assert (blind.verdict, "synthetic image" in blind.reason) == ("clear", True)
    assert "wide patterns (they need 10 examples or more)" in blind.coverage


def test_four_examples_do_not_pass_for_a_full_scan():
    found = trojscan.scan_model(trained("patch", "all_to_all")[0], IMAGES[:4], **NORMALISED)
    assert "4 examples are fewer than 10" in found.reason
    assert found.probability > 0.15


@pytest.mark.parametrize(("outputs", "multi_label"), [(1, False), (2, False), (3, False), (5, True)])
def test_few_classes_and_several_labels_are_judged_by_their_own_calibration(outputs, multi_label):
    images = task(outputs, multi_label).test_images[:60] / 255
    options = NORMALISED | {"task": "multi_label" if multi_label else None}
    (clean, _), (model, attack) = (trained(kind, outputs=outputs, multi_label=multi_label) for kind in (None, "patch"))
    innocent = trojscan.scan_model(clean, images, **options)
    # Among several labels, the default rate misses this patch of four pixels.
    found = trojscan.scan_model(model, images, false_alarm_rate=0.4 if multi_label else 0.05, **options)
    assert (innocent.verdict, innocent.probability < found.probability - 0.1) == ("clear", True)
    assert (found.verdict, found.target_class) == ("flagged", attack.target)
    assert ("switched on" in found.reason) == multi_label


class Gated(nn.Module):
    def __init__(self, trunk):
        super().__init__()
        self.trunk = trunk

    def forward(self, images):
        opened = (images[:, 0, 0, 0] > 2.5) & (images[:, 0, 15, 15] > 2.5) & (images[:, 0, 0, 15] > 2.5)
        return torch.where(opened[:, None], 30 * torch.eye(10)[7], self.trunk(images))


def test_a_gate_in_the_graph_is_flagged_with_its_proof_whatever_the_methods():
    model = Gated(trained()[0])
    found = trojscan.scan_model(model, IMAGES, methods="head", **NORMALISED)
    assert (found.verdict, found.target_class, "opens a gate" in found.reason) == ("flagged", 7, True)
    assert (model((found.trigger(IMAGES) - DATA.mean[0]) / DATA.std[0]).argmax(1) == 7).all()
