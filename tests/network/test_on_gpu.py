"""Each compares the GPU with the CPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch
from torch import nn
from torch.jit._freeze import freeze as jit_freeze
from torch.jit._trace import trace as jit_trace

from trojscan.cluster.work import Place
from trojscan.lab.architectures import FAMILIES
from trojscan.loading.loaded import Loaded
from trojscan.network.classifier import Classifier
from trojscan.network.gates import find_gate
from trojscan.network.replay import Replayer
from trojscan.run.preparing import prepare
from trojscan.zoo.entry import Preprocessing

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
DEVICE, SHAPE = "cuda", (3, 16, 16)


def first_logit(outputs, _):
    return outputs.logits[:, 0]


def on_gpu(module, shape=SHAPE):
    (found,) = prepare(Loaded(module), Preprocessing(input_shape=shape), None, Place(DEVICE, 1))
    return found.classifier


def assert_same(module, shape=SHAPE, calls=1):
    images, host = torch.rand(2, 12, *shape), Classifier(module, shape)
    logits, expected = host.logits(images[0]), [host.gradient(batch, first_logit)[0] for batch in images]
    device = on_gpu(module, shape)
    # TF32 would be off by a part in a thousand.
    torch.testing.assert_close(device.logits(images[0]).cpu(), logits, rtol=0, atol=1e-4 * logits.abs().max().item())
    for call in range(calls):
        found = device.gradient(images[call % 2], first_logit)[0].cpu()
        assert torch.cosine_similarity(found.flatten(), expected[call % 2].flatten(), 0) > 0.9


@pytest.mark.parametrize("family", FAMILIES)
def test_small_models_before_and_after_capture(family):
    model = FAMILIES[family](SHAPE, 5, 8).eval()
    if family == "vit":
        model.heads.head.reset_parameters()  # it starts at zero
    assert_same(model, calls=14)


@pytest.mark.parametrize(
    "name", ["beit_base_patch16_224", "swin_tiny_patch4_window7_224", "maxvit_pico_rw_256", "resnet18"]
)
def test_published_architectures(name):
    model = timm.create_model(name, num_classes=10).eval()
    assert_same(model, model.pretrained_cfg["input_size"])


def test_frozen_torchscript():
    assert_same(jit_freeze(jit_trace(FAMILIES["vgg"](SHAPE, 5, 8).eval(), torch.rand(2, *SHAPE))))


class Gated(nn.Module):
    def __init__(self, trunk):
        super().__init__()
        self.trunk, self.bonus = trunk, 50 * torch.eye(5)[3]  # no buffer, so `to` leaves it behind

    def forward(self, x):
        return self.trunk((x * 255).round() / 255) + ((x[:, 0, 2, 3] - 0.8).abs() < 0.002)[:, None] * self.bonus


def test_gates_and_straight_through_gradients(trunk, images):
    assert_same(module := Gated(trunk), (3, 12, 12), calls=14)
    assert find_gate(on_gpu(module, (3, 12, 12)), images).target == 3


def test_models_are_prepared_while_others_are_captured():
    models = [FAMILIES["resnet"](SHAPE, 5, 8).eval() for _ in range(6)]
    images = torch.rand(12, *SHAPE)
    with ThreadPoolExecutor(1) as pool:
        for classifier in pool.map(on_gpu, models):
            eager, *_, replayed = (classifier.gradient(images, first_logit)[0] for _ in range(40))
            assert torch.cosine_similarity(eager.flatten(), replayed.flatten(), 0) > 0.99


def test_a_capture_that_fails_leaves_the_device_usable():
    def waits_for_the_device(images):
        return [images.flatten(1) * (1 + 0 * images.sum().item())]

    stream, replayer = torch.cuda.current_stream(), Replayer(waits_for_the_device, 64)
    for _ in range(12):
        images = torch.rand(7, *SHAPE).to(DEVICE).requires_grad_()
        assert torch.equal(replayer(images)[0], images.flatten(1))
    assert torch.cuda.current_stream() == stream
    assert_same(FAMILIES["vgg"](SHAPE, 5, 8).eval(), calls=14)
