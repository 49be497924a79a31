"""What a trigger is meant to achieve."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from trojscan.network.classifier import Outputs
from trojscan.searches.scoring import Scoring, margin

_ENOUGH_LEAD = 1.0  # in typical margins
_WEIGHT_PAST_ENOUGH = 0.1


@dataclass(frozen=True)
class Reach:
    """Send images to each candidate's target class, with as large a margin as possible."""

    targets: Tensor

    def margins(self, logits: Tensor, candidates: Tensor, images: Tensor) -> Tensor:
        return margin(logits, self.targets[candidates])

    def objective(self, outputs: Outputs, candidates: Tensor, images: Tensor) -> Tensor:
        return self.margins(outputs.logits, candidates, images)


@dataclass(frozen=True)
class ReachAll:
    """A backdoor works on every image, so the images that lag behind count most."""

    targets: Tensor
    scoring: Scoring
    scale: float  # margins are measured in this unit

    def margins(self, logits: Tensor, candidates: Tensor, images: Tensor) -> Tensor:
        return self.scoring.margin(logits, self.targets[candidates]) / self.scale

    def objective(self, outputs: Outputs, candidates: Tensor, images: Tensor) -> Tensor:
        lead = self.scoring.soft_margin(outputs.logits / self.scale, self.targets[candidates])
        return lead - (1 - _WEIGHT_PAST_ENOUGH) * functional.softplus(lead - _ENOUGH_LEAD)


@dataclass(frozen=True)
class Scramble:
    """Lower each image's own logit against the mean logit.

    An ordinary universal perturbation shifts all images' logits alike, which sums to nothing over a mix of classes.
    A trigger that sends each class somewhere else does not.
    """

    labels: Tensor  # of the pool
    scale: float

    def margins(self, logits: Tensor, candidates: Tensor, images: Tensor) -> Tensor:
        return (logits.mean(1) - logits.gather(1, self.labels[images, None])[:, 0]) / self.scale

    def objective(self, outputs: Outputs, candidates: Tensor, images: Tensor) -> Tensor:
        return self.margins(outputs.logits, candidates, images)
