"""What a trigger is meant to achieve."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from trojscan.network.classifier import Outputs

_SHARPNESS = 4.0  # of the soft maximum over rival classes


def margin(logits: Tensor, classes: Tensor) -> Tensor:
    """By how much each row's class leads the best other one."""
    index = classes.expand(logits.shape[:-1])[..., None]
    return logits.gather(-1, index)[..., 0] - logits.scatter(-1, index, -torch.inf).amax(-1)


@dataclass(frozen=True)
class Reach:
    """Send images to each candidate's target class, with as large a margin as possible."""

    targets: Tensor
    scale: float = 1.0  # margins are measured in this unit

    def margins(self, logits: Tensor, candidates: Tensor, images: Tensor) -> Tensor:
        return margin(logits, self.targets[candidates]) / self.scale

    def objective(self, outputs: Outputs, candidates: Tensor, images: Tensor) -> Tensor:
        return self.margins(outputs.logits, candidates, images)


class ReachAll(Reach):
    """A backdoor works on every image, so the images that lag behind count most."""

    def objective(self, outputs: Outputs, candidates: Tensor, images: Tensor) -> Tensor:
        logits, index = outputs.logits / self.scale, self.targets[candidates, None]
        rivals = (logits.scatter(1, index, -1e4) * _SHARPNESS).logsumexp(1) / _SHARPNESS
        lead = logits.gather(1, index)[:, 0] - rivals
        return lead - 0.9 * functional.softplus(lead - 1)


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
