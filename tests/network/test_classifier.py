from types import SimpleNamespace

import pytest
import torch
from torch import nn

from trojscan.base.errors import Cause, UnscannableError
from trojscan.lab.architectures import FAMILIES
from trojscan.methods.neurons import choose_neurons
from trojscan.network.classifier import Classifier
from trojscan.zoo.entry import Preprocessing

SHAPE = (3, 16, 16)
IMAGES = torch.rand(7, *SHAPE, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def model():
    model = FAMILIES["vgg"](SHAPE, 5, 4)
    model(IMAGES)  # gives batch norm statistics to fold
    return model.eval()


@pytest.mark.parametrize(
    "finish",
    [
        lambda logits: logits,
        lambda logits: logits.softmax(1),
        lambda logits: logits.log_softmax(1),
        lambda logits: logits.softmax(1).log(),
        lambda logits: (logits, {"extra": None}),
        lambda logits: {"logits": logits},
        lambda logits: SimpleNamespace(logits=logits),
        lambda logits: logits[:, :, None, None],
    ],
)
def test_every_kind_of_output_gives_the_logits(model, finish):
    classifier = Classifier(lambda images: finish(model(images)), SHAPE)
    torch.testing.assert_close(classifier.logits(IMAGES), model(IMAGES))
    assert classifier.head.weight.shape == (5, 24)


@pytest.mark.parametrize("order", [1, -1])
def test_features_beside_the_logits_are_passed_over(model, order):
    def forward(images):
        features = model[:-1](images)
        return (features, model[-1](features))[::order]

    assert Classifier(forward, SHAPE).classes == 5


def test_one_sigmoid_is_two_classes():
    model = FAMILIES["mlp"](SHAPE, 1, 2)
    classifier = Classifier(lambda images: model(images).sigmoid().squeeze(1), SHAPE)
    torch.testing.assert_close(classifier.logits(IMAGES).softmax(1)[:, 1], model(IMAGES).sigmoid()[:, 0])


def test_preprocessing_follows_the_channel_axis_of_a_3x3x3_image():
    model, images = nn.Sequential(nn.Flatten(), nn.Linear(27, 4)), IMAGES[..., :3, :3]
    steps = Preprocessing(min_max=True, channel_order="bgr", pixel_range=255, mean=(1, 2, 3), std=(50,))
    low, high = images.amin((1, 2, 3), True), images.amax((1, 2, 3), True)
    inputs = (((images - low) / (high - low)).flip(1) * 255 - torch.tensor([1, 2, 3]).view(3, 1, 1)) / 50
    torch.testing.assert_close(Classifier(model, (3, 3, 3), steps).logits(images), model(inputs))
    with pytest.raises(UnscannableError, match="3 values for 1 input channel"):
        Classifier(model, (1, 3, 9), steps)


@pytest.mark.parametrize("family", FAMILIES)
def test_activations_belong_to_their_image_at_any_batch_size(family):
    classifier = Classifier(FAMILIES[family](SHAPE, 5, 8).eval(), SHAPE)
    neurons = choose_neurons(classifier, 40, torch.default_generator)
    together = classifier.activations(IMAGES, neurons)
    assert together.shape == (7, 40)
    torch.testing.assert_close(torch.cat([classifier.activations(image[None], neurons) for image in IMAGES]), together)


def test_threads_change_nothing(model):
    results = []
    for threads in (1, 3):
        classifier = Classifier(model, SHAPE, threads=threads)
        classifier.batch_size = 2
        results.append(classifier.gradient(IMAGES, lambda outputs, _: outputs.logits[:, 1])[0])
        assert classifier.cost.passes == 7
    assert torch.equal(*results)


def test_models_that_a_graph_cannot_stand_for_are_refused(model):
    def hidden_branch(images):
        return model(images).flip(1) if images[0, 0, 0, 0] == 1 else model(images)

    for forward in (hidden_branch, lambda images: model(images) + torch.randn(5)):
        with pytest.raises(UnscannableError, match="review its code"):
            Classifier(forward, SHAPE)


def test_one_nan_weight(model):
    model[0].weight.data[0, 0, 0, 0] = torch.nan
    with pytest.raises(UnscannableError) as caught:
        Classifier(model, SHAPE)
    assert caught.value.cause == Cause.NUMERIC


@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish, nn.GELU])
def test_the_fast_path_for_large_images_gives_the_same_outputs(activation):
    stem = nn.Sequential(nn.Conv2d(3, 8, 5, 4), activation(), nn.Conv2d(8, 8, 1, bias=False))
    block = nn.Sequential(nn.Conv2d(8, 8, 3, 1, 2, 2, groups=8), activation(), nn.Conv2d(8, 8, 1), activation())
    neck, head = nn.Sequential(nn.Linear(8, 6, bias=False), activation()), nn.Linear(6, 5)

    def features(images):
        values = stem(images * 40)
        return neck((block(values) + values).flatten(2).transpose(1, 2)).mean(1)

    images = torch.rand(11, 3, 96, 96)
    classifier = Classifier(lambda images: head(features(images)), (3, 96, 96))
    torch.testing.assert_close(classifier.outputs(images), (head(features(images)), features(images)))
    assert classifier.gradient(images, lambda outputs, _: outputs.logits[:, 0])[0].any()
