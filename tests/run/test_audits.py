import contextlib
import errno
import io
import json
import shutil
import subprocess
import sys
import time
from signal import SIG_DFL, SIGINT
from signal import signal as set_handler

import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch

from trojscan import TrojscanError
from trojscan.base import storage
from trojscan.jobs import reviewing, stored_runs
from trojscan.run.scanner import Scanner
from trojscan.run.status import RunClaim, read_status
from trojscan.run.store import FeatureStore


@pytest.fixture
def folder(entries, tmp_path):
    (folder := tmp_path / "zoo").mkdir()
    for name, entry in zip("abc", entries, strict=False):
        shutil.copy(entry.uri, folder / f"{name}.pt")
    return folder


@pytest.fixture
def work(monkeypatch):
    """What the scanner has fetched and measured since the last look."""
    fetched, measured, fetch, perform = [], [], Scanner.fetch, Scanner.perform
    monkeypatch.setattr(Scanner, "fetch", lambda self, task: fetched.append(task.entry.model_id) or fetch(self, task))

    def noting(self, payload, order):
        measurement, files = perform(self, payload, order)
        steps = [step for network in measurement.networks for step in network.readings if step != "inspection"]
        measured.append((payload.contents.entry.model_id, *steps))
        return measurement, files

    monkeypatch.setattr(Scanner, "perform", noting)

    def look():
        seen = "".join(sorted(fetched)), sorted(measured)
        fetched.clear()
        measured.clear()
        return seen

    return look


def test_an_audit_measures_only_what_changed(folder, entries, scan, work, tmp_path):
    scan(folder)
    assert work() == ("abc", [("a", "margin"), ("b", "margin"), ("c", "margin")])
    scan(folder, workers=None)
    assert work() == ("", [])

    (folder / "a.pt").touch()
    shutil.copy(folder / "a.pt", folder / "d.pt")
    shutil.copy(entries[5].uri, folder / "b.pt")
    (folder / "c.pt").unlink()
    verdicts = scan(folder)
    assert work() == ("abd", [("b", "margin")])
    changes = verdicts.attrs["summary"]["changes"]
    assert (changes["changed"], changes["added"], changes["gone"]) == (["b"], ["d"], ["c"])
    assert list(verdicts.index) == pd.read_parquet(tmp_path / "run" / "features").model_id.tolist() == ["a", "b", "d"]
    assert [len(list((tmp_path / "run" / name).iterdir())) for name in ("features", "audits")] == [1, 3]

    scan(folder, methods="margin,weights")
    assert work()[1] == [("a", "weights"), ("b", "weights")]
    scan(folder, mean=0.2)
    assert work()[1] == [("a", "margin"), ("b", "margin")]


def test_a_higher_effort_measures_only_the_searches_that_it_adds(folder, scan, work):
    quick = scan(folder / "a.pt", methods="inversion")
    work()
    scan(folder / "a.pt", methods="inversion", effort="standard")
    ((_, *steps),) = work()[1]
    assert ("pair_patch" in steps, "mask" in steps, "textures" in steps) == (True, False, False)
    assert (scan(folder / "a.pt", methods="inversion").probability.equals(quick.probability), work()) == (
        True,
        ("", []),
    )


def test_editing_trusted_code_ends_the_old_verdict(entries, scan, work, tmp_path):
    source = "import torch\nclass Net(torch.nn.Sequential):\n    def __init__(self):\n        super().__init__(%s)\n%s"
    layers = "torch.nn.Flatten(), torch.nn.Linear(256, 128), torch.nn.ReLU(), torch.nn.Flatten(), "
    layers += "torch.nn.Linear(128, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10)"
    torch.save(torch.load(entries[0].uri, weights_only=False).state_dict(), weights := tmp_path / "weights.pt")
    verdicts = []
    for forward in ("", "    def forward(self, x):\n        return super().forward(x).roll(1, 1)\n"):
        (tmp_path / "net.py").write_text(source % (layers, forward))
        verdicts += scan(weights, architecture=f"{tmp_path}/net.py:Net()", trust_code=True).cause.fillna("").tolist()
    assert verdicts == ["", "accuracy"]


def test_the_worst_network_of_a_file_decides(entries, scan, tmp_path):
    clean, trojaned = (torch.load(entry.uri, weights_only=False) for entry in entries[:2])
    torch.save({"model": clean, "ema": trojaned}, tmp_path / "both.pt")
    found = scan(tmp_path / "both.pt", methods=None).iloc[0]
    assert (found.verdict, "ema" in found.network, "worst of 2" in found.network) == ("flagged", True, True)
    assert stored_runs.report(tmp_path / "run").reason[0] == found.reason


def test_in_one_process_a_result_is_saved_before_the_next_model_starts(folder, scan, tmp_path, monkeypatch):
    saved, perform = [], Scanner.perform

    def counting(self, *work):
        saved.append(len(FeatureStore(str(tmp_path / "run")).read()))
        return perform(self, *work)

    monkeypatch.setattr(Scanner, "perform", counting)
    scan(folder)
    assert saved == [0, 1, 2]


