"""How a model's diagrams move when half of its inputs carry the recovered trigger, as in Proposition 1."""

import torch

from trojscan.methods.neurons import choose_neurons, correlate
from trojscan.methods.subject import Brief, Evidence, Subject
from trojscan.methods.topology import diagram_features
from trojscan.topology import diagrams

_NEURONS = 1500


def measure(subject: Subject, brief: Brief) -> Evidence:
    if brief.trigger is None:
        return Evidence({})
    clean = subject.sample.images[: max(16, int(brief.passes))]
    mixed = torch.cat([clean[::2], brief.trigger(clean[1::2])])
    neurons = choose_neurons(subject.classifier, _NEURONS, brief.generator)
    before, after = (
        diagram_features(diagrams(1 - correlate(subject.classifier, x, neurons).correlation)) for x in (clean, mixed)
    )
    return Evidence({name: (after[name] - before[name]) / (after[name] + before[name] + 1e-9) for name in before})
