import csv
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from playwright.sync_api import sync_playwright

import trojscan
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
    page.on("request", lambda request: request.url.endswith("report.html") or problems.append(request.url))
    yield lambda run: page.goto((run / "report.html").as_uri()) and page
    assert problems == []
    page.close()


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
    assert (finding.locator("img").count(), finding.locator("svg").count()) == (9, 3)
    assert "load_trigger" in finding.inner_text()
    assert page.locator("#curves svg").count() == 2
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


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


def test_explain_looks_inside_one_model(entries, tmp_path, cli, visit):
    entry = entries[1]
    normalisation = ["--mean", entry.preprocessing.mean[0], "--std", entry.preprocessing.std[0]]
    assert (
        cli(
            "explain", entry.uri, "--out", tmp_path, "--examples", entry.examples, "--effort", "quick", *normalisation
        ).returncode
        == 1
    )
    page = visit(tmp_path)
    assert page.locator("#depth figure").count() == 8
    assert page.locator("#depth path").count() > 40
    assert json.loads((tmp_path / "summary.json").read_text())["models"] == 1
