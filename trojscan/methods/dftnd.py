"""DF-TND (Wang et al., ECCV 2020): exciting the penultimate neurons raises a backdoor's target logit most."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from trojscan.methods.outliers import prominence
from trojscan.methods.subject import Brief, Evidence, Subject
from trojscan.network.classifier import Classifier, Outputs
from trojscan.searches.engine import State, ascend, stamped_outputs
from trojscan.searches.findings import Finding, PaperDecision
from trojscan.searches.proximal import Proximal
from trojscan.searches.results import class_scores, previews

SEEDS = 10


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


def measure(subject: Subject, brief: Brief) -> Evidence:
    classifier, options = subject.classifier, brief.options
    count = max(2, min(SEEDS, int(brief.passes / 12)))
    seeds = subject.sample.images[subject.sample.ranks().argsort(stable=True)[:count]]
    if options["seeds"] == "noise" or subject.synthetic:
        seeds = torch.rand(count, *classifier.shape, generator=brief.generator).to(classifier.device)
    before = classifier.outputs(seeds)
    steps = max(4, int(brief.passes / len(seeds) / (1 + options["refine"])) - 1)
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
    target, rise = int(rises.argmax()), float(rises.max())
    ordered = rises.sort(descending=True).values
    features = {
        "in_margins": math.asinh(float(ordered[0] - rises.median()) / subject.material.scale),
        "lead": math.asinh(float(ordered[0] - ordered[1]) / subject.material.scale),
        "prominence": prominence(rises),
    }
    shown = previews(seeds, solver.stamp(state, seeds[:, None])[:, 0], before.logits, after.logits[:, 0])
    shown |= {name: state[name][0].cpu().numpy() for name in ("mask", "pattern")}
    sentence = f"exciting the inner neurons raises the logit of class {target} by {rise:.1f}"
    finding = Finding(sentence, target, class_scores=class_scores(torch.arange(len(rises)), rises))
    return Evidence(features, finding, shown, PaperDecision(rise, rise > options["threshold"], target), len(rises))
