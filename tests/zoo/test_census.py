import gzip
import io
import json
import os
import pickle
import tarfile
import zipfile
import zlib

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from trojscan import TrojscanError
from trojscan.zoo.listing import folder_manifest, list_zoo, survey_zoo
from trojscan.zoo.signatures import starts_like_model

WEIGHTS = {"weight": torch.zeros(2)}


def written(write):
    write(sink := io.BytesIO())
    return sink.getvalue()


def zipped(files):
    with zipfile.ZipFile(sink := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return sink.getvalue()


def graph(external=None):
    onnx = pytest.importorskip("onnx")
    weight = onnx.numpy_helper.from_array(np.zeros(2, np.float32), "weight")
    if external:
        onnx.external_data_helper.set_external_data(weight, external)
    return onnx.helper.make_model(onnx.helper.make_graph([], "net", [], [], [weight])).SerializeToString()


def build(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)


def paths(entries, root):
    return [os.path.relpath(entry.uri, root) for entry in entries]


TORCH = written(lambda sink: torch.save(WEIGHTS, sink))
PNG = written(lambda sink: Image.new("L", (4, 4)).save(sink, "PNG"))
MODELS = {
    "best_model": TORCH,
    "checkpoint.pth.10": written(lambda sink: torch.save(WEIGHTS, sink, _use_new_zipfile_serialization=False)),
    ".hidden/cat.png": TORCH,
    "net.dat": safetensors.torch.save(WEIGHTS),
    "oldest": pickle.dumps(WEIGHTS, 0),
    "old": pickle.dumps(WEIGHTS, 1),
    "net.joblib": zlib.compress(pickle.dumps(WEIGHTS)),
    "model.tgz": gzip.compress(tarfile.TarInfo("model.pth").tobuf() + TORCH),
    "bundle.zip": zipped({"notes.txt": "hello", "inner/net": TORCH}),
    "cut.zip": zipped({"notes.txt": "hello"})[:40],
    "vit.npz": written(lambda sink: np.savez(sink, **{"head/kernel": np.zeros(2)})),
    "objects.npy": written(lambda sink: np.save(sink, np.array([{}]))),
    "net.hdf": b"\x89HDF\r\n\x1a\n" + bytes(64),
    "lite": b"\x1c\0\0\0TFL3" + bytes(64),
    "unfetched": b"version https://git-lfs.github.com/spec/v1\n",
    "empty.pt": b"",
    "~/back\\slash": TORCH,
}
OTHERS = {
    "labels.txt": b"cat\ndog\ntoad\nRabbit\n",
    "page.ts": b"const a = (1);\n",
    "images/a.png": PNG,
    "images.zip": zipped({"0/a.png": PNG}),
    "log.csv.gz": gzip.compress(b"epoch,loss\n"),
    "digits.npz": written(lambda sink: np.savez(sink, x=np.zeros(2))),
    "._empty.pt": b"\0\5\x16\7" + bytes(60),
    "empty": b"",
}


def test_models_are_told_by_content_and_all_else_is_counted(tmp_path):
    build(tmp_path, MODELS | OTHERS | {"graph": graph(), ".git/objects/a": TORCH})
    (tmp_path / "latest").symlink_to("gone")
    os.mkfifo(tmp_path / "pipe")
    survey = survey_zoo(str(tmp_path))
    assert paths(survey.entries, tmp_path) == sorted([*MODELS, "graph", "latest"])
    assert (survey.others, survey.excluded) == (len(OTHERS) + 1, [])
    folder_manifest(str(tmp_path), str(tmp_path / "manifest.csv"))
    assert list_zoo(str(tmp_path)) == survey.entries


@given(st.binary(max_size=300), st.lists(st.text("cdiotRab_", min_size=2, max_size=6)))
def test_any_head_gets_an_answer_and_a_list_of_words_is_no_pickle(head, words):
    assert starts_like_model(head) in (True, False)
    assert not starts_like_model("\n".join(words).encode())


@pytest.mark.parametrize(
    ("pattern", "excluded"),
    [
        ("old", ["old/a.pt", "old/notes", "team/old/b.pt"]),
        ("./old/", ["old/a.pt", "old/notes"]),
        ("team/*/b.pt", ["team/old/b.pt"]),
        ("**/a.pt", ["a.pt", "old/a.pt"]),
        ("zoo/team", ["team/old/b.pt"]),
        ("c[1].pt", ["c[1].pt"]),
        ("*.onnx", []),
    ],
)
def test_excluded_paths_are_counted(tmp_path, monkeypatch, caplog, pattern, excluded):
    files = ["a.pt", "c[1].pt", "old/a.pt", "old/notes", "team/old/b.pt"]
    build(tmp_path / "zoo", dict.fromkeys(files, TORCH))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "zoo/list.csv").write_text("\n".join(["uri", *files]))
    for zoo in ("zoo", "zoo/list.csv"):
        survey = survey_zoo(zoo, exclude=[pattern])
        assert survey.excluded == excluded
        assert paths(survey.entries, tmp_path / "zoo") == [file for file in files if file not in excluded]
    assert ("matches nothing" in caplog.text) == (not excluded)


