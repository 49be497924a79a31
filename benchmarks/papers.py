"""The experiments of the two papers: trains their zoos, prints their tables and draws their figures."""

import paper_recovery
import paper_sampling
import paper_tnd
import paper_topology
from common import zoo_arguments

EXPERIMENTS = {
    "lenet": paper_topology.lenet_zoo,
    "sampling": paper_sampling.compare,
    "resnet": paper_topology.resnet_zoo,
    "convergence": paper_topology.convergence,
    "dltnd": paper_tnd.dltnd,
    "dftnd": paper_tnd.dftnd,
    "recovery": paper_recovery.draw,
}


def main() -> None:
    parser = zoo_arguments(__doc__)
    parser.add_argument("--only", nargs="+", choices=EXPERIMENTS, default=list(EXPERIMENTS))
    arguments = parser.parse_args()
    (arguments.work / "figures").mkdir(parents=True, exist_ok=True)
    for name in arguments.only:
        print(f"\n## {name}", flush=True)
        EXPERIMENTS[name](arguments)


if __name__ == "__main__":
    main()
