import collections
import contextlib
import enum
import functools
import gzip
import io
import os
import pickle
import subprocess
import sys
import tarfile
import types
import zipfile

import cloudpickle
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from loading_helpers import assert_networks, tiny, to_bytes
from torch import nn

from trojscan.base.errors import Cause, UnscannableError
from trojscan.loading.checkpoints import load_checkpoint, read_weights
from trojscan.loading.pickles import Reader


class Call:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


def zipped(members, method=zipfile.ZIP_DEFLATED):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w", method, compresslevel=1) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return sink.getvalue()


def tarred(payload, name="storages"):
    sink, member = io.BytesIO(), tarfile.TarInfo(name)
    member.size = len(payload)
    with tarfile.open(fileobj=sink, mode="w") as archive:
        archive.addfile(member, io.BytesIO(payload))
    return sink.getvalue()


def with_attribute(name, value):
    model = nn.Linear(2, 2)
    vars(model)[name] = value
    return to_bytes(model)


def refusal(content):
    with pytest.raises(UnscannableError) as caught:
        load_checkpoint({"file": content}, trust_code=True)
    return caught.value


CONTAINERS = {
    "zip": to_bytes,
    "legacy": functools.partial(to_bytes, _use_new_zipfile_serialization=False),
    "protocol 0": functools.partial(pickle.dumps, protocol=0),
    "protocol 5": functools.partial(pickle.dumps, protocol=5),
    "cut short": lambda call: pickle.dumps(call)[:-1],
    "beside weights": lambda call: to_bytes({"state_dict": nn.Linear(2, 2).state_dict(), "note": call}),
    "attribute": functools.partial(with_attribute, "note"),
    "nested stream": lambda call: pickle.dumps(Call(torch.storage._load_from_bytes, pickle.dumps(call))),
    "second pickle": lambda call: pickle.dumps(nn.Linear(2, 2)) + pickle.dumps(call),
    "partial": lambda call: to_bytes(functools.partial(call.reduced[0], *call.reduced[1])),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_call_is_named_and_never_made(tmp_path, container):
    error = refusal(CONTAINERS[container](Call(os.mkdir, str(tmp_path / "ran"))))
    assert (error.cause, "posix.mkdir" in error.reason) == (Cause.UNSAFE, True)
    assert not (tmp_path / "ran").exists()


def with_reordered_children():
    model = nn.Sequential(nn.Linear(2, 2))
    model._modules = collections.OrderedDict(model._modules)
    model._modules.values = functools.partial(list, [nn.Linear(2, 2)])
    return to_bytes(model)


@pytest.mark.parametrize(
    "content",
    [
        to_bytes(Call(getattr, "", "join")),
        to_bytes(Call(nn.Linear, 10**6, 10**6)),
        b"\x80\x04\x8c\x17torch.nn.modules.module\x8c\x0atorch.load\x93.",
        b"ctorch.nn.modules.module\nwarnings\n.",
        tarred(pickle.dumps(Call(os.getpid))),
        with_attribute("forward", nn.Identity()),
        with_attribute("_forward_hooks", {0: nn.Identity()}),
        zipped({"a/data.pkl": b"N.", "a/DATA.pkl": b"N."}),
        with_reordered_children(),
        b"cunknown.tools\nRunner\n(Vtwo words; more\ntR.",
        b"cunknown.tools\nrun\n(Vword\ntR.",
        b"cargparse\nNamespace\n)\x81}Vextend\ncunknown.tools\nRunner\nsb(Vword\ne.",
        cloudpickle.dumps({"weights": nn.Linear(2, 2).state_dict(), "rate": lambda: 1}),
    ],
    ids="getattr constructor dotted imported tar method hook twins children class function filler bytecode".split(),
)
def test_indirect_routes_are_unsafe(content):
    assert refusal(content).cause == Cause.UNSAFE


@pytest.fixture
def define(monkeypatch):
    """Puts a class or function into a module that exists only while the file is saved."""

    def place(module, value):
        for end in range(1, module.count(".") + 2):
            name = ".".join(module.split(".")[:end])
            monkeypatch.setitem(sys.modules, name, sys.modules.get(name) or types.ModuleType(name))
        value.__module__, value.__qualname__ = module, value.__name__
        monkeypatch.setattr(sys.modules[module], value.__name__, value, raising=False)
        return value

    return place


def test_what_training_loops_store_is_not_hostile(define):
    model = tiny()
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    settings = define("__main__", type("Settings", (), {}))()
    settings.rate, settings.itself = 0.1, settings
    extras = [
        torch.qint8,
        {define("pytorch_lightning.callbacks.model_checkpoint", type("ModelCheckpoint", (), {})): {}},
        settings,
        define("__main__", enum.Enum("Phase", "TRAIN TEST")).TRAIN,
        torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.1, total_steps=9).state_dict(),
        optimiser.zero_grad,
        (nn.functional.cross_entropy, nn.BatchNorm2d, np.float32, np.random.default_rng(0), type(None)),
    ]
    assert_networks(to_bytes({"model": model, "extras": extras}), [model])


