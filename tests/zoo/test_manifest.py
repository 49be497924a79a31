import contextlib
import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trojscan import TrojscanError
from trojscan.zoo.entry import Preprocessing
from trojscan.zoo.listing import list_zoo

CLEAN = "model_id,uri,label,mean,team\n007,m/a.pt,1,0.5 0.4 0.3,red\n8,m/b.pt,0,0.5,blue\n"
ROWS = [
    {"model_id": "007", "uri": "m/a.pt", "label": 1, "mean": [0.5, 0.4, 0.3], "team": "red"},
    {"model_id": "8", "uri": "m/b.pt", "label": 0, "mean": [0.5], "team": "blue"},
]


@pytest.fixture
def read(tmp_path):
    def run(text, name="zoo.csv", **defaults):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return list_zoo(str(tmp_path / name), defaults)

    return run


def test_a_clean_manifest(read, tmp_path):
    first, _ = read(CLEAN)
    assert (first.model_id, first.uri, first.label) == ("007", str(tmp_path / "m/a.pt"), 1)
    assert (first.preprocessing, first.columns) == (Preprocessing(mean=(0.5, 0.4, 0.3)), {"team": "red"})


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";").replace("0.", "0,"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("model_id,uri,label", "Model ID,URI,Label"),
        "Audit of March, second try\n\n" + CLEAN.replace("\n", "\n,,,,\n\n"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",1,", ",TRUE,").replace(",0,", ",False,"),
        CLEAN.replace(",1,", ",poisoned,").replace(",0,", ",Clean,"),
        CLEAN.replace("m/", "m\\").replace("\n", ",,\n"),
        CLEAN.replace("0.5 0.4 0.3", '"[0.5, 0.4, 0.3]"'),
    ],
)
def test_files_as_people_save_them(read, text):
    assert read(text) == read(CLEAN)


def test_the_other_formats(read):
    yaml = "defaults: {mean: 0.5, label: 0}\nmodels:\n"
    yaml += "- {model_id: 007, uri: m/a.pt, label: 1, mean: [0.5, 0.4, 0.3], team: red}\n"
    assert read(yaml + "- {model_id: 8, uri: m/b.pt, team: blue}", "zoo.yaml") == read(CLEAN)
    assert read("\n".join(map(json.dumps, ROWS)), "zoo.jsonl") == read(CLEAN)
    assert read(pd.DataFrame(ROWS).to_parquet(), "zoo.parquet") == read(CLEAN)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (CLEAN.replace("label", "lable"), "'lable' looks like 'label'"),
        (CLEAN.replace("mean", "means"), "'means' looks like 'mean'"),
        (CLEAN.replace("uri", "file"), "no column is named uri"),
        (CLEAN.replace("team", "Label"), "appears twice"),
        (CLEAN.replace(",0,", ",maybe,"), "row 3, column label"),
        (CLEAN.replace("8,", "007,"), "row 3, column model_id"),
        (CLEAN.replace("m/b.pt", ""), "row 3, column uri"),
        (CLEAN.replace("0.5 0.4 0.3", "0.5,0.4,0.3"), "row 2: 7 cells"),
        ("uri,std\na.pt,0", "row 2, column std"),
        ("uri,input_shape\na.pt,32x32x3", "row 2, column input_shape"),
        ("uri\n", "holds no models"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_manifest_names_the_cause(read, text, complaint):
    with pytest.raises(TrojscanError, match=complaint):
        read(text)


def test_options_fill_only_empty_cells_and_ids_stay_unique(read):
    found = read("uri,std\na.pt,2\na.onnx,\nb/model.pt,", std="4")
    assert [(entry.model_id, entry.preprocessing.std) for entry in found] == [
        ("a.pt", (2,)),
        ("a.onnx", (4,)),
        ("b", (4,)),
    ]


@given(st.text('uri,;"\n\r 01.x:-[]{}labe', max_size=60), st.sampled_from(["csv", "yaml", "jsonl"]))
def test_any_text_gives_entries_or_a_message(tmp_path_factory, text, suffix):
    path = tmp_path_factory.getbasetemp() / f"fuzz.{suffix}"
    path.write_text(("uri,label,mean\n" if suffix == "csv" else "") + text)
    with contextlib.suppress(TrojscanError):
        assert all(entry.uri for entry in list_zoo(str(path)))


def test_paths_in_cells_start_at_the_manifest_and_those_in_options_at_the_working_folder(read, tmp_path, monkeypatch):
    monkeypatch.chdir("/")
    text = (
        "uri,task,witness,architecture\na.pt,Multi-Label,w 1.pt; hf://o/n,\"code\\net.py:Net(2, name='a.py:b')\"\nb.pt"
    )
    own, plain = read(text, witness="x.pt\ny.pt", architecture="net.py:Net")
    assert (own.task, own.witnesses) == ("multi_label", (str(tmp_path / "w 1.pt"), "hf://o/n"))
    assert own.architecture == f"{tmp_path}/code/net.py:Net(2, name='a.py:b')"
    assert (plain.task, plain.witnesses, plain.architecture) == ("multi_class", ("/x.pt", "/y.pt"), "/net.py:Net")
    assert read("- {uri: a.pt, witness: [w 1.pt, 'hf://o/n']}", "zoo.yaml")[0].witnesses == own.witnesses
