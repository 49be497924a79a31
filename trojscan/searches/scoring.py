"""What it means for an image to reach a target, with one class for each image or with several labels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trojscan.searches.catalogue import FEW_CLASSES

_SHARPNESS = 4.0  # of the soft maximum over rival classes


def margin(logits: Tensor, classes: Tensor) -> Tensor:
    """By how much each row's class leads the best other one."""
    index = classes.expand(logits.shape[:-1])[..., None]
    return logits.gather(-1, index)[..., 0] - logits.scatter(-1, index, -torch.inf).amax(-1)


@dataclass(frozen=True)
class Scoring:
    """Each class is a target. Logits are (..., classes), and a tensor of targets broadcasts over their rows."""

    classes: int

    @property
    def targets(self) -> int:
        return self.classes

    @property
    def has_few_rivals(self) -> bool:
        return self.classes <= FEW_CLASSES

    def margin(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Above zero where the target is reached."""
        return margin(logits, targets)

    def every_margin(self, logits: Tensor) -> Tensor:
        """(..., targets)."""
        first, second = logits.topk(2).values.split(1, -1)
        return logits - torch.where(logits == first, second, first)

    def soft_margin(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Like `margin`, with a gradient for every close rival. Logits are (images, classes)."""
        rivals = (logits.scatter(1, targets[:, None], -1e4) * _SHARPNESS).logsumexp(1) / _SHARPNESS
        return logits.gather(1, targets[:, None])[:, 0] - rivals

    def reached(self, logits: Tensor) -> Tensor:
        """(..., targets): which ones each image is at."""
        return logits.argmax(-1, keepdim=True) == torch.arange(self.classes, device=logits.device)

    def lifts(self, change: Tensor) -> Tensor:
        """(..., targets): how much a change of the logits favours each."""
        return (change - change.mean(-1, keepdim=True)) * self.classes / (self.classes - 1)

    def typical_margin(self, logits: Tensor) -> float:
        return max(float(margin(logits, logits.argmax(1)).median()), 1e-6)

    def class_of(self, target: int) -> int:
        return target

    def name(self, target: int) -> str:
        return f"class {target}"


class MultiLabelScoring(Scoring):
    """Each label gives two targets: first all of them switched on, then all switched off."""

    @property
    def targets(self) -> int:
        return 2 * self.classes

    @property
    def has_few_rivals(self) -> bool:
        return True

    def margin(self, logits: Tensor, targets: Tensor) -> Tensor:
        return self.lifts(logits).gather(-1, targets.expand(logits.shape[:-1])[..., None])[..., 0]

    def every_margin(self, logits: Tensor) -> Tensor:
        return self.lifts(logits)

    def soft_margin(self, logits: Tensor, targets: Tensor) -> Tensor:
        return self.margin(logits, targets)

    def reached(self, logits: Tensor) -> Tensor:
        return self.lifts(logits) > 0

    def lifts(self, change: Tensor) -> Tensor:
        return torch.cat([change, -change], -1)

    def typical_margin(self, logits: Tensor) -> float:
        return max(float(logits.abs().median()), 1e-6)

    def class_of(self, target: int) -> int:
        return target % self.classes

    def name(self, target: int) -> str:
        return f"label {self.class_of(target)} switched {'on' if target < self.classes else 'off'}"
