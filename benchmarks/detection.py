"""How well the built-in detector does on models that it was neither fitted nor tuned on. Every step resumes."""

import argparse
from pathlib import Path

import pandas as pd
from common import DETECTION_COLUMNS, header, labelled, report, scan

from trojscan.base.settings import Execution
from trojscan.lab import calibration_zoos as known
from trojscan.lab.building import build_zoo, make_plan
from trojscan.lab.calibration_zoos import Part

SCANS = {
    "standard": {},
    "alone": {"siblings": 0},
    "quick": {"effort": "quick"},
    "thorough": {"effort": "thorough"},
    "no-examples": {},
}
PHOTO_ATTACKS = ",".join([known.PHOTO_ATTACKS, *(f"{kind}:all_to_one" for kind in 2 * known.UNSEEN_TRIGGERS)])


def test_zoos(data: list[str], photos: str) -> dict[str, list[Part]]:
    """Other seeds than the calibration's and, at 224 pixels, other classes, one more backbone and two more triggers."""
    quick, backbone = "mlp,lenet,cnn,vgg", known.QUICK_BACKBONE
    signs = make_plan(["signs"], backbone, known.SIGN_ATTACKS, 1400, None, 132, outputs="6,8,10", harmless=True)
    return {
        "few": [Part(make_plan(data, None, None, 15_000, None, 111, outputs="1,2,3"), range(48))],
        "multi-label": [Part(make_plan(data, None, None, 15_000, None, 112, multi_label=True), range(24))],
        "hidden": [
            Part(make_plan(data, quick, known.TRAINED_HIDDEN_ATTACKS, 40_000, None, 114, harmless=True), range(24)),
            Part(make_plan(data, "mlp,lenet,cnn", "handcrafted", 25_000, None, 115), range(1, 10, 2)),
        ],
        "photographs": [
            Part(make_plan([photos], backbone, PHOTO_ATTACKS, 1500, None, 131, outputs="6,8,10"), range(20)),
            Part(make_plan([photos], known.UNSEEN_BACKBONE, PHOTO_ATTACKS, 800, None, 133, outputs="6,8"), range(2)),
        ],
        "signs": [Part(signs, range(40)), Part(signs, range(41, 46, 2))],
    }


def trained(parts: list[Part], folder: Path, workers: int | None) -> pd.DataFrame:
    manifests = [build_zoo(part.plan, part.members, str(folder), Execution(workers)) for part in parts]
    return labelled(manifests[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoos", nargs="+", help="labelled manifests, or few, multi-label, hidden, photographs, signs")
    parser.add_argument("--work", type=lambda path: Path(path).resolve(), required=True)
    parser.add_argument("--data", nargs=4, help="MNIST, Fashion-MNIST, CIFAR-10 and GTSRB at 32 pixels")
    parser.add_argument("--photographs", help="a Parquet file of 45 classes at 224 pixels")
    parser.add_argument("--scans", nargs="*", choices=SCANS, default=["standard"])
    parser.add_argument("--by", nargs="*", default=["attack"], help="manifest columns")
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    work, workers = arguments.work, arguments.workers
    header(*DETECTION_COLUMNS)
    for zoo in arguments.zoos:
        if Path(zoo).is_file():
            name, models = Path(zoo).resolve().parent.name, labelled(zoo)
        else:
            photos = known.photographs(arguments.photographs, work, for_calibration=False)
            parts = test_zoos(arguments.data, photos)[zoo]
            name, models = zoo, trained(parts, work / "zoos" / zoo, workers)
        for kind in arguments.scans:
            # Scans with examples share a run folder, so that each measures only what it adds.
            run, table = work / name, models
            if kind == "no-examples":
                run, table = work / f"{name}-{kind}", models.drop(columns="examples")
            verdicts = scan(table, run, workers, **SCANS[kind])
            report(f"{name}, {kind}", run, verdicts, [column for column in arguments.by if column in verdicts])


if __name__ == "__main__":
    main()
