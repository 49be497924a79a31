import json
import shutil

import pytest
import torch
import yaml
from torch import nn

import trojscan
from trojscan import TrojscanError
from trojscan.jobs.repairing import _write_folder
from trojscan.lab.datasets import load_dataset
from trojscan.network.classifier import Classifier
from trojscan.triage import mitigating, unlearning
from trojscan.triage.trainable import Trainable


@pytest.fixture
def trojan(entries):
    return entries[1]


def measured(file, trojan, zoo):
    """Accuracy on the test images, and the success of the true trigger."""
    data, model = load_dataset("digits"), torch.load(file, weights_only=False)
    (mean, std), target = data.scaling(), int(trojan.columns["true_target"])
    images, stamp = data.test_images / 255, trojscan.load_trigger(zoo / trojan.columns["trigger_file"])
    with torch.no_grad():
        clean, stamped = (model((of - mean) / std).argmax(1) for of in (images, stamp(images)))
    return (clean == data.test_labels).float().mean(), (stamped == target)[data.test_labels != target].float().mean()


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param(
            "cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
        ),
    ],
)
def test_the_true_trigger_stops_working_and_a_later_scan_says_so(
    trojan, zoo, scan, command, tmp_path, monkeypatch, device
):
    monkeypatch.setattr("trojscan.jobs.reopening.local_device", lambda: device)
    original = shutil.copy(trojan.uri, tmp_path / "model.pt")
    content, (row,) = original.read_bytes(), scan(original, methods="inversion").itertuples()
    status, said = command("repair", tmp_path / "run", "model.pt", "--out", copy := tmp_path / "copy.pt")
    assert (status, original.read_bytes() == content) == (0, True)
    assert f"Mitigated copy: {copy}\nAccuracy on 20 held-out examples:" in said
    (accuracy, success), (kept, left) = (measured(file, trojan, zoo) for file in (original, copy))
    assert (success > 0.9, left < 0.05, accuracy - kept < 0.02) == (True, True, True)

    for _ in range(2):  # the second reads the stored row
        (later,) = scan(copy, methods="inversion").itertuples()
        assert (later.verdict, later.repaired_from, later.reason[:10]) == ("clear", row.sha256, "Mitigated:")
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["mitigated"] == ["copy.pt"]
    with pytest.raises(TrojscanError, match="it is clear"):
        trojscan.repair(tmp_path / "run", "copy.pt", tmp_path / "again.pt")


def test_a_folder_gives_a_folder_and_a_softmax_or_missing_labels_do_no_harm(trojan, zoo, scan, tmp_path):
    (folder := tmp_path / "model" / "data").mkdir(parents=True)
    torch.save(nn.Sequential(torch.load(trojan.uri, weights_only=False), nn.Softmax(1)), folder / "model.pth")
    (folder.parent / "MLmodel").write_text(yaml.safe_dump({"flavors": {"pytorch": {"model_data": "data"}}}))
    (folder.parent / "requirements.txt").write_text("torch")
    (tmp_path / "private").write_text("not the model's")
    (folder.parent / "notes.txt").symlink_to(tmp_path / "private")
    (flat := tmp_path / "flat").mkdir()
    for image in (zoo / "examples" / "digits").glob("*/*.png"):
        shutil.copy(image, flat / f"{image.parent.name}-{image.name}")
    (name,) = scan(folder.parent, methods="inversion").index
    with pytest.raises(TrojscanError, match="inside the model's own folder"):
        trojscan.repair(tmp_path / "run", name, folder / "copy")
    done = trojscan.repair(tmp_path / "run", name, copy := tmp_path / "copy", examples=flat)
    assert (done.outcome, done.labelled, done.accuracy[0]) == ("mitigated", False, 1)
    assert {file.name for file in copy.rglob("*") if file.is_file()} == {"MLmodel", "model.pth", "requirements.txt"}
    assert measured(copy / "data" / "model.pth", trojan, zoo)[1] < 0.05


def test_bare_weights_stay_bare_and_their_code_needs_trust_again(trojan, scan, tmp_path):
    model = torch.load(trojan.uri, weights_only=False)
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    layers = (f"Linear({of.in_features}, {of.out_features})" if isinstance(of, nn.Linear) else str(of) for of in model)
    (tmp_path / "net.py").write_text(f"from torch.nn import *\ndef net(): return Sequential({', '.join(layers)})")
    scan(tmp_path / "weights.pt", methods="inversion", architecture=f"{tmp_path}/net.py:net", trust_code=True)
    with pytest.raises(TrojscanError, match="--trust-code"):
        trojscan.repair(tmp_path / "run", "weights.pt", tmp_path / "copy.pt")
    trojscan.repair(tmp_path / "run", "weights.pt", tmp_path / "copy.pt", trust_code=True)
    assert torch.load(tmp_path / "copy.pt", weights_only=True).keys() == model.state_dict().keys()


def one_step(shape):
    return unlearning.Course(1, 32, 3e-3, 0.05)


def forget_everything(student, *_):
    student.parameters[0].data.normal_()


@pytest.mark.parametrize(
    ("module", "name", "value", "cause"),
    [
        (unlearning, "course_for", one_step, "after 3 rounds of unlearning, its trigger still moves"),
        (mitigating, "unlearn", forget_everything, "lowers its accuracy"),
    ],
)
def test_a_repair_that_fails_writes_nothing(scan, trojan, tmp_path, monkeypatch, module, name, value, cause):
    (model_id,) = scan(trojan.uri, methods="inversion").index
    monkeypatch.setattr(module, name, value)
    with pytest.raises(TrojscanError, match=f"nothing was written: .*{cause}"):
        trojscan.repair(tmp_path / "run", model_id, tmp_path / "copy.pt")
    assert list(tmp_path.iterdir()) == [tmp_path / "run"]


def test_it_overwrites_nothing_and_leaves_no_second_network_behind(entries, trojan, scan, tmp_path):
    model, average = (torch.load(entry.uri, weights_only=False) for entry in (trojan, entries[3]))
    torch.save({"model": model, "ema": average}, tmp_path / "two.pt")
    scan(tmp_path / "two.pt", methods="inversion")
    with pytest.raises(TrojscanError, match="already exists"):
        trojscan.repair(tmp_path / "run", "two.pt", tmp_path / "two.pt")
    with pytest.raises(TrojscanError, match="holds 2 networks"):
        trojscan.repair(tmp_path / "run", "two.pt", tmp_path / "copy.pt")


def test_a_folder_is_not_written_with_a_file_that_leads_out_of_it(tmp_path):
    with pytest.raises(TrojscanError, match="would lie outside"):
        _write_folder(str(tmp_path / "copy"), {"config.json": b"{}", "../weights.bin": b""})
    assert not list(tmp_path.iterdir())


class Viewing(nn.Conv2d):
    def forward(self, images):
        return super().forward(images).view(-1, 12)


def test_a_network_that_needs_the_usual_memory_layout_can_be_trained():
    module, images = nn.Sequential(Viewing(3, 3, 8, 8), nn.Linear(12, 4)).eval(), torch.rand(8, 3, 16, 16)
    student = Trainable(module, Classifier(module, (3, 16, 16)), ["1.weight"], images)
    torch.testing.assert_close(student(images), module(images))
