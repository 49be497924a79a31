"""What a search is given."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from trojscan.base.hardware import upload
from trojscan.base.settings import is_large
from trojscan.network.classifier import Classifier, Outputs
from trojscan.searches.ridge import Ridge, Standardiser
from trojscan.searches.samples import Sample, split, with_shifts
from trojscan.searches.scoring import Scoring

ANY_SOURCE = -1
LEAST_VICTIMS = 2  # unseen images that a trigger is tried on, below which it says nothing
_INNER_DEPTH = 0.9  # as a share of the layers
_WILD_LOGITS = 8.0  # times their spread on clean images


class Material:
    """A classifier and its clean images, which all searches share and none changes."""

    def __init__(
        self, classifier: Classifier, sample: Sample, features: Tensor, scoring: Scoring, scale: float, synthetic: bool
    ) -> None:
        """`features` are the sample's. Margins are measured in units of `scale`."""
        self.classifier, self.sample, self.features, self.scoring = classifier, sample, features, scoring
        self.scale, self.synthetic = scale, synthetic
        self.searched, self.held_out = split(sample)

    @cached_property
    def pool(self) -> Sample:
        return with_shifts(self.searched)

    @cached_property
    def targets(self) -> Tensor:
        """Those that enough images are not at already."""
        searched, held_out = ((~self.scoring.reached(part.logits)).sum(0) for part in (self.searched, self.held_out))
        return ((searched > 0) & (held_out >= LEAST_VICTIMS)).nonzero()[:, 0]

    @cached_property
    def sources(self) -> Tensor:
        """The classes with images to search on and an unseen one."""
        searched = self.searched.labels.unique()
        return searched[torch.isin(searched, self.held_out.labels)]

    @property
    def is_own_witness(self) -> bool:
        """Networks for small images have so few neurons that the ridge explains a backdoor too."""
        return is_large(self.classifier.shape) and not self.synthetic

    @property
    def lacks_rivals(self) -> bool:
        """Too few classes to compare a finding with, so that it is compared with the clean images instead."""
        return self.scoring.has_few_rivals and not is_large(self.classifier.shape)

    @cached_property
    def standardiser(self) -> Standardiser:
        return Standardiser.fit(self.features)

    @cached_property
    def standardised(self) -> Tensor:
        return self.standardiser(self.features)

    @cached_property
    def spacing(self) -> Tensor:
        """The mean distance from a clean image's standardised features to the nearest other one's."""
        return torch.cdist(self.standardised, self.standardised).fill_diagonal_(torch.inf).amin(1).mean()

    @cached_property
    def inner(self) -> Tensor:
        return self.inner_activations(self.sample.images)

    def inner_activations(self, images: Tensor) -> Tensor:
        """A little before the head, where a trigger has not yet merged with its target's own features."""
        layers = self.classifier.layers
        return self.classifier.mean_inputs(images, layers[round(_INNER_DEPTH * (len(layers) - 1))])

    @cached_property
    def ridge(self) -> Ridge:
        return Ridge.fit(self.features, self.sample.logits)

    @cached_property
    def shown(self) -> Tensor:
        """For each target, whether some clean image is at it."""
        return self.scoring.reached(self.sample.logits).any(0)

    @cached_property
    def _clean_residuals(self) -> Tensor:
        return self.sample.logits - self.ridge(self.features)

    def unexplained(self, stamped: Outputs, indices: Tensor) -> Tensor:
        """(..., targets): the lift, over the sample's images at `indices`, that no resemblance to a class explains.

        An ordinary stimulus reaches its target by waking the neurons that the target's own images wake, which the
        ridge foresees. A backdoor has neurons of its own. Nothing can be said of a target without images.
        """
        residuals = self.tamed(stamped.logits) - self.tamed(self.ridge(stamped.features))
        return self.scoring.lifts(residuals - self._clean_residuals[indices]) * self.shown / self.scale

    def victims(self, sources: Tensor, targets: Tensor, images: Sample) -> Tensor:
        """(candidates, images): which images each candidate should move."""
        away = ~self.scoring.reached(images.logits).T[targets]
        return away & ((sources[:, None] == ANY_SOURCE) | (images.labels == sources[:, None]))

    def tamed(self, logits: Tensor) -> Tensor:
        """Scales down the logits of a deep network that blew up on an odd input: they favour a class by accident."""
        if not is_large(self.classifier.shape):
            return logits
        usual = self.scoring.lifts(self.sample.logits).norm(dim=-1).median()
        return logits * (_WILD_LOGITS * usual / self.scoring.lifts(logits).norm(dim=-1, keepdim=True)).clamp(max=1) ** 2

    def lift(self, logits: Tensor, clean: Sample, target: int) -> Tensor:
        """How much the stamped `logits` favour the target more than the `clean` images' do, on average."""
        return self.scoring.lifts(self.tamed(logits) - clean.logits)[:, target].mean() / self.scale

    def margins(self, logits: Tensor, targets: Tensor) -> Tensor:
        return self.scoring.margin(logits, targets) / self.scale


@dataclass(frozen=True)
class Assignment:
    """One search's own budget and randomness. `pairs` says whether it may look for source-specific triggers."""

    material: Material
    passes: float
    generator: torch.Generator
    pairs: bool

    def uniform(self, *size: int) -> Tensor:
        return upload(torch.rand(size, generator=self.generator), self.material.classifier.device)

    def normal(self, *size: int) -> Tensor:
        return upload(torch.randn(size, generator=self.generator), self.material.classifier.device)
