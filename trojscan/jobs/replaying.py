"""A flagged model, its trigger and the images behind its stated success, ready to call."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from trojscan.base.errors import TrojscanError
from trojscan.base.hardware import single_threaded, usable_cores
from trojscan.cluster.work import Place
from trojscan.jobs.options import Location
from trojscan.jobs.reopening import reopen
from trojscan.run.scanner import make_subject, prepared_network
from trojscan.triggers.trigger import Trigger


class Replay(NamedTuple):
    model: Callable[[Tensor], Tensor]  # images in [0, 1] to logits, with its preprocessing
    images: Tensor  # those that the search never saw
    stamp: Trigger


def replay(run: Location, model_id: str, trust_code: bool = False) -> Replay:
    """Load a model of a finished run on the CPU, as the scan did, with the trigger that its reason quotes.

    The run folder's own word is not enough to run a model's code: that needs `trust_code` again.
    """
    case = reopen(run, model_id, trust_code)
    if not (trigger := Trigger.from_arrays(arrays := case.quoted_arrays())).parts:
        raise TrojscanError(f"this run holds no trigger for {model_id!r}")
    with single_threaded():
        prepared = prepared_network(case.fetch(), case.settings, Place("cpu", usable_cores()), case.network_index)
        subject = make_subject(prepared, case.entry, case.settings)
    if subject.facts.examples != case.network.facts.examples:
        raise TrojscanError(f"the examples of {model_id!r} have changed since this run; scan again")
    images = subject.sample.images
    shown = images[torch.from_numpy(arrays["victims"])] if "victims" in arrays else images
    return Replay(subject.classifier.logits, shown, trigger)
