"""TorchScript files give what torch.jit gives, without it."""

import enum
import io
import zipfile
from typing import NamedTuple

import pytest
import timm
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import Tensor, nn
from torch.ao import quantization
from torch.jit._async import fork as jit_fork
from torch.jit._async import wait as jit_wait
from torch.jit._freeze import freeze as jit_freeze
from torch.jit._script import script as jit_script
from torch.jit._serialization import load as jit_load
from torch.jit._serialization import save as jit_save
from torch.jit._trace import trace as jit_trace
from torchvision import transforms

from trojscan.base.errors import Cause, UnscannableError
from trojscan.loading import torchscript_interpreter
from trojscan.loading.torchscript_module import TorchScriptModule
from trojscan.network.classifier import Classifier

IMAGES = torch.rand(3, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def saved(module):
    file = io.BytesIO()
    jit_save(module, file)
    return file.getvalue()


def reference(content, images=IMAGES):
    with torch.no_grad(), torch.jit.optimized_execution(False):
        return jit_load(io.BytesIO(content)).eval()(images.clone())


def convolutional():
    return nn.Sequential(
        *(transforms.Resize([12, 12]), transforms.Normalize([0.5], [0.2])),
        *(nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(4), nn.ReLU(inplace=True)),
        *(torchvision.models.resnet.BasicBlock(4, 4), nn.GroupNorm(2, 4), nn.Hardswish(), nn.MaxPool2d(2)),
        *(nn.Upsample(scale_factor=1.5), nn.LocalResponseNorm(2), nn.Dropout2d(), nn.AdaptiveAvgPool2d(2)),
        *(nn.Flatten(), nn.Dropout(), nn.Linear(16, 5), nn.LogSoftmax(1)),
    )


def encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    return nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.Flatten(1, 2), layer, nn.Flatten(), nn.Linear(256, 5))


NETWORKS = {
    "convolutional": convolutional,
    "encoder": encoder,
    "timm_vit": lambda: timm.models.VisionTransformer(16, 8, num_classes=5, embed_dim=8, depth=1, num_heads=2),
    "vit": lambda: torchvision.models.VisionTransformer(16, 8, 1, 2, 8, 8, num_classes=5),
    "swin": lambda: torchvision.models.SwinTransformer([2, 2], 8, [2], [2], [4, 4], num_classes=5),
}
FORMS = {
    "traced": lambda model: jit_trace(model, IMAGES[:1], check_trace=False),
    "scripted": jit_script,
    "frozen": lambda model: jit_freeze(jit_script(model)),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", NETWORKS)
def test_networks_give_the_same_logits_and_have_gradients(name, form, monkeypatch):
    model = NETWORKS[name]().eval()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.4)
    content = saved(FORMS[form](model))
    expected = reference(content)
    monkeypatch.delattr(torch._C, "import_ir_module_from_buffer")
    module = TorchScriptModule(content)
    torch.testing.assert_close(module(IMAGES), expected, atol=1e-5, rtol=1e-4)
    found, _ = Classifier(module, (3, 16, 16)).gradient(IMAGES, lambda out, _: out.logits[:, 0] - out.logits[:, 1])
    scores = model(images := IMAGES.clone().requires_grad_())
    (gradient,) = torch.autograd.grad((scores[:, 0] - scores[:, 1]).sum(), images)
    assert torch.cosine_similarity(found.flatten(), gradient.flatten(), dim=0) > 0.95
    if (name, form) != ("convolutional", "scripted") and (name, form) != ("convolutional", "frozen"):
        assert module.to("meta")(IMAGES.to("meta")).is_meta  # Normalize reads a value, which meta tensors lack


class Side(enum.Enum):
    LEFT = "left"
    RIGHT = "right"


class Scores(NamedTuple):
    logits: Tensor
    aux: Tensor | None


