"""MM-BD (Wang et al., S&P 2024): from noise, the target class reaches a far larger margin than the others."""

import math

import torch
from scipy.special import gammainc
from torch import Tensor

from trojscan.methods.outliers import prominence
from trojscan.methods.subject import Brief, Evidence, Subject
from trojscan.searches.canvas import Canvas
from trojscan.searches.engine import ascend
from trojscan.searches.findings import Finding, PaperDecision
from trojscan.searches.goals import Reach
from trojscan.searches.results import class_scores
from trojscan.searches.suspects import ranked_targets

_LEAST_STEPS, _MOST_STEPS = 12, 60
_RATE = 0.25
_SIGNIFICANCE = 0.05


def _p_value(margins: Tensor) -> float:
    """Of the largest margin, under a gamma law with the others' mean and variance."""
    others = margins.sort().values[:-1].double()
    if len(others) < 2:
        return 1.0
    scale = float(others.var() / others.mean()) + 1e-12
    return float(1 - gammainc(float(others.mean()) / scale, float(margins.max()) / scale) ** len(margins))


def measure(subject: Subject, brief: Brief) -> Evidence:
    classifier = subject.classifier
    classes = torch.arange(classifier.classes, device=classifier.device)
    if len(classes) > (affordable := max(4, int(brief.passes / _LEAST_STEPS))):
        classes = ranked_targets(classifier, subject.sample, 8, brief.generator)[:affordable]
    starts = math.ceil(brief.passes / len(classes) / _MOST_STEPS)
    steps = max(2, int(brief.passes / len(classes) / starts))
    canvas = Canvas(_RATE)
    # Every class starts from the same noise, so their order does not matter.
    noise = (
        torch.rand(starts, *classifier.shape, generator=brief.generator)
        .repeat(len(classes), 1, 1, 1)
        .to(classifier.device)
    )
    picks = torch.zeros(steps, len(noise), 1, dtype=torch.long)
    _, seen = ascend(
        classifier, canvas, canvas.start(noise), Reach(classes.repeat_interleave(starts)), noise[:1], picks, leaky=True
    )
    margins = seen.amax(0).view(len(classes), starts).amax(1)
    if not seen.diff(dim=0).any():  # the ascent could not move
        return Evidence({})
    margins = margins.clamp_min(1e-3 * margins.abs().max() + 1e-12)

    ordered = margins.sort(descending=True).values
    ratio = float(ordered[0] / ordered[1:].quantile(0.5))
    target, p_value = int(classes[margins.argmax()]), _p_value(margins)
    sentence = f"from noise, class {target} reaches {ratio:.1f} times the usual class's margin"
    return Evidence(
        {
            "over_median": math.log(ratio),
            "over_second": math.log(ordered[0] / ordered[1]),
            "prominence": prominence(margins),
        },
        Finding(sentence, target, class_scores=class_scores(classes, margins / margins.median())),
        paper=PaperDecision(p_value, p_value < _SIGNIFICANCE, target),
        targets=len(classes),
    )
