"""Makes the built-in detector: trains the calibration zoo, scans it under each condition and writes builtin.json.

Every step resumes, so running it again does only what is missing.
"""

import argparse
import json
import logging
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from trojscan.detector import builtin
from trojscan.detector.reducer import feature_table
from trojscan.methods import DEFAULT_METHODS, METHODS, select
from trojscan.run.audit import measure_zoo
from trojscan.run.status import RunClaim
from trojscan.settings import Execution, Settings
from trojscan.synth.architectures import FAMILIES
from trojscan.synth.building import build_zoo, make_plan
from trojscan.zoo.entry import ModelEntry
from trojscan.zoo.listing import list_zoo

# Left out, so that the test zoo can show how the detector does on a family that it never saw.
UNSEEN_FAMILY = "densenet"
HARD_ATTACKS = (
    "patch:source_specific,patch:source_specific,patch:source_specific,patch:all_to_all,patch:all_to_all,"
    "polygon:source_specific,blend:source_specific,blend:all_to_all,periodic:source_specific,pixels:all_to_all"
)
# Seed, attacks and members. Odd members are attacked, so the second part adds trojans alone.
PARTS = [(1, None, [*range(106), *range(200, 309)]), (3, HARD_ATTACKS, list(range(1, 120, 2)))]


@dataclass(frozen=True)
class Scan:
    methods: tuple[str, ...]
    effort: str
    examples: bool
    clean: int | None = None  # how many models of each kind, where all would cost too much
    trojaned: int | None = None


SCANS = {
    "standard": Scan((*DEFAULT_METHODS, "topology_shift", "corr", "weights", "dftnd"), "standard", True),
    "standard-synthetic": Scan((*DEFAULT_METHODS, "dftnd"), "standard", False),
    "quick": Scan(DEFAULT_METHODS, "quick", True, None, 80),
    "quick-synthetic": Scan(DEFAULT_METHODS, "quick", False, 70, 50),
    "thorough": Scan(DEFAULT_METHODS, "thorough", True, 46, 28),
    "baselines": Scan(("nc", "dltnd"), "standard", True, 40, 35),
}


def with_fewer_examples(entry: ModelEntry) -> ModelEntry:
    """Five images a class, as many users have."""
    fewer = Path(f"{entry.examples}-few")
    if not fewer.exists():
        shutil.copytree(str(entry.examples), fewer, ignore=shutil.ignore_patterns("[5-9].png"))
    return replace(entry, examples=str(fewer))


def measure(name: str, entries: list[ModelEntry], work: Path, execution: Execution) -> pd.DataFrame:
    scan, run = SCANS[name], str(work / name)
    chosen = [entry for entry in entries if entry.label == 0][: scan.clean]
    chosen += [entry for entry in entries if entry.label == 1][: scan.trojaned]
    chosen = [entry if scan.examples else replace(entry, examples=None) for entry in chosen]
    settings = Settings(select(scan.methods), scan.effort)
    with RunClaim(run) as claim:
        records = measure_zoo(chosen, run, settings, execution, claim)
    attacks = pd.Series([record.columns["attack"] == "source_specific" for record in records], name="source_specific")
    return feature_table(records, settings).join(attacks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs=4, required=True, help="MNIST, Fashion-MNIST, CIFAR-10 and GTSRB at 32 pixels")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--scans", nargs="+", choices=SCANS, default=list(SCANS))
    parser.add_argument("--measure-only", action="store_true")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO)
    work, execution = arguments.work.resolve(), Execution(arguments.workers)
    families = ",".join(family for family in FAMILIES if family != UNSEEN_FAMILY)
    for seed, attacks, members in PARTS:
        plan = make_plan(arguments.data, families, attacks, 50_000, None, seed)
        manifest = build_zoo(plan, members, str(work / "zoo"), execution)
    entries = [
        with_fewer_examples(entry) if index % 3 == 0 else entry for index, entry in enumerate(list_zoo(manifest))
    ]
    table = pd.concat([measure(name, entries, work, execution) for name in arguments.scans], ignore_index=True)
    if not arguments.measure_only:
        methods = [name for name in METHODS if table.columns.str.startswith(f"{name}.").any()]
        calibration = json.dumps(builtin.calibrate(table, methods), separators=(",", ":"))
        Path(builtin.__file__).with_name(builtin.FILE).write_text(calibration.replace("},", "},\n") + "\n")


if __name__ == "__main__":
    main()
