import argparse
import io
import pickle
from collections import OrderedDict

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from loading_helpers import IMAGES, refusal
from torch import nn
from torch.jit._script import script as jit_script
from torch.jit._serialization import save as jit_save
from torch.jit._trace import trace as jit_trace

from trojscan.base.errors import Cause, UnscannableError
from trojscan.lab.architectures import FAMILIES
from trojscan.loading.checkpoints import load_checkpoint, read_weights
from trojscan.loading.input_shapes import settle_shape
from trojscan.network.classifier import Classifier
from trojscan.run.sources import locate, read
from trojscan.zoo.entry import ModelEntry


class OwnNet(nn.Module):
    def __init__(self, num_classes=2):
        super().__init__()
        self.layer = nn.Linear(3 * 32 * 32, num_classes)

    def forward(self, images):
        return self.layer(images.flatten(1))


def load(content, **options):
    return load_checkpoint(content if isinstance(content, dict) else {"file": content}, **options)


def assert_same(content, model, tolerance=1e-4, images=IMAGES, **options):
    loaded = load(content, **options)
    classifier = Classifier(loaded.module, tuple(images.shape[1:]), group=loaded.fixed_batch)
    expected = model.eval()(images)
    torch.testing.assert_close(
        classifier.logits(images), getattr(expected, "logits", expected), atol=tolerance, rtol=tolerance
    )
    return classifier


@pytest.fixture(scope="module")
def squeezenet():
    return torchvision.models.squeezenet1_1(num_classes=7)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("zipped", [True, False])
def test_whole_modules(saved, family, zipped):
    model = FAMILIES[family]((3, 32, 32), 10, 8)
    assert_same(saved(model, _use_new_zipfile_serialization=zipped), model)


@pytest.mark.parametrize("protocol", range(1, 6))
def test_any_protocol_and_plain_pickles(saved, protocol):
    model = FAMILIES["vgg"]((3, 32, 32), 10, 4)
    assert_same(saved(nn.DataParallel(model), pickle_protocol=protocol), model)
    assert_same(pickle.dumps(model, protocol), model)


@pytest.mark.parametrize("device", [b"cuda:0", b"mps"])
def test_tensors_saved_from_an_accelerator(saved, device):
    model = FAMILIES["mlp"]((3, 32, 32), 10, 2)
    content = saved(model, _use_new_zipfile_serialization=False)
    moved = content.replace(b"X\x03\0\0\0cpu", b"X" + len(device).to_bytes(4, "little") + device)
    assert moved != content
    assert_same(moved, model)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda weights: weights,
        lambda weights: {f"module.{name}": value for name, value in weights.items()},
        lambda weights: {f"_orig_mod.{name}": value for name, value in weights.items()},
        lambda weights: {"net": weights, "acc": np.float64(0.9), "args": argparse.Namespace(rate=0.1), "y": np.ones(3)},
        lambda weights: {
            "netC": weights,
            "netG": {"weight": torch.ones(2)},
            "optimizer": {"state": {0: {"weight": torch.ones(1)}}},
        },
        lambda weights: {
            "state_dict": {f"model.{name}": value for name, value in weights.items()} | {"loss.weight": torch.ones(7)}
        },
        lambda weights: {"model_name": "squeezenet1_1", "img_size": (32, 32, 3), "num_classes": 7, "model": weights},
    ],
)
def test_state_dicts_are_recognised_however_they_are_wrapped(saved, squeezenet, wrap):
    assert_same(saved(wrap(squeezenet.state_dict())), squeezenet)


def test_half_precision_and_safetensors(saved, squeezenet):
    halves = {name: tensor.half() for name, tensor in squeezenet.state_dict().items()}
    assert_same(saved(halves), squeezenet, tolerance=2e-2)
    assert_same(safetensors.torch.save(squeezenet.state_dict()), squeezenet)


def test_a_ten_class_resnet18_without_batch_counters(saved):
    model = torchvision.models.resnet18(num_classes=10)
    content = saved(OrderedDict((k, v) for k, v in model.state_dict().items() if "num_batches" not in k))
    assert_same(content, model)
    assert "is missing" in refusal(content, architecture="torchvision:resnet34").reason


def test_timm_weights_are_recognised(saved):
    model = timm.create_model("test_vit", num_classes=4)
    assert_same(saved(model.state_dict()), model, images=torch.rand(2, 3, 160, 160))


def test_own_code_needs_trust_and_a_named_module(saved):
    model = OwnNet(5)
    for content, options in [
        (saved(model), {"trusted_modules": [__name__]}),
        (saved(model.state_dict()), {"architecture": f"{__name__}:OwnNet"}),
    ]:
        assert refusal(content, architecture=options.get("architecture")).cause == Cause.NEEDS_TRUST
        assert_same(content, model, trust_code=True, **options)
    assert refusal(saved(model), trust_code=True).cause == Cause.NEEDS_TRUST
    assert list(read_weights(saved(model))) == ["layer.weight", "layer.bias"]


@pytest.mark.parametrize("kind", ["script", "trace", "export"])
def test_only_exported_programs_need_trust(kind):
    model, sink = FAMILIES["resnet"]((3, 32, 32), 10, 4).eval(), io.BytesIO()
    if kind == "export":
        torch.export.save(torch.export.export(model, (IMAGES[:2],)), sink)
    else:
        jit_save(jit_script(model) if kind == "script" else jit_trace(model, IMAGES), sink)
    if kind == "export":
        assert refusal(sink.getvalue()).cause == Cause.NEEDS_TRUST
    assert len(assert_same(sink.getvalue(), model, trust_code=kind == "export").layers) == 8


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {"dynamo": False}) for family in ("lenet", "mobilenet", "densenet", "vit")),
        ("vit", {"dynamo": False, "input_names": ["x"], "dynamic_axes": {"x": [0]}}),
        ("resnet", {"dynamo": True, "external_data": True}),
    ],
)
def test_onnx_has_gradients_at_any_batch_size(tmp_path, family, options):
    model = FAMILIES[family]((3, 32, 32), 10, 8).eval()
    nn.init.normal_(list(model.parameters())[-2])
    torch.onnx.export(model, (IMAGES[:1],), tmp_path / "m.onnx", **options)
    ((files, _),) = locate([ModelEntry("m", str(tmp_path / "m.onnx"))])
    classifier = assert_same(dict(read(files)), model)
    found, _ = classifier.gradient(IMAGES, lambda outputs, _: outputs.logits[:, 0])
    expected = torch.func.grad(lambda images: model(images)[:, 0].sum())(IMAGES)
    assert torch.cosine_similarity(found.flatten(), expected.flatten(), dim=0) > 0.95


def test_the_input_shape_comes_from_examples_or_layers_or_nowhere(saved):
    fixed, free = (load(saved(FAMILIES[family]((1, 28, 28), 10, 8))) for family in ("lenet", "resnet"))
    assert settle_shape(fixed, None, None) == settle_shape(fixed, None, (3, 64, 64)) == (1, 28, 28)
    assert settle_shape(free, None, (3, 40, 40)) == (1, 40, 40)
    with pytest.raises(UnscannableError, match="give `input_shape`"):
        settle_shape(free, None, None)
