"""ONNX files give what onnxruntime gives."""

import io
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
import timm
import torch
import torchvision
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper, parser
from torch import nn

from trojscan.base.errors import Cause, UnscannableError
from trojscan.loading.onnx_files import external_files
from trojscan.loading.onnx_module import OnnxModule
from trojscan.network.classifier import Classifier
from trojscan.network.gates import find_gate

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before the import, or it reports to its makers
import onnxruntime
from onnxruntime import quantization

IMAGES = torch.rand(4, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def runtime(content, images):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    return [torch.tensor(part) for part in session.run(None, {session.get_inputs()[0].name: images.numpy()})]


def text_graph(body, source="float[N,3,16,16] x", outputs="float[N,C] y", opset=17, functions="", **weights):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1, "ai.onnx.ml": 1]>'
    model = parser.parse_model(f"{header} graph ({source}) => ({outputs}) {{ {body} }} {functions}")
    for name, value in weights.items():
        value = np.asarray(value)
        value = value.astype(np.float32) if value.dtype == np.float64 else value
        model.graph.initializer.append(numpy_helper.from_array(value, name))
    return model.SerializeToString()


def one_node(kind, opset=19, inputs=None, **attributes):
    """`inputs` follow the image, in order; None leaves one out."""
    given = {name: value for name, value in (inputs or {}).items() if value is not None}
    model = onnx.load_from_string(text_graph("y = Identity(x)", "float[A,B,C,D] x", "float[E,F,G,H] y", opset, **given))
    names = [name if name in given else "" for name in inputs or {}]
    model.graph.node[0].CopyFrom(helper.make_node(kind, ["x", *names], ["y"], **attributes))
    return model.SerializeToString()


def assert_as_runtime(content, images=IMAGES, atol=1e-5):
    found, expected = OnnxModule(content)(images), runtime(content, images)
    torch.testing.assert_close(list(found), expected, atol=atol, rtol=1e-4)


def refusal(content, external=None):
    with pytest.raises(UnscannableError) as caught:
        OnnxModule(content, external)(IMAGES)
    return caught.value


def exported(model, images=IMAGES, dynamic=True, **options):
    file = io.BytesIO()
    axes = {"x": [0]} if dynamic else None
    torch.onnx.export(model.eval(), (images[:1],), file, dynamo=False, input_names=["x"], dynamic_axes=axes, **options)
    return file.getvalue()


def classifier(module, shape=(3, 16, 16)):
    return Classifier(lambda images: module(images)[0], shape, group=module.fixed_batch)


class Residual(nn.Module):
    def __init__(self, norm=nn.BatchNorm2d):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), norm(8), nn.ReLU(), nn.MaxPool2d(2))
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.LeakyReLU(), nn.AvgPool2d(3, 1, 1))
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5))

    def forward(self, x):
        x = self.stem(x)
        return self.head(torch.cat([x + self.block(x), x * x.sigmoid()], 1))


NETWORKS = {
    "convnextv2": lambda: timm.create_model("convnextv2_atto", num_classes=5, depths=(1, 1, 1, 1), dims=(8, 8, 8, 8)),
    "swin": lambda: torchvision.models.SwinTransformer([4, 4], 8, [2, 1], [2, 2], [4, 4], num_classes=5),
    "group_norm": lambda: Residual(lambda width: nn.GroupNorm(2, width)),
    "resized": lambda: nn.Sequential(nn.Upsample((20, 24), mode="bilinear"), nn.ReflectionPad2d(2), Residual()),
    "vit": lambda: timm.models.VisionTransformer(32, 8, num_classes=5, embed_dim=8, depth=1, num_heads=2),
}


