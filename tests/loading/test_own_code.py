import os
import shutil
import sys
from dataclasses import replace

import cloudpickle
import pytest
import torch
from loading_helpers import IMAGES, assert_networks, located, logits, networks, refusal, to_bytes

from trojscan.base.errors import Cause
from trojscan.loading.checkpoints import load_networks
from trojscan.loading.versions import trusted_source_hash
from trojscan.run import sources

BLOCKS = "def gain():\n    return 2\n"
NET = """
from dataclasses import dataclass
import argparse, enum, numpy, torch
from own_blocks import gain

class Mode(enum.Enum):
    PLAIN, SHIFTED = 1, 2

@dataclass
class Settings:
    shift: float = 0.5

def squash(x):
    return x.tanh()

class Net(torch.nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.layer, self.settings = torch.nn.Conv2d(3, classes, 32), Settings()
        self.activation, self.squash = torch.relu, squash
        self.options = argparse.Namespace(gain=1)
        self.mode, self.scale, self.order = Mode.SHIFTED, numpy.sqrt(2), numpy.array([2, 0, 1])

    def forward(self, x):
        x = x[:, self.order] * self.scale if self.mode == Mode.SHIFTED else x
        return self.options.gain * gain() * self.squash(self.layer(self.activation(x - self.settings.shift))).flatten(1)
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "net.py").write_text(NET)
    (tmp_path / "own_blocks.py").write_text(BLOCKS)
    return tmp_path


@pytest.fixture
def model(monkeypatch):
    """As a training script makes it."""
    names = {"__name__": "__main__", "gain": lambda: 2}
    exec(NET.replace("from own_blocks import gain", ""), names)
    for name in ("Net", "Settings", "Mode", "squash"):
        monkeypatch.setattr(sys.modules["__main__"], name, names[name], raising=False)
    return names["Net"](4)


@pytest.mark.parametrize(
    "save",
    [to_bytes, lambda model: to_bytes(model.state_dict()), lambda model: to_bytes(model, pickle_module=cloudpickle)],
    ids=["whole", "weights", "cloudpickle"],
)
def test_the_advice_for_an_own_class_works(folder, model, save):
    error = refusal(save(model))
    assert error.cause in (Cause.NEEDS_TRUST, Cause.ARCHITECTURE)
    assert ("path/to/net.py:Net" in error.reason, "--trust-code" in error.reason) == (True, True)
    architecture = f"{folder}/net.py:Net(classes=4)"
    assert refusal(save(model), architecture=architecture).cause == Cause.NEEDS_TRUST
    assert_networks(save(model), [model], architecture=architecture, trust_code=True)
    assert "net" not in sys.modules


def test_code_never_runs_without_trust_and_hashing_runs_none(folder, model):
    (folder / "net.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    (folder / "m.pt").write_bytes(to_bytes(model))
    assert refusal(folder / "m.pt", architecture=f"{folder}/net.py:Net").cause == Cause.NEEDS_TRUST
    assert trusted_source_hash(f"{folder}/net.py:Net", [])
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("home", ["{folder}/net.py", "net"])
def test_an_edit_changes_the_hash_and_the_network_at_once(folder, model, monkeypatch, home):
    monkeypatch.chdir(folder)
    options = {"architecture": home.format(folder=folder) + ":Net(4)", "trust_code": True}
    content, written = to_bytes(model.state_dict()), os.stat(folder / "own_blocks.py")
    assert_networks(content, [model], **options)
    before = trusted_source_hash(options["architecture"], [])
    (folder / "own_blocks.py").write_text(BLOCKS.replace("2", "4"))
    os.utime(folder / "own_blocks.py", ns=(written.st_atime_ns, written.st_mtime_ns))
    assert trusted_source_hash(options["architecture"], []) != before
    torch.testing.assert_close(logits(networks(content, **options)[0].module), 2 * logits(model))


def test_the_code_and_its_package_travel_with_the_model(tmp_path, model):
    package = tmp_path / "code" / "own_models"
    package.mkdir(parents=True)
    for name, text in {"__init__": "", "net": NET.replace("own_blocks", ".blocks"), "blocks": BLOCKS}.items():
        (package / f"{name}.py").write_text(text)
    (tmp_path / "m.pt").write_bytes(to_bytes(model))
    architecture = f"{package}/net.py:Net"
    stamp = located(tmp_path / "m.pt", architecture).stamp
    (package / "blocks.py").write_text(BLOCKS + "\n")
    files = located(tmp_path / "m.pt", architecture)
    shipped = replace(files, contents=sources.read(files))
    shutil.rmtree(package)
    assert (files.stamp != stamp, sources.is_visible(files), sources.is_visible(shipped)) == (True, False, True)
    (loaded,) = load_networks(sources.read(shipped), architecture, trust_code=True)
    torch.testing.assert_close(logits(loaded.module), model(IMAGES))


@pytest.mark.parametrize(
    ("source", "call", "words"),
    [
        (NET, "Net", "missing 1 required positional argument"),
        (NET, "Net(classes=len('ab'))", "must be literals"),
        (NET, "Other(4)", "net.py defines no Other"),
        (NET, "Net(5)", "layer.weight is (4, 3, 32, 32), not (5, 3, 32, 32)"),
        ("def broken(:", "Net", "Importing net.py failed (SyntaxError"),
        ("raise SystemExit(2)", "Net", "Importing net.py failed (SystemExit"),
    ],
)
def test_faults_of_the_code_are_not_called_damage(folder, model, source, call, words):
    (folder / "net.py").write_text(source)
    error = refusal(to_bytes(model.state_dict()), architecture=f"{folder}/net.py:{call}", trust_code=True)
    assert (error.cause, words in error.reason) == (Cause.ARCHITECTURE, True)