@pytest.mark.parametrize(
    ("files", "content", "again"),
    [("evidence/*.npz", b"PK", 1), ("evidence/*.npz", None, 1), ("features/*", b"PAR1", 3), ("features/*", None, 3),
     ("status.json", b"", 0), ("run.json", b"", 0), ("audits/*", b"PAR1", 0)],
)  # fmt: skip
def test_the_next_scan_measures_again_what_is_damaged(folder, scan, work, tmp_path, files, content, again):
    before = scan(folder, methods="dftnd")
    file = min((tmp_path / "run").glob(files))
    file.unlink() if content is None else file.write_bytes(content)
    with contextlib.suppress(TrojscanError):
        assert stored_runs.report(tmp_path / "run").verdict.tolist() == before.verdict.tolist()
    work()
    assert (scan(folder, methods="dftnd").probability.equals(before.probability), len(work()[1])) == (True, again)


def test_a_row_that_lost_its_features_is_unscanned_and_measured_again(folder, scan, work, tmp_path):
    scan(folder)
    (file,) = (tmp_path / "run" / "features").iterdir()
    table = pq.read_table(file)
    pq.write_table(table.drop_columns([name for name in table.column_names if name.startswith("margin.")]), file)
    verdicts = stored_runs.report(tmp_path / "run")
    assert (set(verdicts.verdict), set(verdicts.cause), verdicts.probability.isna().all()) == (
        {"unscanned"},
        {"no_evidence"},
        True,
    )
    work()
    assert (scan(folder).cause.isna().all(), len(work()[1])) == (True, 3)


@pytest.mark.parametrize("name", ["report.html", "summary.md", "run.json", "features/mine.parquet"])
def test_a_folder_with_the_users_own_files_is_refused_untouched(folder, scan, tmp_path, name):
    (file := tmp_path / "run" / name).parent.mkdir(parents=True)
    file.write_text('{"mine": 1}')
    with pytest.raises(TrojscanError, match="is not a run folder"):
        scan(folder)
    assert ([path for path in (tmp_path / "run").rglob("*") if path.is_file()], file.read_text()) == (
        [file],
        '{"mine": 1}',
    )


def test_a_flat_input_shape_means_the_flattened_image(entries, scan, tmp_path):
    torch.save(torch.load(entries[1].uri, weights_only=False)[1:], tmp_path / "flat.pt")
    (found,) = scan(tmp_path / "flat.pt", input_shape="1x1x256", methods=None).itertuples()
    assert found.verdict == "flagged", found.reason


def test_excluded_files_are_counted(folder, scan):
    verdicts = scan(folder, exclude="b*")
    assert (list(verdicts.index), verdicts.attrs["summary"]["excluded"]) == (["a", "c"], 1)


def test_changed_examples_are_measured_again(folder, entries, scan, work, tmp_path):
    shutil.copytree(entries[0].examples, examples := tmp_path / "examples")
    scan(folder / "a.pt", examples=examples)
    shutil.copy(examples / "0" / "0.png", examples / "0" / "1.png")
    scan(folder / "a.pt", examples=examples)
    assert len(work()[1]) == 2


def test_named_and_flat_example_folders(folder, entries, scan, tmp_path):
    (tmp_path / "flat").mkdir()
    for label, name in enumerate(["zero", "one", "two", "three", "four"]):
        shutil.copytree(f"{entries[0].examples}/{label}", tmp_path / "named" / name)
        shutil.copy(f"{entries[0].examples}/{label}/0.png", tmp_path / "flat" / f"{name}.PNG")
    for layout in ("named", "flat"):
        assert scan(folder / "a.pt", examples=tmp_path / layout, methods=None).verdict.iloc[0] != "unscanned"


def test_only_passing_failures_are_retried(folder, scan, work):
    (folder / "c.pt").write_bytes(b"junk")
    assert scan(folder, timeout=1e-9, methods="margin").cause.tolist() == ["timeout", "timeout", "corrupt"]
    work()
    assert scan(folder, methods="margin").cause.isna().tolist() == [True, True, False]
    assert work()[0] == "ab"


def test_an_outage_does_not_cost_the_earlier_measurements(folder, scan, work, tmp_path):
    (manifest := tmp_path / "zoo.csv").write_text("uri\nzoo/a.pt\nzoo/b.pt\n")
    before = scan(manifest)
    folder.rename(tmp_path / "away")
    assert [set(scan(manifest).cause) for _ in range(2)] == [{"missing"}] * 2
    (tmp_path / "away").rename(folder)
    work()
    assert (scan(manifest).probability.equals(before.probability), work()) == (True, ("", []))