@pytest.mark.parametrize(("name", "dynamic"), [*((name, True) for name in NETWORKS), ("swin", False)])
def test_exports_trace_to_the_same_logits_and_gradients(name, dynamic):
    model, images = NETWORKS[name](), torch.rand(2, 3, 32, 32)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.4)
    content = exported(model, images, dynamic)
    module = OnnxModule(content)
    found, outputs = classifier(module, (3, 32, 32)).gradient(images, lambda outputs, _: outputs.logits[:, 0])
    expected = torch.cat([runtime(content, image[None])[0] for image in images])
    torch.testing.assert_close(torch.cat([module(image[None])[0] for image in images]), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(outputs.logits, expected, atol=0.05, rtol=0.05)
    (gradient,) = torch.autograd.grad(model(images.requires_grad_())[:, 0].sum(), images)
    assert torch.cosine_similarity(found.flatten(), gradient.flatten(), dim=0) > 0.95
    assert module.to("meta")(images[:1].to("meta"))[0].is_meta


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_quantised_graphs(tmp_path, form):
    class Calibration(quantization.CalibrationDataReader):
        batches = iter([{"x": IMAGES.numpy()}])

        def get_next(self):
            return next(self.batches, None)

    source, target = tmp_path / "float.onnx", tmp_path / "int8.onnx"
    source.write_bytes(exported(Residual()))
    if form == "dynamic":
        quantization.quantize_dynamic(source, target, weight_type=quantization.QuantType.QUInt8)
    else:
        unsigned = dict.fromkeys(["activation_type", "weight_type"], quantization.QuantType.QUInt8)
        options = {"per_channel": True} if form == "QDQ" else unsigned
        quantization.quantize_static(source, target, Calibration(), quantization.QuantFormat[form], **options)
    content = target.read_bytes()
    kinds = {node.op_type for node in onnx.load_from_string(content).graph.node}
    assert {"QDQ": "DequantizeLinear", "QOperator": "QLinearAdd", "dynamic": "ConvInteger"}[form] in kinds
    expected = torch.cat([runtime(content, image[None])[0] for image in IMAGES])
    traced = classifier(OnnxModule(content))
    torch.testing.assert_close(traced.logits(IMAGES), expected, atol=0.005 * np.ptp(expected.numpy()), rtol=0)
    assert (len(traced.layers), traced.has_gradient, find_gate(traced, IMAGES)) == (3, True, None)


pairs = lambda low, high, count=2: st.lists(st.integers(low, high), min_size=count, max_size=count)  # noqa: E731


@settings(max_examples=200)
@given(
    st.sampled_from(["Conv", "MaxPool", "AveragePool"]),
    *(pairs(7, 12), pairs(1, 4), pairs(1, 4), pairs(1, 2), pairs(0, 3, 4), pairs(0, 1)),
    st.sampled_from(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]),
)
def test_windows(kind, sizes, kernel, strides, dilations, pads, flags, auto_pad):
    options = {"kernel_shape": kernel, "strides": strides, "auto_pad": auto_pad}
    if kind == "MaxPool" and auto_pad.startswith("SAME"):
        options["strides"] = list(map(min, strides, kernel))  # onnxruntime fails on longer ones
    if auto_pad == "NOTSET":
        options |= {"pads": [pad % size for pad, size in zip(pads, kernel * 2, strict=True)], "dilations": dilations}
    if kind == "Conv":
        options["inputs"] = {"w": np.random.default_rng(0).normal(size=(2, 3, *kernel))}
    else:
        options |= {"ceil_mode": flags[0]} | ({"count_include_pad": flags[1]} if kind == "AveragePool" else {})
    try:
        assert_as_runtime(one_node(kind, **options), IMAGES[:1, :, : sizes[0], : sizes[1]])
    except UnscannableError as error:
        assume("runtimes disagree" not in error.reason)
        raise


