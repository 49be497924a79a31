import copy
import re

import pytest
import timm
import torch
import torchvision
from loading_helpers import IMAGES, assert_networks, logits, networks, refusal, settled, tiny, to_bytes
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, prune

from trojscan.base.errors import Cause
from trojscan.loading.input_shapes import settle_shape

OWN = {"architecture": "loading_helpers:tiny", "trust_code": True}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def shufflenet(**layers):
    model = torchvision.models.shufflenet_v2_x0_5(num_classes=4)
    for name, layer in layers.items():
        model.set_submodule(name.replace("__", "."), layer)
    return model


def fits_one_of(content, model, images=IMAGES, **options):
    (loaded,) = networks(content, **options)
    for build in (lambda: loaded, *loaded.alternatives):
        if torch.allclose(logits((found := build()).module, images), logits(model, images), atol=1e-4):
            return found.description
    raise AssertionError("no alternative computes the model's function")


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        ({"fc": nn.Sequential(nn.Dropout(), nn.Linear(1024, 7))}, "a replaced head"),
        ({"fc": nn.Sequential(nn.Linear(1024, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))}, "ReLU assumed"),
        ({"conv1__0": nn.Conv2d(1, 24, 3, 2, 1, bias=False)}, "a grey stem"),
    ],
)
def test_replaced_heads_and_stems(layers, words):
    model = shufflenet(**layers)
    images = IMAGES[:, : model.conv1[0].in_channels]
    weights = settled(model, images).state_dict() | {"total_ops": torch.zeros(1), "stage2.total_params": torch.zeros(1)}
    (found,) = assert_networks(to_bytes(weights), [model], images)
    assert words in found.description


def test_a_small_stem_keeps_the_resolution():
    model = torchvision.models.resnet18(num_classes=3)
    model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, 1, 1, bias=False), nn.Identity()
    (found,) = assert_networks(to_bytes(model.state_dict()), [model], IMAGES[:1])
    assert found.description == "torchvision:resnet18 with a 3x3 stem, stem stride 1, no max-pool"


def test_edits_without_weights_are_among_the_alternatives():
    model = settled(shufflenet(maxpool=nn.Identity()))
    description = fits_one_of(to_bytes({"net": model.state_dict()}), model)
    assert description == "torchvision:shufflenet_v2_x0_5 with no max-pool, from key net"
    model = torchvision.models.googlenet(num_classes=2, transform_input=True, aux_logits=False, init_weights=False)
    content = to_bytes(settled(model).state_dict())
    assert fits_one_of(content, model).endswith("with transform_input")


def test_networks_of_one_shape_are_rivals_for_the_statistics_to_settle():
    model = settled(timm.create_model("tf_mobilenetv3_small_075", num_classes=2))
    content = to_bytes(model.state_dict())
    assert networks(content, shape=(3, 32, 32))[0].rivals == [
        "timm:mobilenetv3_small_075",
        "timm:tf_mobilenetv3_small_075",
    ]
    assert fits_one_of(content, model, shape=(3, 32, 32)) == "timm:tf_mobilenetv3_small_075"


def test_a_head_on_a_network_that_was_published_without_one():
    model = timm.create_model("vit_small_patch14_dinov2", num_classes=3, depth=1, img_size=28)
    options = {"architecture": "timm:vit_small_patch14_dinov2(depth=1)", "shape": (3, 28, 28)}
    assert_networks(to_bytes(model.state_dict()), [model], IMAGES[..., :28, :28], **options)


def test_mnasnet_and_old_densenet_keys():
    model = settled(torchvision.models.mnasnet0_5(num_classes=2))
    assert_networks(to_bytes(dict(model.state_dict())), [model])
    model = torchvision.models.densenet121(num_classes=2)
    old = {re.sub(r"(layer\d+\.(norm|conv))(\d)", r"\1.\3", key): value for key, value in model.state_dict().items()}
    assert_networks(to_bytes(old), [model], IMAGES[:1])


def test_a_wrappers_mean_and_std_become_the_preprocessing():
    weights = {f"net.{key}": value for key, value in tiny().state_dict().items()}
    weights |= {"normalize.mean": torch.full((1, 3, 1, 1), 0.5), "normalize.std": torch.full((1, 3, 1, 1), 0.25)}
    assert networks(to_bytes(weights), **OWN)[0].preprocessing.stated() == {"mean": (0.5,) * 3, "std": (0.25,) * 3}


