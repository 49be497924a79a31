import json
import shutil

import pandas as pd
import pytest

import trojscan
from trojscan import TrojscanError
from trojscan.base.settings import Execution
from trojscan.jobs.reopening import reopen
from trojscan.lab.building import build_zoo, make_plan
from trojscan.searches.findings import Aim, Finding
from trojscan.triage.panel import choose_panel
from trojscan.triage.weighing import Opinion, weigh


def test_a_trojan_is_confirmed_and_the_run_keeps_that_for_its_bytes(entries, scan, command, tmp_path):
    (folder := tmp_path / "zoo").mkdir()
    for entry in (entries[1], *entries[0:8:2]):
        shutil.copy(entry.uri, folder)
    before, run = scan(folder, methods="inversion"), tmp_path / "run"
    status, said = command("confirm", run, "s0-0001")
    assert (status, "s0-0001: Confirmed on" in said, "clear siblings" in said) == (1, True, True)
    assert f"class {entries[1].columns['true_target']} is the target in 3 of them" in said
    for name in ("summary.md", "summary.json", "verdicts.csv", "verdicts.sarif", "report.html"):
        assert "confirmed" in (run / name).read_text()

    (folder / "s0-0001.pt").rename(folder / "renamed.pt")
    shutil.copy(entries[3].uri, folder / "s0-0001.pt")
    with pytest.raises(TrojscanError, match="has changed since this run"):
        trojscan.confirm(run, "s0-0001")
    after = scan(folder, methods="inversion")
    assert after.confirmation.dropna().to_dict() == {"renamed": "confirmed"}
    called = [candidate.name for candidate in choose_panel(reopen(run, "renamed", False)).candidates]
    assert (set(after.verdict[called]), after.verdict["s0-0001"]) == ({"clear"}, "flagged")
    assert (after.confirmation_probability["renamed"] > 0.9, before.confirmation.isna().all()) == (True, True)


@pytest.fixture
def two_looks(monkeypatch):
    monkeypatch.setattr("trojscan.triage.inquiry.LOOKS", 2)


def test_a_false_alarm_is_dismissed_and_passes_the_gate_only_on_request(entries, scan, tmp_path, two_looks):
    def scanned(**options):
        return scan(entries[0].uri, methods="inversion", false_alarm_rate=0.99, **options).iloc[0]

    name, run = scanned().name, tmp_path / "run"
    found = trojscan.confirm(run, name, examples=entries[0].examples, witness=entries[2].uri)
    assert (found.outcome, found.probability < 0.5) == ("dismissed", True)
    assert scanned()[["verdict", "confirmation", "fails"]].tolist() == ["flagged", "dismissed", True]
    assert not scanned(fail_on="flagged,-dismissed").fails

    (file,) = (run / "confirmations").iterdir()
    file.write_text(json.dumps(json.loads(file.read_text()) | {"target_class": 77}))
    lapsed = scanned(fail_on="flagged,-dismissed")
    assert (lapsed.fails, lapsed.confirmation_reason[:6]) == (True, "Lapsed")
    file.write_text('{"format_version": 2, "outcome": "dismissed"')
    damaged = scanned(fail_on="flagged,-dismissed")
    assert (damaged.fails, pd.isna(damaged.confirmation_reason)) == (True, True)


def test_siblings_that_share_a_trigger_cannot_dismiss_it(scan, tmp_path, two_looks):
    plan = make_plan(None, "mlp", "patch:all_to_one", 10_000, None, 0, uniform=True)
    manifest = build_zoo(plan, range(1, 9, 2), str(tmp_path / "zoo"), Execution(workers=0))
    name = scan(manifest, methods="inversion").index[0]
    found = trojscan.confirm(tmp_path / "run", name)
    assert (found.outcome, "may share a poisoned data set" in found.reason) == ("confirmed", True)


def test_what_is_wrong_is_named(entries, scan, tmp_path):
    (junk := tmp_path / "junk.pt").write_bytes(b"junk")
    (name,) = scan(entries[1].uri).index
    for options, cause in [
        ({"witness": junk}, r"witness cannot serve: .*junk\.pt"),
        ({"witness": tmp_path / "absent.pt"}, r"witness cannot serve: .*absent\.pt"),
        ({"examples": tmp_path / "absent"}, "no folder of examples"),
    ]:
        with pytest.raises(TrojscanError, match=cause):
            trojscan.confirm(tmp_path / "run", name, **options)
    scan(junk)
    with pytest.raises(TrojscanError, match="is unscanned"):
        trojscan.confirm(tmp_path / "run", "junk.pt")


@pytest.mark.parametrize(
    ("score", "targets", "stands"),
    [
        (1.0, [3, 3, 3], True),
        (1.0, [3, 5, 7], False),
        (1.0, [5, 5, 5], True),  # the scan named the wrong class
        (1.0, [None, 3, None], True),
        (4.0, [4, 5, 7], True),  # several backdoors
        (0.0, [3, 3, 3], False),
    ],
)
def test_a_weak_finding_must_come_back_to_one_target(score, targets, stands):
    def finding(target):
        return Finding("", target, aim=Aim.ALL_TO_ALL if target is None else Aim.ALL_TO_ONE)

    weighed = weigh(finding(3), [Opinion(score, 0.5, 2.5, finding(target)) for target in targets])
    assert (weighed.score > weighed.threshold) == stands
