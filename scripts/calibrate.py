"""Makes the built-in detector: trains the calibration zoos, scans them under each condition and writes builtin.json.

Every step resumes, so running it again does only what is missing.
"""

import argparse
import json
import logging
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from trojscan.base.settings import Execution, Settings
from trojscan.detector import builtin
from trojscan.detector.reducer import feature_table
from trojscan.lab.architectures import FAMILIES
from trojscan.lab.building import build_zoo, make_plan
from trojscan.lab.scenes import scenes_plan
from trojscan.methods import DEFAULT_METHODS, METHODS, select
from trojscan.methods.inversion import PROBES
from trojscan.run.audit import measure_zoo
from trojscan.run.status import RunClaim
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
LARGE_MODELS = 24
LARGE_SCANS = {"quick": Scan(("inversion",), "quick", True), "synthetic": Scan(("inversion",), "quick", False)}


def with_fewer_examples(entry: ModelEntry) -> ModelEntry:
    """Five images a class, as many users have."""
    fewer = Path(f"{entry.examples}-few")
    if not fewer.exists():
        shutil.copytree(str(entry.examples), fewer, ignore=shutil.ignore_patterns("[5-9].png"))
    return replace(entry, examples=str(fewer))


def measure(scan: Scan, entries: list[ModelEntry], run: str, execution: Execution) -> pd.DataFrame:
    chosen = [entry for entry in entries if entry.label == 0][: scan.clean]
    chosen += [entry for entry in entries if entry.label == 1][: scan.trojaned]
    chosen = [entry if scan.examples else replace(entry, examples=None) for entry in chosen]
    settings = Settings(select(scan.methods), scan.effort)
    with RunClaim(run) as claim:
        records = measure_zoo(chosen, run, settings, execution, claim)
    attacks = pd.Series([record.columns["attack"] == "source_specific" for record in records], name="source_specific")
    return feature_table(records, settings).join(attacks)


def measure_all(scans: dict[str, Scan], entries: list[ModelEntry], work: Path, execution: Execution) -> pd.DataFrame:
    tables = [measure(scan, entries, str(work / name), execution) for name, scan in scans.items()]
    return pd.concat(tables, ignore_index=True)


def small_images(data: list[str], work: Path, execution: Execution) -> dict[str, Any]:
    families = ",".join(family for family in FAMILIES if family != UNSEEN_FAMILY)
    for seed, attacks, members in PARTS:
        manifest = build_zoo(
            make_plan(data, families, attacks, 50_000, None, seed), members, str(work / "zoo"), execution
        )
    entries = [
        with_fewer_examples(entry) if index % 3 == 0 else entry for index, entry in enumerate(list_zoo(manifest))
    ]
    table = measure_all(SCANS, entries, work, execution)
    return builtin.calibrate(table, [name for name in METHODS if table.columns.str.startswith(f"{name}.").any()])


def large_images(signs: str, work: Path, execution: Execution) -> pd.DataFrame:
    manifest = build_zoo(scenes_plan(signs, work, seed=5), range(LARGE_MODELS), str(work / "zoo"), execution)
    return measure_all(LARGE_SCANS, list_zoo(manifest), work, execution)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs=4, required=True, help="MNIST, Fashion-MNIST, CIFAR-10 and GTSRB at 32 pixels")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--large-only", action="store_true", help="refit only the searches for large images")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO)
    work, execution = arguments.work.resolve(), Execution(arguments.workers)
    file = Path(builtin.__file__).with_name(builtin.FILE)
    calibration = (
        json.loads(file.read_text()) if arguments.large_only else small_images(arguments.data, work, execution)
    )
    builtin.add_experts(calibration, large_images(arguments.data[3], work / "large", execution), "inversion", PROBES)
    file.write_text(json.dumps(calibration, separators=(",", ":")).replace("},", "},\n") + "\n")


if __name__ == "__main__":
    main()
