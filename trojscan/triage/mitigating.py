"""Unlearns a model's triggers until a scan with new seeds no longer flags the copy, or gives up."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from trojscan.base.errors import TrojscanError
from trojscan.base.hardware import single_threaded
from trojscan.cluster.work import Place
from trojscan.detector.fusion import probability
from trojscan.loading.repair_marks import mark_for
from trojscan.loading.rewriting import Rewriter, weight_files
from trojscan.loading.user_code import trusting
from trojscan.methods.plan import LEAST_EXAMPLES
from trojscan.run.choosing import stated_classes
from trojscan.run.fetching import Contents
from trojscan.run.preparing import Prepared
from trojscan.run.scanner import make_subject, prepared_networks
from trojscan.searches.findings import Finding
from trojscan.searches.witnessing import Witness
from trojscan.triage.case import Case
from trojscan.triage.looks import Looker
from trojscan.triage.suspects import Suspect, suspects_of
from trojscan.triage.trainable import Trainable
from trojscan.triage.unlearning import unlearn

log = logging.getLogger(__name__)
_ROUNDS = 3
_HELD_OUT = 5  # one example in this many
_MOST_LOST = 0.05  # of accuracy


@dataclass(frozen=True)
class Mitigation:
    """Pairs hold the original's figure and the copy's, on examples that were held out of the training."""

    held_out: int
    accuracy: tuple[float, float]
    labelled: bool  # if not, the original's answers count as the right ones
    trigger_success: tuple[float, float]  # of the trigger that the scan quoted
    rounds: int
    probability: float  # of a trojan in the copy, by the last scan
    threshold: float


def _suspects(case: Case) -> list[Suspect]:
    """Refuses what no training could mend."""
    if not case.is_flagged:
        raise TrojscanError("it is clear, so there is no trigger to unlearn")
    if (count := len(case.record.measurement.networks)) > 1:
        raise TrojscanError(f"it holds {count} networks; save the one that you deploy alone, and scan that")
    if not (suspects := suspects_of(case.judgement, case.place, case.evidence.arrays)):
        raise TrojscanError("the scan recovered no trigger to unlearn; scan it with more examples or --effort thorough")
    if suspects[0].finding.proven:
        raise TrojscanError("its backdoor is in its graph, where training cannot reach")
    return suspects


def _right_classes(prepared: Prepared, predicted: Tensor) -> Tensor | None:
    """The examples' classes as the model numbers them."""
    if not prepared.examples or (stated := stated_classes(prepared.examples)) is None:
        return None
    names, groups = np.unique(stated, return_inverse=True)
    counts = np.zeros((len(names), max(len(names), prepared.classifier.classes)))
    np.add.at(counts, (groups, predicted.cpu().numpy()), 1)
    return torch.from_numpy(linear_sum_assignment(counts, maximize=True)[1][groups]).to(predicted)


class Mitigator:
    def __init__(self, case: Case, place: Place) -> None:
        self._case, self._place, self._suspects = case, place, _suspects(case)
        self._contents = case.fetch()
        weight_files(files := self._contents.model)
        prepared = self._prepared(files)
        if not prepared.examples or len(prepared.examples.names) < LEAST_EXAMPLES:
            raise TrojscanError(f"it needs {LEAST_EXAMPLES} examples or more, and best ten a class; give --examples")
        if not prepared.source or prepared.source.fixed_batch or not prepared.classifier.has_gradient:
            raise TrojscanError("it cannot be trained, since it has a fixed batch size or no gradient")
        settings, module = case.settings, prepared.source.module
        with trusting(case.entry.architecture, settings.trust_code, settings.trusted_modules, files) as trust:
            self._rewriter = Rewriter(files, module, trust)
        with single_threaded():
            subject = make_subject(prepared, case.entry, settings)
        self._material, self._sample = subject.material, subject.sample
        self._student = Trainable(module, prepared.classifier, self._rewriter.writable, self._sample.images[:8])
        self._truth = None if subject.facts.multi_label else _right_classes(prepared, self._sample.labels)
        self._held_out = torch.zeros_like(self._sample.labels, dtype=torch.bool)
        self._held_out[self._sample.labels.argsort(stable=True)[_HELD_OUT // 2 :: _HELD_OUT]] = True

    def _prepared(self, files: Mapping[str, bytes]) -> Prepared:
        contents: Contents = replace(self._contents, model=files)
        with single_threaded():
            first, *others = prepared_networks(contents, self._case.settings, self._place, keep_source=True)
        if others:
            raise TrojscanError("loaders could take several networks from it; save the one that you deploy alone")
        return first

    def _right(self, model: Witness) -> Tensor:
        if self._truth is not None:
            return (model.clean.argmax(1) == self._truth).float()
        reached = self._material.scoring.reached
        return (reached(model.clean) == reached(self._sample.logits)).all(1).float()

    def _checked_accuracy(self, original: Witness, copy: Witness) -> tuple[float, float]:
        """On the held-out examples. Among so few, a loss counts only if it also passes McNemar's test."""
        right, everything = torch.stack([self._right(original), self._right(copy)]), torch.ones_like(self._held_out)
        for rows, name in ((everything, "examples"), (self._held_out, "held-out examples")):
            (before, after), lost = right[:, rows].mean(1).tolist(), (right[0] - right[1])[rows]
            if before - after > _MOST_LOST and lost.sum() > 2 * lost.abs().sum().sqrt():
                raise TrojscanError(
                    f"unlearning lowers its accuracy on {len(lost)} {name} from {before:.0%} to {after:.0%}; "
                    "give more --examples"
                )
        return before, after

    def _tried(self, model: Witness) -> Finding:
        """On held-out examples, unless none of them is the trigger's victim."""
        victims = self._suspects[0].victims(self._material.scoring, self._sample.logits)
        rows = (unseen if (unseen := victims & self._held_out).any() else victims).nonzero()[:, 0]
        return self._suspects[0].tried_on(model, self._material.scoring, self._sample.images, rows)

    def mitigate(self) -> tuple[dict[str, bytes], Mitigation]:
        """The copy's files, by the names of the original's. Every figure is of those bytes, loaded again."""
        original, looker = Witness(self._material.classifier.logits, self._sample.logits), Looker(self._case, "repair")
        held_out, problem = int(self._held_out.sum()), ""
        for rounds in range(1, _ROUNDS + 1):
            log.info("round %d: unlearning %d trigger(s)", rounds, len(self._suspects))
            unlearn(self._student, self._material, self._sample[~self._held_out], self._suspects)
            changed = self._rewriter.rewritten(self._student.module, mark_for(self._contents.sha256))
            prepared = self._prepared(files := {**self._contents.model, **changed})
            with single_threaded():
                copy = Witness(prepared.classifier.logits, prepared.classifier.logits(self._sample.images))
                accuracy, left = self._checked_accuracy(original, copy), self._tried(copy)
                if left.shows_something:
                    problem = f"its trigger still moves {left.success:.0%} of the images"
                    continue
                look = looker.look(prepared)
            judgement = looker.judge(look.network, self._case.judgement.false_alarm_rate)
            if not (judged := judgement.judged.iloc[0]).flagged:
                success = self._tried(original).success, left.success
                rescan = float(judged.probability), float(probability(judged.threshold))
                return files, Mitigation(held_out, accuracy, self._truth is not None, success, rounds, *rescan)
            problem = f"a scan with new seeds still flags the copy, with probability {judged.probability:.2f}"
            self._suspects += suspects_of(judgement, 0, look.arrays)
        raise TrojscanError(f"after {_ROUNDS} rounds of unlearning, {problem}")
