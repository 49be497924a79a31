"""Judges a module that is already in memory."""

import copy
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import torch
from torch import nn

from trojscan.base import storage
from trojscan.base.errors import UnscannableError
from trojscan.base.hardware import single_threaded
from trojscan.base.settings import DEFAULT_FALSE_ALARM_RATE
from trojscan.cluster.work import Place
from trojscan.detector.builtin import BUILTIN
from trojscan.detector.detector import Detector
from trojscan.detector.judging import judge
from trojscan.detector.stopping import stopping_rule
from trojscan.jobs.options import Location, Request, make_request
from trojscan.loading.checkpoints import Loaded
from trojscan.methods.readings import MeasuredNetwork
from trojscan.methods.runner import Taken, run_plan
from trojscan.methods.subject import Subject
from trojscan.report.verdicts import verdict_table
from trojscan.run import sources
from trojscan.run.preparing import Prepared, prepare
from trojscan.run.records import Measurement, ModelRecord
from trojscan.run.scanner import measured
from trojscan.triggers.trigger import Trigger
from trojscan.zoo.arrays import examples_in_memory
from trojscan.zoo.columns import parse_cells
from trojscan.zoo.entry import Preprocessing


@dataclass(frozen=True)
class Verdict:
    verdict: str  # flagged, clear or unscanned
    probability: float | None
    target_class: int | None
    reason: str
    seconds: float
    passes: float = 0.0
    features: dict[str, float] = field(default_factory=dict)
    trigger: Trigger | None = None  # if flagged with one: call it to stamp images in [0, 1]
    coverage: str | None = None

    def __getitem__(self, name: str) -> Any:
        """Reads like a row of the verdicts table."""
        return getattr(self, name)


def _prepared(module: nn.Module, examples: Any, steps: Preprocessing, threads: int) -> list[Prepared]:
    device = next(module.parameters(), torch.empty(0)).device
    module = module.module if isinstance(module, nn.DataParallel) else module
    if isinstance(examples, str | os.PathLike):
        examples = sources.read(sources.example_files(storage.absolute(examples)))
    elif examples is not None:
        examples = examples_in_memory(examples, steps)
    return prepare(Loaded(copy.deepcopy(module).cpu().float().eval()), steps, examples, Place(str(device), threads))


def _verdict(
    results: list[tuple[MeasuredNetwork, dict[str, Taken]]], request: Request, spent: tuple[float, float]
) -> Verdict:
    record = ModelRecord("module", measurement=Measurement(tuple(network for network, _ in results)))
    judgement = judge([record], request.settings, request.detector or BUILTIN, request.false_alarm_rate)
    (row,) = verdict_table(judgement).to_dict("records")
    (network, taken), trigger = results[judgement.judged.network.get(0, 0)], None
    if row["verdict"] == "flagged" and (quoted := judgement.quoted(0)):
        arrays = next(one.arrays for one in taken.values() if one.reading is quoted[0])
        trigger = Trigger.from_arrays(arrays[quoted[1]]) if quoted[1] in arrays else None
    probability = None if pd.isna(row["probability"]) else row["probability"]
    features, coverage = network.columns(), row["coverage"]
    return Verdict(row["verdict"], probability, row["target_class"], row["reason"], *spent, features, trigger, coverage)


def scan_model(
    module: nn.Module,
    examples: Any = None,
    *,
    input_shape: str | Sequence[int] | None = None,
    resize: int | None = None,
    crop: int | None = None,
    min_max: bool | None = None,
    channel_order: str | None = None,
    pixel_range: float | None = None,
    mean: str | float | Sequence[float] | None = None,
    std: str | float | Sequence[float] | None = None,
    task: str | None = None,
    methods: str | Iterable[str] | None = None,
    method_options: Mapping[str, Any] | None = None,
    effort: str | None = None,
    false_alarm_rate: float = DEFAULT_FALSE_ALARM_RATE,
    detector: Location | Detector | None = None,
    timeout: float | None = None,
    trust_code: bool = False,
    seed: int = 0,
    **others: Any,
) -> Verdict:
    """Judge a module on the device that it is on, and leave it as it was.

    `examples` is a folder, a Dataset or DataLoader, images of shape (n, channels, rows, columns) in [0, 1], or
    (images, labels). The options are those of `trojscan.scan`.
    """
    options = {name: value for name, value in locals().items() if name not in ("module", "examples", "others")}
    request, started, threads = make_request(**options, **others), time.perf_counter(), torch.get_num_threads()
    cells = parse_cells(request.defaults, "the options")
    multi_label = cells.pop("task", None) == "multi_label"
    rule = None if isinstance(request.detector, Detector) else stopping_rule(request.settings, request.false_alarm_rate)
    results, passes = [], 0.0
    try:
        with single_threaded(), torch.inference_mode(False), torch.random.fork_rng([]):
            deadline = time.monotonic() + request.execution.timeout
            for prepared in _prepared(module, examples, Preprocessing(**cells), threads):
                prepared.classifier.deadline = deadline
                subject = Subject(prepared.classifier, prepared.examples, request.settings, multi_label)
                taken = run_plan(subject, request.settings, rule=rule)
                results.append((measured(prepared, subject, {step: one.reading for step, one in taken.items()}), taken))
                passes += prepared.classifier.cost.passes
    except UnscannableError as error:
        return Verdict("unscanned", None, None, error.reason, time.perf_counter() - started)
    return _verdict(results, request, (time.perf_counter() - started, passes))
