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
    assert read("\n".join(map(json.dumps, ROWS)), "zoo.json") == read(CLEAN)
    assert read(json.dumps(ROWS), "zoo.jsonl") == read(CLEAN)
    assert read(json.dumps(ROWS, indent=1), "zoo.json") == read(CLEAN)
    assert read(json.dumps({"defaults": {"label": 0}, "models": ROWS}), "zoo.json") == read(CLEAN)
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


@given(st.text('uri,;"\n\r 01.x:-[]{}<&*labe', max_size=60), st.sampled_from(["csv", "yaml", "json", "jsonl"]))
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


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("zoo.csv", 'uri,mean,std\nb.pt,"(0.1307,)","(0.3081,)"'),
        ("zoo.csv", "uri,image_mean,Image Std\nb.pt,0.1307,0.3081"),
        ("zoo.csv", "uri,preprocessing.mean,preprocessing.std\nb.pt,0.1307,0.3081"),
        ("zoo.json", '{"uri": "b.pt", "preprocessing": {"normalize": {"mean": [0.1307], "std": [0.3081]}}}'),
        ("zoo.yaml", "models:\n- uri: b.pt\n  examples: ~\n  preprocessing: {mean: 0.1307, std: 0.3081}"),
        ("zoo.yaml", "- &first {uri: a.pt, mean: 0.1307, std: 0.3081}\n- {uri: b.pt, <<: *first}"),
        ("zoo.yaml", "x-a: &a {mean: 0.1307}\nx-b: &b {mean: 9, std: 0.3081}\nmodels: [{<<: [*a, *b], uri: b.pt}]"),
    ],
)
def test_preprocessing_is_understood_however_it_is_written(read, name, text):
    entry = read(text, name)[-1]
    assert (entry.model_id, entry.examples, entry.columns) == ("b", None, {})
    assert entry.preprocessing == Preprocessing(mean=(0.1307,), std=(0.3081,))


def test_other_blocks_pass_through(read):
    (entry,) = read("- {uri: a.pt, arch: lenet, fitness: 1, source: {team: red, uri: x}}", "zoo.yaml")
    assert entry.columns == {"arch": "lenet", "fitness": "1", "source.team": "red", "source.uri": "x"}


LAUGHS = "x-0: &a0 {a: b}\n" + "".join(f"x-{n + 1}: &a{n + 1} {{a: *a{n}, b: *a{n}}}\n" for n in range(60))


@pytest.mark.parametrize(
    ("name", "text", "complaint"),
    [
        ("zoo.yaml", "models:\n  - uri: b.pt\n    uri: a.pt\n", "line 3: the key 'uri' appears twice"),
        ("zoo.yaml", "models: [b.pt]\nmodels: [a.pt]\n", "line 2: the key 'models' appears twice"),
        ("zoo.yaml", "models: [b.pt]\nModels: [a.pt]\n", "found models, models"),
        ("zoo.yaml", "uri: a.pt\nmodels: [b.pt]\n", "found uri, models"),
        ("zoo.yaml", "- {uri: a.pt, mean: 1, Mean: 2}", "row 1: the column 'mean' appears twice"),
        ("zoo.yaml", "- {uri: a.pt, preprocessing: {flip: yes}}", "'preprocessing.flip' is not a known step"),
        ("zoo.yaml", "- {uri: a.pt, transforms: [{Normalize: {mean: 1}}]}", "not a known step"),
        ("zoo.yaml", "- {uri: a.pt, mean: 0, input: {mean: 1}}", "'input.mean' looks like 'mean'"),
        ("zoo.yaml", "- {uri: a.pt, variants: [{uri: b.pt}]}", "looks like 'uri'"),
        ("zoo.yaml", "- {uri: a.pt, resize: {height: 8}}", "column resize: expected a plain value"),
        ("zoo.yaml", LAUGHS + "models: [{uri: a.pt, notes: *a60}]", "limit of 1,000 fields"),
        ("zoo.yaml", "[" * 500, "nested more than 20 deep"),
        ("zoo.json", '[{"uri": "a.pt", "uri": "b.pt"}]', "'uri' appears twice"),
        ("zoo.jsonl", '{"uri": "a.pt"}\n{"uri": "b.pt", "uri": "c.pt"}', "row 2: .* appears twice"),
        ("zoo.json", '[{"uri": "a.pt", "mean": [null]}]', "column mean"),
        ("zoo.csv", "uri,input_size\na.pt,28", "looks like 'input_shape'"),
        ("zoo.csv", "uri,example_dir\na.pt,images", "looks like 'examples'"),
        ("zoo.csv", "uri,pixel_mean\na.pt,124", "looks like 'mean'"),
        ("zoo.csv", "uri,arch\na.pt,timm:resnet18", "looks like 'architecture'"),
        ("zoo.csv", "uri\na.pt\na.pt", "row 3, column model_id"),
    ],
    ids=lambda value: value[:30],
)
def test_nothing_is_dropped_in_silence(read, name, text, complaint):
    with pytest.raises(TrojscanError, match=complaint):
        read(text, name)


def test_ids_and_notes_hold_no_secret(read, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2-hunter2")
    rows = [f"https://host/get?id={n}&sig=hunter2" for n in range(2)]
    text = f"uri,model_id,note,password\n{rows[0]},{rows[0]},is hunter2-hunter2,hunter2!\n{rows[1]},{rows[1]},,\n"
    first, second = read(text)
    assert (first.uri, first.model_id, second.model_id) == (rows[0], "https://host/get", "https://host/get (2)")
    assert first.columns == {"note": "is ***", "password": "***"}


@pytest.mark.parametrize(
    ("text", "size"),
    [("1,024", 1024), ("1 024", 1024), ("1.000", 1000), ("2.24E+02", 224), ("224,0", 224), ("224x160", (224, 160))],
)
def test_sizes_as_spreadsheets_write_them(read, text, size):
    assert read(f"uri;resize\na.pt;{text}")[0].preprocessing.resize == size
