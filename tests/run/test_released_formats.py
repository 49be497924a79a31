"""Run folders and detectors that a released trojscan really wrote, with scripts/write_released_runs.sh."""

import json
import tarfile
from pathlib import Path

import pandas as pd
import pytest

import trojscan
from trojscan.jobs import stored_runs
from trojscan.run.status import read_status

RUNS = ("builtin", "fitted", "given")


@pytest.fixture
def released(tmp_path):
    with tarfile.open(Path(__file__).with_name("released") / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def assert_same_verdicts(found, written):
    same = ["model_id", "verdict", "cause", "acknowledged"]
    pd.testing.assert_frame_equal(found[same], written[same], check_dtype=False)
    assert found.probability.tolist() == pytest.approx(written.probability.tolist(), abs=2e-3, nan_ok=True)


@pytest.mark.parametrize("name", RUNS)
def test_status_and_report_show_the_same_verdicts(released, name):
    written = pd.read_parquet(released / name / "verdicts.parquet")
    assert read_status(str(released / name))["state"] == "finished"
    for _ in range(2):  # the first report rewrites run.json in today's format
        assert_same_verdicts(found := stored_runs.report(released / name), written)
    assert found.target_class.equals(written.target_class)
    assert name != "builtin" or "data:image/png" in (released / name / "report.html").read_text()


@pytest.mark.parametrize("name", RUNS[:2])
def test_evaluate_gives_the_same_figures(released, name):
    found, written = trojscan.evaluate(released / name), json.loads((released / f"{name}.json").read_text())
    assert found["methods"].keys() == written["methods"].keys()
    for ours, theirs in [
        (found["fused"], written["fused"]),
        *zip(found["methods"].values(), written["methods"].values(), strict=True),
    ]:
        for figure in ("auc", "caught", "false_alarms", "cross_entropy"):
            assert ours[figure] == pytest.approx(theirs[figure], abs=2e-3)


def test_an_old_detector_judges_old_features_and_names_its_upgrade_for_new_ones(released):
    detector, written = released / "fitted" / "detector.json", pd.read_parquet(released / "given" / "verdicts.parquet")
    assert_same_verdicts(stored_runs.report(released / "given", detector), written)
    with pytest.raises(trojscan.TrojscanError, match="scan its labelled models again, then run `trojscan fit`"):
        trojscan.scan(released / "zoo" / "few.csv", released / "new", workers=0, detector=detector)


def test_a_scan_measures_again_and_keeps_audits_and_acknowledgements(released):
    run = released / "builtin"
    (audit,) = (run / "audits").iterdir()
    verdicts = trojscan.scan(released / "zoo" / "few.csv", run, workers=0)
    assert verdicts.verdict.tolist() == ["clear", "flagged", "unscanned"]
    assert verdicts.acknowledged.tolist() == [False, True, False]
    assert (read_status(str(run))["progress"]["measured"], verdicts.attrs["summary"]["changes"]["since"]) == (
        2,
        audit.stem,
    )
    assert (audit.exists(), "inversion.texture.success" in pd.read_parquet(run / "features")) == (True, True)
