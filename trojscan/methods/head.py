"""The target's row of the last layer tends to stand out. Costs no pass."""

import torch

from trojscan.methods.outliers import LEAST_CLASSES, prominence
from trojscan.methods.subject import Brief, Evidence, Subject
from trojscan.searches.findings import Finding
from trojscan.searches.results import class_scores


def measure(subject: Subject, brief: Brief) -> Evidence:
    head = subject.classifier.head
    if head is None or len(head.weight) < LEAST_CLASSES:
        return Evidence({})
    rows = head.weight.flatten(1)
    rows = rows - rows.mean(0)  # adding one vector to every row changes no prediction
    means = rows.mean(1)
    target = int(means.argmax())
    scores = class_scores(torch.arange(len(means)), means / (means.std() + 1e-12))
    return Evidence(
        {"mean": prominence(means), "norm": prominence(rows.norm(dim=1)), "peak": prominence(rows.amax(1))},
        Finding(f"class {target} has the heaviest row in the last layer", target, class_scores=scores),
    )
