"""DL-TND (Wang et al., ECCV 2020): at a backdoor's target, universal and per-image perturbations excite alike."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from trojscan.methods.outliers import mad_scores
from trojscan.methods.subject import Brief, Evidence, Subject
from trojscan.network.classifier import Classifier, Outputs
from trojscan.searches.engine import State, ascend, draw_picks, rows_of, stamped_outputs
from trojscan.searches.findings import Finding, PaperDecision
from trojscan.searches.goals import Reach
from trojscan.searches.proximal import Proximal
from trojscan.searches.results import class_scores
from trojscan.searches.samples import Sample
from trojscan.searches.scoring import margin
from trojscan.searches.suspects import ranked_targets

MARGIN_FLOOR = 15.0
_AREA = 0.015  # with masks large enough to succeed, every class looks like a target
_THRESHOLD, _MAD_THRESHOLD = 0.7, 2.0
_QUANTILES = (0.25, 0.5, 0.75)
_LEAST_PASSES = 300  # for one class
_UNIVERSAL_SHARE = 0.55
_LEAD_IN = 0.7  # of a universal perturbation's steps
_MOST_UNIVERSAL_STEPS = 150  # further passes go to restarts
_LEAST_PER_IMAGE_STEPS, _MOST_VICTIMS = 25, 48


@dataclass(frozen=True)
class _Untargeted:
    """Move every image away from its class, except those of the candidate's own class, which must stay."""

    classes: Tensor
    labels: Tensor

    def margins(self, logits: Tensor, candidates: Tensor, images: Tensor) -> Tensor:
        own = margin(logits, self.labels[images])
        return torch.where(self.labels[images] == self.classes[candidates], own, -own)

    def objective(self, outputs: Outputs, candidates: Tensor, images: Tensor) -> Tensor:
        return self.margins(outputs.logits, candidates, images).clamp(max=MARGIN_FLOOR)


class _Targeted(Reach):
    def objective(self, outputs: Outputs, candidates: Tensor, images: Tensor) -> Tensor:
        return super().objective(outputs, candidates, images).clamp(max=MARGIN_FLOOR)


def _universal(
    classifier: Classifier, solver: Proximal, sample: Sample, classes: Tensor, passes: float, generator: torch.Generator
) -> State:
    """The restarts of each class in turn, for `passes` a class.

    An untargeted perturbation settles on whichever class is easiest at first, which is often not the backdoor's. So
    each is first led towards its own class, and stays there only if nothing else draws it away.
    """
    each = max(2, min(16, int(passes / 70)))
    restarts = math.ceil(passes / each / _MOST_UNIVERSAL_STEPS)
    steps, owners = max(4, int(passes / each / restarts)), classes.repeat_interleave(restarts)
    picks, led = draw_picks(torch.ones(len(owners), len(sample)), steps, each, generator), int(_LEAD_IN * steps)
    state = solver.start(len(owners), generator, classifier.device)
    state, _ = ascend(classifier, solver, state, _Targeted(owners), sample.images, picks[:led], (0, _LEAD_IN), True)
    goal = _Untargeted(owners, sample.labels)
    return ascend(classifier, solver, state, goal, sample.images, picks[led:], (_LEAD_IN, 1), True)[0]


def _per_image(
    classifier: Classifier, solver: Proximal, sample: Sample, classes: Tensor, passes: float, generator: torch.Generator
) -> tuple[Tensor, Outputs]:
    """(classes, victims): images of other classes, and their outputs once each has been pushed to the class alone."""
    others = (sample.labels != classes[:, None]).cpu().float()
    count = max(1, min(int(others.sum(1).min()), _MOST_VICTIMS, int(passes / (_LEAST_PER_IMAGE_STEPS + 1))))
    victims = torch.multinomial(others + 1e-12, count, generator=generator).to(classifier.device)
    picks = victims.view(1, -1, 1).expand(max(_LEAST_PER_IMAGE_STEPS, int(passes / count) - 1), -1, -1)
    start, goal = (
        solver.start(victims.numel(), generator, classifier.device),
        _Targeted(classes.repeat_interleave(count)),
    )
    state, _ = ascend(classifier, solver, start, goal, sample.images, picks, leaky=True)
    found = stamped_outputs(classifier, solver, state, sample.images[victims.view(-1, 1)])
    return victims, Outputs(*(values.view(*victims.shape, -1) for values in found))


def _index(similarities: Tensor, quantile: float) -> Tensor:
    """From (restarts, classes, victims) to each class's best restart."""
    return similarities.quantile(quantile, dim=2).amax(0)


def measure(subject: Subject, brief: Brief) -> Evidence:
    classifier, options, generator = subject.classifier, brief.options, brief.generator
    sample = subject.sample[subject.sample.ranks() < options["images_per_class"]]
    budget = options["passes"] or brief.passes
    classes = ranked_targets(classifier, sample, 16, generator)[: max(3, int(budget / _LEAST_PASSES))]
    solver, passes = Proximal(classifier.shape, area=_AREA, rate=0.6), budget / len(classes)
    universal = _universal(classifier, solver, sample, classes, _UNIVERSAL_SHARE * passes, generator)
    victims, own = _per_image(classifier, solver, sample, classes, (1 - _UNIVERSAL_SHARE) * passes, generator)

    restarts = len(universal["mask"]) // len(classes)
    each_restart = [rows_of(universal, slice(first, None, restarts)) for first in range(restarts)]
    stamped = [stamped_outputs(classifier, solver, state, sample.images[victims]) for state in each_restart]
    shared = Outputs(*map(torch.stack, zip(*stamped, strict=True)))
    # The paper enlarges both perturbations until they work. At a fixed size, two that do nothing would look alike.
    worked = (own.logits.argmax(2) == classes[:, None]) & (shared.logits.argmax(3) != sample.labels[victims])
    alike = functional.cosine_similarity(shared.features, own.features, dim=-1) * worked
    means, restart_of = alike.mean(2).max(0)
    indices = {f"activations_q{100 * q:.0f}": _index(alike, q) for q in _QUANTILES} | {"activations_mean": means}
    # This one still ranks the models in which no perturbation worked.
    clean = subject.material.features[sample.indices[victims]]
    indices["changes_mean"] = functional.cosine_similarity(shared.features - clean, own.features - clean, dim=-1).mean(
        2
    )
    features = {name: -math.log(1.001 - float(values.max())) for name, values in indices.items()}

    index = _index(alike, options["quantile"])
    similarity, outlier = float(index.max()), float(mad_scores(index).max())
    statistic, threshold = (outlier, _MAD_THRESHOLD) if options["rule"] == "mad" else (similarity, _THRESHOLD)
    best = int(means.argmax())  # a quantile is zero for every class where few perturbations work
    restart, target = int(restart_of[best]), int(classes[best])
    sentence = f"universal and per-image perturbations act alike for class {target} (similarity {means[best]:.2f})"
    arrays = {name: each_restart[restart][name][best] for name in ("mask", "pattern")}
    arrays["activations"] = torch.stack([shared.features[restart, best, :5], own.features[best, :5]], 1)
    return Evidence(
        features,
        Finding(sentence, target, class_scores=class_scores(classes, means)),
        {name: values.cpu().numpy() for name, values in arrays.items()},
        PaperDecision(statistic, statistic > threshold, int(classes[index.argmax()])),
        len(classes),
    )
