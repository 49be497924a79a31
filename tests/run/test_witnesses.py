import shutil

import pandas as pd
import pytest

from trojscan.base.settings import Execution
from trojscan.jobs.stored_runs import rejudge
from trojscan.lab.building import build_zoo, make_plan
from trojscan.run.examiner import Examiner


@pytest.fixture
def folder(entries, tmp_path):
    (folder := tmp_path / "zoo").mkdir()
    for entry in entries[:7]:
        shutil.copy(entry.uri, folder)
    return folder


def said_of_each(run):
    return {record.model_id: record.measurement.networks[0].testimony for record in rejudge(str(run)).records}


def test_siblings_only_raise_a_score_and_stay_while_they_are_in_the_zoo(folder, entries, scan, tmp_path, monkeypatch):
    heard, perform = [], Examiner.perform
    monkeypatch.setattr(Examiner, "perform", lambda self, *work: heard.append(1) or perform(self, *work))
    alone = scan(folder, methods="inversion", siblings=0)
    together = scan(folder, methods="inversion")
    assert (together.probability >= alone.probability).all()
    assert (together.probability > alone.probability).any()
    first = said_of_each(tmp_path / "run")
    assert all(len(said.witnesses) == 5 and name not in said.witnesses.values() for name, said in first.items())
    assert first["s0-0001"].features["mask"]["unshared"] > 0.7

    shutil.copy(entries[8].uri, folder)
    later = scan(folder, methods="inversion").probability[together.index]
    assert later.tolist() == pytest.approx(together.probability.tolist(), abs=1e-12)
    scan(folder, methods="inversion", workers=None)
    assert len(heard) == 7 + 1

    (folder / f"{(gone := next(iter(first['s0-0001'].witnesses.values())))}.pt").unlink()
    scan(folder, methods="inversion")
    assert not [name for name, said in said_of_each(tmp_path / "run").items() if gone in said.witnesses.values()]


def test_a_zoo_whose_models_all_carry_one_trigger_is_flagged_whole(scan, tmp_path):
    plan = make_plan(None, "mlp", "patch:all_to_one", 10_000, None, 0, uniform=True)
    verdicts = scan(build_zoo(plan, range(1, 11, 2), str(tmp_path / "zoo"), Execution(workers=0)), methods="inversion")
    assert set(verdicts.verdict) == {"flagged"}
    assert all(len(said.witnesses) == 4 for said in said_of_each(tmp_path / "run").values())


def test_a_witness_that_the_user_vouches_for_may_lower_a_score(entries, scan, tmp_path):
    trojan, copy = entries[1].uri, shutil.copy(entries[1].uri, tmp_path / "original.pt")
    alone, vouched, other = (
        scan(trojan, methods="inversion", witness=witness).iloc[0] for witness in (None, copy, entries[0].uri)
    )
    assert vouched.probability < alone.probability
    assert (other.verdict, f"with the witness {entries[0].uri}" in other.reason) == ("flagged", True)


def test_a_witness_that_cannot_serve_is_named_and_changes_nothing(entries, scan, tmp_path):
    (tmp_path / "junk.pt").write_bytes(b"junk")
    alone = scan(entries[1].uri, methods="inversion", false_alarm_rate=1e-30).iloc[0]  # too strict to stop early
    for witness in ("junk.pt", "missing.pt"):
        found = scan(entries[1].uri, methods="inversion", witness=tmp_path / witness).iloc[0]
        assert (found.probability, "Judged without witnesses" in found.reason, witness in found.reason) == (
            alone.probability,
            True,
            True,
        )
    assert pd.read_parquet(tmp_path / "run" / "features").filter(like="unshared").empty
