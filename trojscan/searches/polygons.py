"""One polygon of one colour on the object itself, as on a TrojAI sign."""

from trojscan.searches import probing
from trojscan.searches.material import Assignment
from trojscan.searches.patches import Patches
from trojscan.searches.results import Result
from trojscan.triggers.trigger import Trigger


class Polygons(Patches):
    TOGETHER = 1  # several would hide the object, which moves a clean model too
    SIDES = (0.13, 0.25)
    SPREAD = 0.5
    SOLID_BELOW = float("inf")

    def describe(self, trigger: Trigger) -> str:
        return f"a polygon of {trigger.parts['mask'].sum():.0f} pixels"


def search(work: Assignment) -> Result:
    return probing.probe(work, Polygons(work.material.classifier.shape), probing.Funnel(screen=0.53, one_to_one=0.42))
