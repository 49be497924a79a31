"""Keras files give what Keras gives, without it."""

import io
import json
import os

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trojscan.base.errors import Cause, UnscannableError
from trojscan.loading.keras_module import KerasModule
from trojscan.network.classifier import Classifier

os.environ["KERAS_BACKEND"] = "torch"
import keras
from keras import layers

IMAGES = torch.rand(3, 3, 12, 10, generator=torch.Generator().manual_seed(0))
SHAPE = (12, 10, 3)


def sequential():
    return keras.Sequential(
        [
            *(keras.Input(SHAPE), layers.RandomFlip(), layers.Rescaling(1 / 127.5, -1), layers.Resizing(15, 14)),
            layers.Normalization(mean=[0.1, 0.2, 0.3], variance=[1.0, 2.0, 3.0]),
            *(layers.Conv2D(4, (3, 2), 2, "same", activation="swish"), layers.BatchNormalization(scale=False)),
            *(layers.ReLU(6.0, 0.1), layers.ZeroPadding2D(((0, 1), (2, 0))), layers.MaxPooling2D(3, 2, "same")),
            *(layers.DepthwiseConv2D(2, depth_multiplier=2), layers.PReLU(shared_axes=[1, 2]), layers.UpSampling2D()),
            *(layers.SeparableConv2D(4, 3, padding="same", dilation_rate=2), layers.GroupNormalization(2)),
            *(layers.Cropping2D(((1, 0), (0, 2))), layers.AveragePooling2D(2), layers.LeakyReLU(0.2)),
            *(layers.LayerNormalization(), layers.Permute((2, 1, 3)), layers.Flatten(), layers.Dropout(0.5)),
            layers.Dense(5, activation="softmax"),
        ]
    )


def branched():
    images = keras.Input(SHAPE)
    x = layers.Conv2D(4, 3, use_bias=False)(layers.Normalization()(images / 2.0 - 1))
    shared = layers.Conv2D(4, 1, activation="hard_sigmoid")
    short, long = layers.Conv2D(4, 1)(x), shared(layers.Conv2D(4, 1, groups=2)(shared(x)))
    x = layers.Add()([short, long]) + x
    x = layers.Multiply()([x, layers.Dense(4, activation="sigmoid")(layers.GlobalAveragePooling2D()(x))])
    x = layers.GlobalMaxPooling2D()(layers.Concatenate()([x, layers.Average()([short, long])]))
    return keras.Model(images, [layers.Dense(5)(x), layers.Dense(5)(x)])


def fine_tuned(frozen):
    images = x = keras.Input(SHAPE)
    for _ in range(2):
        x = layers.BatchNormalization()(layers.Conv2D(3, 3)(x))
    base = keras.Model(images, x)
    if frozen == "all":
        base.trainable = False
    base.layers[2].trainable = frozen == "none"
    images = keras.Input(SHAPE)
    head = keras.Sequential([layers.GlobalAveragePooling2D(keepdims=True), layers.Reshape((-1,)), layers.Dense(5)])
    return keras.Model(images, head(base(images, training=False)))


def saved(model, path):
    generator = np.random.default_rng(0)
    for weight in model.weights:
        if weight.shape and "float" in weight.dtype:
            values = generator.normal(0, 0.5, weight.shape)
            weight.assign(abs(values) + 0.5 if "variance" in weight.name else values)
    model.save(path)
    return path.read_bytes()


MODELS = {"sequential": sequential, "branched": branched} | {
    f"{frozen}_frozen": lambda frozen=frozen: fine_tuned(frozen) for frozen in ("none", "some", "all")
}


@pytest.mark.parametrize("ending", ["h5", "keras"])
@pytest.mark.parametrize("name", MODELS)
def test_models_give_the_same_scores(tmp_path, name, ending):
    model = MODELS[name]()
    module = KerasModule(saved(model, tmp_path / f"m.{ending}"))
    for layer in model.layers:
        if isinstance(layer, layers.Normalization):
            layer.finalize_state()
    assert (module.input_shape, module.pixel_max) == ((3, 12, 10), 255 if name == "sequential" else None)
    images = IMAGES * (module.pixel_max or 1)
    expected = keras.tree.flatten(model(images.permute(0, 2, 3, 1), training=False))
    torch.testing.assert_close(list(module(images)), expected, atol=1e-5, rtol=1e-4)
    traced = Classifier(lambda images: module(images)[0], (3, 12, 10))
    assert traced.gradient(images, lambda outputs, _: outputs.logits[:, 0])[0].any()
    assert module.to("meta")(images.to("meta"))[0].is_meta


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    images = keras.Input(SHAPE, name="in")
    x = layers.Flatten(name="flat")(images)
    x = layers.Subtract(name="both")([layers.Dense(5, name="a")(x), layers.Dense(5, name="b")(x)])
    return saved(keras.Model(images, x), tmp_path_factory.mktemp("keras") / "m.h5")


