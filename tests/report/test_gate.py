import json
from dataclasses import replace
from datetime import date
from urllib.parse import quote

import pandas as pd
import pytest
from copies import Copies, unscanned
from hypothesis import given
from hypothesis import strategies as st

import trojscan
from trojscan import TrojscanError
from trojscan.jobs import reviewing, stored_runs
from trojscan.report import acknowledgements, gate
from trojscan.report.acknowledgements import Acknowledgement, read_file, write_file

HASH = "ab" * 32


@pytest.fixture
def copies(scanned, tmp_path):
    return Copies(scanned, tmp_path / "run")


@pytest.fixture
def registry(tmp_path):
    """A text model's folder and a pickle that calls the shell."""
    (text := tmp_path / "zoo" / "text").mkdir(parents=True)
    (text / "config.json").write_text('{"model_type": "bert", "architectures": ["BertForSequenceClassification"]}')
    (text / "model.safetensors").write_bytes(b"\2\0\0\0\0\0\0\0{}")
    (tmp_path / "zoo" / "evil.pt").write_bytes(b"cos\nsystem\n)R.")
    return tmp_path / "zoo"


def summary_of(run):
    return json.loads((run / "summary.json").read_text())


@pytest.mark.parametrize(
    ("fail_on", "expected"),
    [
        ("flagged,unsafe,unscanned", "flagged unsafe corrupt out_of_scope"),
        ("Flagged, unsafe", "flagged unsafe"),
        (["-out_of_scope", "unscanned"], "unsafe corrupt"),
        ("corrupt", "corrupt"),
        ("none", ""),
        ([], ""),
    ],
)
def test_fail_on_chooses_what_fails(fail_on, expected):
    causes = [None, None, "unsafe", "corrupt", "out_of_scope"]
    verdicts = pd.DataFrame(
        {"verdict": ["clear", "flagged", *["unscanned"] * 3], "cause": causes, "acknowledged": False}
    )
    verdicts["fails"] = gate.failing(verdicts, gate.parse_fail_on(fail_on))
    assert gate.outcomes(verdicts)[verdicts.fails].tolist() == expected.split()
    assert gate.exit_status(verdicts) == (1 if "flagged" in expected else 3 if expected else 0)


@pytest.mark.parametrize(
    "options", [{"fail_on": "flaged"}, {"fail_on": ""}, {"fail_on": "-unsafe"}, {"acknowledgements": "absent.yaml"}]
)
def test_a_mistyped_gate_is_refused_before_any_work(registry, tmp_path, options):
    with pytest.raises(TrojscanError, match=r"--fail-on|no file of acknowledgements"):
        trojscan.scan(registry, tmp_path / "run", workers=0, **options)
    assert not (tmp_path / "run").exists()


def test_a_text_model_need_not_fail_the_job_while_an_unsafe_pickle_does(registry, tmp_path, command):
    scan = ["scan", registry, "--out", tmp_path / "run", "--workers", 0]
    sparing = [*scan, "--fail-on", "flagged,unscanned,-out_of_scope"]
    assert (command(*sparing)[0], command(*scan, "--exclude", "evil.pt")[0]) == (3, 3)
    status, printed = command(*sparing, "--exclude", "evil.pt")
    assert (status, "1 model(s) pass only because of --fail-on" in printed) == (0, True)
    assert stored_runs.report(tmp_path / "run").attrs["summary"]["exit_status"] == 0


def test_a_file_carries_acknowledgements_to_a_runner_without_a_run_folder(registry, tmp_path, command):
    def scan(out, *options):
        return command("scan", registry, "--out", tmp_path / out, "--workers", 0, *options)[0]

    file, first = ["--acknowledgements", tmp_path / "accepted.yaml"], tmp_path / "first"
    assert scan("first") == 3
    for name in ("text", "evil", "text"):
        assert (
            command("acknowledge", first, name, "--by", "QA", "--note", "no: 1", "--until", "2999-01-31", *file)[0] == 0
        )
    assert [(one.covers, one.by, one.note, one.until) for one in read_file(str(file[1]))] == [
        (cause, "QA", "no: 1", "2999-01-31") for cause in ("unsafe", "out_of_scope")
    ]
    assert (summary_of(first)["exit_status"], scan("second", *file), scan("second")) == (0, 0, 3)
    status, printed = command("acknowledge", first, "text", "--revoke")
    assert (status, "name it with --acknowledgements" in printed) == (2, True)
    assert command("acknowledge", first, "text", "--revoke", *file)[0] == 0
    assert (
        summary_of(first)["exit_status"],
        scan("third", *file),
        summary_of(tmp_path / "third")["gate"]["failing"],
    ) == (3, 3, 1)


