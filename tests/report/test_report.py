import csv
import re
import shlex
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from copies import Copies, unscanned
from PIL import Image
from playwright.sync_api import sync_playwright

import trojscan
from trojscan.cli import app
from trojscan.jobs import reviewing, stored_runs
from trojscan.jobs.explain import explain
from trojscan.report import confirmations
from trojscan.report.confirmations import Confirmation
from trojscan.report.pictures import png, trigger_picture
from trojscan.triggers.trigger import Trigger
from trojscan.zoo.manifest import format_manifest

HOSTILE = ["</script><img src=x onerror=alert(1)>", "=cmd|' /C calc'!A0", "[red]\x1b[2J@all [x](http://e.invalid) `|`"]
_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=chromium, args=[*_QUIET, "--host-resolver-rules=MAP * ~NOTFOUND"]
        )


@pytest.fixture
def visit(browser):
    """Opens a run's report. Any console message, script error, dialog or request fails the test."""
    page, problems = browser.new_page(), []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda problem: problems.append(str(problem)))
    page.on(
        "request", lambda request: request.url.partition("#")[0].endswith("report.html") or problems.append(request.url)
    )

    def open_page(run, address=""):
        page.goto("about:blank")
        page.goto((run / "report.html").as_uri() + address)
        return page

    yield open_page
    assert problems == []
    page.close()


@pytest.fixture
def copies(scanned, tmp_path):
    return Copies(scanned, tmp_path / "a run")


@pytest.fixture(scope="module")
def crowded(scanned, tmp_path_factory):
    """More findings than the page pictures, and more unscanned models than it lists."""
    copies = Copies(scanned, tmp_path_factory.mktemp("crowded") / "run")
    records = [*(copies.flagged(f"bad-{n}") for n in range(305)), copies.clear("good")]
    copies.audit([*records, *(unscanned(f"text-{n}", "out_of_scope") for n in range(70)), unscanned("evil", "unsafe")])
    return copies.run


def names_in(page):
    return page.locator(".row .id").all_inner_texts()


def opened(page):
    return page.locator(".row[aria-expanded=true] .id").all_inner_texts()


def test_the_table_sorts_filters_and_opens_findings(scanned, visit):
    page, verdicts = visit(scanned), pd.read_parquet(scanned / "verdicts.parquet")
    names, flagged = page.locator(".row .id"), verdicts[verdicts.verdict == "flagged"]
    assert names.first.inner_text() in set(flagged.model_id)
    page.click("[data-sort=id]")
    assert names.all_inner_texts() == sorted(verdicts.model_id)
    page.click("[data-sort=id]")
    assert names.first.inner_text() == verdicts.model_id.max()
    page.click(".count.flagged")
    assert set(names.all_inner_texts()) == set(flagged.model_id)
    page.fill("#search", flagged.model_id.iloc[0])
    names.click()
    finding = page.locator(".finding")
    assert finding.locator(".stamps .side").all_inner_texts() == ["original", "with trigger"]
    classes = finding.locator(".stamps > div").all_inner_texts()
    assert [was != now for was, now in zip(classes[:4], classes[4:], strict=True)] == [True] * 4


def test_the_filter_matches_what_a_row_shows(scanned, visit):
    page, verdicts = visit(scanned), pd.read_parquet(scanned / "verdicts.parquet")
    flagged, sha256 = verdicts[verdicts.verdict == "flagged"], verdicts.sha256[0]
    for words, expected in [
        ("Flagged", flagged.model_id),
        ("flagged trojaned", flagged.model_id[flagged.label == 1]),
        (sha256[:7], []),
        (sha256, verdicts.model_id[:1]),
    ]:
        page.fill("#search", words)
        assert set(names_in(page)) == set(expected)


def test_an_address_keeps_the_view_and_names_its_model(crowded, visit):
    page = visit(crowded)
    page.click("[data-sort=id]")
    page.select_option("#verdict", "flagged")
    page.fill("#search", "bad-1")
    page.click("#more")
    page.locator(".row").nth(70).press("Space")
    shown, (name,) = names_in(page), opened(page)
    page.reload()
    assert (names_in(page), opened(page), page.input_value("#search")) == (shown, [name], "bad-1")
    assert opened(visit(crowded, page.get_attribute(".finding .link", "href"))) == [name]
    assert page.evaluate("document.querySelector('.finding').getBoundingClientRect().top < innerHeight")
    page.locator(".row[aria-expanded=true]").press("Enter")
    page.reload()
    assert opened(page) == []
    assert (opened(visit(crowded, "#model=nobody")), "no model named nobody" in page.inner_text("#notice")) == (
        [],
        True,
    )


