"""What the detection benchmarks share: the test zoo, scans of labelled models, and table rows."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

import trojscan
from trojscan.base.settings import Execution
from trojscan.detector.metrics import figures, figures_by
from trojscan.jobs.stored_runs import rejudge
from trojscan.lab.building import build_zoo, make_plan

HARD_ATTACKS = "warp,patch:all_to_all,blend:all_to_all,patch:source_specific,polygon:source_specific"
# Seed, attacks and members. The second part adds trojans alone, until a third of all are of the hard kinds.
PARTS = [(2, None, range(133)), (4, HARD_ATTACKS, range(1, 28, 2))]
DETECTION_COLUMNS = ("", "trojaned/clean", "AUC", "cross-entropy", "at 1%", "at 5%", "caught", "false alarms")
TIMED_COLUMNS = ("seconds", "peak GB", "passes", "verdict", "probability")


def zoo_arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", nargs=4, required=True, help="MNIST, Fashion-MNIST, CIFAR-10 and GTSRB at 32 pixels")
    parser.add_argument("--work", type=lambda path: Path(path).resolve(), required=True)
    parser.add_argument("--workers", type=int)
    return parser


def labelled(manifest: str | Path) -> pd.DataFrame:
    """An attack that did not take is neither clean nor trojaned."""
    table = pd.read_csv(manifest, dtype=str).dropna(subset="label").reset_index(drop=True)
    for column in {"uri", "examples", "trigger_file"} & set(table):
        table[column] = table[column].map(lambda path: str(Path(manifest).resolve().parent / path), "ignore")
    return table


def mixed_zoo(arguments: argparse.Namespace) -> pd.DataFrame:
    """Small models with other seeds than the calibration zoo's, and one more architecture family."""
    for seed, attacks, members in PARTS:
        plan = make_plan(arguments.data, None, attacks, 50_000, None, seed)
        manifest = build_zoo(plan, members, str(arguments.work / "zoo"), Execution(arguments.workers))
    return labelled(manifest)


def scan(models: pd.DataFrame, run: Path, workers: int | None, **options: Any) -> pd.DataFrame:
    """The verdicts, with each model's passes, details and features."""
    run.parent.mkdir(parents=True, exist_ok=True)
    models.to_csv(manifest := run.with_suffix(".csv"), index=False)
    verdicts = trojscan.scan(manifest, run, workers=workers, **{"detector": "builtin"} | options)
    measured = pd.read_parquet(run / "features").set_index("model_id")
    return verdicts.join(measured.filter(regex=r"\.|^passes$|^details$"), on="model_id")


def command(*arguments: object) -> tuple[float, float]:
    """Seconds from start to exit, and peak gigabytes."""
    started = time.perf_counter()
    process = subprocess.Popen(
        [Path(sys.executable).with_name("trojscan"), *map(str, arguments)], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(status) in (0, 1), arguments
    return time.perf_counter() - started, usage.ru_maxrss / 1e6


def timed_scan(name: str, location: object, run: Path, *options: object) -> None:
    """One model through the command line, as a row under `TIMED_COLUMNS`."""
    seconds, peak = command("scan", location, "--out", run, "--workers", 0, *options)
    (found,) = pd.read_parquet(run / "verdicts.parquet").itertuples()
    (passes,) = pd.read_parquet(run / "features").passes
    verdict = f"flagged for class {found.target_class}" if found.verdict == "flagged" else found.verdict
    row(name, f"{seconds:.0f}", f"{peak:.1f}", f"{passes:.0f}", verdict, f"{found.probability:.2f}")


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


def show(name: str, found: dict[str, Any]) -> None:
    auc = "{:.3f} ({:.2f}-{:.2f})".format(found["auc"], *found["auc_interval"])
    shares = [f"{found[key]:.0%}" for key in ("caught_at_1_percent", "caught_at_5_percent", "caught", "false_alarms")]
    row(name, f"{found['trojaned']}/{found['clean']}", auc, f"{found['cross_entropy']:.2f}", *shares)


def report(name: str, run: Path, verdicts: pd.DataFrame, groups: Iterable[str] = ()) -> None:
    judged = rejudge(str(run)).judged
    show(name, figures(judged))
    for column in groups:
        for value, found in figures_by(judged, verdicts[column]).items():
            show(f"  {value}", found)
    aimed = verdicts[(verdicts.verdict == "flagged") & (verdicts.true_target.fillna("") != "")]
    costs = {
        "unscanned": int((verdicts.verdict == "unscanned").sum()),
        "right target": f"{(aimed.target_class == aimed.true_target.astype(float)).sum()}/{len(aimed)}",
        "passes": verdicts.passes.max(),
        "median seconds": round(verdicts.seconds.median(), 1),
    }
    print(json.dumps(costs), flush=True)
