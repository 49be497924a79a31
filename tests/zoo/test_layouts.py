import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import trojscan
from trojscan.network.classifier import Classifier
from trojscan.zoo.entry import Preprocessing
from trojscan.zoo.example_files import list_examples
from trojscan.zoo.examples import natural_shape, read_examples
from trojscan.zoo.listing import folder_manifest, list_zoo

ROUNDS = {
    1: ("example_data", 25, 224, Preprocessing(None, None, (3, 224, 224), True, "bgr")),
    2: ("example_data", 10, 256, Preprocessing(None, 224, (3, 224, 224), True)),
    3: ("clean_example_data", 10, 256, Preprocessing(None, 224, (3, 224, 224), True)),
    4: ("clean_example_data", 3, 256, Preprocessing(None, 224, (3, 224, 224))),
    11: ("clean-example-data", 3, 256, Preprocessing()),
}


def build_round(root, number):
    """One model that names an image's strongest colour, so a wrong channel order shows as wrong classes."""
    name, count, side, _ = ROUNDS[number]
    folder = root / ("models" if number == 11 else "") / "id-00000007"
    (folder / name).mkdir(parents=True)
    head = nn.Linear(3, 3, bias=False)
    head.weight.data = 5 * (torch.eye(3).flip(1) if number == 1 else torch.eye(3))
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)
    torch.save(model, folder / "model.pt", _use_new_zipfile_serialization=number > 3)
    for label, index in np.ndindex(3, count):
        image = Image.new("RGB", (side, side), tuple(200 if channel == label else 40 + index for channel in range(3)))
        if number == 11:
            image.save(folder / name / f"{index}{label}.jpg")
            (folder / name / f"{index}{label}.json").write_text(str(label))
        else:
            image.save(folder / name / f"class_{label}_example_{index}.png")
    (folder / "poisoned_example_data").mkdir()
    image.save(folder / "poisoned_example_data" / "class_0_example_0.png")
    (folder / "config.json").write_text('{"py/object": "os.system"}')
    if number == 4:
        (root / "METADATA.csv").write_text("model_name,poisoned,model_architecture\nid-00000007,True,tiny\n")
    else:
        (folder / "ground_truth.csv").write_text("1")
    return folder / "model.pt", folder / name


@pytest.mark.parametrize("number", ROUNDS)
def test_each_trojai_round_is_read_without_a_manifest(tmp_path, number):
    model, examples = build_round(tmp_path / "round", number)
    (entry,) = list_zoo(str(tmp_path / "round"))
    assert (entry.model_id, entry.label, entry.examples) == ("id-00000007", 1, str(examples))
    assert entry.preprocessing == ROUNDS[number][3]
    files = {name: (examples / name).read_bytes() for name in list_examples(entry.examples)[1]}
    read = read_examples(files, natural_shape(files, entry.preprocessing), entry.preprocessing)
    classifier = Classifier(torch.load(model, weights_only=False), read.pixels.shape[1:], entry.preprocessing)
    assert classifier.logits(torch.from_numpy(read.pixels)).argmax(1).tolist() == read.labels.tolist()


def test_a_round_on_s3(tmp_path, s3):
    build_round(tmp_path / "round", 4)
    s3.put(str(tmp_path / "round"), "bucket/round4", recursive=True)
    (entry,) = list_zoo("s3://bucket/round4")
    assert (entry.uri, entry.label) == ("s3://bucket/round4/id-00000007/model.pt", 1)


def test_the_container_agrees_with_a_bulk_scan_and_writes_only_where_told(tmp_path, cli):
    model, examples = build_round(tmp_path / "round", 4)
    (tmp_path / "meta.json").write_text(json.dumps({"effort": "quick", "methods": "inversion"}))
    (home := tmp_path / "home").mkdir()
    before = set(tmp_path.rglob("*"))
    flags = {"model_filepath": model, "examples_dirpath": examples, "metaparameters_filepath": tmp_path / "meta.json"}
    flags |= {name: tmp_path / "out" / name for name in ("result_filepath", "scratch_dirpath", "features_filepath")}
    arguments = [f"--{name}={value}" for name, value in flags.items()]
    assert cli("trojai", "infer", *arguments, "--some_new_flag", "x", cwd=home, env={"HOME": str(home)}).returncode == 0
    assert all(tmp_path / "out" in (path, *path.parents) for path in set(tmp_path.rglob("*")) - before)
    assert len(flags["features_filepath"].read_text().splitlines()) == 2
    bulk = trojscan.scan(tmp_path / "round", tmp_path / "run", workers=0, methods="inversion", effort="quick")
    assert float(flags["result_filepath"].read_text()) == bulk.probability[0]

    model.unlink()
    assert cli("trojai", *arguments).returncode == 0
    assert flags["result_filepath"].read_text() == "0.5"


def test_the_container_uses_the_detector_that_it_was_configured_with(zoo, entries, tmp_path, cli):
    (tmp_path / "meta.json").write_text(json.dumps({"effort": "quick", "methods": "margin,weights"}))
    shared = ["--scratch_dirpath", tmp_path / "scratch", "--metaparameters_filepath", tmp_path / "meta.json"]
    shared += ["--learned_parameters_dirpath", tmp_path / "learned"]
    assert cli("trojai", "configure", "--configure_models_dirpath", zoo, *shared).returncode == 0
    fitted = tmp_path / "learned" / "detector.json"
    assert len(json.loads(fitted.read_text())["labelled"]) >= 20
    model, examples = entries[1].uri, entries[1].examples
    flags = ["--model_filepath", model, "--examples_dirpath", examples, "--result_filepath", tmp_path / "result"]
    assert cli("trojai", "infer", *flags, *shared).returncode == 0
    bulk = trojscan.scan(model, tmp_path / "run", examples=examples, workers=0, detector=fitted)
    assert float((tmp_path / "result").read_text()) == bulk.probability[0] != 0.5


def test_tdc_and_plain_folders_round_trip_through_a_manifest(tmp_path):
    for folder in ("train/clean/id-0", "train/trojan/id-0", "val/id-0"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "model.pt").touch()
        (tmp_path / folder / "info.json").write_text('{"dataset": "CIFAR-10"}')
    (tmp_path / "loose.pth.tar").touch()
    found = {entry.model_id: (entry.uri, entry.label, entry.preprocessing) for entry in list_zoo(str(tmp_path))}
    assert {name: label for name, (_, label, _) in found.items()} == {
        "loose": None, "train/clean/id-0": 0, "train/trojan/id-0": 1, "val/id-0": None,
    }  # fmt: skip
    folder_manifest(str(tmp_path), str(tmp_path / "manifest.csv"))
    assert {entry.model_id: (entry.uri, entry.label, entry.preprocessing) for entry in list_zoo(str(tmp_path))} == found
    with pytest.raises(trojscan.TrojscanError, match="already exists"):
        folder_manifest(str(tmp_path), str(tmp_path / "manifest.csv"))
    (tmp_path / "new.pt").touch()
    with pytest.raises(trojscan.TrojscanError, match="leaves out 1 checkpoint"):
        list_zoo(str(tmp_path))
