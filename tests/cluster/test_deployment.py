import json
import shutil
import subprocess
import sys
import tomllib
import zipfile
from argparse import Namespace
from fnmatch import fnmatch
from itertools import chain, product
from pathlib import Path

import jsonschema
import pytest
import yaml
from packaging.requirements import Requirement

import trojscan
from trojscan.jobs.options import make_request
from trojscan.jobs.trojai import _metaparameters

ROOT = Path(__file__).parents[2]
SOURCES = ["trojscan", "pyproject.toml", "constraints.txt", "README.md", "LICENSE"]
PINNED = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines() if "==" in line)


@pytest.mark.parametrize("name", ["cluster.yaml", "deploy/on-premises.yaml"])
def test_launcher_files_are_valid_and_inherit_nothing_unsafe(name):
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load((ROOT / name).read_text()))
    validate_config(config)
    text = json.dumps(config)
    assert not [word for word in ("0.0.0.0", "ray-wheels", ":latest") if word in text]
    assert all(word in text for word in ("RAY_AUTH_MODE=token", "--dashboard-host=127.0.0.1", f"ray:{PINNED['ray']}"))
    assert config["auth_mode"] == "token"
    # All that lies under a mount is hashed, so a mount of the root would read .venv.
    assert set(config["file_mounts"].values()) == set(SOURCES)


def test_aws_nodes_name_their_role_and_an_image_that_the_head_may_look_up():
    nodes = yaml.safe_load((ROOT / "cluster.yaml").read_text())["available_node_types"].values()
    statements = json.loads((ROOT / "deploy/iam-head.json").read_text())["Statement"]
    (readable,) = (statement["Resource"] for statement in statements if "ssm:GetParameters" in statement["Action"])
    for node in nodes:
        assert "IamInstanceProfile" in node["node_config"]
        parameter = node["node_config"]["ImageId"].removeprefix("resolve:ssm:")
        assert fnmatch(f"arn:aws:ssm:us-west-2::parameter{parameter}", readable)


def test_the_files_that_nodes_get_build_a_wheel_with_all_of_the_package(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "trojscan", source / "trojscan", ignore=shutil.ignore_patterns("__pycache__"))
    package = {path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()}
    for name in SOURCES[1:]:
        shutil.copy(ROOT / name, source)
    build = "import sys, setuptools.build_meta as backend; backend.build_wheel(sys.argv[1])"
    subprocess.run([sys.executable, "-c", build, tmp_path], cwd=source, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == package


def test_every_dependency_has_a_tested_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = chain(project["dependencies"], *project["optional-dependencies"].values())
    assert {Requirement(line).name for line in wanted} - set(PINNED) == {"trojscan"}


def test_the_other_deployment_files():
    cluster = yaml.safe_load((ROOT / "deploy/rayjob.yaml").read_text())["spec"]["rayClusterSpec"]
    assert (cluster["rayVersion"], cluster["authOptions"], cluster["workerGroupSpecs"][0]["minReplicas"]) == (
        PINNED["ray"],
        {"mode": "token"},
        0,
    )
    assert f"ray:{PINNED['ray']}" in (ROOT / "deploy/Dockerfile").read_text()
    for policy in ROOT.glob("deploy/iam-*.json"):
        for statement in json.loads(policy.read_text())["Statement"]:
            if any(action.endswith("Object") for action in statement["Action"]):
                assert statement["Resource"].endswith(("BUCKET/zoo/*", "BUCKET/runs/*"))


def test_the_metaparameters_pass_the_checks_of_nists_harness():
    stated, schema = (
        json.loads((ROOT / "deploy/trojai" / name).read_text())
        for name in ("metaparameters.json", "metaparameters_schema.json")
    )
    jsonschema.validate(stated, schema)
    header = "$schema title technique technique_description technique_changes technique_type commit_id repo_name"
    assert all(schema[key] for key in header.split())
    assert schema["commit_id"] == trojscan.__version__
    assert set(stated) == set(schema["properties"])
    for rule in schema["properties"].values():  # the harness draws values of its own
        assert "enum" in rule or {"suggested_minimum", "suggested_maximum"} <= set(rule)


def test_every_metaparameter_that_the_harness_can_draw_is_accepted(tmp_path):
    rules = json.loads((ROOT / "deploy/trojai/metaparameters_schema.json").read_text())["properties"]
    flags = Namespace(metaparameters_filepath=tmp_path / "drawn.json")
    for effort, methods in product(rules["effort"]["enum"], rules["methods"]["enum"]):
        flags.metaparameters_filepath.write_text(json.dumps({"effort": effort, "methods": methods, "seed": 0}))
        settings = make_request(**_metaparameters(flags)).settings
        assert settings.effort == effort
        assert set(settings.methods) == (set(make_request().settings.methods) if methods == "default" else {methods})
