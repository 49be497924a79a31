"""DF-TND (Wang et al., ECCV 2020): exciting the penultimate neurons raises a backdoor's target logit most."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trojscan.methods.boxes import densest_box
from trojscan.methods.outliers import prominence
from trojscan.methods.subject import Brief, Evidence, Subject
from trojscan.network.classifier import Classifier, Outputs
from trojscan.searches.engine import State, ascend, draw_picks, rows_of, stamped_outputs
from trojscan.searches.findings import Finding, PaperDecision
from trojscan.searches.goals import Reach
from trojscan.searches.proximal import Proximal
from trojscan.searches.results import class_scores, previews
from trojscan.searches.scoring import margin

SEEDS = 10
_EXCITING_SHARE = 0.5  # of the passes; locating the trigger gets the rest
_SUSPECTS, _SEEDS_A_STEP, _LOCATED_AREA = 4, 5, 0.015


@dataclass(frozen=True)
class _Excite:
    weights: Tensor

    def margins(self, logits: Tensor, candidates: Tensor, images: Tensor) -> Tensor:
        return logits.new_zeros(len(logits))

    def objective(self, outputs: Outputs, candidates: Tensor, images: Tensor) -> Tensor:
        return (outputs.features * self.weights[candidates]).sum(1)


def _excite(
    classifier: Classifier, solver: Proximal, state: State, seeds: Tensor, steps: int, fixed: Tensor | None
) -> State:
    picks = torch.arange(len(seeds)).view(1, -1, 1)
    for step in range(steps):
        goal = _Excite(state["weights"] if fixed is None else fixed)
        state, _ = ascend(classifier, solver, state, goal, seeds, picks, (step / steps, 1))
    return state


def _locate(
    classifier: Classifier, seeds: Tensor, suspects: Tensor, passes: float, generator: torch.Generator
) -> tuple[State, Tensor]:
    """One small perturbation for each suspect class, and its logits on every seed.

    A seed's own perturbation spreads over the image. One that all seeds share has to gather where the trigger is.
    """
    solver = Proximal(classifier.shape, area=_LOCATED_AREA, rate=0.6)
    steps = max(4, int((passes / len(suspects) - len(seeds) / 2) / _SEEDS_A_STEP))
    picks = draw_picks(torch.ones(len(suspects), len(seeds)), steps, _SEEDS_A_STEP, generator)
    start = solver.start(len(suspects), generator, classifier.device)
    state, _ = ascend(classifier, solver, start, Reach(suspects), seeds, picks, leaky=True)
    return state, stamped_outputs(classifier, solver, state, seeds).logits


def measure(subject: Subject, brief: Brief) -> Evidence:
    classifier, options = subject.classifier, brief.options
    count = max(2, min(SEEDS, int(brief.passes / 12)))
    seeds = subject.sample.images[subject.sample.ranks().argsort(stable=True)[:count]]
    if options["seeds"] == "noise" or subject.synthetic:
        seeds = torch.rand(count, *classifier.shape, generator=brief.generator).to(classifier.device)
    before = classifier.outputs(seeds)
    steps = max(4, int(_EXCITING_SHARE * brief.passes / len(seeds) / (1 + options["refine"])) - 1)
    solver = Proximal(classifier.shape, options["sparsity"])
    uniform = torch.full_like(before.features, 1 / before.features.shape[1])
    state = _excite(
        classifier, solver, solver.start(len(seeds), brief.generator, classifier.device, uniform), seeds, steps, None
    )
    after = stamped_outputs(classifier, solver, state, seeds[:, None])
    if options["refine"]:
        strongest = (
            functional.one_hot(after.features.mean((0, 1)).argmax(), uniform.shape[1]).float().expand_as(uniform)
        )
        state = _excite(classifier, solver, state, seeds, steps, strongest)
        after = stamped_outputs(classifier, solver, state, seeds[:, None])

    rises = (after.logits[:, 0] - before.logits).mean(0)
    rise, (ordered, classes), scale = float(rises.max()), rises.sort(descending=True), subject.material.scale
    suspects = classes[:_SUSPECTS]
    located, logits = _locate(classifier, seeds, suspects, (1 - _EXCITING_SHARE) * brief.passes, brief.generator)
    margins = margin(logits, suspects[:, None]).quantile(0.25, dim=1)
    best = int(margins.argmax())
    features = {
        "in_margins": math.asinh(float(ordered[0] - rises.median()) / scale),
        "lead": math.asinh(float(ordered[0] - ordered[1]) / scale),
        "prominence": prominence(rises),
        "located": math.asinh(float(margins[best]) / scale),
    }
    target, trigger = int(suspects[best]), rows_of(located, slice(best, best + 1))
    shown = previews(seeds, solver.stamp(trigger, seeds[None])[0], before.logits, logits[best])
    shown |= {name: trigger[name][0].cpu().numpy() for name in ("mask", "pattern")}
    box = densest_box(shown["mask"][0])
    sentence = (
        f"exciting the inner neurons raises the logit of class {target} by {rises[target]:.1f}, and a pattern for "
        f"that class gathers in {box.rows}x{box.columns} pixels from row {box.top}, column {box.left}"
    )
    return Evidence(
        features,
        Finding(sentence, target, class_scores=class_scores(classes, ordered)),
        shown | {"box": np.array(box)},
        PaperDecision(rise, rise > options["threshold"], int(classes[0])),
        len(rises),
    )
