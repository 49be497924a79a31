import json
import os
import shutil
import sys

import pytest
import yaml

from trojscan import TrojscanError
from trojscan.zoo.listing import list_zoo

mlflow = pytest.importorskip("mlflow")


@pytest.fixture(scope="module")
def client(serving, entries, tmp_path_factory):
    """A real server. `digits` has a clean version and a trojaned one, and `team's notes` hides a hostile pickle."""
    home = tmp_path_factory.mktemp("mlflow")
    # `mlflow server` sets these, and then starts several more processes.
    settings = {
        "_MLFLOW_SERVER_FILE_STORE": f"sqlite:///{home}/mlflow.db",
        "_MLFLOW_SERVER_ARTIFACT_ROOT": "mlflow-artifacts:/",
        "_MLFLOW_SERVER_ARTIFACT_DESTINATION": str(home / "artifacts"),
        "_MLFLOW_SERVER_SERVE_ARTIFACTS": "true",
    }
    flask = ("flask", "--app", "mlflow.server:app", "run", "--host", "127.0.0.1", "--port")
    with serving(*flask, env=os.environ | settings, cwd=home) as address, pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", address)
        client = mlflow.MlflowClient()
        for name in ("digits", "team's notes"):
            client.create_registered_model(name)
        for number, name in enumerate(("digits", "digits", "team's notes")):
            (folder := home / str(number) / "data").mkdir(parents=True)
            shutil.copy(entries[number].uri, folder / "model.pth")
            (folder.parent / "MLmodel").write_text(yaml.safe_dump({"flavors": {"pytorch": {"model_data": "data"}}}))
            if name != "digits":
                (folder / "extra.pkl").write_bytes(b"cos\nsystem\n)R.")
            logged = client.create_logged_model("0")
            client.log_model_artifacts(logged.model_id, str(folder.parent))
            client.create_model_version(name, logged.model_uri, model_id=logged.model_id)
        client.set_registered_model_alias("digits", "champion", "2")
        yield client


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("models:/digits/1", {"digits/1": "models:/digits/1"}),
        ("models:/digits@champion", {"digits@champion": "models:/digits/2"}),
        ("models:/digits/latest", {"digits/latest": "models:/digits/2"}),
        ("models:/digits", {"digits/1": "models:/digits/1", "digits/2": "models:/digits/2"}),
    ],
)
def test_a_name_stands_for_numbered_versions(client, uri, expected):
    assert {entry.model_id: entry.uri for entry in list_zoo(uri)} == expected


def test_a_whole_registry_is_scanned_and_tagged_only_on_request(client, scan, command, tmp_path):
    verdicts = scan("models:/", methods="inversion")
    assert verdicts.verdict.to_dict() == {
        "digits/1": "clear",
        "digits/2": "flagged",
        "team's notes/1": "clear",
        "team's notes/1/data/extra.pkl": "unscanned",
    }
    (sarif,) = json.loads((tmp_path / "run" / "verdicts.sarif").read_text())["runs"]
    assert sarif["results"][0]["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] == "digits/2"
    assert not client.get_model_version("digits", "2").tags

    assert command("acknowledge", tmp_path / "run", "digits/2", "--by", "me")[0] == 0
    assert command("report", tmp_path / "run", "--tag-versions")[0] == 0
    tags = [client.get_model_version(*version).tags for version in [("digits", 1), ("digits", 2), ("team's notes", 1)]]
    assert [(found["trojscan.verdict"], found["trojscan.gate"]) for found in tags] == [
        ("clear", "passes"),
        ("flagged", "passes"),
        ("unscanned", "fails"),
    ]
    assert tags[1]["trojscan.sha256"] == verdicts.sha256["digits/2"]
    assert len(list_zoo("models:/", exclude=["team*"])) == 2


def test_a_manifest_may_name_versions_and_one_that_is_absent_costs_only_its_row(client, scan, tmp_path):
    (manifest := tmp_path / "zoo.csv").write_text("uri\nmodels:/digits@champion\nmodels:/digits/9\nmodels:/digits@no\n")
    verdicts = scan(manifest, tag_versions=True)
    assert verdicts.cause.fillna("").to_dict() == {"digits@champion": "", "digits/9": "missing", "digits@no": "missing"}
    assert client.get_model_version("digits", "2").tags["trojscan.audit"] == verdicts.attrs["summary"]["audit"]


def test_what_is_wrong_is_named(client, entries, scan, monkeypatch):
    with pytest.raises(TrojscanError, match="registry has no models:/digits@nobody"):
        list_zoo("models:/digits@nobody")
    with pytest.raises(TrojscanError, match="holds no models"):
        list_zoo("models:/letters")
    with pytest.raises(TrojscanError, match="no model here is a models:/"):
        scan(entries[0].uri, tag_versions=True)
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    with pytest.raises(TrojscanError, match="set MLFLOW_TRACKING_URI"):
        list_zoo("models:/")
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(TrojscanError, match=r"trojscan\[mlflow\]"):
        list_zoo("models:/")
