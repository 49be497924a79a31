"""Learns litmus patterns from labelled models, before a scan. It runs in the driver and holds them all in memory."""

import contextlib
import json
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trojscan.base import storage
from trojscan.base.errors import TrojscanError, UnscannableError
from trojscan.base.hardware import local_device, single_threaded
from trojscan.base.settings import Settings, digest
from trojscan.cluster.work import Place
from trojscan.methods.subject import seeded
from trojscan.methods.table import METHODS
from trojscan.methods.ulp import Litmus, centred
from trojscan.network.classifier import Classifier
from trojscan.run import sources
from trojscan.run.records import Task
from trojscan.run.scanner import load_subject
from trojscan.zoo.entry import ModelEntry

log = logging.getLogger(__name__)
PATTERNS = 10
FOLDS = 5
_STEPS, _MODELS_EACH_STEP = 250, 8
_SMOOTHNESS = 1e-6


def learn(classifiers: Sequence[Classifier], labels: Sequence[int], generator: torch.Generator) -> Litmus:
    first = classifiers[0]
    images = torch.rand(PATTERNS, *first.shape, generator=generator).to(first.device).requires_grad_()
    weights = (0.01 * torch.randn(PATTERNS, first.classes, generator=generator)).to(first.device).requires_grad_()
    bias = torch.zeros((), device=first.device, requires_grad=True)
    optimiser = torch.optim.Adam([{"params": [images], "lr": 0.05}, {"params": [weights, bias], "lr": 0.003}])

    def score(logits: Tensor, rows: slice) -> Tensor:
        return (centred(logits) * weights[rows]).sum(1)

    for _ in range(_STEPS):
        optimiser.zero_grad()
        loss = _SMOOTHNESS * (images.diff(dim=2).abs().sum() + images.diff(dim=3).abs().sum())
        for index in torch.randint(len(classifiers), (_MODELS_EACH_STEP,), generator=generator).tolist():
            gradient, outputs = classifiers[index].gradient(images, lambda found, rows: score(found.logits, rows))
            # The last term is zero, and carries the model's gradient back to the images.
            log_odds = score(outputs.logits, slice(None)).sum() + bias + (gradient * (images - images.detach())).sum()
            loss = loss + torch.nn.functional.softplus(log_odds * (1 - 2 * labels[index])) / _MODELS_EACH_STEP
        loss.backward()
        optimiser.step()
        images.data.clamp_(0, 1)
    return Litmus(images.detach(), weights.detach(), bias.item())


def _load(labelled: list[tuple[ModelEntry, Any]], settings: Settings) -> dict[str, tuple[Classifier, int]]:
    """By hash. Models that cannot be loaded are left to the scan to report."""
    loaded = {}
    for entry, files in labelled:
        with contextlib.suppress(UnscannableError):
            subject = load_subject(Task(entry, *files), settings, Place(local_device(), 1))
            loaded[subject.sha256 or ""] = subject.classifier, int(entry.label or 0)
    return loaded


def fold_of_each(labels: Mapping[str, int]) -> dict[str, int]:
    """By hash. Each fold gets its share of both labels."""
    return {sha: place % FOLDS for place, sha in enumerate(sorted(labels, key=lambda sha: (labels[sha], sha)))}


def _learn_folds(loaded: dict[str, tuple[Classifier, int]], seed: int) -> dict[str, Any]:
    counts = Counter(label for _, label in loaded.values())
    if min(counts[0], counts[1]) < 10:
        raise TrojscanError(
            "ulp needs a detector that holds its patterns, or ten clean and ten trojaned labelled models"
        )
    if len({(classifier.shape, classifier.classes) for classifier, _ in loaded.values()}) > 1:
        raise TrojscanError("ulp needs labelled models of one input shape and class count")
    held_out = fold_of_each({sha: label for sha, (_, label) in loaded.items()})
    folds = []
    for fold in range(FOLDS):
        log.info("learning litmus patterns, set %d of %d", fold + 1, FOLDS)
        classifiers, labels = zip(*(loaded[sha] for sha in held_out if held_out[sha] != fold), strict=True)
        folds.append(learn(classifiers, labels, seeded(seed, "ulp")).to_data())
    return {"folds": folds, "held_out": held_out}


def with_patterns(settings: Settings, entries: list[ModelEntry], run: str) -> Settings:
    """The settings with ulp's patterns among its options. They are relearned when the labelled models change."""
    entries = [entry for entry in entries if entry.label is not None]
    labelled = [
        (entry, found)
        for entry, found in zip(entries, sources.locate(entries), strict=True)
        if isinstance(found, tuple)
    ]
    stamps = sorted(
        digest(model.stamp, entry.label, entry.architecture, entry.preprocessing.stated())
        for entry, (model, _) in labelled
    )
    location = storage.join(run, "evidence", f"litmus-{digest(stamps, settings.seed, METHODS['ulp'].version)}.json")
    if not storage.exists(location):
        with single_threaded():
            storage.write_bytes(location, json.dumps(_learn_folds(_load(labelled, settings), settings.seed)).encode())
    return replace(settings, methods=settings.methods | {"ulp": json.loads(storage.read_bytes(location))})
