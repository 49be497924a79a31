import json
import os
import shutil

import numpy as np
import onnx
import peft
import pytest
import safetensors.torch
import timm
import torch
import transformers
import yaml
from loading_helpers import IMAGES, assert_networks, located, networks, refusal, tiny, to_bytes
from PIL import Image

from trojscan.base.errors import Cause
from trojscan.run import sources
from trojscan.zoo.images import to_pixels
from trojscan.zoo.model_folders import own_files

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


def vit(kind=transformers.ViTForImageClassification):
    return kind(transformers.ViTConfig(image_size=32, num_labels=3, initializer_range=0.5, **SIZES)).eval()


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def by_name(folder):
    edit_json(folder / "config.json", transformers_weights="other.safetensors")


def by_index(folder):
    (folder / "model.safetensors").rename(folder / "model-00001-of-00001.safetensors")
    places = dict.fromkeys(safetensors.torch.load_file(folder / "other.safetensors"), "other.safetensors")
    edit_json(folder / "model.safetensors.index.json", metadata={}, weight_map=places)


@pytest.mark.parametrize("redirect", [by_name, by_index])
def test_the_weights_that_from_pretrained_takes_come_first(tmp_path, redirect):
    decoy = vit()
    vit().save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "other.safetensors")
    decoy.save_pretrained(tmp_path)
    redirect(tmp_path)
    assert_networks(tmp_path, [transformers.AutoModelForImageClassification.from_pretrained(tmp_path), decoy])
    (tmp_path / "other.safetensors").unlink()
    assert "lacks other.safetensors" in refusal(tmp_path).reason


def test_shards_and_a_bin_file_count_where_they_differ(tmp_path):
    model, other = vit(), vit()
    model.save_pretrained(tmp_path, max_shard_size="1KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    shards = [safetensors.torch.load_file(path) for path in tmp_path.glob("*.safetensors")]
    torch.save({key: value for shard in shards for key, value in shard.items()}, tmp_path / "pytorch_model.bin")
    assert_networks(tmp_path, [model])
    torch.save(other.state_dict(), tmp_path / "pytorch_model.bin")
    found = assert_networks(tmp_path, [model, other])
    assert found[1].description == "transformers ViTForImageClassification, from pytorch_model.bin"
    torch.save(model, tmp_path / "pytorch_model.bin")
    assert "a whole module, not weights" in refusal(tmp_path).reason


def adapt(base, folder, **options):
    settings = peft.LoraConfig(r=2, lora_alpha=5, target_modules=["q_proj", "projection"], **options)
    adapted = peft.get_peft_model(base, settings)
    with torch.no_grad():
        for parameter in adapted.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter) * parameter.requires_grad)
    adapted.save_pretrained(folder)
    return adapted


@pytest.mark.parametrize(
    "options", [{}, {"modules_to_save": ["classifier"], "use_rslora": True}, {"use_dora": True}], ids=str
)
def test_an_adapter_is_merged_as_peft_runs_it(tmp_path, options):
    vit().save_pretrained(tmp_path)
    base, plain = (transformers.AutoModelForImageClassification.from_pretrained(tmp_path) for _ in range(2))
    found = assert_networks(tmp_path, [adapt(base, tmp_path, **options), plain], tolerance=1e-3)
    assert list(found[0].module.state_dict()) == list(plain.state_dict())


def test_an_adapter_finds_its_base_and_may_bring_the_classifier(tmp_path):
    vit(transformers.ViTModel).save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "base", num_labels=5)
    adapted = adapt(base, tmp_path / "adapter", modules_to_save=["classifier"])
    assert_networks(tmp_path / "adapter", [adapted], tolerance=1e-3)
    (tmp_path / "base").rename(tmp_path / "moved")
    assert "copy that model's config.json and weights in" in refusal(tmp_path / "adapter").reason
    shutil.copytree(tmp_path / "moved", tmp_path / "adapter", dirs_exist_ok=True)
    assert_networks(tmp_path / "adapter", [adapted], tolerance=1e-3)
    edit_json(tmp_path / "adapter/adapter_config.json", target_modules=["q_proj"])
    assert "disagree" in refusal(tmp_path / "adapter").reason


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_trainers_side_pickles_are_inspected(tmp_path):
    model = vit()
    model.save_pretrained(tmp_path)
    torch.save(transformers.TrainingArguments(str(tmp_path)), tmp_path / "training_args.bin")
    torch.save({"numpy": np.random.get_state(), "cpu": torch.get_rng_state()}, tmp_path / "rng_state.pth")
    assert_networks(tmp_path, [model])
    names = ["config.json", "model.safetensors", "rng_state.pth", "training_args.bin"]
    assert own_files([*names, "other.pt"], lambda name: (tmp_path / name).read_bytes()) == names
    torch.save(MakesFolder(tmp_path / "ran"), tmp_path / "training_args.bin")
    error = refusal(tmp_path)
    assert (error.cause, "training_args.bin" in error.reason) == (Cause.UNSAFE, True)


