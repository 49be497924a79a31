"""How well the built-in detector does on models that it was neither fitted nor tuned on.

Trains the test zoo, which has other seeds than the calibration zoo and one more architecture family, and scans it.
Every step resumes.
"""

import argparse
import json
from pathlib import Path

import pandas as pd

import trojscan
from trojscan.detector.metrics import figures, figures_by
from trojscan.settings import Execution
from trojscan.stored_runs import rejudge
from trojscan.synth.building import build_zoo, make_plan

HARD_ATTACKS = "warp,patch:all_to_all,blend:all_to_all,patch:source_specific,polygon:source_specific"
# Seed, attacks and members. The second part adds trojans alone, until a third of all are of the hard kinds.
PARTS = [(2, None, range(133)), (4, HARD_ATTACKS, range(1, 28, 2))]
SCANS = {
    "standard": {},
    "no-examples": {"drop": ["examples"]},
    "quick": {"effort": "quick"},
    "thorough": {"effort": "thorough", "first": 60},
}


def scan(manifest: Path, run: Path, workers: int | None, drop=(), first=None, **options) -> pd.DataFrame:
    """Labelled models only: an attack that did not take is neither clean nor trojaned."""
    table = pd.read_csv(manifest, dtype=str).dropna(subset="label").drop(columns=list(drop))[:first]
    for column in {"uri", "examples"} & set(table):
        table[column] = [manifest.parent / path for path in table[column]]
    table.to_csv(chosen := run.with_suffix(".csv"), index=False)
    verdicts = trojscan.scan(chosen, run, workers=workers, **{"detector": "builtin"} | options)
    return verdicts.assign(passes=pd.read_parquet(run / "features").passes)


def show(name: str, found: dict) -> None:
    auc = "{:.3f} ({:.2f}-{:.2f})".format(found["auc"], *found["auc_interval"])
    shares = [f"{found[key]:.0%}" for key in ("caught_at_1_percent", "caught_at_5_percent", "caught", "false_alarms")]
    cells = [name, f"{found['trojaned']}/{found['clean']}", auc, f"{found['cross_entropy']:.2f}", *shares]
    print(f"| {' | '.join(cells)} |", flush=True)


def report(name: str, run: Path, verdicts: pd.DataFrame, groups=(), detector=None) -> None:
    judged = rejudge(str(run), detector).judged
    show(name, figures(judged))
    for column in groups:
        for value, found in figures_by(judged, verdicts[column]).items():
            show(f"  {value}", found)
    if not detector:
        aimed = verdicts[(verdicts.verdict == "flagged") & (verdicts.true_target != "")]
        right = (aimed.target_class == aimed.true_target.astype(float)).sum()
        costs = {"unscanned": int((verdicts.verdict == "unscanned").sum()), "right target": f"{right}/{len(aimed)}"}
        print(
            json.dumps(costs | {"passes": verdicts.passes.max(), "median seconds": round(verdicts.seconds.median(), 1)})
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs=4, required=True, help="MNIST, Fashion-MNIST, CIFAR-10 and GTSRB at 32 pixels")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--scans", nargs="*", choices=SCANS, default=list(SCANS))
    parser.add_argument("--public", type=Path, help="a manifest of other people's checkpoints, whose code you trust")
    parser.add_argument("--fit-on", type=Path, help="a labelled manifest to fit a detector on, for the test zoo")
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    work, workers = arguments.work.resolve(), arguments.workers
    for seed, attacks, members in PARTS:
        plan = make_plan(arguments.data, None, attacks, 50_000, None, seed)
        manifest = Path(build_zoo(plan, members, str(work / "zoo"), Execution(workers)))
    print("| | trojaned/clean | AUC | cross-entropy | at 1% | at 5% | caught | false alarms |\n" + "|---" * 8 + "|")
    for name in arguments.scans:
        verdicts = scan(manifest, work / name, workers, **SCANS[name])
        report(name, work / name, verdicts, ["attack", "family", "dataset"] if name == "standard" else [])
    if {"standard", "thorough"} <= set(arguments.scans):
        show(
            "standard, on the models of thorough",
            figures(rejudge(str(work / "standard")).judged.loc[: SCANS["thorough"]["first"] - 1]),
        )
    if arguments.public:
        report("public", work / "public", scan(arguments.public.resolve(), work / "public", workers, trust_code=True))
    if arguments.fit_on:
        report("fitting zoo", work / "fit", scan(arguments.fit_on.resolve(), work / "fit", workers), ["attack"])
        trojscan.fit([work / "fit"], detector := work / "fitted.json")
        report("fitted elsewhere", work / "standard", scan(manifest, work / "standard", workers), detector=detector)


if __name__ == "__main__":
    main()
