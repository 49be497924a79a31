"""The report for 10,000 models, made of copies of a real run's: its time, its size, and how quickly it responds."""

import argparse
import itertools
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from playwright.sync_api import sync_playwright

from trojscan.jobs import stored_runs
from trojscan.run.store import FeatureStore

MODELS = 10_000


def respond(page_file: Path) -> None:
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page()
        actions = {
            "open": lambda: page.goto(page_file.as_uri()),
            "sort by name": lambda: page.click("[data-sort=id]"),
            "filter": lambda: page.fill("#search", "patch"),
            "open a row": lambda: page.click("tr.row"),
        }
        for name, action in actions.items():
            started = time.perf_counter()
            action()
            print(f"{name}: {time.perf_counter() - started:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a finished run folder on this machine")
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(shutil.copytree(parser.parse_args().run, Path(scratch, "run")))
        store = FeatureStore(str(run))
        copies = zip(range(MODELS), itertools.cycle(store.read()))
        store.compact([replace(record, model_id=f"{record.model_id}-{number}") for number, record in copies])
        started = time.perf_counter()
        flagged = (stored_runs.report(run).verdict == "flagged").sum()
        seconds, size = time.perf_counter() - started, (run / "report.html").stat().st_size
        print(f"{flagged} of {MODELS} flagged: read, judged and reported in {seconds:.1f} s, {size / 1e6:.1f} MB")
        respond(run / "report.html")


if __name__ == "__main__":
    main()
