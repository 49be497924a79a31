"""DL-TND (Wang et al., ECCV 2020): at a backdoor's target, universal and per-image perturbations excite alike."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from trojscan.methods.outliers import mad_scores
from trojscan.methods.subject import Brief, Evidence, Subject
from trojscan.network.classifier import Outputs
from trojscan.searches.engine import ascend, draw_picks, stamped_outputs
from trojscan.searches.findings import Finding, PaperDecision
from trojscan.searches.goals import Reach
from trojscan.searches.proximal import Proximal
from trojscan.searches.results import class_scores
from trojscan.searches.scoring import margin
from trojscan.searches.suspects import ranked_targets

MARGIN_FLOOR = 15.0
_AREA = 0.012  # with masks large enough to succeed, every class looks like a target
_THRESHOLD, _MAD_THRESHOLD = 0.7, 2.0
_QUANTILES = (0.25, 0.5, 0.75)
_PER_IMAGE_STEPS = 30
_LEAST_PASSES = 300  # for one class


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


def measure(subject: Subject, brief: Brief) -> Evidence:
    classifier, options = subject.classifier, brief.options
    sample = subject.sample[subject.sample.ranks() < options["images_per_class"]]
    classes = ranked_targets(classifier, sample, 16, brief.generator)[: max(3, int(brief.passes / _LEAST_PASSES))]
    passes = brief.passes / len(classes)
    solver = Proximal(classifier.shape, area=_AREA, rate=0.6)

    each = max(2, min(10, int(passes / 100)))
    everything = torch.ones(len(classes), len(sample))
    picks = draw_picks(everything, max(4, int(0.4 * passes / each)), each, brief.generator)
    start = solver.start(len(classes), brief.generator, classifier.device)
    universal, _ = ascend(
        classifier, solver, start, _Untargeted(classes, sample.labels), sample.images, picks, leaky=True
    )

    others = (sample.labels != classes[:, None]).cpu().float()
    count = max(1, min(int(others.sum(1).min()), int(0.6 * passes / (_PER_IMAGE_STEPS + 1))))
    victims = torch.multinomial(others, count, generator=brief.generator).to(classifier.device)
    start = solver.start(victims.numel(), brief.generator, classifier.device)
    picks = victims.view(1, -1, 1).expand(_PER_IMAGE_STEPS, -1, -1)
    single, _ = ascend(
        classifier, solver, start, _Targeted(classes.repeat_interleave(count)), sample.images, picks, leaky=True
    )

    shared = stamped_outputs(classifier, solver, universal, sample.images[victims])
    own = stamped_outputs(classifier, solver, single, sample.images[victims.view(-1, 1)])
    own_features, clean = own.features.view_as(shared.features), sample.logits[victims]
    alike = functional.cosine_similarity(shared.features, own_features, dim=2)
    # Activations after a ReLU share a large mean, which makes any two look alike; changes of the logits do not.
    changes = functional.cosine_similarity(shared.logits - clean, own.logits.view_as(clean) - clean, dim=2)
    features = {
        f"{name}_q{100 * q:.0f}": -math.log(1.001 - float(values.quantile(q, dim=1).max()))
        for name, values in (("activations", alike), ("changes", changes))
        for q in _QUANTILES
    }
    index, change_index = alike.quantile(options["quantile"], dim=1), changes.quantile(_QUANTILES[0], dim=1)
    best, similarity, outlier = int(change_index.argmax()), float(index.max()), float(mad_scores(index).max())
    target = int(classes[best])
    sentence = (
        f"universal and per-image perturbations act alike for class {target} (similarity {change_index[best]:.2f})"
    )
    statistic, threshold = (outlier, _MAD_THRESHOLD) if options["rule"] == "mad" else (similarity, _THRESHOLD)
    arrays = {name: universal[name][best].cpu().numpy() for name in ("mask", "pattern")}
    return Evidence(
        features,
        Finding(sentence, target, class_scores=class_scores(classes, change_index)),
        arrays | {"activations": torch.stack([shared.features[best, :5], own_features[best, :5]], 1).cpu().numpy()},
        PaperDecision(statistic, statistic > threshold, int(classes[index.argmax()])),
        len(classes),
    )
