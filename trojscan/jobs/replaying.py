"""A flagged model, its trigger and the images behind its stated success, ready to call."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from trojscan.base import storage
from trojscan.base.errors import TrojscanError, UnscannableError
from trojscan.base.hardware import single_threaded, usable_cores
from trojscan.cluster.work import Place
from trojscan.jobs.options import Location
from trojscan.jobs.stored_runs import place_of, rejudge
from trojscan.run import sources
from trojscan.run.description import RunDescription
from trojscan.run.evidence import EvidenceReader
from trojscan.run.records import Task
from trojscan.run.scanner import load_subject
from trojscan.triggers.trigger import Trigger
from trojscan.zoo.listing import list_zoo


class Replay(NamedTuple):
    model: Callable[[Tensor], Tensor]  # images in [0, 1] to logits, with its preprocessing
    images: Tensor  # those that the search never saw
    stamp: Trigger


def replay(run: Location, model_id: str, trust_code: bool = False) -> Replay:
    """Load a model of a finished run on the CPU, as the scan did, with the trigger that its reason quotes.

    The run folder's own word is not enough to run a model's code: that needs `trust_code` again.
    """
    run = storage.absolute(run)
    description, judgement = RunDescription.load(run), rejudge(run)
    place = place_of([record.model_id for record in judgement.records], model_id)
    record, (reading, group, _) = judgement.records[place], judgement.quoted(place) or (None, "", None)
    arrays = EvidenceReader(run).arrays(reading, group)
    if not (trigger := Trigger.from_arrays(arrays)).parts:
        raise TrojscanError(f"this run holds no trigger for {model_id!r}")
    if not description.zoo:
        raise TrojscanError("this run does not name its zoo; scan again")
    entries = list_zoo(description.zoo, description.defaults, description.exclude)
    if not (entry := next((entry for entry in entries if entry.model_id == record.model_id), None)):
        raise TrojscanError(f"{model_id!r} is no longer in {description.zoo}")
    if isinstance(found := sources.locate([entry])[0], UnscannableError):
        raise found
    modules = description.settings.trusted_modules if trust_code else ()
    settings = replace(description.settings, trust_code=trust_code, trusted_modules=modules)
    with single_threaded():
        subject = load_subject(
            Task(entry, *found), settings, Place("cpu", usable_cores()), judgement.judged.network[place]
        )
    network = judgement.network(place)
    if subject.sha256 != record.sha256 or not network or subject.facts.examples != network.facts.examples:
        raise TrojscanError(f"{model_id!r} or its examples have changed since this run; scan again")
    images = subject.sample.images
    shown = images[torch.from_numpy(arrays["victims"])] if "victims" in arrays else images
    return Replay(subject.classifier.logits, shown, trigger)
