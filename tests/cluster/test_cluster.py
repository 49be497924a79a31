import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pandas as pd
import pytest
import yaml

import trojscan

ROOT = Path(__file__).parents[2]


def test_a_cluster_that_loses_an_actor_a_node_and_its_driver_gives_the_same_verdicts(zoo, tmp_path, isolated):
    subprocess.run(
        [*isolated, sys.executable, Path(__file__).with_name("drill.py"), zoo, tmp_path], check=True, timeout=600
    )
    logs = json.loads((tmp_path / "logs.json").read_text())
    assert "replacing a worker" in logs["killed"]
    assert 0 < logs["before_resuming"] < 24
    assert "24 new or changed" not in logs["resumed"]
    undisturbed = trojscan.scan(zoo / "manifest.csv", tmp_path / "calm", workers=0, methods="inversion", seed=1)
    resumed = pd.read_parquet(tmp_path / "resumed.parquet")
    pd.testing.assert_frame_equal(
        resumed.drop(columns=["uri", "seconds"]), undisturbed.drop(columns=["uri", "seconds"])
    )
    assert pd.read_parquet(tmp_path / "features").model_id.tolist() == resumed.model_id.tolist()

    # The workers could not see the local zoo, so the driver sent it.
    assert pd.read_parquet(tmp_path / "local" / "verdicts.parquet").cause.isna().all()
    assert "up to 2 worker(s), each with 0.5 GPU" in logs["local"]
    assert "cross-entropy" in logs["round"]


def pinned_ray():
    return next(
        line for line in (ROOT / "constraints.txt").read_text().split() if line.startswith("ray==")
    ).removeprefix("ray==")


@pytest.mark.parametrize("name", ["cluster.yaml", "deploy/on-premises.yaml"])
def test_launcher_files_are_valid_and_inherit_nothing_unsafe(name):
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load((ROOT / name).read_text()))
    validate_config(config)
    text = json.dumps(config)
    assert not [word for word in ("0.0.0.0", "ray-wheels", "latest") if word in text]
    assert all(word in text for word in ("RAY_AUTH_MODE=token", "--dashboard-host=127.0.0.1", f"ray:{pinned_ray()}"))
    if config["provider"]["type"] == "aws":
        assert all("IamInstanceProfile" in node["node_config"] for node in config["available_node_types"].values())


def test_the_other_deployment_files():
    cluster = yaml.safe_load((ROOT / "deploy/rayjob.yaml").read_text())["spec"]["rayClusterSpec"]
    assert (cluster["rayVersion"], cluster["authOptions"], cluster["workerGroupSpecs"][0]["minReplicas"]) == (
        pinned_ray(),
        {"mode": "token"},
        0,
    )
    assert f"ray:{pinned_ray()}" in (ROOT / "deploy/Dockerfile").read_text()
    for policy in ROOT.glob("deploy/iam-*.json"):
        for statement in json.loads(policy.read_text())["Statement"]:
            if any(action.endswith("Object") for action in statement["Action"]):
                assert statement["Resource"].endswith(("BUCKET/zoo/*", "BUCKET/runs/*"))
    stated, schema = (
        json.loads((ROOT / "deploy/trojai" / name).read_text())
        for name in ("metaparameters.json", "metaparameters_schema.json")
    )
    jsonschema.validate(stated, schema)
