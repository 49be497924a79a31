"""The experiments of the two papers: trains their zoos, prints their tables and draws their figures."""

import argparse
from functools import partial
from pathlib import Path

import paper_recovery
import paper_tnd
import paper_topology
from paper_zoos import DATA, UNIFORM

EXPERIMENTS = {
    **{name: partial(paper_topology.fitted, name) for name in UNIFORM},
    "baselines": paper_topology.baselines,
    "shortcuts": paper_topology.shortcuts,
    "unlabelled": paper_topology.unlabelled,
    "default": paper_topology.beside_the_default,
    "convergence": paper_topology.convergence,
    "accurate": paper_tnd.accurate,
    **{method: partial(paper_tnd.mixed, method) for method in ("dltnd", "dftnd", "nc")},
    "photographs": paper_tnd.photographs,
    "recovery": paper_recovery.draw,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs=len(DATA), required=True, help="MNIST, and CIFAR-10 and GTSRB at 32 pixels")
    parser.add_argument("--work", type=lambda path: Path(path).resolve(), required=True)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--only", nargs="+", choices=EXPERIMENTS, default=list(EXPERIMENTS))
    parser.add_argument(
        "--photographs", help="the manifest of a zoo at 224 pixels, with the column accuracy, for DF-TND"
    )
    arguments = parser.parse_args()
    arguments.data = dict(zip(DATA, arguments.data, strict=True))
    (arguments.work / "figures").mkdir(parents=True, exist_ok=True)
    for name in arguments.only:
        print(f"\n## {name}", flush=True)
        EXPERIMENTS[name](arguments)


if __name__ == "__main__":
    main()
