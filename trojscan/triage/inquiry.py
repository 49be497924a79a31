"""The longer look at one model: its stored trigger on more images and on witnesses, then scans with new seeds."""

import logging
from dataclasses import dataclass
from statistics import median

from trojscan.base.errors import TrojscanError, UnscannableError
from trojscan.base.settings import DEFAULT_FALSE_ALARM_RATE
from trojscan.cluster.work import Place
from trojscan.detector.fusion import probability
from trojscan.methods.plan import Witnessed
from trojscan.methods.readings import Testimony
from trojscan.methods.subject import Subject
from trojscan.run.examiner import testimony_of
from trojscan.run.scanner import make_subject, prepared_network
from trojscan.run.witness_box import Sworn, WitnessBox
from trojscan.searches.witnessing import Witness
from trojscan.triage.case import Case
from trojscan.triage.looks import Looker
from trojscan.triage.panel import choose_panel
from trojscan.triage.suspects import suspects_of
from trojscan.triage.weighing import Opinion, Weighed, weigh

log = logging.getLogger(__name__)
LOOKS = 3
_STRICTER = 5  # times fewer false alarms
_FULLY = 0.9  # of the model's own success; an ordinary weakness carries over to other models only in part


@dataclass(frozen=True)
class Inquired:
    probability: float
    stands: bool
    sentences: list[str]


class Inquiry:
    def __init__(self, case: Case, place: Place) -> None:
        self._case, self._looker = case, Looker(case, "confirm")
        self._panel, self._box = choose_panel(case), WitnessBox(case.settings, place)
        self._prepared = prepared_network(case.fetch(), case.settings, place, case.network_index)
        # A scan may cast a wide net, but a finding must then meet the usual standard.
        self._rate = min(case.judgement.false_alarm_rate, DEFAULT_FALSE_ALARM_RATE)

    def _sworn(self, subject: Subject) -> Sworn:
        if subject.synthetic:
            return []
        try:
            sworn = self._box.swear_in(subject, self._panel.candidates, self._panel.by, self._panel.most)
        except UnscannableError as error:
            raise TrojscanError(f"a witness cannot serve: {error.reason}") from None
        return sworn if len(sworn) >= self._panel.least else []

    def _replay(self, subject: Subject, sworn: Sworn) -> tuple[list[str], bool]:
        """What the stored trigger does, and whether it works as well on the witnesses."""
        case, material = self._case, subject.material
        if not (suspects := suspects_of(case.judgement, case.place, case.evidence.arrays)):
            return [], False
        searched = case.entry.examples == case.zoo[case.entry.model_id].examples
        unseen = material.held_out if searched else material.sample
        rows = unseen.indices[suspects[0].victims(material.scoring, unseen.logits)]
        models = [Witness(subject.classifier.logits, material.sample.logits), *(witness for _, witness in sworn)]
        own, *others = (suspects[0].tried_on(of, material.scoring, material.sample.images, rows) for of in models)
        if not own.images:
            return ["None of the images is one that the scan's trigger should move."], False
        words = f"The scan's trigger moves {own.success:.0%} of {own.images} {'unseen' if searched else 'given'} images"
        if not others:
            return [f"{words}."], False
        usual = median(other.success for other in others)
        whom = f"{len(sworn)} clear siblings" if self._panel.by is Witnessed.SIBLINGS else f"{len(sworn)} witness(es)"
        return [f"{words}, and {usual:.0%} on {whom}."], own.shows_something and usual >= _FULLY * own.success

    def _standing(self, subject: Subject, sworn: Sworn, shared: bool) -> tuple[Witnessed | None, list[str]]:
        """How the witnesses count. Clear siblings stand in for vouched ones unless they may carry the same backdoor."""
        doubt = ""
        if self._panel.alike:
            doubt = f"{self._panel.alike} siblings are flagged for the same target"
        elif shared and self._panel.by is Witnessed.SIBLINGS:
            doubt = "The trigger works as well on the siblings"
        caution = "so they may share a poisoned data set and cannot speak for it; give --witness."
        notes = [f"{doubt}, {caution}"] if doubt else []
        if not sworn:
            return None, notes or ["No witness could be compared with it; give --witness, and ten examples or more."]
        if (by := Witnessed.SIBLINGS if doubt else Witnessed.VOUCHED) not in subject.plan.witnesses:
            return None, notes or ["Witnesses are not calibrated for such a model, so they do not count."]
        return by, notes

    def _opinion(self, by: Witnessed | None) -> Opinion:
        look, testimony = self._looker.look(self._prepared), None
        if by and (sworn := self._sworn(look.subject)):
            testimony = testimony_of(sworn, by, look.subject, look.triggers, Testimony(""))
        usual, strict = (
            self._looker.judge(look.network, rate, testimony) for rate in (self._rate, self._rate / _STRICTER)
        )
        finding = (usual.quoted(0) or (None, None, None))[2]
        return Opinion(usual.judged.score[0], usual.judged.threshold[0], strict.judged.threshold[0], finding)

    def conclude(self) -> Inquired:
        subject = make_subject(self._prepared, self._case.entry, self._looker.settings)
        replayed, shared = self._replay(subject, sworn := self._sworn(subject))
        (by, notes), opinions = self._standing(subject, sworn, shared), []
        for number in range(1, LOOKS + 1):
            log.info("scan %d of %d, with new seeds", number, LOOKS)
            opinions.append(self._opinion(by))
        weighed = weigh((self._case.judgement.quoted(self._case.place) or (None, None, None))[2], opinions)
        sentences = [_account(opinions, weighed), *replayed, *notes]
        return Inquired(float(probability(weighed.score)), bool(weighed.score > weighed.threshold), sentences)


def _account(opinions: list[Opinion], weighed: Weighed) -> str:
    *first, last = (f"{probability(opinion.score):.2f}" for opinion in opinions)
    aim = "" if weighed.target is None else f"; class {weighed.target} is the target in {weighed.agreeing} of them"
    return (
        f"{len(opinions)} scans with new seeds give {', '.join(first)} and {last}, against a threshold of "
        f"{probability(weighed.threshold):.2f}{aim}."
    )
