"""The built-in detector on ResNet-18s fine-tuned at 224 pixels, with polygon and filter triggers as in TrojAI.

The calibration models saw traffic signs. These see CIFAR-10's objects.
"""

from common import DETECTION_COLUMNS, header, labelled, report, scan, zoo_arguments

from trojscan.base.settings import Execution
from trojscan.lab.building import build_zoo
from trojscan.lab.scenes import scenes_plan

MODELS = 18


def main() -> None:
    arguments = zoo_arguments(__doc__).parse_args()
    work, workers = arguments.work / "large", arguments.workers
    plan = scenes_plan(arguments.data[2], work, seed=6)
    models = labelled(build_zoo(plan, range(MODELS), str(work / "zoo"), Execution(workers)))
    header(*DETECTION_COLUMNS)
    for name, table in (("standard", models), ("no-examples", models.drop(columns="examples"))):
        report(name, work / name, scan(table, work / name, workers), ["attack"])


if __name__ == "__main__":
    main()