def test_weights_that_fit_nothing_name_the_nearest_network_or_their_task():
    weights = torchvision.models.resnet18().state_dict()
    error = refusal(to_bytes(weights | {"layer4.2.conv1.weight": torch.ones(2, 2, 1, 1)}))
    assert "torchvision:resnet18: layer4.2.conv1.weight is not part of it" in error.reason
    headless = {key: value for key, value in shufflenet().state_dict().items() if not key.startswith("fc")}
    for other in (headless, {"bert.embeddings.word_embeddings.weight": torch.ones(2, 2)}):
        assert refusal(to_bytes(other)).cause == Cause.OUT_OF_SCOPE


def prune_twice(layer):
    prune.ln_structured(prune.l1_unstructured(layer, "weight", 0.3), "weight", 0.3, 2, 0)


@pytest.mark.parametrize(
    ("change", "pickles"),
    [
        (prune_twice, True),
        (nn.utils.weight_norm, True),
        (lambda layer: nn.utils.weight_norm(layer, dim=1), True),
        (lambda layer: nn.utils.weight_norm(layer, dim=None), True),
        (nn.utils.spectral_norm, True),
        (parametrizations.weight_norm, False),
        (parametrizations.spectral_norm, False),
    ],
)
def test_pruned_and_normalised_weights(change, pickles):
    model = tiny()
    change(model[0]), change(model[5])
    with torch.no_grad():
        for parameter in model.parameters():  # the plain `weight` attribute is stale from here on
            parameter.mul_(torch.rand_like(parameter) + 0.5)
    contents = [to_bytes(model.state_dict()), *([to_bytes(model)] if pickles else [])]
    for content in contents:
        assert_networks(content, [model], tolerance=1e-4, **OWN)


def test_a_module_that_holds_its_own_transforms():
    transforms = torchvision.transforms
    resize = transforms.Resize(16, transforms.InterpolationMode.NEAREST)
    model = nn.Sequential(resize, transforms.Normalize([0.5] * 3, [0.2] * 3), tiny())
    assert_networks(to_bytes(model), [model])


def test_sparse_weights():
    model = tiny()
    weights = model.state_dict()
    weights |= {"0.weight": weights["0.weight"].to_sparse(), "5.weight": weights["5.weight"].to_sparse_csr()}
    assert_networks(to_bytes(weights), [model], **OWN)


def test_dynamic_int8():
    model = quantization.quantize_dynamic(tiny())
    for content in (to_bytes(model), to_bytes(model.state_dict())):
        assert_networks(content, [model], tolerance=5e-3, **OWN)


def stubbed():
    return nn.Sequential(quantization.QuantStub(), *tiny(), quantization.DeQuantStub())


def to_int8(model):
    model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    logits(quantization.prepare(model, inplace=True))
    return quantization.convert(model, inplace=True)


@pytest.mark.parametrize("fused", [["1", "2", "3"], ["2", "3"], None])
def test_static_int8_rounds_like_torch(fused):
    model = settled(stubbed())
    model = to_int8(quantization.fuse_modules(model, [fused]) if fused else model)
    for content in (to_bytes(model), to_bytes(model.state_dict())):
        options = {"architecture": f"{__name__}:stubbed", "trust_code": True}
        assert_networks(content, [model], tolerance=2.5 * model[6].scale, **options)


def test_torchvisions_int8_networks_are_recognised():
    model = torchvision.models.quantization.resnet18(num_classes=10).eval()
    model.fuse_model()
    model = to_int8(model)
    for content in (to_bytes(model), to_bytes(model.state_dict())):
        assert_networks(content, [model], tolerance=6 * model.fc.scale)


def test_a_module_that_takes_rows_of_pixels():
    model = nn.Sequential(nn.Linear(784, 8), nn.ReLU(), nn.Linear(8, 3))
    flattening = nn.Sequential(nn.Flatten(), copy.deepcopy(model))
    (found,) = assert_networks(to_bytes(model), [flattening], torch.rand(2, 1, 28, 28))
    assert (settle_shape(found, None, None), list(found.module.state_dict())) == ((1, 28, 28), list(model.state_dict()))
    assert networks(to_bytes(flattening))[0].description == "pickled Sequential"
