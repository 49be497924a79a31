"""Makes the built-in detector. Without arguments it refits from the shipped features, in seconds.

With --work it first trains the calibration zoos and measures them. Every step resumes, so only what is missing or
changed is done again.
"""

import argparse
import logging
from dataclasses import asdict
from functools import reduce
from importlib.metadata import version
from pathlib import Path

import pandas as pd

from trojscan.base.settings import Execution
from trojscan.detector import calibration
from trojscan.detector.table import Column
from trojscan.lab import calibration_scans, calibration_zoos
from trojscan.lab.building import build_zoo
from trojscan.lab.calibrating import as_json, calibrate
from trojscan.lab.calibration_table import CalibrationTable
from trojscan.lab.calibration_zoos import Part
from trojscan.lab.datasets import dataset_name
from trojscan.lab.reference import reference_features
from trojscan.methods.table import METHODS, choose_methods
from trojscan.zoo.listing import list_zoo

ZOOS = ("small", "stand-ins", "few", "baselines", "large")


def shipped_rows(zoos: dict[str, list[Part]]) -> tuple[pd.DataFrame, dict[str, Column]]:
    """Of these zoos' models, and of the methods that their scans use."""
    table, seeds = CalibrationTable.load(), {part.plan.seed for parts in zoos.values() for part in parts}
    scans = [scan for scan in calibration_scans.SCANS.values() if scan.zoo in zoos]
    methods = {name for scan in scans for name in choose_methods(scan.methods).methods}
    columns = {name: of for name, of in table.columns.items() if of.method in methods}
    rows = table.rows[[calibration_scans.seed_and_index(model)[0] in seeds for model in table.rows.model]]
    rows = rows.drop(columns=table.columns.keys() - columns.keys()).dropna(axis=1, how="all")
    return rows.set_index(calibration_scans.KEY), {name: of for name, of in columns.items() if name in rows}


def measure(data: list[str], photos: str, work: Path, execution: Execution, chosen: list[str]) -> CalibrationTable:
    zoos = {
        "small": calibration_zoos.small_parts(data),
        "stand-ins": calibration_zoos.stand_in_parts(data),
        "few": calibration_zoos.few_class_parts(data),
        "baselines": calibration_zoos.baseline_parts(data),
        "large": calibration_zoos.large_parts(calibration_zoos.photographs(photos, work, for_calibration=True)),
    }
    measured = [shipped_rows({name: parts for name, parts in zoos.items() if name not in chosen})]
    for zoo in chosen:
        manifests = [build_zoo(part.plan, part.members, str(work / zoo), execution) for part in zoos[zoo]]
        scans = [name for name, scan in calibration_scans.SCANS.items() if scan.zoo == zoo]
        measured += [
            calibration_scans.measure(name, list_zoo(manifests[-1]), work / "runs", execution) for name in scans
        ]
    columns = dict(sorted({name: of for _, described in measured for name, of in described.items()}.items()))
    provenance = {
        "versions": {
            name: of.version for name, of in METHODS.items() if any(c.method == name for c in columns.values())
        },
        "libraries": {name: version(name) for name in ("trojscan", "torch", "timm", "numpy")},
        "zoos": [
            asdict(part.plan) | {"data": list(map(dataset_name, part.plan.data)), "members": str(part.members)}
            for parts in zoos.values()
            for part in parts
        ],
        "reference": reference_features(),
    }
    rows = reduce(pd.DataFrame.combine_first, (rows for rows, _ in measured)).copy().sort_index().reset_index()
    return CalibrationTable(rows, columns, provenance)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, help="where the zoos and their runs are kept")
    parser.add_argument("--data", nargs=4, help="MNIST, Fashion-MNIST, CIFAR-10 and GTSRB at 32 pixels")
    parser.add_argument("--photographs", help="a Parquet file of 45 classes at 224 pixels")
    parser.add_argument("--zoos", nargs="+", choices=ZOOS, default=ZOOS, help="the others keep their shipped features")
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO)
    if arguments.work:
        if not arguments.data or not arguments.photographs:
            parser.error("--work needs --data and --photographs")
        work, execution = arguments.work.resolve(), Execution(arguments.workers)
        measure(arguments.data, arguments.photographs, work, execution, arguments.zoos).save()
    Path(calibration.__file__).with_name(calibration.FILE).write_text(as_json(calibrate(CalibrationTable.load())))


if __name__ == "__main__":
    main()