def test_a_crowded_page_keeps_every_finding_and_every_unscanned_model(crowded, visit):
    page = visit(crowded, "#model=bad-0&model=bad-304")
    first, last = page.locator(".finding").all()
    assert (first.locator(".trigger").count(), last.locator(".trigger").count()) == (1, 0)
    assert (crowded / re.search(r"evidence/triggers/\S+npz", last.inner_text())[0]).with_suffix(".png").exists()
    page.click("[data-filter='cause:out_of_scope']")
    assert page.inner_text("#shown") == "50 of 70 shown"
    page.click(".alarm a")
    page.wait_for_selector(".finding")
    assert (opened(page), "safetensors" in page.inner_text(".finding")) == (["evil"], True)


def test_printing_keeps_every_row_and_column(crowded, visit):
    page = visit(crowded, "#verdict=unscanned")
    page.set_viewport_size({"width": 700, "height": 900})
    page.emulate_media(media="print", color_scheme="dark")
    page.pdf()
    assert (len(names_in(page)), page.locator("#models th:visible").count()) == (71, 5)
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(255, 255, 255)"


def test_the_page_follows_the_theme_and_a_turning_phone(scanned, visit):
    page = visit(scanned)
    page.emulate_media(color_scheme="dark")
    paper, ink = (
        max(map(int, re.findall(r"\d+", page.evaluate(f"getComputedStyle(document.body).{name}"))))
        for name in ("backgroundColor", "color")
    )
    assert paper < 60 < 200 < ink
    for width in (380, 900, 340):
        page.set_viewport_size({"width": width, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        for part in (".finding > td", ".row"):
            assert page.locator(part).first.bounding_box()["width"] == pytest.approx(width - 32, abs=4)


def test_a_clear_model_says_what_clear_covers(scanned, entries, visit):
    row = pd.read_parquet(scanned / "verdicts.parquet").query("verdict == 'clear'").iloc[0]
    page = visit(scanned, f"#model={row.model_id}")
    assert re.search(r"all-to-one: .*plain patches.*\(all 10 targets\)", page.inner_text(".searched"))
    assert re.search(r"fitted warps.*\(they need more than --effort quick\)", page.inner_text(".left-out"))
    stated = re.search(r"probability of (\S+) is not above the threshold of (\S+),", page.inner_text(".standing"))
    assert list(map(float, stated.groups())) == pytest.approx([row.probability, row.threshold], abs=0.006)
    facts = dict(zip(*(page.locator(f".finding {tag}").all_inner_texts() for tag in ("dt", "dd")), strict=True))
    assert (facts["network"], facts["preprocessing"]) == (row.network, entries[0].preprocessing.describe())
    assert re.fullmatch(r"\d+ images, \d+% classified correctly", facts["examples"])
    assert re.fullmatch(r"(s0-\d+,? )+\(siblings in the zoo\)", facts["witnesses"])
    assert page.locator(".finding [fill='var(--red)'], .finding pre").count() == 0


def test_a_fitted_run_shows_its_labels_and_its_threshold(scanned, entries, copies, visit):
    page = visit(scanned)
    assert "fitted on this zoo's labels" in page.inner_text("header")
    labels = dict(zip(names_in(page), page.locator(".row .label").all_inner_texts(), strict=True))
    assert labels == {entry.model_id: {0: "clean", 1: "trojaned", None: ""}[entry.label] for entry in entries}
    assert [chart.bounding_box()["width"] > 350 for chart in page.locator("#curves svg").all()] == [True, True]
    assert page.locator("#curves .mark").count() == 2
    copies.audit([copies.flagged("bad", label=1), *(copies.clear(f"good-{n}", label=0) for n in range(6))])
    assert visit(copies.run).locator(".figures tbody tr").first.locator("td").nth(1).inner_text() == "1.000"


def test_every_change_is_named_and_a_moved_threshold_is_no_news(copies, visit):
    copies.audit([copies.clear("swapped"), copies.clear("old"), copies.flagged("same")])
    records = [copies.flagged("swapped", sha256="0" * 64), copies.clear("new"), copies.flagged("same")]
    copies.audit(records)
    page, expected = visit(copies.run), ["Newly flagged: swapped", "Changed: swapped", "Added: new", "Gone: old"]
    assert page.locator("#changes li").all_inner_texts() == expected
    assert set(expected) < set((copies.run / "summary.md").read_text().replace("`", "").splitlines())
    page.fill("#search", "changed")
    assert names_in(page) == ["swapped"]
    records[2] = copies.clear("same", sha256=records[2].sha256)  # other evidence, as from other examples
    changes = copies.audit(records, false_alarm_rate=1e-200).attrs["summary"]["changes"]
    assert (changes["newly_cleared"], changes["rejudged"]) == (["swapped", "same"], ["swapped"])
    assert "1 newly cleared, 1 cleared by a moved threshold." in visit(copies.run).inner_text("header")


def test_the_pages_own_command_acknowledges_a_finding_and_moves_it_down(copies, visit):
    name = "-it's $(odd)\x1b"
    copies.audit([copies.flagged(name), copies.clear("good")])

    def decide(page):
        app(shlex.split(page.inner_text(".decide"))[1:], standalone_mode=False)
        return visit(copies.run)

    page = decide(visit(copies.run))
    assert (names_in(page)[0], opened(page)) == ("good", [])
    assert " ".join(page.inner_text(".counts").split()) == "1 flagged 1 acknowledged 1 clear 0 unscanned"
    assert re.fullmatch(r"Acknowledged by \S+ on [\d-]{10}: why", page.inner_text(".review"))
    page.click(".accepted")
    assert (len(opened(decide(page))), page.locator(".review").count()) == (1, 0)


def test_a_longer_look_orders_the_findings_and_a_mitigated_copy_is_named(copies, visit):
    records = [copies.flagged(name) for name in ("doubtful", "open", "sure")]
    clear = copies.clear("copy")
    records.append(replace(clear, measurement=replace(clear.measurement, repaired_from=records[2].sha256)))
    for row, outcome in zip(copies.audit(records).iloc[[0, 2]].itertuples(), ("dismissed", "confirmed"), strict=True):
        target = int(row.target_class)
        found = Confirmation(row.Index, row.sha256, True, target, "2030-01-02", outcome, 0.5, "<b>Why</b>.")
        confirmations.store(str(copies.run), found)
    copies.audit(records)
    page = visit(copies.run)
    assert names_in(page) == ["sure", "open", "doubtful", "copy"]
    assert page.locator(".verdict .tag").all_inner_texts() == ["confirmed", "dismissed", "mitigated"]
    assert page.inner_text(".review") == "Confirmed on 2030-01-02, with probability 0.50. <b>Why</b>."
    assert page.inner_text(".repair") == f"trojscan repair '{copies.run}' sure --out COPY"


def test_the_replay_snippet_runs_as_it_stands(scanned, visit, capsys, monkeypatch, tmp_path):
    page, verdicts = visit(scanned), pd.read_parquet(scanned / "verdicts.parquet").set_index("model_id")
    monkeypatch.chdir(tmp_path)
    exec(page.inner_text(".replay"), found := {})
    row, images = verdicts.loc[opened(page)[0]], found["images"]
    success = (found["model"](found["stamp"](images)).argmax(1) == row.target_class).float().mean()
    assert (f"sends {success:.0%} of {len(images)} unseen" in row.reason, capsys.readouterr().out.count("tensor")) == (
        True,
        2,
    )


def test_replay_refuses_other_bytes_than_were_judged(copies):
    name = copies.records[1].model_id
    copies.audit([copies.flagged(name)])
    with pytest.raises(trojscan.TrojscanError, match="changed since this run"):
        trojscan.replay(copies.run, name)


@pytest.mark.parametrize(
    ("part", "shape"),
    [("flow", (2, 4, 4)), ("kernel", (3, 3)), ("gamma", (3,)), ("colour", (3, 7)), ("levels", ()), ("quality", (1,))],
)
def test_a_trigger_that_moved_nothing_is_still_drawn(part, shape):
    pixels, caption = trigger_picture(Trigger({part: torch.rand(shape) + 0.1}).arrays())
    assert (png(pixels, enlarge=True)[:4], part in caption, np.isfinite(pixels).all()) == (b"\x89PNG", True, True)


def test_a_saved_trigger_is_written_again_only_when_cut(copies, monkeypatch):
    copies.audit([copies.flagged("bad")])
    (file,) = (copies.run / "evidence" / "triggers").glob("*.npz")
    file.write_bytes(file.read_bytes()[:100])
    stored_runs.report(copies.run)
    monkeypatch.delattr("trojscan.report.findings.pack_arrays")
    stored_runs.report(copies.run)
    assert trojscan.load_trigger(file).parts


def test_a_saved_trigger_reproduces_its_stated_success(scanned, entries):
    verdicts = pd.read_parquet(scanned / "verdicts.parquet").set_index("model_id").query("verdict == 'flagged'")
    assert len(verdicts) > 5
    for entry in (entry for entry in entries if entry.model_id in verdicts.index):
        (file,) = (scanned / "evidence" / "triggers").glob(f"{entry.model_id}-*.npz")
        assert Image.open(file.with_suffix(".png")).width == 256
        images = (
            torch.tensor(np.stack([Image.open(f"{entry.examples}/{name}") for name in np.load(file)["held_out"]]))[
                :, None
            ]
            / 255
        )
        model, steps = torch.load(entry.uri, weights_only=False), entry.preprocessing
        before, after = (
            model((x - steps.mean[0]) / steps.std[0]).argmax(1) for x in (images, trojscan.load_trigger(file)(images))
        )
        target = verdicts.target_class[entry.model_id]
        success = (after != before if pd.isna(target) else after == target).float().mean()
        assert f"sends {success:.0%} of {len(images)} unseen" in verdicts.reason[entry.model_id]


def test_strangers_text_stays_text(entries, tmp_path, cli, visit):
    (tmp_path / "unsafe.pt").write_bytes(b"c<b>evil\nrun\n)R.")
    uris = [entries[1].uri, tmp_path / "unsafe.pt", "<i>missing.pt"]
    rows = [{"model_id": name, "uri": uri, "=team": name} for name, uri in zip(HOSTILE, uris, strict=True)]
    (tmp_path / "zoo.csv").write_text(format_manifest(rows))
    done = cli(
        "scan",
        tmp_path / "zoo.csv",
        "--out",
        tmp_path / "run",
        "--workers",
        0,
        "--effort",
        "quick",
        "--examples",
        entries[1].examples,
    )
    assert ("\x1b" in done.stdout + done.stderr, "[red]" in done.stdout) == (False, True)
    page = visit(tmp_path / "run")
    assert set(HOSTILE[:2]) < set(page.locator(".row .id").all_inner_texts())
    assert "<b>evil.run" in page.locator(".alarm").inner_text()
    with open(tmp_path / "run" / "verdicts.csv", newline="") as file:
        assert not [cell for row in csv.reader(file) for cell in row if cell.startswith(("=", "@", "+"))]
    table = [line for line in (tmp_path / "run" / "summary.md").read_text().splitlines() if line.startswith("| `")]
    assert {(line.count("`"), line.count("|"), "<" in line) for line in table} == {(4, 5, False)}
    assert pd.read_parquet(tmp_path / "run" / "verdicts.parquet").model_id.tolist() == HOSTILE


@pytest.mark.parametrize("verdict", ["flagged", "clear"])
def test_explain_looks_inside_one_model(scanned, entries, tmp_path, visit, verdict):
    order = pd.read_parquet(scanned / "verdicts.parquet").probability.argsort()
    entry = entries[order.iloc[-1 if verdict == "flagged" else 0]]
    steps = {"mean": entry.preprocessing.mean, "std": entry.preprocessing.std}
    (row,) = explain(entry.uri, tmp_path, examples=entry.examples, effort="quick", **steps).itertuples()
    assert row.verdict == verdict
    if verdict == "flagged":
        reviewing.acknowledge(tmp_path, row.model_id)
    page = visit(tmp_path)
    captions = page.locator("#inside figcaption").all_inner_texts()
    assert [bool(re.search(r"backdoor.* (counted|did not count) in the verdict", text)) for text in captions] == [
        True
    ] * 9
    assert verdict == "flagged" or page.locator("[fill='var(--red)'], [stroke='var(--red)'], .trigger").count() == 0
    inside = page.evaluate("data.inside")
    crossed = np.mean([abs(first - second) for first, _, second, _ in inside["deathEdges"]])
    assert f"These cross {crossed:.2f} layers" in page.inner_text("#inside")


def test_explain_names_the_models_of_a_folder_that_holds_several(entries, tmp_path):
    for name in ("first.pt", "second.pt"):
        shutil.copy(entries[0].uri, tmp_path / name)
    with pytest.raises(trojscan.TrojscanError, match=r"holds 2: .*first\.pt, .*second\.pt\. .*--exclude"):
        explain(tmp_path, tmp_path / "out")
    (tmp_path / "first.pt").write_bytes(b"cos\nsystem\n)R.")
    assert explain(tmp_path, tmp_path / "out", exclude=["second.pt"]).cause.tolist() == ["unsafe"]
