import json
import os
import shutil

import pandas as pd
import pytest
import torch

import trojscan
from trojscan.report.verdicts import VERDICT_COLUMNS
from trojscan.zoo.manifest import format_manifest


def test_a_run_holds_every_file_of_the_contract(scanned, entries):
    verdicts, summary = (
        pd.read_parquet(scanned / "verdicts.parquet"),
        json.loads((scanned / "summary.json").read_text()),
    )
    assert tuple(verdicts)[:8] == VERDICT_COLUMNS
    assert (
        verdicts.model_id.tolist()
        == pd.read_parquet(scanned / "features").model_id.tolist()
        == [e.model_id for e in entries]
    )
    assert pd.read_csv(scanned / "verdicts.csv").verdict.tolist() == verdicts.verdict.tolist()
    assert {"evidence", "audits", "report.html", "detector.json", "summary.md"} <= {
        path.name for path in scanned.iterdir()
    }
    assert (summary["detector"]["origin"], summary["exit_status"]) == ("fitted", 1)
    assert summary["evaluation"]["fused"]["auc"] > 0.9
    caught = verdicts[(verdicts.verdict == "flagged") & (verdicts.label == 1)]
    assert (caught.target_class == caught.true_target.astype(int)).mean() > 0.8


def test_order_workers_saving_again_and_labels_change_no_feature(first_models, entries, tmp_path):
    trojscan.scan(first_models(2), scanned := tmp_path / "first", workers=0, effort="thorough")
    rows = []
    for entry in entries[1::-1]:
        model = torch.load(entry.uri, weights_only=False)
        torch.save(model, path := tmp_path / f"renamed-{len(rows)}.pt", _use_new_zipfile_serialization=False)
        steps = entry.preprocessing
        rows.append(
            {
                "model_id": entry.model_id,
                "uri": path,
                "examples": entry.examples,
                "mean": steps.mean[0],
                "std": steps.std[0],
            }
        )
    (tmp_path / "zoo.csv").write_text(format_manifest(rows))
    home = os.environ["HOME"]
    trojscan.scan(tmp_path / "zoo.csv", tmp_path / "run", workers=2, effort="thorough")
    again, first = (
        pd.read_parquet(run / "features").set_index("model_id").filter(like=".") for run in (tmp_path / "run", scanned)
    )
    pd.testing.assert_frame_equal(again, first.loc[again.index], check_exact=True)
    assert "inversion.pair_wide.lead" in again
    pd.testing.assert_series_equal(
        *(
            pd.read_parquet(run / "verdicts.parquet").set_index("model_id").probability.sort_index()
            for run in (tmp_path / "run", scanned)
        )
    )
    assert os.environ["HOME"] == home


class Hostile:
    def __reduce__(self):
        return os.system, ("true",)


def test_each_bad_model_gets_its_row_and_the_rest_are_scanned(entries, tmp_path, scan):
    shutil.copy(entries[0].uri, tmp_path / "good.pt")
    (tmp_path / "corrupt.pt").write_bytes((tmp_path / "good.pt").read_bytes()[:5000])
    torch.save(Hostile(), tmp_path / "unsafe.pt")
    model = torch.load(entries[0].uri, weights_only=False)
    torch.save(model.state_dict(), tmp_path / "architecture.pt")
    model[1].weight.data[0, 0] = torch.nan
    torch.save(model, tmp_path / "numeric.pt")
    causes = ["missing", "corrupt", "unsafe", "architecture", "numeric"]
    (tmp_path / "zoo.csv").write_text("uri\ngood.pt\n" + "".join(f"{cause}.pt\n" for cause in causes))
    verdicts = scan(tmp_path / "zoo.csv")
    assert verdicts.cause[causes].tolist() == causes
    assert set(verdicts.verdict[causes]) == {"unscanned"}
    assert verdicts.probability.isna().tolist() == [False] + [True] * 5
    assert "os.system" in verdicts.reason["unsafe"]


