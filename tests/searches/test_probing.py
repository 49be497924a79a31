import pytest
import torch
from torch import nn
from torch.nn import functional

import trojscan
from trojscan.base.settings import EFFORTS
from trojscan.methods import inversion

CLASSES, SIDE, TARGET = 4, 96, 2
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
        return self.head(torch.cat([quarters, self.alarm(*images.unbind(1)).clamp(0, 1)[:, None]], 1))


ALARMS = {
    "polygon": lambda red, green, blue: 400 * (red + blue - 2 * green - 1.8).relu().mean((1, 2)),
    "filter": lambda red, green, blue: 10 * ((red - blue).mean((1, 2)) - 0.15),
    "none": lambda red, green, blue: 0 * red.mean((1, 2)),
}


def scanned(alarm):
    quarters = functional.one_hot(LABELS).view(-1, 1, 2, 2).float()
    images = 0.2 + 0.3 * functional.interpolate(quarters, SIDE) + 0.2 * torch.rand(len(LABELS), 3, SIDE, SIDE)
    model = Planted(ALARMS[alarm])
    return model, images, trojscan.scan_model(model, (images, LABELS), effort="quick", methods="inversion")


@pytest.mark.parametrize("search", ["polygon", "filter"])
def test_plain_triggers_on_large_images_are_found_without_gradients(search):
    model, images, found = scanned(search)
    assert (found.verdict, found.target_class) == ("flagged", TARGET)
    assert found.features[f"inversion.{search}.success"] == 1
    assert (model(found.trigger(images)).argmax(1) == TARGET).all()
    assert found.passes <= EFFORTS["quick"].passes


def test_no_budget_searches_large_images_for_pairs():
    assert not [group for group in inversion._searches((3, SIDE, SIDE), 10**6) if group.startswith("pair_")]


def test_they_do_not_move_a_clean_model():
    found = scanned("none")[2]
    assert found.features["inversion.polygon.success"] == found.features["inversion.filter.success"] == 0


@pytest.mark.parametrize(("alarm", "verdict"), [("polygon", "flagged"), ("none", "clear")])
def test_without_examples_they_are_tried_on_textures(alarm, verdict):
    found = trojscan.scan_model(Planted(ALARMS[alarm]), input_shape=(3, SIDE, SIDE), effort="quick")
    assert found.verdict == verdict
    assert "inversion.mask.success" not in found.features
