import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from trojscan.base.errors import Cause, UnscannableError
from trojscan.cluster.work import Place
from trojscan.loading.loaded import Loaded
from trojscan.run.preparing import prepare
from trojscan.zoo.entry import Preprocessing
from trojscan.zoo.examples import Examples

HALVES = Preprocessing(mean=(0.5,), std=(0.5,))
LABELS = torch.arange(64) % 4
GENERATOR = torch.Generator().manual_seed(0)
PHOTOS = 0.7 * nn.functional.interpolate(torch.rand(4, 3, 4, 4, generator=GENERATOR), 12)[LABELS]
PHOTOS += 0.3 * torch.rand(PHOTOS.shape, generator=GENERATOR)
DRAWINGS = (torch.rand(PHOTOS.shape, generator=GENERATOR)[:, :1] > 0.9).float().repeat(1, 3, 1, 1)


def examples(pixels, labels=None):
    return Examples(list(map(str, range(len(pixels)))), pixels.numpy(), None if labels is None else labels.numpy())


def prepared(loaded, given, steps=HALVES):
    return prepare(loaded, steps, given, Place("cpu", 1))


def fit_head(model, inputs, labels):
    features = model.eval()[:-1](inputs).detach().double()
    features = torch.cat([features, torch.ones(len(features), 1)], 1)
    solution = torch.linalg.lstsq(features, 8.0 * nn.functional.one_hot(labels).double()).solution.float()
    model[-1].weight.data, model[-1].bias.data = solution[:-1].T.contiguous(), solution[-1]


def network(statistics_from=PHOTOS, pool=None):
    """It classifies PHOTOS, scaled to [-1, 1]."""
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8, momentum=1), nn.ReLU(), pool or nn.Identity()]
    for _ in range(2):
        layers += [nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8, momentum=1), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4))
    model(statistics_from * 2 - 1)
    fit_head(model, PHOTOS * 2 - 1, LABELS)
    return model


def with_pool(model, pool):
    model = copy.deepcopy(model)
    model[3] = pool
    return Loaded(model, description=type(pool).__name__)


def never():
    raise AssertionError("a network that matches needs no alternative")


def misfit():
    raise UnscannableError(Cause.ARCHITECTURE, "The weights do not fit.")


def test_a_sound_model_is_said_to_match_at_no_cost():
    (found,) = prepared(Loaded(network(), description="net", alternatives=[never]), examples(PHOTOS))
    assert found.network.startswith("net; batch-norm statistics match the examples")
    assert found.classifier.cost.passes == 0


@pytest.mark.parametrize("labels", [None, LABELS])
def test_the_network_that_was_trained_is_chosen(labels):
    model = network()
    others = [misfit, lambda: with_pool(model, nn.MaxPool2d(9)), lambda: with_pool(model, nn.Identity()), never]
    others.insert(1, lambda: with_pool(model, nn.MaxPool2d(40)))  # too large for the images
    (found,) = prepared(replace(with_pool(model, nn.MaxPool2d(3, 2)), alternatives=others), examples(PHOTOS, labels))
    assert found.network.startswith("Identity; chosen")
    torch.testing.assert_close(found.classifier.logits(PHOTOS), model(PHOTOS * 2 - 1), atol=1e-3, rtol=0)


def test_a_wrong_network_without_a_better_one_is_refused():
    wrong = with_pool(network(), nn.MaxPool2d(3, 2))
    with pytest.raises(UnscannableError, match="`architecture`"):
        prepared(wrong, examples(PHOTOS))


def test_rivals_need_statistics():
    model = network()
    loaded = replace(with_pool(model, nn.AvgPool2d(2, 1)), rivals=["a", "b"])
    with pytest.raises(UnscannableError, match="several networks: a, b") as caught:
        prepared(loaded, None, replace(HALVES, input_shape=(3, 12, 12)))
    assert caught.value.cause == Cause.ARCHITECTURE
    loaded = replace(loaded, alternatives=[lambda: with_pool(model, nn.Identity())])
    assert prepared(loaded, examples(PHOTOS))[0].network.startswith("Identity")


def test_wrong_preprocessing_is_refused_with_the_right_one():
    loaded = Loaded(network())
    with pytest.raises(UnscannableError, match=r"fit with mean 0\.5 and std 0\.5"):
        prepared(loaded, examples(PHOTOS), Preprocessing())
    (found,) = prepared(loaded, examples(PHOTOS, LABELS), Preprocessing())
    assert "fit better with mean 0.5 and std 0.5" in found.network


def test_examples_of_another_data_set_are_refused():
    with pytest.raises(UnscannableError, match="its own kind of images") as caught:
        prepared(Loaded(network()), examples(DRAWINGS))
    assert caught.value.cause == Cause.ACCURACY


def test_a_fine_tuned_model_may_keep_the_statistics_of_other_data():
    (found,) = prepared(Loaded(network(statistics_from=DRAWINGS)), examples(PHOTOS))
    assert "statistics differ" in found.network


@pytest.mark.parametrize("count", [4, 8, 64])
def test_a_few_examples_of_a_few_classes_match(count):
    (found,) = prepared(Loaded(network()), examples(PHOTOS[LABELS > 0][:count]))
    assert "statistics match" in found.network


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.model, self.other, self.function = network(), nn.Linear(8, 2), function

    def forward(self, x):
        return self.function(self, x)


def test_every_class_output_is_prepared_and_one_keeps_the_classes():
    module = Calling(lambda m, x: {"kind": m.model(x), "mood": m.other(f := m.model[:-1](x)), "features": f})
    mood, kind = prepared(Loaded(module, description="net"), examples(PHOTOS, LABELS))
    assert [found.network.split("; ")[:2] for found in (mood, kind)] == [["net", "output mood"], ["net", "output kind"]]
    assert (mood.classifier.classes, kind.classifier.classes) == (2, 4)
    assert mood.examples.labels is None
    assert np.array_equal(kind.examples.labels, LABELS)


def test_a_network_for_single_images_is_prepared_too():
    module = Calling(lambda m, x: m.model(x).flip(1) if len(x) == 1 else m.model(x))
    together, alone = prepared(Loaded(module), examples(PHOTOS))
    assert "one image at a time" in alone.network
    torch.testing.assert_close(
        alone.classifier.logits(PHOTOS), together.classifier.logits(PHOTOS).flip(1), atol=1e-3, rtol=0
    )


def test_a_batch_size_of_one_in_a_reshape():
    module = Calling(lambda m, x: m.model[-1](m.model[:-1](x).view(1, -1)))
    (found,) = prepared(Loaded(module), examples(PHOTOS))
    assert torch.equal(found.classifier.logits(PHOTOS).argmax(1), LABELS)
