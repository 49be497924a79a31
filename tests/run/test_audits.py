import errno
import json
import shutil
import subprocess
import sys
import time
from signal import SIG_DFL, SIGINT
from signal import signal as set_handler

import pandas as pd
import pytest
from fsspec.implementations.local import LocalFileSystem

from trojscan import TrojscanError
from trojscan.base import storage
from trojscan.jobs import stored_runs
from trojscan.run.scanner import Scanner
from trojscan.run.status import RunClaim, read_status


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
    monkeypatch.setattr(
        Scanner,
        "perform",
        lambda self, payload, order: measured.append((payload.entry.model_id, *order)) or perform(self, payload, order),
    )

    def look():
        seen = "".join(sorted(fetched)), sorted(measured)
        fetched.clear()
        measured.clear()
        return seen

    return look


def test_an_audit_measures_only_what_changed(folder, entries, scan, work, tmp_path):
    scan(folder)
    assert work() == ("abc", [("a", "head"), ("b", "head"), ("c", "head")])
    scan(folder, workers=None)
    assert work() == ("", [])

    (folder / "a.pt").touch()
    shutil.copy(folder / "a.pt", folder / "d.pt")
    shutil.copy(entries[5].uri, folder / "b.pt")
    (folder / "c.pt").unlink()
    verdicts = scan(folder)
    assert work() == ("abd", [("b", "head")])
    changes = verdicts.attrs["summary"]["changes"]
    assert (changes["changed"], changes["added"], changes["gone"]) == (["b"], ["d"], ["c"])
    assert list(verdicts.index) == pd.read_parquet(tmp_path / "run" / "features").model_id.tolist() == ["a", "b", "d"]
    assert [len(list((tmp_path / "run" / name).iterdir())) for name in ("features", "audits")] == [1, 3]

    scan(folder, methods="head,weights")
    assert work()[1] == [("a", "weights"), ("b", "weights")]
    scan(folder, mean=0.2)
    assert work()[1] == [("a", "head"), ("b", "head")]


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
    stored_runs.acknowledge(tmp_path / "run", "b.pt")
    assert scan(folder / "b.pt", methods=None).attrs["summary"]["exit_status"] == 0
    with open(folder / "b.pt", "ab") as file:
        file.write(b"\0")
    summary = scan(folder / "b.pt", methods=None).attrs["summary"]
    assert (summary["exit_status"], summary["changes"]["newly_flagged"]) == (1, ["b.pt"])


def test_on_s3_nothing_is_downloaded_twice_and_errors_pass(folder, scan, work, s3, monkeypatch):
    s3.put(str(folder), "bucket/nightly", recursive=True)
    failures, read = [ConnectionResetError()], storage.read_bytes

    def flaky(location):
        if location.endswith("b.pt") and failures:
            raise failures.pop()
        return read(location)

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
    write = LocalFileSystem.pipe_file

    def filling(self, path, content):
        write(self, path, content[:2000])
        if len(content) > 2000:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(LocalFileSystem, "pipe_file", filling)
        with pytest.raises(TrojscanError, match=r"cannot write .* No space left"):
            scan(folder, methods="head,weights")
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
def test_a_stopped_driver_leaves_no_process_and_a_folder_that_resumes(zoo, scan, scanned, work, tmp_path, signal):
    run = tmp_path / "run"
    command = [
        sys.executable,
        "-m",
        "trojscan",
        "scan",
        zoo / "manifest.csv",
        "--out",
        run,
        "--workers",
        "1",
        "--effort",
        "quick",
    ]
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
    resumed = scan(zoo / "manifest.csv", methods=None)
    assert 0 < len(work()[1]) < 24
    assert resumed.probability.tolist() == pd.read_parquet(scanned / "verdicts.parquet").probability.tolist()
    assert json.loads((run / "status.json").read_text())["state"] == "finished"