def test_an_acknowledgement_covers_one_outcome_of_the_same_bytes_until_its_day(copies, monkeypatch):
    records = [copies.flagged("bad"), unscanned("slow", "timeout"), unscanned("text", "out_of_scope", read=False)]
    copies.audit(records)
    for record in records:
        reviewing.acknowledge(copies.run, record.model_id, "known", "QA", "2999-01-31")
    monkeypatch.setattr(acknowledgements, "today", lambda: date(2999, 1, 31))
    verdicts = copies.audit([*records, copies.flagged("renamed", sha256=records[0].sha256)])
    assert (verdicts.acknowledged.all(), verdicts.attrs["summary"]["exit_status"]) == (True, 0)
    assert verdicts.acknowledgement.str.fullmatch(r"Acknowledged by QA on [\d-]{10} until 2999-01-31: known").all()

    others = [copies.flagged("bad", sha256=HASH), copies.flagged("slow"), unscanned("text", "missing", read=False)]
    verdicts = copies.audit(others)
    assert (verdicts.fails.all(), verdicts.acknowledgement.str.startswith("Lapsed").all()) == (True, True)

    monkeypatch.setattr(acknowledgements, "today", lambda: date(2999, 2, 1))
    verdicts = copies.audit(records)
    assert (verdicts.fails.all(), verdicts.acknowledgement.str.startswith("Expired").all()) == (True, True)
    assert "3 acknowledgement(s) no longer hold" in (copies.run / "summary.md").read_text()


def test_revoking_reaches_a_renamed_copy_and_a_model_that_is_gone(copies):
    copies.audit([bad := copies.flagged("bad"), copies.flagged("gone")])
    for name in ("bad", "gone"):
        reviewing.acknowledge(copies.run, name)
    copies.audit([replace(bad, model_id="renamed")])
    for name in ("renamed", "gone"):
        reviewing.revoke(copies.run, name)
    assert (list((copies.run / "acknowledged").iterdir()), summary_of(copies.run)["exit_status"]) == ([], 1)


def test_a_damaged_acknowledgement_accepts_nothing(copies):
    copies.audit([copies.flagged("bad")])
    reviewing.acknowledge(copies.run, "bad", until="2999-01-31")
    next((copies.run / "acknowledged").iterdir()).write_text('{"format_ver')
    assert stored_runs.report(copies.run).fails.all()


def test_acknowledge_names_what_is_wrong(copies, command):
    copies.audit([copies.flagged("model-1"), copies.clear("good")])
    for arguments, expected in [
        (["model1"], "did you mean 'model-1'?"),
        (["good"], "is clear"),
        (["model-1", "--until", "01/02/2999"], "must be a date such as"),
        (["model-1", "--until", "2001-01-01"], "has already passed"),
        (["model-1", "--revoke"], "no acknowledgement to revoke"),
    ]:
        status, printed = command("acknowledge", copies.run, *arguments)
        assert (status, expected in printed) == (2, True)
    for damage in (lambda file: file.write_bytes(b"PAR1"), lambda file: file.unlink()):
        damage(copies.run / "verdicts.parquet")
        with pytest.raises(TrojscanError, match="missing or damaged; `trojscan report"):
            reviewing.acknowledge(copies.run, "model-1")
    assert (command("report", copies.run)[0], command("acknowledge", copies.run, "model-1")[0]) == (0, 0)


@given(
    *[st.text(st.characters(codec="utf-8"), min_size=1).map("<{}>".format)] * 2, st.sampled_from(["007", "null", "no"])
)
def test_a_file_reads_back_as_it_was_written(tmp_path_factory, by, note, name):
    file = str(tmp_path_factory.getbasetemp() / "accepted.yaml")
    write_file(
        file, kept := [Acknowledgement(name, "1" * 64, by=by, note=note), Acknowledgement(name, covers="missing")]
    )
    assert read_file(file) == kept


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", []),
        ("# none yet\nacknowledged:\n", []),
        (f"\ufeffacknowledged:\r\n  - {{sha256: {HASH.upper()}, until: null}}\r\n", [Acknowledgement(sha256=HASH)]),
        (f"acknowledged: [{{sha256: {HASH}, untill: 2020-01-01}}]", "entry 1: unknown field 'untill'"),
        (f"acknowledged: [{{sha256: {HASH}, until: 1.2.2030}}]", "entry 1: until must be a date"),
        (f"acknowledged: [{{sha256: {HASH}, covers: all}}]", "covers must be one of"),
        ("acknowledged: [{model_id: any}]", "sha256 must be"),
        ("acknowledged: [any]", "expected plain values"),
        ("models: []", "must hold a list named"),
        ("acknowledged: [", "cannot be read"),
        ("format_version: 99", "upgrade it"),
    ],
)
def test_a_typed_file_is_read_or_refused_with_its_cause(tmp_path, text, expected):
    (file := tmp_path / "accepted.yaml").write_text(text, "utf-8")
    if isinstance(expected, list):
        assert read_file(str(file)) == expected
    else:
        with pytest.raises(TrojscanError, match=expected):
            read_file(str(file))


