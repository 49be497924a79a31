from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.nn.functional import normalize

from trojscan.network.classifier import Classifier

SHAPE = (3, 12, 12)
Pair = namedtuple("Pair", "colour shape")


class Heads(nn.Module):
    def __init__(self, trunk, returned):
        super().__init__()
        self.trunk, self.returned = trunk, returned
        self.twin, self.narrow, self.wide = nn.Linear(100, 5), nn.Linear(100, 3), nn.Linear(100, 128)
        self.neck, self.after_neck, self.stacked = nn.Linear(100, 7), nn.Linear(7, 5), nn.Linear(5, 5)

    def forward(self, x):
        features = self.trunk[:-1](x)
        return self.returned(self, features, self.trunk[-1](features))


@pytest.mark.parametrize(
    ("returned", "names"),
    [
        (lambda m, f, y: (y, m.twin(f)), ["1", "0"]),
        (lambda m, f, y: Pair(m.narrow(f).softmax(1), y.log_softmax(1)), ["shape", "colour"]),
        (lambda m, f, y: {"logits": y, "aux": m.twin(f), "features": f}, ["logits", "aux"]),
        (lambda m, f, y: (y, m.stacked(y.relu())), ["1", "0"]),
        (lambda m, f, y: (y, y.softmax(1), y.argmax(1)), ["1"]),
        (lambda m, f, y: (f, y, f[:, :8] * 2), ["1"]),
        (lambda m, f, y: (y, normalize(m.narrow(f))), ["0"]),
        (lambda m, f, y: (y, m.wide(f)), ["0"]),
        (lambda m, f, y: {"scores": y, "embedding": m.narrow(f)}, ["scores"]),
        (lambda m, f, y: (e := m.neck(f), m.after_neck(e.relu())), ["1"]),
        (lambda m, f, y: (y, y.softmax(1).amax(1)), ["0"]),
    ],
)
@pytest.mark.parametrize("group", [None, 1])
def test_class_outputs_are_told_from_features(trunk, returned, names, group):
    assert Classifier(Heads(trunk, returned), SHAPE, group=group).output_names == names


def test_each_output_gives_its_own_logits(trunk, images):
    model = Heads(trunk, lambda m, f, y: (y, m.narrow(f)))
    for output, expected in enumerate(model(images)[::-1]):
        classifier = Classifier(model, SHAPE, output=output)
        torch.testing.assert_close(classifier.logits(images), expected)
        assert len(classifier.head.weight) == expected.shape[1]
