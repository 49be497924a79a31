"""The target's row of the last layer tends to stand out. Costs no pass."""

import torch

from trojscan.methods.outliers import prominence
from trojscan.methods.subject import Brief, Evidence, Finding, Subject, class_scores


def measure(subject: Subject, brief: Brief) -> Evidence:
    head = subject.classifier.head
    if head is None:
        return Evidence({"row.mean": 0.0, "row.norm": 0.0, "row.peak": 0.0})
    rows = head.weight.flatten(1)
    rows = rows - rows.mean(0)  # adding one vector to every row changes no prediction
    means = rows.mean(1)
    target = int(means.argmax())
    scores = class_scores(torch.arange(len(means)), means / (means.std() + 1e-12))
    return Evidence(
        {"row.mean": prominence(means), "row.norm": prominence(rows.norm(dim=1)), "row.peak": prominence(rows.amax(1))},
        {"row": Finding(f"class {target} has the heaviest row in the last layer", target, class_scores=scores)},
    )
