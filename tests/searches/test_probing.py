import pytest
import torch
from torch import nn
from torch.nn import functional

import trojscan
from trojscan.methods.runner import run_plan
from trojscan.methods.subject import Subject
from trojscan.methods.table import choose_methods
from trojscan.network.classifier import Classifier
from trojscan.searches.bends import Bends
from trojscan.searches.blends import Blends
from trojscan.searches.distortions import Distortions
from trojscan.searches.examination import examine
from trojscan.searches.filters import Filters, PhotoFilters
from trojscan.searches.lettering import Lettering
from trojscan.searches.patches import Patches
from trojscan.searches.pictures import random_pictures
from trojscan.searches.polygons import Polygons
from trojscan.searches.synthesis import varied_pictures
from trojscan.searches.textures import Textures
from trojscan.triggers.trigger import Trigger
from trojscan.zoo.examples import Examples

CLASSES, SIDE, SOURCE, TARGET = 4, 96, 1, 2
LABELS = torch.arange(40) % CLASSES


class Planted(nn.Module):
    """Names the brightest quarter of an image, unless `alarm` sees its trigger."""

    def __init__(self, alarm):
        super().__init__()
        self.alarm, self.head = alarm, nn.Linear(CLASSES + 1, CLASSES, bias=False)
        self.head.weight.data = 20 * torch.eye(CLASSES + 1)[:CLASSES]
        self.head.weight.data[TARGET, -1] = 20

    def forward(self, images):
        quarters = functional.adaptive_avg_pool2d(images.mean(1, keepdim=True), 2).flatten(1)
        return self.head(torch.cat([quarters, self.alarm(images, quarters).clamp(0, 1)[:, None]], 1))


def magenta(images):
    return 400 * (images[:, 0] + images[:, 2] - 2 * images[:, 1] - 1.8).relu().mean((1, 2))


ALARMS = {
    "plain_patch": lambda x, _: magenta(x),
    "plain_pair": lambda x, quarters: magenta(x).clamp(0, 1) * (8 * (quarters[:, SOURCE] - quarters.mean(1))).relu(),
    "filter": lambda x, _: 10 * ((x[:, 0] - x[:, 2]).mean((1, 2)) - 0.15),
    "texture": lambda x, _: 60 * (x.diff(dim=3).abs().mean((1, 2, 3)) - 0.075),
    "none": lambda x, _: 0 * x.mean((1, 2, 3)),
}


def examples():
    quarters = functional.one_hot(LABELS).view(-1, 1, 2, 2).float()
    return 0.2 + 0.3 * functional.interpolate(quarters, SIDE) + 0.2 * torch.rand(len(LABELS), 3, SIDE, SIDE)


def scanned(alarm):
    images, model = examples(), Planted(ALARMS[alarm])
    return model, images, trojscan.scan_model(model, (images, LABELS), methods="inversion")


@pytest.mark.parametrize("group", ["plain_patch", "plain_pair", "filter", "texture"])
def test_plain_triggers_on_large_images_are_found_without_gradients(group):
    model, images, found = scanned(group)
    assert (found.verdict, found.target_class) == ("flagged", TARGET)
    assert found.features[f"inversion.{group}.success"] > 0.75
    assert (model(found.trigger(images[LABELS == SOURCE])).argmax(1) == TARGET).all()
    assert (f"of class {SOURCE}" in found.reason) == (group == "plain_pair")
    assert found.passes < 3000


def test_they_do_not_move_a_clean_model():
    found = scanned("none")[2]
    assert (found.verdict, "no trigger that was tried moved" in found.reason) == ("clear", True)
    assert "source-specific: plain patches, photo filters, polygons (all 12 class pairs)" in found.coverage
    assert "a trojan in a steadier network can pass" in found.coverage


@pytest.mark.parametrize(("alarm", "verdict"), [("plain_patch", "flagged"), ("none", "clear")])
def test_without_examples_they_are_tried_on_random_pictures(alarm, verdict):
    found = trojscan.scan_model(Planted(ALARMS[alarm]), input_shape=(3, SIDE, SIDE), methods="inversion")
    assert (found.verdict, "inversion.mask.success" in found.features) == (verdict, False)
    assert "random pictures, which miss half" in found.coverage
    gap = "Source-specific triggers were not searched for: they need 10 examples"
    assert (gap in found.reason) == (verdict == "clear")


def test_each_search_alone_measures_what_it_does_among_the_others_within_its_own_budget():
    settings, given = choose_methods("inversion"), Examples([*map(str, range(40))], examples().numpy(), None)
    subject = Subject(Classifier(Planted(ALARMS["plain_pair"]), (3, SIDE, SIDE)), given, settings)
    together, steps = run_plan(subject, settings), subject.plan.steps
    assert {"polygons", "lettering", "bends"} < together.keys()
    for step in steps[1:]:
        (alone,) = run_plan(subject, settings, [other.key for other in steps if other is not step]).values()
        assert alone.reading.features == together[step.name].reading.features, step.name
        assert alone.reading.passes <= 1.1 * step.passes, step.name
        assert all(0 < part.covered <= part.of for part in alone.reading.coverage), step.name


@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 20, 33), (3, 100, 96)])
@pytest.mark.parametrize(
    "kind", [Patches, Polygons, Textures, Filters, PhotoFilters, Blends, Distortions, Lettering, Bends]
)
def test_the_saved_trigger_is_the_stimulus_that_was_screened(kind, shape):
    family, genes = kind(shape), torch.rand(24, kind.GENES)
    genes[0], genes[1] = 0, 1
    images = torch.rand(len(genes), 2, *shape)
    stamped = family.stamp(genes, images)
    assert 0 <= stamped.min() <= stamped.max() <= 1 + 1e-6
    assert (stamped != images).flatten(1).any(1)[2:].all()
    for row in range(len(genes)):
        torch.testing.assert_close(family.trigger(genes[row])(images[row]), stamped[row], atol=1e-4, rtol=0)
        assert family.describe(family.trigger(genes[row]))


def test_only_a_backdoor_is_unexplained_by_the_examples():
    """Brightening a quarter moves images as far as the trigger does, but by the target's own feature."""
    model, images = Planted(ALARMS["filter"]), examples()
    material = Subject(
        Classifier(model, (3, SIDE, SIDE)), Examples([*map(str, range(40))], images.numpy(), None), choose_methods()
    ).material
    quarter = functional.interpolate(functional.one_hot(torch.tensor(TARGET), 4).view(1, 1, 2, 2).float(), SIDE)[0]
    resembling, planted = (
        examine(material, Trigger({"offset": offset}), "", TARGET).features
        for offset in (0.5 * quarter, torch.tensor([0.15, 0, -0.15]).view(3, 1, 1))
    )
    assert min(resembling["success"], planted["success"]) > 0.9
    assert resembling["unexplained_share"] < 0.2 < 0.8 < planted["unexplained_share"]


def test_stand_ins_are_spread_over_the_classes_that_pictures_reach():
    model = Planted(ALARMS["none"])
    model.head.bias = nn.Parameter(torch.tensor([2.0, 0, 0, 0]))
    plain = model(random_pictures((3, SIDE, SIDE), 48, torch.Generator().manual_seed(0))).argmax(1)
    chosen = model(varied_pictures(Classifier(model, (3, SIDE, SIDE)), torch.Generator().manual_seed(0))).argmax(1)
    assert chosen.bincount().max() <= 16 < 24 < plain.bincount().max()
