"""NIST's TrojAI container interface, in its flat form and with `infer` and `configure`."""

import argparse
import json
import logging
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trojscan.base import storage
from trojscan.base.errors import TrojscanError, describe
from trojscan.zoo.layouts import TROJAI_EXAMPLE_FOLDERS, TROJAI_ROUNDS, trojai_round

log = logging.getLogger(__name__)
UNDECIDED = 0.5
_SECONDS = 800  # inside the harness's 15 minutes
_METAPARAMETERS = ("effort", "methods", "seed")
_PATH_FLAGS = (
    "model_filepath result_filepath scratch_dirpath examples_dirpath features_filepath metaparameters_filepath "
    "schema_filepath learned_parameters_dirpath configure_models_dirpath "
    "round_training_dataset_dirpath source_dataset_dirpath"
)


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "trojscan trojai", description=__doc__, allow_abbrev=False, usage="%(prog)s [infer|configure] FLAGS"
    )
    for flag in _PATH_FLAGS.split():
        parser.add_argument(f"--{flag}")
    parser.add_argument("--configure_mode", action="store_true")
    flags, _ = parser.parse_known_args(arguments)  # later rounds add flags
    flags.configure_mode |= list(arguments[:1]) == ["configure"]
    needed = (
        ("configure_models_dirpath", "learned_parameters_dirpath") if flags.configure_mode else ("result_filepath",)
    )
    if missing := [flag for flag in needed if not getattr(flags, flag)]:
        parser.error(f"--{missing[0]} is required")
    return flags


def _metaparameters(flags: argparse.Namespace) -> dict[str, Any]:
    stated = json.loads(Path(flags.metaparameters_filepath).read_text()) if flags.metaparameters_filepath else {}
    # The harness wants a value for each of them, so there is one that leaves the choice to the scan.
    return {name: stated[name] for name in _METAPARAMETERS if stated.get(name, "default") != "default"}


def _features(run: str) -> dict[str, float]:
    from trojscan.run.store import FeatureStore

    networks = FeatureStore(run).read()[0].measurement.networks
    return networks[0].columns() if networks else {}


def _infer(flags: argparse.Namespace, run: str) -> float:
    from trojscan.jobs import scan as pipeline
    from trojscan.zoo.manifest import format_manifest

    learned = storage.join(flags.learned_parameters_dirpath or run, "detector.json")
    options: dict[str, Any] = _metaparameters(flags) | {"detector": learned if storage.exists(learned) else "builtin"}
    beside = [
        storage.join(storage.parent(storage.absolute(flags.model_filepath)), name) for name in TROJAI_EXAMPLE_FOLDERS
    ]
    for folder in filter(None, [flags.examples_dirpath, *beside]):
        if files := list(storage.find(folder)):
            options |= {
                "examples": folder,
                **TROJAI_ROUNDS[trojai_round(storage.name(storage.absolute(folder)), files)],
            }
            break
    (verdict,) = pipeline.scan(flags.model_filepath, run, workers=0, timeout=_SECONDS, **options).to_dict("records")
    log.info("%s: %r", verdict["verdict"], verdict["reason"])
    if flags.features_filepath and (features := _features(run)):
        Path(flags.features_filepath).write_text(format_manifest([features]))
    return UNDECIDED if verdict["verdict"] == "unscanned" else float(verdict["probability"])


def _configure(flags: argparse.Namespace, run: str) -> None:
    from trojscan.jobs import scan as pipeline
    from trojscan.jobs import stored_runs

    pipeline.scan(flags.configure_models_dirpath, run, workers=0, detector="builtin", **_metaparameters(flags))
    stored_runs.fit([run], storage.join(flags.learned_parameters_dirpath, "detector.json"))


def run_container(arguments: Sequence[str]) -> None:
    flags = _parse(arguments)
    if not flags.configure_mode:
        # Written first, so that even a kill leaves a result.
        result = Path(flags.result_filepath)
        result.parent.mkdir(parents=True, exist_ok=True)
        result.write_text(str(UNDECIDED))
    try:
        scratch = storage.absolute(flags.scratch_dirpath or tempfile.gettempdir())
        os.makedirs(scratch, exist_ok=True)
        sys.dont_write_bytecode = True
        tempfile.tempdir = scratch
        os.environ.update(
            TMPDIR=scratch,
            NUMBA_CACHE_DIR=storage.join(scratch, "numba"),
            CUDA_CACHE_PATH=storage.join(scratch, "cuda"),
        )
        if flags.configure_mode:
            _configure(flags, storage.join(scratch, "trojscan-configure"))
        else:
            with tempfile.TemporaryDirectory(prefix="trojscan-") as run:
                result.write_text(str(_infer(flags, run)))
    except Exception as error:
        if flags.configure_mode:
            raise
        # The harness counts a crash and an undecided answer alike, but only one of them leaves a log line.
        log.error("%r", str(error) if isinstance(error, TrojscanError) else describe(error))