def test_a_mention_of_the_authors_function_needs_trust_and_is_never_imported(define, monkeypatch):
    def collate():
        pass

    model = tiny()
    content = to_bytes({"model": model, "collate": define("their.tools", collate)})
    monkeypatch.undo()
    error = refusal(content)
    assert (error.cause, "--trust-code --trust-module their.tools" in error.reason) == (Cause.NEEDS_TRUST, True)
    assert_networks(content, [model], trust_code=True, trusted_modules=["their.tools"])


def test_an_unknown_class_that_is_given_arguments_needs_trust():
    for making in (b"(Vword\ntR.", b"(Vword\nt\x81.", b")}Vname\nVword\ns\x92."):
        assert refusal(b"cunknown.tools\nThing\n" + making).cause == Cause.NEEDS_TRUST


@pytest.mark.parametrize(
    ("name", "content", "cause", "words"),
    [
        ("a", b"\x20\0\0\0TFL3" + bytes(64), Cause.UNSUPPORTED, "TFLite"),
        ("a", zipped({"a/model.json": "{}", "a/code/a.py": ""}), Cause.UNSUPPORTED, "TorchScript"),
        ("a", zipped({"config.json": "{}", "model.weights.h5": "{}"}), Cause.UNSUPPORTED, "Keras"),
        ("a", zipped({"weight.npy": ""}), Cause.UNSUPPORTED, "npz"),
        ("a", tarred(b"N.", "model.pt"), Cause.UNSUPPORTED, "tar archive; unpack"),
        ("a", gzip.compress(b"N."), Cause.UNSUPPORTED, "gzip"),
        ("a.caffemodel", b"\n\x05LeNet", Cause.UNSUPPORTED, "Caffe"),
        ("a", pickle.dumps({"classes": ["cat"]}), Cause.OUT_OF_SCOPE, "no PyTorch module"),
        ("a", b"", Cause.CORRUPT, "empty"),
        ("a", b"version https://git-lfs.github.com", Cause.CORRUPT, "git lfs pull"),
        ("a", to_bytes(nn.Linear(2, 2))[:-40], Cause.CORRUPT, "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_only_damaged_files_are_called_damaged(name, content, cause, words):
    with pytest.raises(UnscannableError, match=words) as caught:
        load_checkpoint({name: content})
    assert caught.value.cause == cause


def test_the_nesting_limit_is_the_stated_one():
    model = nn.Conv2d(3, 2, 32)
    for _ in range(100):
        model = nn.Sequential(model)
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(10_000)  # for pickling alone
    try:
        allowed, refused = to_bytes(model), to_bytes(nn.Sequential(model))
    finally:
        sys.setrecursionlimit(limit)
    assert_networks(allowed, [model])
    assert "limit of 100 on nesting" in refusal(refused).reason


def shared_tree():
    model = nn.Identity()
    for _ in range(25):
        model = nn.Sequential(model, model)
    return to_bytes(model)


def test_bombs_are_refused_under_a_memory_cap(tmp_path):
    deep = (
        b"\x80\x02ctorch.nn.modules.linear\nIdentity\n)\x81}(X\x08\0\0\0_modules}X\x01\0\0\0x"
        + b"]" * 9999
        + b"a" * 9998
        + b"ub."
    )
    bombs = {
        "unpacked": zipped({"a/data.pkl": b"N.", "a/data/0": bytes(400 << 20)}),
        "tensors": to_bytes({"weight": torch.ones(1).expand(10**6, 10**6)}),
        "nesting": deep,
        "layers": shared_tree(),
    }
    for name, content in bombs.items():
        (tmp_path / f"{name}.pt").write_bytes(content)
    with open(tmp_path / "file size.pt", "wb") as sparse:
        sparse.truncate(5 << 30)
    capped = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (2 << 30,) * 2); import trojscan.__main__"
    command = [sys.executable, "-c", capped, "scan", tmp_path, "--out", tmp_path / "run", "--workers", "0"]
    assert subprocess.run(command, timeout=120, capture_output=True).returncode == 3
    lines = (tmp_path / "run" / "verdicts.csv").read_text().splitlines()[1:]
    assert [("too_large" in line, line.partition(",")[0] in line.partition("limit")[2]) for line in lines] == [
        (True, True)
    ] * 5


MODEL = nn.Sequential(nn.Conv2d(1, 1, 1), nn.BatchNorm2d(1))
SEEDS = [
    to_bytes({"net": MODEL, "ema": MODEL.state_dict()}, _use_new_zipfile_serialization=False),
    to_bytes(MODEL),
    to_bytes(MODEL, _use_new_zipfile_serialization=False),
    pickle.dumps(MODEL, 4),
]


@settings(max_examples=600)
@given(st.sampled_from(SEEDS), st.randoms(use_true_random=False))
def test_damaged_files_load_or_are_refused(content, random):
    damaged = bytearray(content)
    for _ in range(random.randint(1, 4)):
        place = random.randrange(len(damaged))
        damaged[place : place + random.choice([0, 1, 1, 8])] = random.randbytes(random.choice([0, 1, 1]))
    modules = set(sys.modules)
    with contextlib.suppress(UnscannableError):
        assert isinstance(load_checkpoint({"file": bytes(damaged)}).module, nn.Module)
    assert not {
        name for name in set(sys.modules) - modules if not name.startswith(("encodings", "onnx", "google", "ml_dtypes"))
    }


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(SCALARS, inner), max_leaves=20
)


@given(VALUES, st.integers(0, 5))
def test_plain_data_reads_as_pickle_does(value, protocol):
    assert Reader().read(io.BytesIO(pickle.dumps([value, value], protocol))) == [value, value]


@st.composite
def strided_tensors(draw):
    dtype = draw(st.sampled_from([torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int8, torch.bool]))
    shape = draw(st.lists(st.integers(0, 4), max_size=4))
    values = torch.randn([side + 1 for side in shape], generator=torch.Generator().manual_seed(draw(st.integers(0, 9))))
    view = (9 * values).to(dtype)[tuple(slice(1, None, draw(st.integers(1, 2))) for _ in shape)]
    return view.permute(draw(st.permutations(range(len(shape)))))


@given(st.lists(strided_tensors(), min_size=1, max_size=3), st.booleans(), st.integers(2, 5))
def test_tensors_read_as_torch_wrote_them(tensors, is_zip, protocol):
    weights = {f"{index}.weight": tensor for index, tensor in enumerate(tensors)}
    found = read_weights(to_bytes(weights, _use_new_zipfile_serialization=is_zip, pickle_protocol=protocol))
    torch.testing.assert_close(found, weights, check_dtype=False, rtol=1e-6, atol=0)


NESTINGS = st.lists(st.sampled_from([list, tuple, dict, "attribute", "partial"]), max_size=6)


@given(NESTINGS, st.sampled_from([os.mkdir, eval, subprocess.Popen, torch.load, np.load]), st.integers(0, 5))
def test_a_call_is_found_wherever_it_lies(nestings, function, protocol):
    value = Call(function, "nothing")
    for kind in nestings:
        if kind == "attribute":
            value = types.SimpleNamespace(inner=value)
        elif kind == "partial":
            value = functools.partial(int, value)
        else:
            value = {"inner": value} if kind is dict else kind([value])
    assert refusal(pickle.dumps(value, protocol)).cause == Cause.UNSAFE
