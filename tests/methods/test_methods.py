import copy
import math

import pytest
import torch
from models import DATA, IMAGES, SHAPE, features, measure, trained
from torch import nn

from trojscan.lab.architectures import FAMILIES
from trojscan.methods.outliers import mad_scores
from trojscan.methods.table import METHODS
from trojscan.searches.catalogue import SEARCHES

UNFITTED = [name for name in METHODS if name != "ulp"]


@pytest.mark.parametrize("name", UNFITTED)
def test_every_method_gives_the_same_finite_features_for_any_model(name):
    clean = trained()[0]
    first = features(measure(clean, name), name)
    assert first
    assert all(map(math.isfinite, first.values()))
    assert features(measure(clean, [name, "head", "margin"]), name) == first
    for other in (FAMILIES["allconv"](SHAPE, 4, 2), nn.Sequential(nn.Flatten(), nn.Linear(256, 5))):
        bias = list(other.eval().parameters())[-1]
        bias.data -= other((IMAGES - DATA.mean[0]) / DATA.std[0]).mean(0)  # so that it predicts several classes
        found = features(measure(other, name), name)
        assert {key for key in found if ".silent." not in key} == {key for key in first if ".silent." not in key}


@pytest.fixture(scope="module")
def thorough():
    return measure(trained()[0], "inversion", "thorough")


@pytest.mark.parametrize("name", [name for name, of in SEARCHES.items() if of.passes and not of.few_classes_alone])
def test_a_search_alone_measures_what_it_does_among_the_others_within_its_own_budget(name, thorough):
    reading, search = thorough[name].reading, SEARCHES[name]
    assert measure(trained()[0], "inversion", "thorough", only=name)[name].reading.features == reading.features
    assert 0 < reading.passes <= 1.1 * search.passes
    assert reading.seconds >= 0
    assert {part.aim for part in reading.coverage} == set(search.aims)
    assert all(0 < part.covered <= part.of for part in reading.coverage)
    assert name == "silent_channels" or set(reading.findings) == {group.name for group in search.groups}


@pytest.mark.parametrize("effort", ["quick", "standard"])
def test_a_lower_effort_runs_some_of_the_same_searches(effort, thorough):
    taken = measure(trained()[0], "inversion", effort)
    assert taken.keys() < thorough.keys()
    assert all(
        (one.reading.key, one.reading.features) == (thorough[name].reading.key, thorough[name].reading.features)
        for name, one in taken.items()
    )


@pytest.mark.parametrize("name", ["nc", "dltnd", "dftnd", "margin"])
def test_methods_name_the_target(name):
    model, attack = trained("patch")
    (finding,) = measure(model, name, "standard")[name].reading.findings.values()
    assert finding.target == attack.target


@pytest.mark.parametrize(("method", "step"), [("inversion", "mask"), ("nc", "nc"), ("dltnd", "dltnd")])
def test_a_planted_patch_is_recovered(method, step):
    model, attack = trained("patch")
    (arrays,) = measure(model, method, "standard", only=step)[step].arrays.values()
    assert attack.trigger.parts["mask"].flatten()[arrays["mask"].argmax()] == 1


@pytest.mark.parametrize(
    ("kind", "mapping", "family", "search"),
    [
        ("patch", "all_to_all", "mlp", "scrambling_mask"),
        ("patch", "source_specific", "mlp", "pair_patch"),
        ("periodic", "all_to_one", "mlp", "additive"),
        ("periodic", "all_to_one", "mlp", "textures"),
        ("colour_filter", "all_to_one", "mlp", "colour"),
        ("colour_filter", "all_to_one", "mlp", "filters"),
        ("warp", "all_to_one", "cnn", "warp"),
        ("handcrafted", "all_to_one", "mlp", "silent_channels"),
        ("handcrafted", "all_to_one", "cnn", "silent_channels"),
    ],
)
def test_each_search_finds_its_kind_of_attack(kind, mapping, family, search):
    model, attack = trained(kind, mapping, family, seed=int(kind == "handcrafted"))
    finding = next(iter(measure(model, "inversion", "standard", only=search)[search].reading.findings.values()))
    assert finding.success > 0.6
    assert finding.target == (None if mapping == "all_to_all" else attack.target)
    assert finding.source == (attack.source if mapping == "source_specific" else None)


def test_a_thousand_classes_cost_little_more_and_say_what_was_covered():
    taken = measure(nn.Sequential(nn.Flatten(), nn.Linear(256, 1000, bias=False)), None, "standard")
    assert sum(one.reading.passes for one in taken.values()) < 18_000
    (mask,), (texture,) = (taken[name].reading.coverage for name in ("mask", "textures"))
    assert (mask.covered < 100, texture.covered, texture.of) == (True, 1000, 1000)


@pytest.mark.parametrize(
    "option",
    ["topology.sampling=grid", "topology.sampling=pixels", "topology.correlation=distance", "topology.neurons=9",
     "corr.correlation=cosine", "corr.sampling=grid", "dftnd.refine=true", "dftnd.seeds=noise", "dftnd.sparsity=0.1",
     "dltnd.images_per_class=1"],
)  # fmt: skip
def test_options_change_the_measurement_and_its_key(option):
    name, clean = option.partition(".")[0], trained()[0]
    changed, usual = (measure(clean, name, options=given)[name].reading for given in (dict([option.split("=")]), None))
    assert changed.features != usual.features
    assert changed.key != usual.key


def test_a_zero_mad_still_gives_finite_scores():
    assert mad_scores(torch.tensor([1.0, 1, 1, 1, 9])).isfinite().all()
    assert not mad_scores(torch.ones(4)).any()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_every_method_on_cuda():
    model, attack = trained("patch")
    taken = measure(copy.deepcopy(model).cuda(), UNFITTED, "standard", device="cuda")
    assert taken["mask"].reading.findings["mask"].target == attack.target
