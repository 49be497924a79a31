import json
import subprocess
import sys
from pathlib import Path

import pandas as pd


def test_a_cluster_that_loses_an_actor_a_node_and_its_driver_gives_the_same_verdicts(
    zoo, entries, scanned, tmp_path, isolated
):
    subprocess.run(
        [*isolated, sys.executable, Path(__file__).with_name("drill.py"), zoo, tmp_path], check=True, timeout=1200
    )
    logs = json.loads((tmp_path / "logs.json").read_text())
    assert "replacing a worker" in logs["killed"]
    assert 0 < logs["before_resuming"] < len(entries)
    assert f"{len(entries)} new or changed" not in logs["resumed"]
    undisturbed = pd.read_parquet(scanned / "verdicts.parquet")
    resumed = pd.read_parquet(tmp_path / "resumed.parquet")
    pd.testing.assert_frame_equal(
        resumed.drop(columns=["uri", "seconds"]), undisturbed.drop(columns=["uri", "seconds"])
    )
    assert pd.read_parquet(tmp_path / "features").model_id.tolist() == resumed.model_id.tolist()

    # The workers could not see the local zoo, so the driver sent it.
    assert pd.read_parquet(tmp_path / "local" / "verdicts.parquet").cause.isna().all()
    assert "neither has one nor can start one" in logs["no card"]