def test_text_that_is_not_unicode_cannot_end_a_scan(tmp_path, scan):
    (folder := tmp_path / "zoo").mkdir()
    (folder / os.fsdecode(b"\xff.pt")).write_bytes(b"\x80\x04\x8c\x03\xed\xa0\x80\x8c\x01x\x93)R.")
    assert scan(folder).cause.to_dict() == {"\\udcff": "unsafe"}


def test_exit_statuses(cli, command, entries, scanned, tmp_path):
    verdicts = pd.read_parquet(scanned / "verdicts.parquet").sort_values("probability")
    steps = entries[0].preprocessing
    options = ["--out", tmp_path / "run", "--workers", 0, "--effort", "quick", "--examples", entries[0].examples]
    options += ["--mean", steps.mean[0], "--std", steps.std[0]]
    assert command("scan", verdicts.uri.iloc[0], *options)[0] == 0
    flagged = cli("scan", verdicts.uri.iloc[-1], *options)
    assert (flagged.returncode, str(tmp_path / "run" / "report.html") in flagged.stdout) == (1, True)
    assert cli("acknowledge", tmp_path / "run", os.path.basename(verdicts.uri.iloc[-1])).returncode == 0
    assert command("scan", verdicts.uri.iloc[-1], *options)[0] == 0
    (tmp_path / "missing.csv").write_text("uri\nnothing.pt\n")
    assert cli("scan", tmp_path / "missing.csv", *options).returncode == 3
    assert cli("status", tmp_path / "run").stdout.startswith("finished: 1/1")
    (tmp_path / "empty").mkdir()
    assert cli("--version").stdout == f"trojscan {trojscan.__version__}\n"
    for arguments in (["scan", tmp_path / "empty", *options], ["scan", "--nonsense"], ["report", tmp_path / "empty"]):
        failed = cli(*arguments)
        assert (failed.returncode, "Traceback" in failed.stderr) == (2, False)


@pytest.mark.parametrize(
    "options",
    [{"methods": "magic"}, {"effort": "huge"}, {"false_alarm_rate": 5}, {"std": "0"}, {"detector": "nothing.json"},
     {"examples": "nowhere"}, {"workers": -1}, {"method_options": {"head.x": 1}}, {"colour": "red"}],
)  # fmt: skip
def test_bad_options_are_refused_before_any_work(entries, tmp_path, scan, options):
    with pytest.raises(trojscan.TrojscanError):
        scan(entries[0].uri, **options)
    assert not (tmp_path / "run").exists()


def test_fit_evaluate_and_report_work_from_stored_features(scanned, tmp_path, cli, command):
    shutil.copytree(scanned, run := tmp_path / "run")
    assert command("fit", run, "--out", tmp_path / "detector.json")[0] == 0
    assert (tmp_path / "detector.json").read_text() == (run / "detector.json").read_text()
    found = json.loads(cli("evaluate", run, "--by", "attack", "--json").stdout)
    assert (set(found["methods"]), list(found["by"]["attack"])) == (
        {"head", "margin", "inversion", "topology"},
        ["patch"],
    )
    assert "cross-entropy" in command("evaluate", run)[1]
    assert trojscan.evaluate(run, detector=run / "detector.json") is None  # it was fitted on all of them
    (run / "report.html").unlink()
    assert command("report", run)[0] == 0
    assert (run / "report.html").read_text() == (scanned / "report.html").read_text()


def test_litmus_patterns_are_learned_out_of_fold_and_travel_with_the_detector(
    zoo, entries, tmp_path, scan, monkeypatch
):
    monkeypatch.setattr("trojscan.run.litmus._STEPS", 30)
    assert scan(zoo / "manifest.csv", methods="ulp").probability.notna().all()
    patterns = json.loads((tmp_path / "run" / "detector.json").read_text())["methods"]["ulp"]
    assert (len(patterns["folds"]), set(patterns["held_out"].values())) == (5, set(range(5)))
    applied = scan(entries[0].uri, out=tmp_path / "other", methods=None, detector=tmp_path / "run" / "detector.json")
    assert applied.ulp_statistic.iloc[0] == pd.read_parquet(tmp_path / "run" / "verdicts.parquet").ulp_statistic[0]
