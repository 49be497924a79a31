import copy
import math

import numpy as np
import pytest
import torch
from torch import nn

import trojscan
from trojscan.base.settings import EFFORTS, Settings
from trojscan.lab.architectures import FAMILIES
from trojscan.lab.attacks import draw_attack
from trojscan.lab.datasets import load_dataset
from trojscan.lab.training import Recipe, assess, train
from trojscan.methods import METHODS, method_key, select
from trojscan.methods.outliers import mad_scores
from trojscan.methods.runner import run_methods
from trojscan.methods.subject import Subject
from trojscan.network.classifier import Classifier
from trojscan.zoo.entry import Preprocessing
from trojscan.zoo.examples import Examples

SHAPE = (1, 16, 16)
UNFITTED = [name for name in METHODS if name != "ulp"]
DATA = load_dataset("digits")
IMAGES, LABELS = DATA.test_images[:100] / 255, DATA.test_labels[:100]
NORMALISED = {"mean": DATA.mean, "std": DATA.std}


def trained(kind=None, mapping="all_to_one", family="mlp"):
    torch.manual_seed(0)
    attack = kind and draw_attack(kind, mapping, SHAPE, 10, np.random.default_rng(3))
    model = FAMILIES[family](SHAPE, 10, 16)
    train(model, DATA, Recipe(16, 30_000, 64, "adam", 0.005, 0, 0, 0, 1, 0, False), attack)
    assert (assess(model, DATA, attack)[1] or 1) > 0.8
    return model, attack


def measure(model, methods, effort="quick", options=None, examples=True, device="cpu"):
    settings = Settings(select(methods, options), effort)
    classifier = Classifier(model, SHAPE, Preprocessing(mean=(DATA.mean,), std=(DATA.std,)), device)
    given = Examples([str(index) for index in range(100)], IMAGES.numpy(), None) if examples else None
    return run_methods(Subject(classifier, given, settings), settings, settings.methods), classifier.cost.passes


@pytest.fixture(scope="module")
def clean():
    return trained()[0]


@pytest.fixture(scope="module")
def trojaned():
    return trained("patch")


@pytest.mark.parametrize("name", UNFITTED)
def test_every_method_gives_the_same_finite_features_for_any_model(name, clean):
    first = measure(clean, name)[0][name]
    assert first.features
    assert all(map(math.isfinite, first.features.values()))
    assert measure(clean, [name, "head", "margin"])[0][name].features == first.features
    for other in (FAMILIES["allconv"](SHAPE, 3, 2), nn.Sequential(nn.Flatten(), nn.Linear(256, 2))):
        bias = list(other.eval().parameters())[-1]
        bias.data -= other((IMAGES - DATA.mean) / DATA.std).mean(0)  # so that it predicts several classes
        assert measure(other, name)[0][name].features.keys() == first.features.keys()


@pytest.mark.parametrize("name", ["nc", "dltnd", "margin"])
def test_methods_name_the_target(name, trojaned):
    (finding,) = measure(trojaned[0], name, "standard")[0][name].findings.values()
    assert finding.target == trojaned[1].target


@pytest.mark.parametrize(("name", "group"), [("inversion", "mask"), ("nc", "mask"), ("dltnd", "similarity")])
def test_a_planted_patch_is_recovered(name, group, trojaned):
    mask = measure(trojaned[0], name, "standard")[0][name].arrays_of(group)["mask"]
    assert trojaned[1].trigger["mask"].flat[mask.argmax()] == 1


@pytest.mark.parametrize(
    ("kind", "mapping", "family", "group"),
    [
        ("patch", "all_to_all", "mlp", "scrambling_mask"),
        ("patch", "source_specific", "mlp", "pair_patch"),
        ("periodic", "all_to_one", "mlp", "additive"),
        ("colour_filter", "all_to_one", "mlp", "colour"),
        ("warp", "all_to_one", "cnn", "warp"),
    ],
)
def test_each_search_finds_its_kind_of_attack(kind, mapping, family, group):
    model, attack = trained(kind, mapping, family)
    finding = measure(model, "inversion", "standard")[0]["inversion"].findings[group]
    assert finding.success > 0.6
    assert finding.target == (None if mapping == "all_to_all" else attack.target)
    assert finding.source == (attack.source if mapping == "source_specific" else None)


@pytest.mark.parametrize("effort", EFFORTS)
@pytest.mark.parametrize("examples", [True, False])
def test_an_effort_caps_the_passes(clean, effort, examples):
    share = measure(clean, None, effort, examples=examples)[1] / EFFORTS[effort].passes
    assert (0.8 if examples else 0.4) < share <= 1


def test_a_thousand_classes_cost_no_more_passes():
    model = nn.Sequential(nn.Flatten(), nn.Linear(256, 1000, bias=False))
    assert measure(model, None, "standard")[1] <= EFFORTS["standard"].passes


@pytest.mark.parametrize(
    "option",
    ["topology.sampling=grid", "topology.correlation=distance", "corr.correlation=cosine", "dftnd.refine=true",
     "dftnd.seeds=noise", "dftnd.sparsity=0.1", "dltnd.images_per_class=1"],
)  # fmt: skip
def test_options_change_the_measurement_and_its_key(clean, option):
    name, options = option.partition(".")[0], dict([option.split("=")])
    assert measure(clean, name, options=options)[0][name].features != measure(clean, name)[0][name].features
    assert method_key(name, Settings(select(name, options))) != method_key(name, Settings(select(name)))


def test_a_zero_mad_still_gives_finite_scores():
    assert mad_scores(torch.tensor([1.0, 1, 1, 1, 9])).isfinite().all()
    assert not mad_scores(torch.ones(4)).any()


def test_scan_model_judges_a_live_module_and_leaves_it_alone(clean, trojaned):
    model, attack = trojaned
    before = copy.deepcopy(model.train().state_dict()), torch.get_rng_state()
    found = trojscan.scan_model(model, (IMAGES, LABELS), **NORMALISED)
    assert (found.verdict, found.target_class) == ("flagged", attack.target)
    assert (model((found.trigger(IMAGES) - DATA.mean) / DATA.std).argmax(1) == attack.target).float().mean() > 0.9
    assert model.training
    assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), before)
    assert trojscan.scan_model(clean, IMAGES, **NORMALISED).verdict == "clear"
    assert "assuming RGB pixels in [0,1], mean" in trojscan.scan_model(clean, input_shape=SHAPE, **NORMALISED).reason


def test_wrong_preprocessing_or_images_are_never_clear(clean):
    wants_255 = copy.deepcopy(clean)
    wants_255[1].bias.data -= wants_255[1].weight.sum(1) * DATA.mean / DATA.std
    wants_255[1].weight.data /= 255 * DATA.std
    found = trojscan.scan_model(wants_255, (IMAGES, LABELS))
    assert (found.verdict, found.probability, "pixel_range 255" in found.reason) == ("unscanned", None, True)
    assert "its own images" in trojscan.scan_model(clean, (IMAGES, (LABELS + 1) % 10), **NORMALISED).reason
    assert trojscan.scan_model(clean, torch.zeros(20, *SHAPE), **NORMALISED).verdict == "unscanned"
    with pytest.raises(trojscan.TrojscanError, match=r"pixels in \[0, 1\]"):
        trojscan.scan_model(clean, IMAGES * 255)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_every_method_on_cuda(trojaned):
    evidence, _ = measure(copy.deepcopy(trojaned[0]).cuda(), UNFITTED, "standard", device="cuda")
    assert evidence["inversion"].findings["mask"].target == trojaned[1].target
