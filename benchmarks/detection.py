"""How well the built-in detector does on small models that it was neither fitted nor tuned on. Every step resumes."""

from pathlib import Path

from common import DETECTION_COLUMNS, header, labelled, mixed_zoo, report, scan, show, zoo_arguments

import trojscan
from trojscan.detector.metrics import figures
from trojscan.jobs.stored_runs import rejudge

SCANS = ("standard", "no-examples", "quick", "thorough")
THOROUGH_MODELS = 48  # the last of the zoo, which hold most of its hard trojans


def main() -> None:
    parser = zoo_arguments(__doc__)
    parser.add_argument("--scans", nargs="*", choices=SCANS, default=SCANS)
    parser.add_argument("--public", type=Path, help="a manifest of other people's checkpoints, whose code you trust")
    parser.add_argument("--fit-on", type=Path, help="a labelled manifest to fit a detector on, for the test zoo")
    arguments = parser.parse_args()
    work, workers, models = arguments.work, arguments.workers, mixed_zoo(arguments)
    header(*DETECTION_COLUMNS)
    if "standard" in arguments.scans or arguments.fit_on:
        report("standard", work / "standard", scan(models, work / "standard", workers), ["attack", "family", "dataset"])
    if "no-examples" in arguments.scans:
        report(
            "no examples", work / "no-examples", scan(models.drop(columns="examples"), work / "no-examples", workers)
        )
    if "quick" in arguments.scans:
        report("quick", work / "quick", scan(models, work / "quick", workers, effort="quick"))
    if "thorough" in arguments.scans:
        chosen = models.tail(THOROUGH_MODELS)
        report("thorough", work / "thorough", scan(chosen, work / "thorough", workers, effort="thorough"))
        if "standard" in arguments.scans:
            judged = rejudge(str(work / "standard")).judged
            show("standard, on the same models", figures(judged[judged.index.isin(chosen.index)]))
    if arguments.public:
        report("public", work / "public", scan(labelled(arguments.public), work / "public", workers, trust_code=True))
    if arguments.fit_on:
        report("fitting zoo", work / "fit", scan(labelled(arguments.fit_on), work / "fit", workers), ["attack"])
        trojscan.fit([work / "fit"], detector := work / "fitted.json")
        show("fitted there, applied to the test zoo", figures(rejudge(str(work / "standard"), detector).judged))


if __name__ == "__main__":
    main()
