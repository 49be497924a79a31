import contextlib
import functools
import io
import os
import pickle
import subprocess
import sys
import tarfile
import zipfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from trojscan.base.errors import Cause, UnscannableError
from trojscan.loading.checkpoints import load_checkpoint
from trojscan.loading.pickles import Reader


class Call:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


def to_bytes(value, **options):
    sink = io.BytesIO()
    torch.save(value, sink, **options)
    return sink.getvalue()


def zipped(members, method=zipfile.ZIP_DEFLATED):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w", method, compresslevel=1) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return sink.getvalue()


def tarred(payload):
    sink, member = io.BytesIO(), tarfile.TarInfo("storages")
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
    "partial": lambda call: to_bytes(functools.partial(call.reduced[0], *call.reduced[1])),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_call_is_named_and_never_made(tmp_path, container):
    error = refusal(CONTAINERS[container](Call(os.mkdir, str(tmp_path / "ran"))))
    assert (error.cause, "posix.mkdir" in error.reason) == (Cause.UNSAFE, True)
    assert not (tmp_path / "ran").exists()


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
    ],
    ids=["getattr", "constructor", "dotted name", "imported name", "tar", "method", "hook", "twin members"],
)
def test_indirect_routes_are_unsafe(content):
    assert refusal(content).cause == Cause.UNSAFE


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
SEEDS = [to_bytes(MODEL), to_bytes(MODEL, _use_new_zipfile_serialization=False), pickle.dumps(MODEL, 4)]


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