def edited(content, edit):
    """`edit` takes the open file and its model's configuration."""
    stream = io.BytesIO(content)
    with h5py.File(stream, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        edit(file, config["config"])
        file.attrs["model_config"] = json.dumps(config)
    return stream.getvalue()


def refusal(content):
    with pytest.raises(UnscannableError) as caught:
        KerasModule(content)(IMAGES)
    return caught.value


def test_weights_go_to_the_layers_that_keras_gives_them_to(small, tmp_path):
    def swap(file, config):
        config["layers"][2:4] = config["layers"][3:1:-1]
        file["model_weights"].attrs["layer_names"] = ["in", "flat", "b", "a", "both"]

    (tmp_path / "m.h5").write_bytes(content := edited(small, swap))
    expected = keras.models.load_model(tmp_path / "m.h5")(IMAGES.permute(0, 2, 3, 1))
    torch.testing.assert_close(KerasModule(content)(IMAGES)[0], expected)
    torch.testing.assert_close(KerasModule(small)(IMAGES)[0], -expected)


def test_keras_2_wiring(small):
    def rewire(file, config):
        first, flat, a, b, both = config["layers"]
        first["config"]["batch_input_shape"] = first["config"].pop("batch_shape")
        flat["inbound_nodes"] = [[["half", 0, 0, {}]]]
        a["inbound_nodes"] = b["inbound_nodes"] = [[["flat", 0, 0, {}]]]
        both["inbound_nodes"] = [[["a", 0, 0, {}], ["b", 0, 0, {}]]]
        half = {"class_name": "TFOpLambda", "name": "half", "config": {"function": "math.truediv"}}
        config["layers"].append(half | {"inbound_nodes": [["in", 0, 0, {"y": 2.0, "name": None}]]})

    torch.testing.assert_close(KerasModule(edited(small, rewire))(IMAGES), KerasModule(small)(IMAGES / 2))


@pytest.mark.parametrize("ending", ["h5", "keras"])
def test_a_lambda_is_never_run(tmp_path, ending):
    marker = tmp_path / "ran"
    model = keras.Sequential([keras.Input(SHAPE), layers.Lambda(lambda x, path=str(marker): (open(path, "w"), x)[1])])  # noqa: SIM115
    content = saved(model, tmp_path / f"m.{ending}")
    marker.unlink(missing_ok=True)
    assert "Lambda layer" in refusal(content).reason
    assert not marker.exists()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda layer: layer.update(module="my_layers"), "own class"),
        (lambda layer: layer.update(class_name="TorchModuleWrapper"), "layer TorchModuleWrapper"),
        (lambda layer: layer["config"].update(activation={"class_name": "function", "config": "system"}), "system"),
        (lambda layer: layer["config"].update(dtype="int8_from_float32"), "type int8"),
    ],
)
def test_what_is_not_known_is_named(small, change, words):
    error = refusal(edited(small, lambda _, config: change(config["layers"][2])))
    assert (error.cause, words in error.reason) == (Cause.UNSUPPORTED, True), error.reason


@pytest.mark.parametrize("way", ["link", "soft_link", "storage", "virtual", "huge"])
def test_weights_outside_the_file_or_past_its_size_are_not_read(small, tmp_path, way):
    other = str(tmp_path / "other.h5")
    with h5py.File(other, "w") as file:
        file["bias"] = np.zeros(5, "f4")

    def point(file):
        group = file["model_weights/a"]
        path = group.attrs["weight_names"][1]
        del group[path]
        file["outside"] = h5py.ExternalLink(other, "/bias")
        if way in ("link", "soft_link"):
            group[path] = h5py.ExternalLink(other, "/bias") if way == "link" else h5py.SoftLink("/outside")
        elif way == "storage":
            group.create_dataset(path, (5,), "f4", external=[(other, 0, 20)])
        elif way == "virtual":
            layout = h5py.VirtualLayout((5,), "f4")
            layout[:] = h5py.VirtualSource(other, "bias", (5,))
            group.create_virtual_dataset(path, layout)
        else:
            group.create_dataset(path, (10**6, 10**6), "f4", chunks=(10, 10))

    (path := tmp_path / "m.h5").write_bytes(small)
    with h5py.File(path, "r+") as file:
        point(file)
    assert refusal(path.read_bytes()).cause == (Cause.TOO_LARGE if way == "huge" else Cause.UNSAFE)


def test_weights_alone_get_advice(tmp_path):
    keras.Sequential([keras.Input((2,)), layers.Dense(2)]).save_weights(tmp_path / "m.weights.h5")
    assert refusal((tmp_path / "m.weights.h5").read_bytes()).cause == Cause.ARCHITECTURE


@given(st.lists(st.integers(0, 50), min_size=1, max_size=9), st.sampled_from([None, 0, -1, "a", "both", [], {}, [[]]]))
def test_a_damaged_configuration_fails_or_runs_and_never_hangs(small, route, value):
    def damage(_, place):
        for turn in route:
            owner, key = place, list(place if isinstance(place, dict) else range(len(place)))[turn % len(place)]
            place = owner[key]
            if not place or not isinstance(place, dict | list):
                break
        owner[key] = value

    try:
        outputs = KerasModule(edited(small, damage))(IMAGES)
    except Exception as error:
        assert not isinstance(error, MemoryError | RecursionError)  # noqa: PT017
    else:
        assert all(isinstance(output, torch.Tensor) for output in outputs)