def test_sarif_has_a_located_result_for_each_model_that_is_not_clear(copies, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    records = [
        copies.flagged("bad {0} [x](y)", uri=str(tmp_path / "models" / "a b.pt")),
        copies.flagged("known", uri="https://host.invalid/a%20b.pt"),
        copies.clear("good"),
        unscanned("evil", "unsafe"),
        replace(unscanned("text", "out_of_scope", read=False), uri="s3://bucket/a:b/text"),
    ]
    copies.audit(records, fail_on=["flagged", "unsafe"])
    reviewing.acknowledge(copies.run, "known", "a test model")
    (run,) = json.loads((copies.run / "verdicts.sarif").read_text())["runs"]
    results = run["results"]
    assert [(of["ruleId"], of["level"], len(of["suppressions"])) for of in results] == [
        ("flagged", "error", 0), ("flagged", "note", 1), ("unsafe", "error", 0), ("out_of_scope", "warning", 0)
    ]  # fmt: skip
    assert [rule["id"] for rule in run["tool"]["driver"]["rules"]] == ["flagged", "unsafe", "out_of_scope"]
    places = [of["locations"][0]["physicalLocation"]["artifactLocation"] for of in results]
    assert [of["uri"] for of in places] == ["models/a%20b.pt", "a%20b.pt", "file:///zoo/evil", "a%3Ab/text"]
    assert [run["originalUriBaseIds"][of["uriBaseId"]]["uri"] for of in places if "uriBaseId" in of] == [
        f"{tmp_path.as_uri()}/", "https://host.invalid/", "s3://bucket/"
    ]  # fmt: skip
    assert results[0]["message"]["text"].startswith("bad {{0}} [x] (y) is flagged. ")
    assert results[1]["suppressions"][0]["justification"].endswith(": a test model")


def test_no_output_holds_a_secret(copies, monkeypatch, command):
    """The stored records hold them all, as after a scan on a machine that did not know the variable."""
    secret = "leaked/key+0123456789"
    signed, login = "https://host.invalid/m.pt?X-Amz-Signature=leaked", "https://me:leaked@x@host.invalid/m.pt"
    bad = copies.flagged(
        f"{'a' * 90}{secret}", uri=signed, label=1, columns={"notes": "n" * 72 + secret, login: signed}
    )
    (network,) = bad.measurement.networks
    heard = replace(network.testimony, witnesses={"key": login}, problem=f"cannot read {signed}")
    bad = replace(
        bad, measurement=replace(bad.measurement, networks=(replace(network, description=login, testimony=heard),))
    )
    lost = unscanned(signed, "storage")
    lost = replace(lost, measurement=replace(lost.measurement, reason=f"{'r' * 290} {quote(secret, '')}"))
    groups = [copies.clear(f"good-{n}", label=0, columns={"notes": secret, "password": "leaked-too"}) for n in range(5)]
    copies.audit([copies.clear(f"gone-{secret}")])
    monkeypatch.setenv("REGISTRY_TOKEN", secret)
    copies.audit([bad, lost, *groups])
    printed = command("acknowledge", copies.run, f"{'a' * 90}***", "--note", f"see {signed}", "--by", secret)
    assert printed[0] == 0
    outputs = [
        (copies.run / name).read_text()
        for name in "report.html verdicts.csv verdicts.sarif summary.json summary.md".split()
    ]
    outputs += [
        pd.read_parquet(file).to_csv() for file in (copies.run / "verdicts.parquet", max(copies.run.glob("audits/*")))
    ]
    assert all("host.invalid/m.pt" in text for text in outputs)
    outputs += [
        printed[1],
        command("evaluate", copies.run, "--by", "notes")[1],
        command("report", copies.run, signed)[1],
    ]
    assert [
        text[:40] for text in [*outputs, *map(str, copies.run.glob("evidence/triggers/*"))] if "leaked" in text
    ] == []


def test_a_scan_keeps_secrets_out_of_its_log_and_its_description(registry, tmp_path, monkeypatch, command):
    monkeypatch.setenv("REGISTRY_TOKEN", "leaked0123456789")
    zoo = registry.rename(tmp_path / "leaked0123456789")
    status, printed = command("scan", zoo, "--out", tmp_path / "run", "--workers", 0, "--exclude", "leaked0123456789-x")
    assert (status, "matches nothing" in printed) == (3, True)
    assert "leaked" not in printed + (tmp_path / "run" / "run.json").read_text()