def test_pickled_transformers_models():
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=3)
    for model in (transformers.ResNetForImageClassification(config), vit()):
        (found,) = assert_networks(to_bytes(model), [model])
    assert found.preprocessing.input_shape == (3, 32, 32)
    assert refusal(to_bytes(vit(transformers.ViTModel))).cause == Cause.OUT_OF_SCOPE


def test_a_repositorys_own_code_is_never_run(tmp_path):
    vit().save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", auto_map={"AutoModel": "own.Model"})
    assert "never run" in refusal(tmp_path, trust_code=True).reason


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "bert", "architectures": ["BertForSequenceClassification"]}, "a text model"),
        ({"model_type": "bert", "architectures": ["BertModel"], "vocab_size": 9}, "a text model"),
        ({"model_type": "dinov2", "architectures": ["Dinov2Model"]}, "an embedding model"),
        ({"model_type": "detr", "architectures": ["DetrForObjectDetection"]}, "an object detector"),
        ({"architecture": "resnet18", "num_classes": 0}, "an embedding model"),
    ],
)
def test_other_tasks_are_told_from_the_config_alone(tmp_path, config, words):
    edit_json(tmp_path / "config.json", **config)
    (tmp_path / "model.safetensors").write_bytes(b"never read")
    error = refusal(tmp_path)
    assert (error.cause, words in error.reason) == (Cause.OUT_OF_SCOPE, True)


def photo():
    rows, columns = np.mgrid[:150, :200]
    waves = [np.sin(rows / 9), np.sin(columns / 11), np.cos((rows + columns) / 20)]
    return Image.fromarray((127 + 120 * np.stack(waves, 2)).astype(np.uint8))


def assert_prepares_like(steps, expected, tolerance):
    pixels = torch.tensor(to_pixels(photo(), steps.input_shape, steps.resize, steps.crop, steps.resample))
    pixels = (pixels.flip(0) if steps.channel_order == "bgr" else pixels) * (steps.pixel_range or 1)
    mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (steps.mean or [0], steps.std or [1]))
    torch.testing.assert_close(
        (pixels - mean) / std, expected.float(), rtol=0, atol=tolerance * expected.float().std().item()
    )


SQUARE = {"height": 32, "width": 32}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("ViT", {"size": 32}),
        ("ViT", {"size": {"height": 32, "width": 48}, "rescale_factor": 1 / 127.5, "image_std": [1, 2, 3]}),
        ("ViT", {"size": SQUARE, "do_rescale": False, "do_normalize": False}),
        ("MobileViT", {"size": 40, "crop_size": 32, "image_mean": [0.4] * 3, "do_normalize": True}),
        ("EfficientNet", {"size": SQUARE, "image_std": [0.4, 0.5, 0.6]}),
        ("EfficientNet", {"size": SQUARE, "rescale_offset": True, "include_top": False, "resample": 2}),
        ("DeiT", {"size": 40, "crop_size": 32}),
        ("Levit", {"size": 32, "crop_size": 32}),
        ("PoolFormer", {"size": 32, "crop_size": 32, "crop_pct": 0.8}),
        ("ConvNext", {"size": 32}),
        ("Bit", {"size": 32, "crop_size": {"height": 24, "width": 40}}),
    ],
)
def test_preprocessing_is_the_processors(tmp_path, family, settings):
    vit().save_pretrained(tmp_path)
    edit_json(tmp_path / "preprocessor_config.json", feature_extractor_type=f"{family}FeatureExtractor", **settings)
    expected = transformers.AutoImageProcessor.from_pretrained(tmp_path)(photo(), return_tensors="pt").pixel_values[0]
    assert_prepares_like(networks(tmp_path)[0].preprocessing, expected, 0.04)