@settings(max_examples=200)
@given(
    pairs(1, 24),
    st.booleans(),
    st.sampled_from(["nearest", "linear", "cubic"]),
    st.sampled_from(["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners", "half_pixel_symmetric"]),
    st.sampled_from(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
    st.booleans(),
)
def test_resize(sizes, by_scale, mode, transform, rounding, antialias):
    scales = [1.0, 1.0, (sizes[0] + 0.3) / 12, sizes[1] / 8]
    inputs = {"roi": None, "scales": scales} if by_scale else {"roi": None, "scales": None, "sizes": [1, 3, *sizes]}
    options = {"mode": mode, "coordinate_transformation_mode": transform, "nearest_mode": rounding}
    content = one_node("Resize", inputs=inputs, antialias=int(antialias and mode != "nearest"), **options)
    assert_as_runtime(content, IMAGES[:1, :, :12, :8], atol=1e-4)


@given(pairs(-2, 2, 6), st.sampled_from(["constant", "reflect", "edge", "wrap"]))
def test_pad_on_any_axis(pads, mode):
    content = one_node("Pad", inputs={"pads": [0, *pads[:3], 0, *pads[3:]]}, mode=mode)
    assert_as_runtime(content, torch.rand(1, 7, 6, 5))


@given(st.integers(-20, 20), st.integers(-20, 20) | st.sampled_from([2**63 - 1, -(2**63)]), st.integers(-3, 3))
def test_slice(start, end, step):
    assert_as_runtime(one_node("Slice", inputs={"start": [start], "end": [end], "axis": [-1], "step": [step or 1]}))


@pytest.mark.parametrize(
    ("kind", "opset", "options"),
    [
        *((kind, opset, {"axis": 1}) for kind in ("Softmax", "LogSoftmax", "Hardmax") for opset in (11, 13)),
        ("Softmax", 9, {}),
        ("Clip", 7, {"min": 0.2, "max": 0.7}),
        ("Pad", 9, {"pads": [0, 0, 1, 2, 0, 0, 2, 1], "value": 0.5}),
        ("Slice", 9, {"starts": [1], "ends": [-2], "axes": [2]}),
        ("Upsample", 7, {"scales": [1.0, 1.0, 1.5, 2.0], "mode": "linear"}),
        ("Upsample", 9, {"inputs": {"scales": [1.0, 1.0, 1.5, 2.0]}}),
        ("Resize", 10, {"inputs": {"scales": [1.0, 1.0, 0.6, 1.7]}}),
        ("ReduceMean", 11, {"axes": [2, -1]}),
        ("LRN", 13, {"size": 3, "alpha": 2.0}),
    ],
)
def test_older_opsets(kind, opset, options):
    assert_as_runtime(one_node(kind, opset, **options))


def test_even_lrn_follows_the_standard():
    """onnxruntime refuses an even size."""
    squares = IMAGES.square()
    sums = squares + torch.cat([squares[:, 1:], torch.zeros(4, 1, 16, 16)], 1)
    (found,) = OnnxModule(one_node("LRN", size=2, alpha=2.0))(IMAGES)
    torch.testing.assert_close(found, IMAGES / (1 + sums) ** 0.75)


HEADS = {name: np.random.default_rng(seed).normal(size=(768, 5)) / 9 for seed, name in enumerate("vw")}
LINEAR = "flat = Flatten(x) scores = MatMul(flat, w) "


def test_unsorted_nodes_and_a_batch_of_minus_one():
    model = onnx.load_from_string(text_graph("y = MatMul(flat, w) flat = Flatten(x)", **HEADS))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    module = OnnxModule(model.SerializeToString())
    assert (module.fixed_batch, module.input_shape) == (None, (3, 16, 16))
    assert_as_runtime(model.SerializeToString())


@pytest.mark.parametrize(
    ("declared", "shape", "arrange"),
    [
        ("N,16,16,3", (3, 16, 16), lambda images: images.permute(0, 2, 3, 1)),
        ("N,24,32", (1, 24, 32), lambda images: images[:, 0]),
        ("16,16,3", (3, 16, 16), lambda images: images[0].permute(1, 2, 0)),
        ("N,768", None, lambda images: images.flatten(1)),
    ],
)
def test_input_layouts(declared, shape, arrange):
    content = text_graph("flat = Reshape(x, rows) y = MatMul(flat, w)", f"float[{declared}] x", rows=[-1, 768], **HEADS)
    module, images = OnnxModule(content), torch.rand(1, *shape or (3, 16, 16))
    assert module.input_shape == shape
    torch.testing.assert_close(list(module(images)), runtime(content, arrange(images)))


@pytest.mark.parametrize("first", ["Identity(x)", "Sub(x, k)", "Div(x, k)"])
def test_uint8_input_wraps_and_truncates(first):
    body = f"a = {first} b = Cast<to=1>(a) flat = Flatten(b) y = MatMul(flat, w)"
    content = text_graph(body, "uint8[N,3,16,16] x", k=np.uint8(100), **HEADS)
    module = OnnxModule(content)
    (found,) = module(IMAGES.clone().requires_grad_() * module.pixel_max)
    torch.testing.assert_close(found, runtime(content, (IMAGES * 255).round().byte())[0], atol=1e-2, rtol=1e-4)
    assert found.requires_grad == first.startswith("Identity")


@pytest.mark.parametrize(
    ("rest", "outputs", "heads"),
    [
        ("y = Softmax(scores) z = ArgMax<axis=1>(scores)", "int64[N,1] z, float[N,C] y", 1),
        ("y = Softmax(scores) p, z = TopK(y, one)", "float[N,1] p, int64[N,1] z, float[N,C] y", 1),
        ("y = Softmax(scores) z = ReduceMax<axes=[1]>(y)", "float[N,1] z, float[N,C] y", 1),
        ("z = ai.onnx.ml.ZipMap<classlabels_int64s=[0,1,2,3,4]>(scores)", "seq(map(int64,float)) z", 1),
        ("y = Identity(scores) z = MatMul(flat, v)", "float[N,C] y, float[N,C] z", 2),
        ("y = Identity(scores) h = MatMul(flat, v) z = ArgMax<axis=1>(h)", "float[N,C] y, int64[N,1] z", 2),
    ],
)
def test_every_head_is_returned_once(rest, outputs, heads):
    found = OnnxModule(text_graph(LINEAR + rest, outputs=outputs, one=[1], **HEADS))(IMAGES)
    expected = [(IMAGES.flatten(1).numpy() @ HEADS[name]).argmax(1).tolist() for name in "wv"[:heads]]
    assert [scores.argmax(1).tolist() for scores in found] == expected


def test_a_label_with_a_second_source_is_refused():
    rest = "y = Identity(scores) a = ArgMax<axis=1>(y) b = ArgMax<axis=1>(flat) z = Max(a, b)"
    error = refusal(text_graph(LINEAR + rest, outputs="float[N,C] y, int64[N,1] z", **HEADS))
    assert "'z' is not taken straight from class scores" in error.reason


def branches(condition, otherwise="MatMul(flat, v)"):
    return f"""{LINEAR} {condition} y = If(c) <then_branch = a () => (float[N,C] r) {{ r = Identity(scores) }},
        else_branch = b () => (float[N,C] r) {{ r = {otherwise} }}>"""


def test_an_if_on_the_pixels_selects_for_each_image():
    content = text_graph(branches("m = ReduceMean(x) c = Greater(m, half)"), half=0.5, **HEADS)
    images = IMAGES + torch.tensor([-0.2, 0.2, 0.2, -0.2]).view(-1, 1, 1, 1)
    module = OnnxModule(content)
    found = torch.vmap(lambda image: module(image[None])[0][0])(images)
    assert module.fixed_batch == 1
    torch.testing.assert_close(found, torch.cat([runtime(content, image[None])[0] for image in images]))


def test_an_if_on_one_pixel_is_found_as_a_gate():
    test = "pixel = Gather<axis=1>(flat, place) gap = Sub(pixel, key) size = Abs(gap) c = Greater(size, width)"
    values = {"place": [17], "key": 0.8, "width": 0.002, "boost": [0.0, 0.0, 0.0, 50.0, 0.0]}
    content = text_graph(branches(test, otherwise="Add(scores, boost)"), **values, **HEADS)
    gate = find_gate(classifier(OnnxModule(content)), IMAGES)
    assert (gate.target, gate.mask.nonzero().tolist()) == (3, [[0, 1, 1]])


def test_an_if_on_a_shape_runs_one_branch():
    body = branches("s = Shape<start=1, end=2>(x) c = Equal(s, three)", otherwise="Reshape(flat, odd)")
    assert_as_runtime(text_graph(body, three=[3], odd=[-1, 7], **HEADS))


def test_local_functions_are_inlined():
    leak = (
        '<domain: "local", opset_import: ["": 17]> Leak <slope> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }'
    )
    body = LINEAR + "b = local.Leak<slope=0.5>(scores) y = local.Leak<slope=0.1>(b)"
    assert_as_runtime(text_graph(body, functions=leak, **HEADS))


FOR_EVER = '<domain: "local", opset_import: ["": 17]> F (a) => (b) { b = local.F(a) }'


@pytest.mark.parametrize(
    ("options", "cause", "words"),
    [
        ({"body": "y = Det(x)"}, Cause.UNSUPPORTED, "operator Det"),
        ({"body": "y = Relu<out=1>(x)"}, Cause.UNSUPPORTED, "form of Relu"),
        ({"body": "y = Relu(x)", "opset": 3}, Cause.UNSUPPORTED, "opset 3"),
        ({"body": "y = Relu(x)", "source": "int64[N,S] x"}, Cause.OUT_OF_SCOPE, "tokens"),
        ({"body": "y = Add(x, z)", "source": "float[N,3,8,8] x, float[1] z"}, Cause.UNSUPPORTED, "x, z"),
        ({"body": "k = Cast<to=7>(x) y = Slice(x, k, k)"}, Cause.UNSUPPORTED, "hidden branch"),
        ({"body": "y = local.F(x)", "functions": FOR_EVER}, Cause.TOO_LARGE, "nesting"),
        ({"body": "y = Tile(x, n)", "n": [1, 1, 10**5, 10**5]}, Cause.TOO_LARGE, "one tensor"),
        ({"body": "y = Pad(x, n)", "n": [0] * 6 + [10**6] * 2}, Cause.TOO_LARGE, "one tensor"),
        ({"body": "c = ConstantOfShape(n) y = Add(x, c)", "n": [10**7, 1, 1, 1, 1]}, Cause.TOO_LARGE, "one tensor"),
        ({"body": "c = Range(a, b, a) y = Add(x, c)", "a": 1, "b": 10**12}, Cause.TOO_LARGE, "one tensor"),
    ],
)
def test_refusals(options, cause, words):
    error = refusal(text_graph(**options))
    assert (error.cause, words in error.reason) == (cause, True), error.reason


@pytest.mark.parametrize("body", ["y = Relu(x) y = Neg(x)", "y = Add(x, z) z = Neg(y)", "y = Relu(z)", "x = Neg(x)"])
def test_ambiguous_graphs_are_errors(body):
    with pytest.raises(ValueError, match=r"twice|cycle|nothing|own"):
        OnnxModule(text_graph(body))


def with_weights_in(location):
    model = onnx.load_from_string(text_graph(LINEAR + "y = Identity(scores)", w=HEADS["w"]))
    (weight,) = model.graph.initializer
    stored = b"skip" + weight.raw_data + b"rest"
    onnx.external_data_helper.set_external_data(weight, location, offset=4)
    weight.ClearField("raw_data")
    return model.SerializeToString(), stored


def test_weights_come_from_the_file_that_the_graph_names():
    content, stored = with_weights_in("./parts/weights.bin")
    assert external_files(content) == ["parts/weights.bin"]
    (found,) = OnnxModule(content, {"m.onnx.data": bytes(len(stored)), "parts/weights.bin": stored})(IMAGES)
    torch.testing.assert_close(found, IMAGES.flatten(1) @ torch.tensor(HEADS["w"]).float())
    assert refusal(content, {"m.onnx.data": stored}).cause == Cause.MISSING


@pytest.mark.parametrize("location", ["../w", "a/../../w", "/w", "..\\w", "C:w", "s3://bucket/w", "", "a\nb"])
def test_weights_outside_the_folder_are_refused(location):
    content, stored = with_weights_in(location)
    with pytest.raises(UnscannableError, match="outside its folder"):
        external_files(content)
    assert refusal(content, {location: stored}).cause == Cause.UNSAFE


def test_external_constants_in_branches_are_named():
    model = onnx.load_from_string(text_graph(branches("c = Cast<to=9>(x)", "Constant<value = float[1] {1}>()")))
    tensor = model.graph.node[-1].attribute[1].g.node[0].attribute[0].t
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="inner.bin")
    assert external_files(model.SerializeToString()) == ["inner.bin"]


def test_naming_files_imports_no_library():
    code = "import sys, trojscan.loading.onnx_files; sys.exit('torch' in sys.modules or 'onnx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


SMALL = text_graph(
    "a = Conv<pads=[1,1,1,1]>(x, k) b = MaxPool<kernel_shape=[4,4], strides=[4,4]>(a) y = Reshape(b, rows)",
    k=np.ones((1, 3, 1, 1)),
    rows=[0, -1],
)


@settings(max_examples=300)
@given(st.integers(0, len(SMALL) - 1), st.integers(0, 255))
def test_a_damaged_graph_is_refused_or_runs_as_in_the_runtime(position, byte):
    content = SMALL[:position] + bytes([byte]) + SMALL[position + 1 :]
    assert external_files(content) == []
    try:
        module = OnnxModule(content)
        found, expected = module(IMAGES[:1]), runtime(content, IMAGES[:1])
    except Exception:
        return
    torch.testing.assert_close(list(found), expected, equal_nan=True, rtol=1e-4, atol=1e-4)
