"""Chooses the other models whose behaviour under a trigger says whether it is an ordinary weakness."""

from dataclasses import dataclass

from scipy.stats import binom

from trojscan.base.errors import TrojscanError, UnscannableError
from trojscan.methods.plan import Witnessed
from trojscan.run import sources
from trojscan.run.hearing import LEAST_SIBLINGS, SPARE_CANDIDATES, Candidate, kinds_of, locate_vouched
from trojscan.run.records import Task
from trojscan.triage.case import Case

_BY_CHANCE = 0.05  # the least probability at which so many like findings pass for false alarms


@dataclass(frozen=True)
class Panel:
    by: Witnessed
    candidates: tuple[Candidate, ...]
    least: int
    most: int
    alike: int = 0  # siblings with the same finding, where those are too many to be false alarms


def _kin(case: Case) -> list[int]:
    """The places of the distinct models of its task: those with its examples if they suffice, else all of its shape."""
    records, others = case.judgement.records, {}
    own = kinds_of(case.record, case.zoo[case.record.model_id])
    for place in sorted(case.judgement.judged.index, key=lambda place: records[place].content_key):
        if (record := records[place]).sha256 != case.record.sha256 and record.model_id in case.zoo:
            others[record.sha256] = place, kinds_of(record, case.zoo[record.model_id])
    near, far = ([place for place, kinds in others.values() if kinds[at] == own[at]] for at in (0, 1))
    return near if len(near) >= LEAST_SIBLINGS else far


def _siblings(case: Case) -> Panel:
    judgement, kin, wanted = case.judgement, _kin(case), case.settings.siblings

    def target(place: int) -> int | None:
        return quoted[2].target if (quoted := judgement.quoted(place)) else None

    alike = sum(judgement.judged.flagged[place] and target(place) == target(case.place) for place in kin)
    clear = [place for place in kin if judgement.judged.can_clear[place] and not judgement.judged.flagged[place]]
    records = [judgement.records[place] for place in clear[: SPARE_CANDIDATES * wanted]]
    entries = [case.zoo[record.model_id] for record in records]
    candidates = tuple(
        Candidate(record.content_key, record.model_id, Task(entry, *found))
        for record, entry, found in zip(records, entries, sources.locate(entries), strict=True)
        if not isinstance(found, UnscannableError)
    )
    too_many = binom.sf(alike - 1, len(kin), judgement.false_alarm_rate) < _BY_CHANCE
    return Panel(Witnessed.SIBLINGS, candidates, max(1, min(wanted, LEAST_SIBLINGS)), wanted, int(alike * too_many))


def choose_panel(case: Case) -> Panel:
    """The witnesses that the user vouches for, or else siblings that the run found clear."""
    named = []
    for found in locate_vouched([case.entry], case.zoo.values())[case.entry.model_id]:
        if isinstance(found, UnscannableError):
            raise TrojscanError(f"a witness cannot serve: {found.reason}")
        named.append(found)
    return Panel(Witnessed.VOUCHED, tuple(named), len(named), len(named)) if named else _siblings(case)
