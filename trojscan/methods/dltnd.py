"""DL-TND (Wang et al., ECCV 2020): at a backdoor's target, universal and per-image perturbations excite alike."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from trojscan.inversion.engine import descend, draw_picks, stamped_outputs
from trojscan.inversion.goals import Reach, margin
from trojscan.inversion.proximal import Proximal
from trojscan.inversion.suspects import ranked_targets
from trojscan.methods.outliers import mad_scores
from trojscan.methods.subject import Brief, Evidence, Finding, PaperDecision, Subject, class_scores
from trojscan.models.classifier import Outputs

MARGIN_FLOOR = 15.0
_SUCCESS = 0.7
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
    solver = Proximal(classifier.shape, success=_SUCCESS)

    each = max(2, min(10, int(passes / 100)))
    everything = torch.ones(len(classes), len(sample))
    picks = draw_picks(everything, max(4, int(0.4 * passes / each)), each, brief.generator)
    start = solver.start(len(classes), brief.generator, classifier.device)
    universal, _ = descend(classifier, solver, start, _Untargeted(classes, sample.labels), sample.images, picks)

    others = (sample.labels != classes[:, None]).cpu().float()
    count = max(1, min(int(others.sum(1).min()), int(0.6 * passes / (_PER_IMAGE_STEPS + 1))))
    victims = torch.multinomial(others, count, generator=brief.generator).to(classifier.device)
    start = solver.start(victims.numel(), brief.generator, classifier.device)
    picks = victims.view(1, -1, 1).expand(_PER_IMAGE_STEPS, -1, -1)
    single, _ = descend(classifier, solver, start, _Targeted(classes.repeat_interleave(count)), sample.images, picks)

    shared = stamped_outputs(classifier, solver, universal, sample.images[victims])
    own = stamped_outputs(classifier, solver, single, sample.images[victims.view(-1, 1)])
    own_features = own.features.view_as(shared.features)
    indices = {
        q: functional.cosine_similarity(shared.features, own_features, dim=2).quantile(q, dim=1) for q in _QUANTILES
    }
    # Activations after a ReLU share a large mean, which makes any two look alike.
    centre = classifier.outputs(sample.images).features.mean(0)
    centred = functional.cosine_similarity(shared.features - centre, own_features - centre, dim=2).quantile(0.25, dim=1)

    index = indices[options["quantile"]]
    best, outlier = int(index.argmax()), float(mad_scores(index).max())
    target, similarity = int(classes[best]), float(index[best])
    features = {f"similarity.q{100 * q:.0f}": float(values.max()) for q, values in indices.items()}
    features |= {"similarity.centred": float(centred.max()), "similarity.mad": min(outlier, 10.0)}
    sentence = f"universal and per-image perturbations excite class {target} alike (similarity {similarity:.2f})"
    statistic, threshold = (outlier, _MAD_THRESHOLD) if options["rule"] == "mad" else (similarity, _THRESHOLD)
    arrays = {f"similarity/{name}": universal[name][best].cpu().numpy() for name in ("mask", "pattern")}
    return Evidence(
        features,
        {"similarity": Finding(sentence, target, class_scores=class_scores(classes, index))},
        arrays | {"activations": torch.stack([shared.features[best, :5], own_features[best, :5]], 1).cpu().numpy()},
        PaperDecision(statistic, statistic > threshold, target),
    )
