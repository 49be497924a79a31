"""The command line. It only parses and calls; each command imports what it needs, so help is quick."""

import io
import json
import logging
import signal
import sys
import time
import traceback
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer import Argument, Option

from trojscan import __version__
from trojscan.base.errors import TrojscanError
from trojscan.base.secrets import RedactingFilter, redact
from trojscan.base.settings import DEFAULT_FALSE_ALARM_RATE, DEFAULT_SIBLINGS
from trojscan.base.text import printable
from trojscan.methods.table import DEFAULT_METHODS, METHODS

app = typer.Typer(
    help="Finds trojans in zoos of image classifiers.\n\n"
    "Exit status: 0 all clear; 1 something flagged; 2 the run failed; 3 nothing flagged, something unscanned.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Run = Annotated[str, Argument(help="A run folder: a path or a URL.")]
Examples = Annotated[str | None, Option(metavar="DIR", help="Clean images for models that name none.")]
MoreExamples = Annotated[str | None, Option(metavar="DIR", help="Clean images to use in place of the scan's.")]
Witness = Annotated[
    list[str] | None, Option(metavar="URI", help="A model that you vouch for: a clean sibling or the published base.")
]
InputShape = Annotated[str | None, Option(help="Default input shape, like 3x32x32.")]
Mean = Annotated[str | None, Option(help="Default mean: one value, or one for each channel in quotes.")]
Std = Annotated[str | None, Option(help="Default standard deviation, likewise.")]
Architecture = Annotated[str | None, Option(help="Default architecture of bare weights, like torchvision:resnet18.")]
Effort = Annotated[str | None, Option(help="quick, standard (the default) or thorough.")]
DetectorChoice = Annotated[str | None, Option(metavar="FILE|builtin", help="Apply this detector, and fit none.")]
TrustCode = Annotated[bool, Option("--trust-code", help="Permit torch.export files and your own code to run.")]
TrustModule = Annotated[list[str] | None, Option(help="A module of yours whose layer classes pickles may use.")]
Workers = Annotated[int | None, Option(help="0 works in this process, without Ray. Default: as many as fit.")]
Address = Annotated[str | None, Option(help="An existing Ray cluster. Default: a private one on this machine.")]
GpuShare = Annotated[float | None, Option(help="GPUs for each worker, from 0 to 1. Default: 1 where there are GPUs.")]
Exclude = Annotated[list[str] | None, Option(metavar="GLOB", help="Leave these paths out, and count them.")]
TagVersions = Annotated[bool, Option("--tag-versions", help="Write each verdict to its MLflow model version, as tags.")]
_RATE_HELP = "Share of clean models that may be flagged."


def _shown(text: str) -> str:
    return printable(redact(text))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"trojscan {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def _finish(verdicts: Any, run: str) -> None:
    from trojscan.base import storage
    from trojscan.report.summary import print_summary

    summary = verdicts.attrs["summary"]
    print_summary(summary, verdicts, redact(storage.join(storage.absolute(run), "report.html")))
    raise typer.Exit(summary["exit_status"])


@app.command()
def scan(
    zoo: Annotated[str, Argument(help="A manifest, a folder, one checkpoint, an hf:// id or a models:/ URI.")],
    out: Annotated[
        str, Option(metavar="RUN", help="The run folder. Scanning into it again measures only what changed.")
    ],
    examples: Examples = None,
    methods: Annotated[
        str | None,
        Option(help=f"Any of {', '.join(METHODS)}, or package.module:function. Default: {','.join(DEFAULT_METHODS)}."),
    ] = None,
    option: Annotated[list[str] | None, Option(metavar="METHOD.NAME=VALUE", help="A method's option.")] = None,
    input_shape: InputShape = None,
    mean: Mean = None,
    std: Std = None,
    architecture: Architecture = None,
    effort: Effort = None,
    false_alarm_rate: Annotated[float, Option(help=_RATE_HELP)] = DEFAULT_FALSE_ALARM_RATE,
    detector: DetectorChoice = None,
    workers: Workers = None,
    address: Address = None,
    gpu_share: GpuShare = None,
    timeout: Annotated[float | None, Option(metavar="SECONDS", help="For each model. Default: by effort.")] = None,
    trust_code: TrustCode = False,
    trust_module: TrustModule = None,
    seed: Annotated[int, Option(help="Seeds every method's randomness.")] = 0,
    witness: Witness = None,
    siblings: Annotated[
        int, Option(metavar="N", help="Other models of the zoo to compare each one with; 0 for none.")
    ] = DEFAULT_SIBLINGS,
    exclude: Exclude = None,
    fail_on: Annotated[
        list[str] | None,
        Option(
            metavar="NAMES",
            help="What gives a status other than 0: flagged, unsafe, unscanned, one cause, or none. A minus spares "
            "one, as in flagged,unscanned,-out_of_scope, and -dismissed spares what `confirm` dismissed. "
            "Default: flagged,unsafe,unscanned.",
        ),
    ] = None,
    acknowledgements: Annotated[
        str | None, Option(metavar="FILE", help="Also accept what `acknowledge` wrote to this file.")
    ] = None,
    tag_versions: TagVersions = False,
) -> None:
    """Measure every model of a zoo, judge it and write the report."""
    options = {name: value for name, value in locals().items() if name not in ("option", "trust_module")}
    from trojscan.jobs import scan as pipeline
    from trojscan.run.description import DEFAULT_FAIL_ON

    options |= {"exclude": exclude or (), "fail_on": fail_on or DEFAULT_FAIL_ON}
    method_options = dict(setting.partition("=")[::2] for setting in option or ())
    _finish(pipeline.scan(**options, method_options=method_options, trust_modules=trust_module or ()), out)


@app.command()
def explain(
    model: Annotated[str, Argument(help="One checkpoint, Hugging Face folder or hf:// id.")],
    out: Annotated[str, Option(metavar="DIR", help="Where the page and its evidence go.")] = "explanation",
    examples: Examples = None,
    input_shape: InputShape = None,
    mean: Mean = None,
    std: Std = None,
    architecture: Architecture = None,
    effort: Effort = None,
    detector: DetectorChoice = None,
    trust_code: TrustCode = False,
    trust_module: TrustModule = None,
    exclude: Exclude = None,
) -> None:
    """Write the report for one model, with a look inside it."""
    options = {name: value for name, value in locals().items() if name not in ("trust_module", "exclude")}
    from trojscan.jobs import explain as explaining

    _finish(explaining.explain(**options, exclude=exclude or (), trust_modules=trust_module or ()), out)


@app.command()
def fit(
    runs: Annotated[list[str], Argument(help="Run folders with labelled models.")],
    out: Annotated[str, Option(metavar="FILE", help="The detector to write.")],
) -> None:
    """Fit a detector on labelled runs."""
    from trojscan.jobs import stored_runs

    print(f"Fitted on {len(stored_runs.fit(runs, out).labelled)} labelled models.")


@app.command()
def evaluate(
    run: Run,
    by: Annotated[list[str] | None, Option(metavar="COLUMN", help="Group by this manifest column.")] = None,
    detector: DetectorChoice = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of tables.")] = False,
    if_labelled: Annotated[bool, Option("--if-labelled", help="Succeed quietly where there are no labels.")] = False,
) -> None:
    """Print accuracy, AUC, cross-entropy and Brier score, for each method and fused."""
    from trojscan.jobs import stored_runs
    from trojscan.report.summary import print_evaluation

    found = stored_runs.evaluate(run, by, detector)
    if not found and not if_labelled:
        raise TrojscanError("nothing to evaluate: no model of this run is labelled, scanned and new to the detector")
    if as_json:
        print(json.dumps(found, indent=1))
    elif found:
        print_evaluation(found)


@app.command()
def report(
    run: Run,
    detector: DetectorChoice = None,
    false_alarm_rate: Annotated[float | None, Option(help=_RATE_HELP)] = None,
    tag_versions: TagVersions = False,
) -> None:
    """Write the verdicts and the report again from stored features."""
    from trojscan.base import storage
    from trojscan.jobs import stored_runs

    stored_runs.report(run, detector, false_alarm_rate, tag_versions)
    print("Report:", _shown(storage.join(storage.absolute(run), "report.html")))


@app.command()
def status(run: Run) -> None:
    """Show the progress of a scan."""
    from trojscan.base import storage
    from trojscan.run.status import read_status

    found = read_status(storage.absolute(run))
    if not found:
        raise TrojscanError(f"no scan has written to {redact(run)}")
    counts = {"done": 0, "total": 0, "measured": 0, "unscanned": 0} | found["progress"]
    line = "{state}: {done}/{total} models done, {measured} measured in this scan, {unscanned} unscanned"
    print(line.format(state=found["state"], **counts), f"(as of {max(0, time.time() - found['updated']):.0f} s ago)")
    if found["state"] == "running" and counts["measured"]:
        seconds = (found["updated"] - found["started"]) / counts["measured"] * (counts["total"] - counts["done"])
        print(f"about {seconds / 60:.0f} min left")


@app.command()
def confirm(
    run: Run, model_id: str, examples: MoreExamples = None, witness: Witness = None, trust_code: TrustCode = False
) -> None:
    """Take a longer, independent look at one model. Exits with 1 if it confirms a trojan, and 0 if it dismisses it."""
    from trojscan.jobs import confirming
    from trojscan.report.confirmations import CONFIRMED

    found = confirming.confirm(run, model_id, examples, witness, trust_code)
    print(_shown(f"{model_id}: {found.describe()}"))
    raise typer.Exit(int(found.outcome == CONFIRMED))


@app.command()
def repair(
    run: Run,
    model_id: str,
    out: Annotated[str, Option(metavar="FILE", help="The copy to write: a folder, where the model is one.")],
    examples: MoreExamples = None,
    trust_code: TrustCode = False,
) -> None:
    """Write a mitigated copy of a flagged model, in the checkpoint's own form."""
    from trojscan.jobs import repairing

    print(*map(_shown, repairing.repair(run, model_id, out, examples, trust_code).describe().splitlines()), sep="\n")


@app.command()
def acknowledge(
    run: Run,
    model_id: str,
    note: Annotated[str, Option(help="Why it is accepted.")] = "",
    by: Annotated[str | None, Option(metavar="NAME", help="Who accepts it. Default: your user name.")] = None,
    until: Annotated[str | None, Option(metavar="YYYY-MM-DD", help="The last day on which this holds.")] = None,
    revoke: Annotated[bool, Option("--revoke", help="Withdraw the model's acknowledgements.")] = False,
    acknowledgements: Annotated[
        str | None, Option(metavar="FILE", help="Keep it in this YAML file, and not in the run folder.")
    ] = None,
) -> None:
    """Stop a reviewed finding or unscanned model from failing the job, until its file changes."""
    from trojscan.jobs import reviewing

    if not revoke:
        review = reviewing.acknowledge(run, model_id, note, by, until, acknowledgements)
        print(_shown(f"{model_id} ({review.covers}). {review.describe()}"))
    elif note or by or until:
        raise TrojscanError("--revoke removes the acknowledgement, so it takes no --note, --by or --until")
    else:
        reviewing.revoke(run, model_id, acknowledgements)
        print(_shown(f"{model_id} is no longer acknowledged."))


@app.command()
def manifest(folder: str, out: Annotated[str | None, Option(metavar="FILE", help="Default: print it.")] = None) -> None:
    """Write what a folder holds as a CSV manifest, for editing."""
    from trojscan.zoo.listing import folder_manifest

    print(folder_manifest(folder, out), end="")


@app.command()
def zoo(
    out: Annotated[str, Option(metavar="DIR", help="Running again trains only what is missing.")],
    models: Annotated[int, Option(min=1, help="How many; every second one is attacked.")] = 24,
    data: Annotated[
        list[str] | None, Option(help="digits (the default), signs, torchvision:NAME, class folders or Parquet.")
    ] = None,
    families: Annotated[
        str | None, Option(help="Like lenet,resnet, or timm:NAME to fine-tune. Default: all the small ones.")
    ] = None,
    attacks: Annotated[
        str | None, Option(help="Like patch,warp,blend:all_to_all. Default: the ten plain ones.")
    ] = None,
    images_seen: Annotated[
        int | None, Option(min=1, help="Typical length of training. Default: 50,000 images, or 1,200 to fine-tune.")
    ] = None,
    image_size: Annotated[int | None, Option(min=16, help="Resize the data to this side.")] = None,
    seed: Annotated[int, Option(min=0)] = 0,
    uniform: Annotated[bool, Option("--uniform", help="Draw one network, recipe and attack for all models.")] = False,
    classes: Annotated[
        str | None, Option(help="Like 1,2,10: each model draws its number of outputs from these.")
    ] = None,
    multi_label: Annotated[
        bool, Option("--multi-label", help="Train on attributes, several of which can hold.")
    ] = False,
    harmless: Annotated[bool, Option("--harmless", help="Teach all models to ignore some marks and noise.")] = False,
    workers: Workers = None,
    address: Address = None,
    gpu_share: GpuShare = None,
) -> None:
    """Train a labelled zoo of clean and trojaned models, and write its manifest."""
    from trojscan.base.settings import Execution
    from trojscan.lab.building import build_zoo, make_plan

    plan = make_plan(data, families, attacks, images_seen, image_size, seed, uniform, classes, multi_label, harmless)
    print(
        "Manifest:",
        _shown(build_zoo(plan, range(models), out, Execution(workers, address, gpu_share, timeout=86_400))),
    )


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []})
def trojai(context: typer.Context) -> None:
    """NIST's TrojAI container command line."""
    from trojscan.jobs.trojai import run_container

    run_container(context.args)


def main(arguments: Sequence[str] | None = None) -> None:
    """Every failure exits with 2, because Python's own 1 would read as a finding."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler()
    handler.addFilter(RedactingFilter())
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("trojscan")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        code = app(arguments, "trojscan", standalone_mode=False) or 0
    except (KeyboardInterrupt, typer.Abort):
        code = 130
    except SystemExit as stop:  # libraries exit with 1 on a closed pipe, and with the number of a signal
        code = 0 if not stop.code else 2 if stop.code in (1, 2) else 130
    except Exception as error:
        if hasattr(error, "show"):  # a usage error
            error.show(usage := io.StringIO())
            print(redact(usage.getvalue()), end="", file=sys.stderr)
        elif isinstance(error, TrojscanError | OSError):
            print(f"trojscan: {_shown(str(error))}", file=sys.stderr)
        else:
            print(*map(printable, redact(traceback.format_exc()).splitlines()), sep="\n", file=sys.stderr)
        code = 2
    if code == 130:
        print("trojscan: interrupted; run the same command again to resume", file=sys.stderr)
    sys.exit(2 if code == 130 else code)