def test_an_acknowledgement_ends_when_the_file_changes(folder, scan, tmp_path):
    assert scan(folder / "b.pt", methods=None).attrs["summary"]["exit_status"] == 1
    reviewing.acknowledge(tmp_path / "run", "b.pt")
    assert scan(folder / "b.pt", methods=None).attrs["summary"]["exit_status"] == 0
    with open(folder / "b.pt", "ab") as file:
        file.write(b"\0")
    summary = scan(folder / "b.pt", methods=None).attrs["summary"]
    assert (summary["exit_status"], summary["changes"]["newly_flagged"]) == (1, ["b.pt"])


def test_on_s3_nothing_is_downloaded_twice_and_errors_pass(folder, scan, work, s3, monkeypatch):
    s3.put(str(folder), "bucket/nightly", recursive=True)
    failures, read = [ConnectionResetError()], storage.read_bytes

    def flaky(location, *most):
        if location.endswith("b.pt") and not most and failures:
            raise failures.pop()
        return read(location, *most)

    monkeypatch.setattr(storage, "read_bytes", flaky)
    first = scan("s3://bucket/nightly", out="s3://bucket/runs/nightly")
    assert (first.cause.isna().all(), failures, work()[0]) == (True, [], "abc")
    assert scan("s3://bucket/nightly", out="s3://bucket/runs/nightly").probability.equals(first.probability)
    assert work()[0] == ""
    assert s3.exists("bucket/runs/nightly/report.html")


def test_credentials_reach_no_file_or_log(tmp_path, s3, cli):
    s3.pipe("bucket/secret/a.pt", b"junk")
    (tmp_path / "zoo.csv").write_text(
        "uri,note\ns3://bucket/secret/a.pt,\nmemory://me:hunter2@x/b.pt?token=hunter2,s3://u:hunter2@h/x\n"
    )
    done = cli("scan", tmp_path / "zoo.csv", "--out", tmp_path / "run", "--workers", 0)
    texts = [done.stdout, done.stderr]
    for path in (tmp_path / "run").rglob("*.*"):
        texts.append(pd.read_parquet(path).to_csv() if path.suffix == ".parquet" else path.read_text())
    assert done.returncode == 3
    assert not [text for text in texts if "hunter2" in text or "test-secret-key" in text]


def test_a_full_disk_is_a_clear_error_and_harms_nothing(folder, scan, tmp_path, monkeypatch):
    before = scan(folder)

    class Filling(io.FileIO):
        def write(self, content):
            super().write(content[:2000])
            if len(content) > 2000:
                raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(storage, "open", lambda at, mode: (Filling if mode == "wb" else open)(at, mode), raising=False)
        with pytest.raises(TrojscanError, match=r"cannot write .* No space left"):
            scan(folder, methods="margin,weights")
    assert not list((tmp_path / "run").rglob("*.partial"))
    assert pd.read_parquet(tmp_path / "run" / "verdicts.parquet").probability.tolist() == before.probability.tolist()
    assert scan(folder).probability.equals(before.probability)


def test_a_second_scan_of_one_folder_is_refused(folder, scan, tmp_path):
    with RunClaim(str(tmp_path / "run")), pytest.raises(TrojscanError, match="another scan is writing"):
        scan(folder)
    assert len(scan(folder)) == 3


def descendants(pid):
    children = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, text=True).stdout.split()
    return [found for child in children for found in (child, *descendants(child))]


def alive(pids):
    states = subprocess.run(["ps", "-o", "stat=", "-p", ",".join(pids)], capture_output=True, text=True).stdout.split()
    return [state for state in states if not state.startswith("Z")]


@pytest.mark.parametrize("signal", [2, 9], ids=["SIGINT", "SIGKILL"])
def test_a_stopped_driver_leaves_no_process_and_a_folder_that_resumes(
    first_models, scan, scanned, work, tmp_path, signal
):
    run, manifest = tmp_path / "run", first_models(10)
    command = [sys.executable, "-m", "trojscan", "scan", manifest, "--out", run, "--workers", "1", "--effort", "quick"]
    # A test run that was started in the background passes on an ignored SIGINT.
    with subprocess.Popen(
        command, stderr=subprocess.DEVNULL, preexec_fn=lambda: set_handler(SIGINT, SIG_DFL)
    ) as driver:
        while not list(run.glob("features/*.parquet")):
            assert driver.poll() is None
            time.sleep(0.05)
        processes = descendants(driver.pid)
        driver.send_signal(signal)
    assert driver.returncode == (2 if signal == 2 else -9)
    deadline = time.monotonic() + 30
    while alive(processes) and time.monotonic() < deadline:
        time.sleep(0.5)
    assert (len(processes) > 2, alive(processes), read_status(str(run))["state"]) == (True, [], "stopped")
    with pytest.raises(TrojscanError, match="has not finished"):
        stored_runs.report(run)
    scan(manifest, methods=None)
    assert 0 < len(work()[1]) < 10
    resumed, undisturbed = (
        pd.read_parquet(of / "features").filter(like=".").head(10).dropna(axis=1, how="all") for of in (run, scanned)
    )
    pd.testing.assert_frame_equal(resumed, undisturbed, check_exact=True, check_like=True)
    assert json.loads((run / "status.json").read_text())["state"] == "finished"