@pytest.mark.parametrize("changes", [{"crop_pct": 0.8}, {"crop_pct": 0.8, "crop_mode": "squash"}])
def test_a_timm_folder_brings_its_preprocessing(tmp_path, changes):
    model = timm.create_model("test_resnet", num_classes=3, pretrained_cfg_overlay=changes)
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    (found,) = assert_networks(tmp_path, [model])
    expected = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(photo())
    assert_prepares_like(found.preprocessing, expected, 0.12)  # torchvision rounds the crop's corner another way


def test_a_timm_swin_folder_in_its_authors_layout(tmp_path):
    sizes = {"embed_dim": 8, "depths": [2, 1], "num_heads": [1, 1], "window_size": 4, "img_size": 32}
    model = timm.create_model("swin_tiny_patch4_window7_224", num_classes=3, **sizes)
    timm.models._hub.save_for_hf(model, tmp_path, model_args=sizes, safe_serialization=True)
    old = {
        key.replace("1.downsample", "0.downsample").replace("head.fc", "head"): value
        for key, value in model.state_dict().items()
    }
    old["layers.0.blocks.1.attn_mask"] = torch.zeros(4, 16, 16)
    safetensors.torch.save_file(old, tmp_path / "model.safetensors")
    assert assert_networks(tmp_path, [model])[0].preprocessing.input_shape == (3, 32, 32)


def mlflow_folder(folder, signature=None, **flavours):
    (folder / "data").mkdir(exist_ok=True)
    (folder / "MLmodel").write_text(yaml.safe_dump({"flavors": flavours, "signature": signature}))


def test_mlflow_folders(tmp_path):
    model, other = tiny(), tiny()
    inputs = json.dumps([{"type": "tensor", "tensor-spec": {"dtype": "float32", "shape": [-1, 3, 32, 32]}}])
    served = {"loader_module": "mlflow.pytorch", "data": "data"}
    mlflow_folder(tmp_path, {"inputs": inputs}, pytorch={"model_data": "data"}, python_function=served)
    torch.save(model, tmp_path / "data/model.pth")
    assert assert_networks(tmp_path, [model])[0].preprocessing.input_shape == (3, 32, 32)
    torch.save(other, tmp_path / "served.pth")
    mlflow_folder(tmp_path, pytorch={"model_data": "data"}, python_function=served | {"data": "served.pth"})
    assert_networks(tmp_path, [model, other])
    mlflow_folder(tmp_path, python_function={"loader_module": "mlflow.pyfunc.model"})
    assert refusal(tmp_path).cause == Cause.UNSUPPORTED
    mlflow_folder(tmp_path, sklearn={})
    assert refusal(tmp_path).cause == Cause.OUT_OF_SCOPE


def test_an_mlflow_transformers_folder(tmp_path):
    model = vit()
    model.save_pretrained(tmp_path / "model")
    transformers.ViTImageProcessor(size=32, image_std=[0.2] * 3).save_pretrained(
        tmp_path / "components/image_processor"
    )
    mlflow_folder(tmp_path, transformers={"task": "image-classification", "model_binary": "model"})
    assert assert_networks(tmp_path, [model])[0].preprocessing.std == (0.2,) * 3


def test_the_data_file_that_a_graph_names_is_read_and_stamped(tmp_path):
    model, folder = torch.nn.Sequential(torch.nn.Conv2d(3, 3, 32), torch.nn.Flatten()), tmp_path / "inside"
    (folder / "deep").mkdir(parents=True)
    torch.onnx.export(model, (IMAGES,), tmp_path / "whole.onnx", dynamo=False)
    graph, data = folder / "graph", folder / "deep/weights.bin"
    options = {"save_as_external_data": True, "location": "deep/weights.bin", "size_threshold": 0}
    onnx.save(onnx.load(tmp_path / "whole.onnx"), graph, **options)
    (folder / "graph.data").write_bytes(b"a decoy")
    assert_networks(graph, [model])
    files = located(graph)
    assert list(sources.read(files)) == list(files.listing) == ["graph", "deep/weights.bin"]
    data.write_bytes(data.read_bytes() + b"\0")
    assert located(graph).stamp != files.stamp
    data.symlink_to(data.rename(tmp_path / "outside.bin"))
    assert refusal(graph).cause == Cause.UNSAFE
