"""A recovered trigger, and what it is meant to do."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from trojscan.detector.judging import Judgement
from trojscan.methods.readings import Reading
from trojscan.run.evidence import Arrays
from trojscan.searches.findings import Finding
from trojscan.searches.scoring import Scoring
from trojscan.searches.witnessing import Witness
from trojscan.triggers.trigger import Trigger


@dataclass(frozen=True)
class Suspect:
    finding: Finding
    trigger: Trigger
    target: int | None  # as `Scoring` numbers them

    def victims(self, scoring: Scoring, clean: Tensor) -> Tensor:
        """Which images it should move, from their logits."""
        chosen = torch.ones(len(clean), dtype=torch.bool, device=clean.device)
        if self.finding.source is not None:
            chosen &= clean.argmax(1) == self.finding.source
        return chosen if self.target is None else chosen & ~scoring.reached(clean)[:, self.target]

    def tried_on(self, model: Witness, scoring: Scoring, images: Tensor, rows: Tensor) -> Finding:
        """The finding, counted on those `rows` of the images, less any that this model has at the target already."""
        if self.target is not None:
            rows = rows[~scoring.reached(model.clean[rows])[:, self.target]]
        if not len(rows):
            return replace(self.finding, images=0, moved=0)
        stamped = model.logits(self.trigger(images[rows]))
        if self.target is None:
            moved = stamped.argmax(1) != model.clean[rows].argmax(1)
        else:
            moved = scoring.reached(stamped)[:, self.target]
        return replace(self.finding, images=len(rows), moved=int(moved.sum()))


def suspects_of(judgement: Judgement, place: int, arrays: Callable[[Reading, str], Arrays]) -> list[Suspect]:
    """The quoted trigger, and then the others that move images to its target. Empty if none is quoted."""
    network, quoted, suspects = judgement.network(place), judgement.quoted(place), []
    if not network or not quoted:
        return []
    others = [
        (reading, group, finding)
        for reading in network.planned
        for group, finding in reading.findings.items()
        if finding is not quoted[2] and finding.aim and finding.shows_something and finding.target == quoted[2].target
    ]
    for reading, group, finding in (quoted, *others):
        stored = arrays(reading, group)
        if (trigger := Trigger.from_arrays(stored)).parts:
            suspects.append(Suspect(finding, trigger, int(stored["target"]) if "target" in stored else finding.target))
        elif not suspects:
            break
    return suspects
