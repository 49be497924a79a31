"""Judges a module that is already in memory."""

import copy
import os
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trojscan.base import storage
from trojscan.base.errors import TrojscanError, UnscannableError
from trojscan.base.hardware import single_threaded
from trojscan.cluster.work import Place
from trojscan.detector.reducer import BUILTIN, judge, verdict_table
from trojscan.jobs.options import Request, make_request
from trojscan.loading.checkpoints import Loaded
from trojscan.loading.input_shapes import settle_shape
from trojscan.methods.runner import run_methods
from trojscan.methods.subject import Evidence, Subject
from trojscan.network.classifier import Classifier
from trojscan.run import sources
from trojscan.run.records import Measurement, Record
from trojscan.run.scanner import make_subject, to_measurement
from trojscan.triggers.trigger import as_function
from trojscan.zoo.columns import parse_cells
from trojscan.zoo.entry import Preprocessing
from trojscan.zoo.examples import MAX_EXAMPLES, Examples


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


def _from_arrays(examples: Any) -> Examples:
    """Images, or (images, labels)."""
    images, labels = examples if isinstance(examples, tuple | list) and len(examples) == 2 else (examples, None)
    images = (
        torch.stack(list(images))
        if isinstance(images, list) and isinstance(images[0], Tensor)
        else torch.as_tensor(images)
    )
    pixels = (images / 255 if images.dtype == torch.uint8 else images).detach().float().cpu().numpy()
    if pixels.ndim != 4 or pixels.shape[1] not in (1, 3) or not len(pixels):
        raise TrojscanError(f"examples must be (images, 1 or 3 channels, rows, columns), not {pixels.shape}")
    if not -1e-3 <= pixels.min() <= pixels.max() <= 1 + 1e-3:
        raise TrojscanError("examples must hold pixels in [0, 1]; give any normalisation as mean and std")
    if labels is not None and np.shape(labels := torch.as_tensor(labels).cpu().numpy()) != (len(pixels),):
        raise TrojscanError(
            f"{len(pixels)} examples need as many class numbers, not an array of shape {np.shape(labels)}"
        )
    kept = np.random.default_rng(0).permutation(len(pixels))[:MAX_EXAMPLES]
    return Examples([str(index) for index in kept], pixels[kept].clip(0, 1), None if labels is None else labels[kept])


def _subject(module: nn.Module, examples: Any, request: Request, threads: int) -> Subject:
    steps = Preprocessing(**parse_cells(request.defaults, "the options"))
    device = next(module.parameters(), torch.empty(0)).device
    module = module.module if isinstance(module, nn.DataParallel) else module
    loaded = Loaded(copy.deepcopy(module).cpu().float().eval())
    if examples is None or isinstance(examples, str | os.PathLike):
        files = None if examples is None else sources.read(sources.example_files(storage.absolute(examples)))
        return make_subject(loaded, steps, files, request.settings, Place(str(device), threads))
    given = _from_arrays(examples)
    channels, rows, columns = given.pixels.shape[1:]
    if steps.input_shape not in (None, (channels, rows, columns)) or steps.resize or steps.crop:
        raise TrojscanError("examples given as arrays are used as they are, so they must have the model's input shape")
    shape = settle_shape(loaded, (channels, rows, columns), None)
    return Subject(Classifier(loaded.module.to(device), shape, steps, device, threads), given, request.settings)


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
