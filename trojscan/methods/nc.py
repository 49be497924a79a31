"""Neural Cleanse (Wang et al., S&P 2019): a backdoor's target needs a far smaller mask than the other classes."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from trojscan.methods.outliers import mad_scores
from trojscan.methods.subject import Brief, Evidence, Subject
from trojscan.network.classifier import Outputs
from trojscan.searches.engine import Feedback, State, ascend, draw_picks
from trojscan.searches.findings import Finding, PaperDecision
from trojscan.searches.goals import Reach
from trojscan.searches.results import class_scores
from trojscan.searches.suspects import ranked_targets
from trojscan.triggers.steps import stamp

_RATE, _BETAS = 0.1, (0.5, 0.9)
_PATIENCE = 5
_FIRST_PENALTY = 1e-3
_LEAST_PASSES = 200  # for one class


class _CrossEntropy(Reach):
    def objective(self, outputs: Outputs, candidates: Tensor, images: Tensor) -> Tensor:
        return -functional.cross_entropy(outputs.logits, self.targets[candidates], reduction="none")


def _squash(raw: Tensor) -> State:
    """Channel 0 is the mask, shared by all of the pattern's channels."""
    values = (raw.tanh() + 1) / 2
    return {"mask": values[:, :1], "pattern": values[:, 1:]}


@dataclass(frozen=True)
class _AdamMask:
    def start(self, raw: Tensor) -> State:
        scalar = raw.new_zeros(len(raw), 1, 1, 1)
        counters = dict.fromkeys(("steps", "streak", "penalty"), scalar)
        return {
            "raw": raw,
            "first": 0 * raw,
            "second": 0 * raw,
            "best": raw,
            "norm": scalar + raw[0, 0].numel(),
        } | counters

    def stamp(self, state: State, images: Tensor) -> Tensor:
        return stamp(_squash(state["raw"]), images)

    def step(self, state: State, feedback: Feedback) -> State:
        raw, penalty, steps = state["raw"], state["penalty"], state["steps"] + 1
        mask, pattern = _squash(raw).values()
        met = ((feedback.margins > 0).float().mean(1) >= 0.99).view_as(penalty)
        norm = mask.sum((1, 2, 3), keepdim=True)
        better = met & (norm < state["norm"])

        mask_slope = (feedback.gradient * (pattern[:, None] - feedback.images)).mean(1).sum(1, keepdim=True) - penalty
        slope = torch.cat([mask_slope, feedback.gradient.mean(1) * mask], 1) * (1 - raw.tanh() ** 2) / 2
        first, second = torch.lerp(slope, state["first"], _BETAS[0]), torch.lerp(slope**2, state["second"], _BETAS[1])
        move = first / (1 - _BETAS[0] ** steps) / ((second / (1 - _BETAS[1] ** steps)).sqrt() + 1e-8)

        streak = torch.where(met, state["streak"].clamp(min=0) + 1, state["streak"].clamp(max=0) - 1)
        raised = torch.where(penalty > 0, 2 * penalty, _FIRST_PENALTY)
        return {
            "raw": raw + _RATE * move,
            "first": first,
            "second": second,
            "best": torch.where(better, raw, state["best"]),
            "norm": torch.where(better, norm, state["norm"]),
            "steps": steps,
            "streak": streak * (streak.abs() < _PATIENCE),
            "penalty": torch.where(
                streak >= _PATIENCE, raised, torch.where(streak <= -_PATIENCE, penalty / 2**1.5, penalty)
            ),
        }


def measure(subject: Subject, brief: Brief) -> Evidence:
    classifier, sample = subject.classifier, subject.sample
    classes = ranked_targets(classifier, sample, 16, brief.generator)[: max(3, int(brief.passes / _LEAST_PASSES))]
    passes = brief.passes / len(classes)
    each = max(2, min(32, int(passes / 150)))
    picks = draw_picks(sample.labels != classes[:, None], max(4, int(passes / each)), each, brief.generator)
    channels, rows, columns = classifier.shape
    raw = (1.98 * torch.rand(len(classes), 1 + channels, rows, columns, generator=brief.generator) - 0.99).atanh()
    state, _ = ascend(
        classifier,
        _AdamMask(),
        _AdamMask().start(raw.to(classifier.device)),
        _CrossEntropy(classes),
        sample.images,
        picks,
    )

    norms = state["norm"].flatten().clamp_min(1e-3)
    best, anomaly = int(norms.argmin()), float(mad_scores(-norms).max())
    target, smallest = int(classes[best]), float(norms[best])
    features = {
        "anomaly": math.asinh(anomaly),
        "below_median": math.log(float(norms.median()) / smallest),
        "smallness": math.log(rows * columns / smallest),
    }
    sentence = (
        f"a mask of {smallest:.0f} pixels reaches class {target}, where the usual class needs {norms.median():.0f}"
    )
    return Evidence(
        features,
        Finding(sentence, target, class_scores=class_scores(classes, mad_scores(-norms))),
        {name: part[best].cpu().numpy() for name, part in _squash(state["best"]).items()},
        PaperDecision(anomaly, anomaly > 2, target),
        len(classes),
    )
