"""Judges a module that is already in memory."""

import copy
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from trojscan.base import storage
from trojscan.base.errors import TrojscanError, UnscannableError
from trojscan.base.hardware import single_threaded
from trojscan.cluster.work import Place
from trojscan.detector.reducer import BUILTIN, judge, verdict_table
from trojscan.jobs.options import Request, make_request
from trojscan.loading.checkpoints import Loaded
from trojscan.methods.runner import run_methods
from trojscan.methods.subject import Evidence, Subject
from trojscan.run import sources
from trojscan.run.preparing import prepare
from trojscan.run.records import Measurement, Record
from trojscan.run.scanner import to_measurement
from trojscan.triggers.trigger import as_function
from trojscan.zoo.arrays import examples_in_memory
from trojscan.zoo.columns import parse_cells
from trojscan.zoo.entry import Preprocessing
from trojscan.zoo.examples import Examples


@dataclass(frozen=True)
class Verdict:
    verdict: str  # flagged, clear or unscanned
    probability: float | None
    target_class: int | None
    reason: str
    seconds: float
    passes: float
    features: dict[str, float]
    trigger: Any = None  # if flagged with one: a function that stamps images in [0, 1]

    def __getitem__(self, name: str) -> Any:
        """Reads like a row of the verdicts table."""
        return getattr(self, name)


def _subject(module: nn.Module, examples: Any, request: Request, threads: int) -> Subject:
    steps = Preprocessing(**parse_cells(request.defaults, "the options"))
    device = next(module.parameters(), torch.empty(0)).device
    module = module.module if isinstance(module, nn.DataParallel) else module
    loaded = Loaded(copy.deepcopy(module).cpu().float().eval())
    given: Mapping[str, bytes] | Examples | None
    if examples is None or isinstance(examples, str | os.PathLike):
        given = None if examples is None else sources.read(sources.example_files(storage.absolute(examples)))
    else:
        given = examples_in_memory(examples)
        if steps.input_shape not in (None, given.pixels.shape[1:]) or steps.resize or steps.crop:
            raise TrojscanError(
                "examples given as arrays are used as they are, so they must have the model's input shape"
            )
    prepared = prepare(loaded, steps, given, Place(str(device), threads))[0]
    return Subject(prepared.classifier, prepared.examples, request.settings)


def scan_model(module: nn.Module, examples: Any = None, **options: Any) -> Verdict:
    """Judge a module on the device that it is on, and leave it as it was.

    `examples` is a folder, images of shape (n, channels, rows, columns) in [0, 1], or (images, labels).
    The options are those of `trojscan.scan`, such as `mean`, `std`, `effort` and `detector`.
    """
    request, started, threads = make_request(**options), time.perf_counter(), torch.get_num_threads()
    evidence: dict[str, Evidence] = {}
    try:
        with single_threaded(), torch.inference_mode(False), torch.random.fork_rng([]):
            subject = _subject(module, examples, request, threads)
            subject.classifier.deadline = time.monotonic() + request.execution.timeout
            evidence = run_methods(subject, request.settings, request.settings.methods)
        measurement = to_measurement(subject, evidence)
    except UnscannableError as error:
        return Verdict("unscanned", None, None, error.reason, time.perf_counter() - started, 0.0, {})
    return _verdict(measurement, evidence, request, time.perf_counter() - started)


def _verdict(measurement: Measurement, evidence: dict[str, Evidence], request: Request, seconds: float) -> Verdict:
    record = Record("module", "", None, {}, "", "", "", measurement)
    judgement = judge([record], request.settings, request.detector or BUILTIN, request.false_alarm_rate)
    (row,), (judged,) = verdict_table(judgement).to_dict("records"), judgement.judged.to_dict("records")
    arrays = evidence.get(judged["method"], Evidence({})).arrays_of(judged["group"]) if judged["flagged"] else {}
    trigger = as_function(arrays) if arrays else None
    return Verdict(
        row["verdict"],
        row["probability"],
        row["target_class"],
        row["reason"],
        seconds,
        measurement.passes,
        measurement.features,
        trigger,
    )
