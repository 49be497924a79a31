"""Reads the rows of format version 1, where names carried what is now typed."""

import json
import re
from typing import Any

from trojscan.base.settings import EFFORTS, is_large
from trojscan.methods.plan import Condition, Facts, Images, Plan, Step
from trojscan.methods.readings import EvidenceFile, MeasuredNetwork, Reading
from trojscan.run.records import ModelRecord
from trojscan.run.rows import Row, with_networks
from trojscan.searches.findings import Aim, Coverage, Finding, PaperDecision

_BUDGET_SLACK = 1.8
_IMAGES = re.compile(r"% of (\d+) unseen")


def _condition(model: dict[str, Any], effort: str) -> Condition:
    inputs = "examples" if model["examples"] else "synthetic"
    if is_large(model["input_shape"]):
        return Condition(f"large {inputs}", "quick")
    room = min(EFFORTS[effort].passes, _BUDGET_SLACK * model["passes_allowed"])
    return Condition(inputs, ["quick", *(name for name, level in EFFORTS.items() if level.passes <= room)][-1])


def _finding(data: dict[str, Any]) -> Finding:
    target, source, tried = data["target"], data["source"], _IMAGES.search(data["sentence"])
    if not tried:
        return Finding(data["sentence"], target, class_scores=data["class_scores"])
    aim = Aim.ALL_TO_ALL if target is None else Aim.ALL_TO_ONE if source is None else Aim.ONE_TO_ONE
    images = int(tried[1])
    return Finding(data["sentence"], target, source, aim, images, round(images * data["success"]), data["class_scores"])


def _reading(row: Row, method: str, key: str, details: dict[str, Any]) -> Reading:
    features: dict[str, dict[str, float]] = {}
    for column, value in row.items():
        owner, _, rest = column.partition(".")
        if rest and owner == method and value is not None:
            group, _, name = rest.rpartition(".")
            features.setdefault(group, {})[name] = value
    classes = details["model"]["classes"]
    coverage = [
        Coverage(f"what the {group.replace('_', ' ')} search finds", Aim.ALL_TO_ONE, found["targets_searched"], classes)
        for group, found in details[method]["findings"].items()
        if found["targets_searched"] and found["source"] is None
    ]
    return Reading(
        method,
        key,
        features=features,
        findings={group: _finding(found) for group, found in details[method]["findings"].items()},
        coverage=tuple(coverage),
        paper=details[method]["paper"] and PaperDecision(**details[method]["paper"]),
        evidence=EvidenceFile(f"evidence/{row['content_key']}/{method}-{key[:8]}.npz", None, ""),
    )


def from_row(row: Row, effort: str) -> ModelRecord:
    """`effort` is the run's, on which the calibration that applies depended."""
    if row["cause"]:
        return with_networks(row, ())
    details, keys = json.loads(row["details"]), json.loads(row["method_keys"])
    model = details["model"]
    readings = {method: _reading(row, method, key, details) for method, key in keys.items()}
    steps = tuple(Step(method, method, 0, key) for method, key in keys.items())
    images = Images.EXAMPLES if model["examples"] else Images.CLASS_IMAGES
    network = MeasuredNetwork(
        "",
        Facts(tuple(model["input_shape"]), model["classes"], model["examples"], flops_per_pass=1.0),
        model["preprocessing"],
        model["accuracy"],
        model["architecture"],
        Plan(_condition(model, effort), images, False, steps, (), ()),
        readings,
    )
    return with_networks(row, (network,))
