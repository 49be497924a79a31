import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest


def drill(isolated, version, manifest, scratch):
    script = Path(__file__).with_name("scaling.py")
    # The drill's GPUs are Ray's alone, also on a machine that has real ones.
    command = [*isolated, "env", "CUDA_VISIBLE_DEVICES=99", sys.executable, script, version, manifest, scratch]
    subprocess.run(command, check=True, timeout=1200)
    return json.loads((scratch / "seen.json").read_text())


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("scaling")


@pytest.fixture(scope="module")
def seen(first_models, isolated, scratch):
    return drill(isolated, "2", first_models(2), scratch)


def test_a_cluster_grows_from_zero_to_gpu_workers_and_back(seen):
    assert seen["nodes at first"] == seen["nodes afterwards"] == 0
    assert seen["from zero"] == {"tasks": 9, "devices": ["cuda"], "nodes": 3}


def test_so_it_does_under_the_first_version_of_the_autoscaler(isolated, tmp_path):
    assert drill(isolated, "1", "", tmp_path) == {
        "nodes at first": 0,
        "from zero": {"tasks": 6, "devices": ["cuda"], "nodes": 2},
        "nodes afterwards": 0,
    }


def test_a_cluster_without_gpus_grows_past_the_workers_that_are_up(seen):
    assert seen["from one"] == {"tasks": 6, "devices": ["cpu"], "nodes": 2}


def test_workers_can_share_a_card(seen):
    assert seen["shared card"] == {"tasks": 6, "devices": ["cuda"], "nodes": 1}


def test_a_request_that_no_node_type_meets_is_refused(seen):
    assert "needs 1 GPU, and this cluster neither has one nor can start one" in seen["no such node"]


def test_a_card_that_torch_cannot_use_fails_the_scan_with_the_reason(seen, scratch):
    job = seen["unusable card"]
    assert (job["submit"], job["status"]) == (1, 2)
    assert "failed with exit code 2" in job["log"]
    assert any("trojscan: " in line and "GPU" in line for line in job["log"].splitlines())
    assert not (scratch / "refused" / "verdicts.parquet").exists()


def test_the_three_scripts_run_as_jobs(seen, scratch):
    verdicts = pd.read_parquet(scratch / "run" / "verdicts.parquet")
    assert len(verdicts) == 2
    assert verdicts.cause.isna().all()
    assert "each with a CPU" in seen["scan"]["log"]
    assert seen["scan"]["status"] == seen["nightly"]["status"] == (verdicts.verdict == "flagged").any()
    assert "0 new or changed" in seen["nightly"]["log"]
    assert (seen["round"]["submit"], seen["round"]["status"]) == (0, 0)
    assert "cross-entropy" in seen["round"]["log"]