def test_an_unreadable_folder_is_an_error_until_it_is_excluded(tmp_path, monkeypatch):
    build(tmp_path, {"a.pt": TORCH, "locked/b.pt": TORCH})
    scandir = os.scandir

    def refusing(path):  # permissions do not bind root
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    with pytest.raises(TrojscanError, match=r"locked cannot be read .* --exclude"):
        survey_zoo(str(tmp_path))
    assert survey_zoo(str(tmp_path), exclude=["locked"]).excluded == ["locked"]


HUB = {"config.json": json.dumps({"model_type": "resnet"}).encode(), "model.safetensors": MODELS["net.dat"]}


def test_what_a_model_folder_does_not_read_gets_its_own_row(tmp_path):
    inside = HUB | {"README.md": b"# A model", "extra.p": pickle.dumps({}), "old/best": TORCH}
    build(tmp_path / "zoo/net", inside | {f"checkpoint-5/{name}": content for name, content in HUB.items()})
    (tmp_path / "list.csv").write_text("uri,label,mean\nzoo/net,0,0.5\nzoo/net/extra.p,,\n")
    expected = ["net", "net/checkpoint-5", "net/extra.p", "net/old/best"]
    for zoo in ("zoo", "zoo/net", "list.csv"):
        survey = survey_zoo(str(tmp_path / zoo))
        assert (sorted(paths(survey.entries, tmp_path / "zoo")), survey.others) == (expected, 1)
    assert [(entry.label, entry.preprocessing.mean) for entry in survey.entries[:2]] == [(0, (0.5,)), (None, (0.5,))]
    survey = survey_zoo(str(tmp_path / "zoo"), exclude=["checkpoint-*"])
    assert survey.excluded == ["net/checkpoint-5/config.json", "net/checkpoint-5/model.safetensors"]


def test_the_blobs_of_a_model_cache_are_not_scanned_twice(tmp_path):
    (tmp_path / "snapshots/main").mkdir(parents=True)
    for number, (name, content) in enumerate(HUB.items()):
        build(tmp_path, {f"blobs/{number}": content})
        (tmp_path / "snapshots/main" / name).symlink_to(f"../../blobs/{number}")
    assert paths(list_zoo(str(tmp_path)), tmp_path) == ["snapshots/main"]


@pytest.mark.parametrize(
    ("content", "rows"), [(bytes(64), ["net.onnx"]), (TORCH, ["net.onnx", "w.bin"])], ids=["raw", "torch"]
)
def test_raw_weights_belong_to_the_graph_that_names_them(tmp_path, content, rows):
    build(tmp_path, {"net.onnx": graph("w.bin"), "w.bin": content})
    assert paths(list_zoo(str(tmp_path)), tmp_path) == rows


def test_trojai_models_may_link_to_one_folder_of_examples(tmp_path):
    build(tmp_path, {"id-1/model.pt": TORCH, "id-2/model.pt": TORCH, "id-1/example_data/0.png": PNG})
    (tmp_path / "id-2/example_data").symlink_to("../id-1/example_data")
    assert [entry.examples for entry in list_zoo(str(tmp_path))] == [f"{tmp_path}/id-{n}/example_data" for n in (1, 2)]
