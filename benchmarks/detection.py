"""How well the built-in detector does on models that it was neither fitted nor tuned on. Every step resumes."""

import argparse
from pathlib import Path

import pandas as pd
from common import DETECTION_COLUMNS, header, labelled, report, scan

from trojscan.base.settings import Execution
from trojscan.lab import calibration_zoos as known
from trojscan.lab.attacks import HIDDEN_KINDS
from trojscan.lab.building import build_zoo, make_plan
from trojscan.lab.calibration_zoos import Part, by_attack

SCANS = {
    "standard": {},
    "alone": {"siblings": 0},
    "quick": {"effort": "quick"},
    "thorough": {"effort": "thorough"},
    "no-examples": {},
}
PHOTO_ATTACKS = ",".join([known.PHOTO_ATTACKS, *(f"{kind}:all_to_one" for kind in 2 * known.UNSEEN_TRIGGERS)])

BACKBONES = {  # by seed, with the number of models
    141: ("timm:mobilenetv3_large_100.ra_in1k", 2),
    142: ("timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k", 2),
    143: ("timm:resnet18.a1_in1k", 2),
    145: (known.QUICK_BACKBONE, 6),
    146: ("timm:mobilenetv3_large_100.ra_in1k", 4),
}
# For each attack, the attempts that it takes to get 15 working trojans from these seeds.
MIXED = known.MIXED | {"warp:all_to_one": 35, "patch:source_specific": 24, "patch:all_to_all": 33}
HIDDEN = dict.fromkeys(HIDDEN_KINDS, 15) | {"adaptive_blend": 24, "sample_specific": 21, "handcrafted": 20}


def test_zoos(data: list[str], photos: str) -> dict[str, list[Part]]:
    """Other seeds than the calibration's and, at 224 pixels, other classes and two more backbones and triggers."""
    quick, varied, backbone = known.QUICK_FAMILIES, known.VARIED_FAMILIES, known.QUICK_BACKBONE
    signs = make_plan(["signs"], backbone, known.SIGN_ATTACKS, 1400, None, 132, outputs="6,8,10", harmless=True)
    hundred = make_plan(data[:2], quick, None, 30_000, None, 174, outputs="100")
    return {
        "few": [Part(make_plan(data, quick, None, 10_000, None, 175, outputs="1,2,3"), range(72))],
        "multi-label": [Part(make_plan(data, quick, None, 10_000, None, 172, multi_label=True), range(32))],
        "43-classes": [Part(make_plan(data[3:], varied, None, 18_000, None, 173), range(36))],
        "100-classes": [Part(hundred, range(8)), Part(hundred, range(8, 30, 2))],
        "mixed": known.mixed_parts(data, 180, MIXED),
        "hidden": by_attack(make_plan(data[:2], "mlp,lenet,cnn", None, 16_000, None, 160, harmless=True), HIDDEN, 20),
        "photographs": [
            Part(make_plan([photos], backbone, PHOTO_ATTACKS, 1500, None, 131, outputs="6,8,10"), range(20)),
            Part(make_plan([photos], known.UNSEEN_BACKBONE, PHOTO_ATTACKS, 800, None, 133, outputs="6,8"), range(2)),
            *(
                Part(make_plan([photos], name, PHOTO_ATTACKS, 1200, None, seed, outputs="6,8,10"), range(models))
                for seed, (name, models) in BACKBONES.items()
            ),
        ],
        "signs": [Part(signs, range(40)), Part(signs, range(41, 46, 2))],
    }


def trained(parts: list[Part], folder: Path, workers: int | None) -> pd.DataFrame:
    manifests = [build_zoo(part.plan, part.members, str(folder), Execution(workers)) for part in parts]
    return labelled(manifests[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoos", nargs="+", help="labelled manifests, or names from `test_zoos`")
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