class Restored(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = 3

    def forward(self, x, shift: int = 2):
        return x * self.gain + shift

    @torch.jit.export
    def __getstate__(self):
        return self.gain, self.training

    @torch.jit.export
    def __setstate__(self, state: tuple[int, bool]):
        self.gain, self.training = state[0] + 1, state[1]


class Wordy(nn.Module):
    def __init__(self):
        super().__init__()
        self.side, self.gains, self.sizes = Side.RIGHT, {"g0": 2.0, "g1": 0.5}, [3, 4]
        self.ops, self.last = Restored(), torch.zeros(1)

    def forward(self, x):
        x, index = x.clone(), 0
        while index < 4:
            index += 1
            if index == 2:
                continue
            x = x * self.gains[f"g{index % 2}"]
        for size in self.sizes:
            if size > 3:
                break
            x[:, 0] = x[:, 1] / size
        parts = [part.mean([1, 2]) for part in x.unbind(1)]
        parts[0] = parts[-1] * 2
        parts += [x[..., 0, 0, 0]]
        if self.side == Side.LEFT or x.dim() != 4:
            raise ValueError(f"not {x.shape}")
        with torch.no_grad():
            self.last = torch.stack(parts[::-1], 1).clamp(-float("inf"), 1e30)
        later = jit_fork(self.ops, self.last)
        ones = torch.ones(4, dtype=x.dtype, device=x.device) * torch.tensor([1.0, 2.0, 3.0, 4.0])
        return Scores(jit_wait(later) + ones, None)


def before(module, inputs: tuple[Tensor]) -> tuple[Tensor]:
    return (1 - inputs[0],)


def after(module, inputs: tuple[Tensor], output: Scores) -> Scores:
    return Scores(-output.logits, inputs[0])


def test_the_language_with_hooks_and_restored_state():
    model = Wordy()
    model.register_forward_pre_hook(before)
    model.register_forward_hook(after)
    content = saved(jit_script(model))
    torch.testing.assert_close(TorchScriptModule(content)(IMAGES), reference(content)._asdict())


@pytest.mark.parametrize("form", ["traced", "scripted"])
def test_int8_models(form):
    block = torchvision.models.quantization.resnet.QuantizableBasicBlock(4, 4)
    model = nn.Sequential(
        *(quantization.QuantStub(), nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU(inplace=True), block, nn.MaxPool2d(2)),
        *(nn.Hardswish(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, 5), quantization.DeQuantStub()),
    ).eval()
    block.fuse_model()
    model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    model.qconfig = model.qconfig._replace(activation=quantization.default_observer)
    quantization.prepare(model, inplace=True)(IMAGES)
    content = saved(FORMS[form](quantization.convert(model, inplace=True)))
    module, expected = TorchScriptModule(content), reference(content)
    torch.testing.assert_close(module(IMAGES), expected, atol=1.1 * model[-2].scale, rtol=0)
    traced = Classifier(module, (3, 16, 16))
    assert (len(traced.layers), traced.has_gradient) == (4, True)


def test_half_precision_traces_run_in_float32():
    model = nn.Sequential(nn.Flatten(), nn.Linear(768, 5))
    expected = model(IMAGES)
    model.half().register_forward_pre_hook(lambda _, inputs: inputs[0].half())
    torch.testing.assert_close(TorchScriptModule(saved(FORMS["traced"](model)))(IMAGES), expected, atol=2e-3, rtol=0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.count, self.seen = torch.ones(2), 0, [1]

    def forward(self, x):
        return x


PLAIN = saved(jit_script(Net()))


def edited(content, edit):
    """`edit` takes a member's name and content, and returns its new content."""
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(file, "w") as target:
        for name in source.namelist():
            target.writestr(name, edit(name, source.read(name)))
    return file.getvalue()


def with_body(*lines):
    body = "\n    ".join(lines).encode()
    return edited(PLAIN, lambda name, data: data.replace(b"return x", body) if name.endswith(".py") else data)


def refusal(content):
    with pytest.raises(UnscannableError) as caught:
        TorchScriptModule(content)(IMAGES)
    return caught.value


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("torch.save(x, {path})", Cause.UNSAFE),
        ("ops.aten.save(x, {path})", Cause.UNSAFE),
        ("torch.from_file({path}, True, 4)", Cause.UNSAFE),
        ('open({path}, "w")', Cause.NEEDS_TRUST),
        ("x.numpy().tofile({path})", Cause.NEEDS_TRUST),
        ('getattr(x, "__class__")', Cause.NEEDS_TRUST),
        ("self.__class__", Cause.NEEDS_TRUST),
        ("f = torch.save; f(x, {path})", Cause.NEEDS_TRUST),
        ("import os", Cause.NEEDS_TRUST),
        ("torch.add(x, x, out=x)", Cause.NEEDS_TRUST),
        ("torch.set_(x, x)", Cause.NEEDS_TRUST),
        ("torch.rand([1])", Cause.NEEDS_TRUST),
        ("pass #\r    x = torch.neg(x)", Cause.NEEDS_TRUST),
        ("torch.mul(4611686018427387904, 2)", Cause.NEEDS_TRUST),
        ("torch.add(uninitialized(int), 1)", Cause.NEEDS_TRUST),
        ("while True: pass", Cause.TOO_LARGE),
        ("self.forward(x)", Cause.TOO_LARGE),
        ("torch.zeros([1000000, 1000000])", Cause.TOO_LARGE),
        ("torch.repeat(x, [1000, 1000, 100, 100])", Cause.TOO_LARGE),
        ("torch.upsample_nearest2d(x, [100000, 100000], None)", Cause.TOO_LARGE),
        ("torch.mm(torch.ones([100000, 1]), torch.ones([1, 100000]))", Cause.TOO_LARGE),
        ("torch.unbind(torch.expand(torch.ones([1]), [100000000]))", Cause.TOO_LARGE),
        ("torch.split(torch.expand(torch.ones([1, 1]), [1, 100000000]), 2, 1)", Cause.TOO_LARGE),
        ("torch.mul([0], 10000000000)", Cause.TOO_LARGE),
        ('s = "a"\n    while True: s = torch.add(s, s)', Cause.TOO_LARGE),
        ("a = [1]\n    for i in range(90): a = [a, a]\n    torch.eq(a, a)", Cause.TOO_LARGE),
        ("torch.index(x, [torch.gt(x, 0.5)])", Cause.UNSUPPORTED),
        ("torch.dropout(x, 0.001, True)", Cause.UNSUPPORTED),
        ("self.count = torch.add(self.count, 1)", Cause.UNSUPPORTED),
        ("torch.append(self.seen, 1)", Cause.UNSUPPORTED),
        ("torch.add_(torch.select(self.weight, 0, 0), 1)", Cause.UNSUPPORTED),
    ],
)
def test_code_that_is_refused(line, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(torchscript_interpreter, "MAX_STEPS", 20_000)
    assert refusal(with_body(line.format(path=f'"{tmp_path}/made"'), "return x")).cause == cause
    assert not list(tmp_path.iterdir())


def test_an_unlisted_operator_may_lie_in_a_dead_branch():
    module = TorchScriptModule(with_body("if self.training:", "  x = torch.rand_like(x)", "return x"))
    assert module.unlisted == ["rand_like"]
    assert torch.equal(module(IMAGES), IMAGES)


def test_code_cannot_tell_that_it_is_scanned():
    module = TorchScriptModule(with_body("return (torch.is_grad_enabled(), ops.prim.requires_grad(x))"))
    assert module(IMAGES.clone().requires_grad_()) == (False, False)


FLAT = "return torch.flatten(x, 1)"


def test_a_branch_on_the_pixels_reaches_the_recorder():
    module = TorchScriptModule(with_body("if bool(torch.gt(torch.sum(x), 0)):", "  x = torch.neg(x)", FLAT))
    with pytest.raises(UnscannableError, match="control flow"):
        Classifier(module, (3, 16, 16))


def test_a_foreign_call_in_the_pickle_is_unsafe(tmp_path):
    call = b"cos\nmkdir\n(V%s/made\ntR." % bytes(tmp_path)
    assert refusal(edited(PLAIN, lambda name, data: call if name.endswith("data.pkl") else data)).cause == Cause.UNSAFE
    assert not list(tmp_path.iterdir())


def test_an_object_of_another_class_than_declared_is_an_error():
    content = saved(jit_script(nn.Sequential(nn.Tanh(), nn.Sigmoid())))
    swapped = edited(content, lambda name, data: data.replace(b"Tanh", b"Sigmoid") if "data.pkl" in name else data)
    with pytest.raises((TypeError, UnscannableError), match=r"declared type|the class"):
        TorchScriptModule(swapped)


def test_old_archives_keep_their_integer_division():
    content = with_body("return torch.div(torch.to(torch.mul(x, 9), 4), 2)")
    old = edited(content, lambda name, data: b"3\n" if name.endswith("/version") else data)
    torch.testing.assert_close(TorchScriptModule(old)(IMAGES), reference(old))


def calls(names, *arguments):
    return st.builds(lambda name, *parts: f"{name}({', '.join(parts)})", st.sampled_from(names.split()), *arguments)


INTEGERS = st.recursive(
    st.integers(-9, 9).map(str) | st.just("torch.size(x, 0)"),
    lambda inner: calls("torch.add torch.sub torch.mul torch.floordiv torch.remainder ops.prim.min", inner, inner),
    max_leaves=4,
)
NUMBERS = st.recursive(
    INTEGERS | st.sampled_from(["0.5", "-2.5", "3."]),
    lambda inner: (
        calls("torch.add torch.mul torch.div torch.pow torch.floordiv torch.remainder ops.prim.max", inner, inner)
        | calls("torch.neg torch.floor torch.ceil torch.round int float ops.prim.abs", inner)
    ),
    max_leaves=4,
)
TENSORS = st.recursive(
    st.just("x") | calls("ops.prim.NumToTensor", NUMBERS),
    lambda inner: (
        calls("torch.add torch.mul torch.div torch.gt torch.rsub torch.floor_divide", inner, inner | NUMBERS)
        | calls("torch.relu torch.round torch.sum torch.flatten", inner)
        | calls("torch.to", inner, st.sampled_from(["0", "4", "6", "11"]))
        | calls("torch.slice", inner, st.just("-1"), INTEGERS, INTEGERS)
    ),
    max_leaves=4,
)


@settings(max_examples=300)
@given(NUMBERS | TENSORS)
def test_expressions_give_what_torch_gives(expression):
    content = edited(with_body(f"return {expression}"), lambda _, data: data.replace(b") -> Tensor:", b") -> Any:"))
    try:
        found, expected = TorchScriptModule(content)(IMAGES), reference(content)
    except (RuntimeError, IndexError, ArithmeticError, ValueError, UnscannableError):
        return  # a division by zero is an error here, where torch gives infinity or crashes
    assert type(found) is type(expected)
    torch.testing.assert_close(found, expected, equal_nan=True)


@given(st.sampled_from([".py", "data.pkl"]), st.integers(0, 10_000), st.binary(max_size=2))
def test_a_damaged_archive_fails_or_runs_and_never_hangs(ending, position, inserted):
    def damage(name, data):
        at = position % max(1, len(data))
        return data[:at] + inserted + data[at + 1 :] if name.endswith(ending) else data

    try:
        found = TorchScriptModule(edited(PLAIN, damage))(IMAGES)
    except Exception as error:
        assert not isinstance(error, MemoryError | RecursionError)  # noqa: PT017
    else:
        assert not isinstance(found, Tensor) or torch.equal(found, IMAGES)
