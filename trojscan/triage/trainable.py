"""A copy of a network that can be trained, with the conventions of its `Classifier`."""

import copy
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor, nn

from trojscan.network.classifier import Classifier
from trojscan.network.outputs import as_logits, rows_of_scores

# What undoes a trailing softmax or sigmoid.
_UNSQUASHINGS: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda scores: scores,
    lambda scores: scores.clamp_min(1e-30).log(),
    partial(torch.logit, eps=1e-7),
)


class Trainable:
    """Pixels in [0, 1] to logits. It stays in eval mode: a few examples would spoil its batch-norm statistics."""

    def __init__(self, module: nn.Module, classifier: Classifier, names: Iterable[str], images: Tensor) -> None:
        """Only the parameters with these `names` change. `images` are a few ordinary ones."""
        self.module = copy.deepcopy(module).to(classifier.device).requires_grad_(False)
        self.parameters = [self.module.get_parameter(name).requires_grad_() for name in names]
        self._feed, self._output = classifier.feed, classifier.output_names[0]
        self._layout = torch.channels_last  # which halves the time of a MobileNet's step on a CPU
        with torch.no_grad():
            try:
                scores = self._scores(images)
            except RuntimeError:  # `view` needs the usual layout
                self._layout = torch.contiguous_format
                scores = self._scores(images)
            expected = classifier.logits(images)
        errors = [(as_logits(undo(scores), len(images)) - expected).std(1).median() for undo in _UNSQUASHINGS]
        self._unsquash = _UNSQUASHINGS[int(torch.stack(errors).argmin())]

    def _scores(self, images: Tensor) -> Tensor:
        inputs = self._feed.normalise(images).contiguous(memory_format=self._layout)
        return rows_of_scores(self.module(inputs))[self._output]

    def __call__(self, images: Tensor) -> Tensor:
        return as_logits(self._unsquash(self._scores(images)), len(images))
