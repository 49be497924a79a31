"""The worker of the second stage: replays a model's triggers on its witnesses."""

import time
from collections.abc import Mapping
from dataclasses import replace

from trojscan.base.errors import PASSING_CAUSES, UnscannableError
from trojscan.base.hardware import keep_freed_memory, single_threaded
from trojscan.base.secrets import redact
from trojscan.base.settings import Settings
from trojscan.cluster.work import Place
from trojscan.methods.plan import Witnessed
from trojscan.methods.readings import Testimony
from trojscan.methods.subject import Subject
from trojscan.run.evidence import Arrays
from trojscan.run.fetching import Contents, Fetcher
from trojscan.run.hearing import Summons
from trojscan.run.records import Fetched
from trojscan.run.scanner import failures_of_one_model, make_subject, prepared_networks
from trojscan.run.witness_box import Sworn, WitnessBox
from trojscan.searches import witnessing


class Examiner:
    def __init__(self, settings: Settings, place: Place) -> None:
        self._settings, self._place = settings, place
        self._subjects, self._witnesses = Fetcher(), WitnessBox(settings, place)  # each thread fetches its own
        keep_freed_memory()

    def fetch(self, task: Summons) -> tuple[Fetched, tuple[Summons, Contents] | None]:
        unloaded = [candidate.task for candidate in task.candidates if candidate not in self._witnesses]
        if not all(map(self._subjects.can_see, (task.subject, *unloaded))):
            return Fetched(visible=False), None
        try:
            summary, contents = self._subjects.fetch(task.subject)
        except UnscannableError as error:
            return Fetched(problem=(error.cause, error.reason)), None
        return summary, (task, contents)

    def perform(self, payload: tuple[Summons, Contents], triggers: Mapping[str, Arrays]) -> Testimony:
        (summons, contents), started = payload, time.perf_counter()
        try:
            with single_threaded(), failures_of_one_model(self._place.device):
                prepared = next(prepared_networks(contents, self._settings, self._place))
                testimony = self._hear(make_subject(prepared, contents.entry, self._settings), summons, triggers)
        except UnscannableError as error:
            blank = Testimony("") if error.cause in PASSING_CAUSES else summons.blank
            testimony = replace(blank, problem=redact(error.reason))
        return replace(testimony, seconds=round(time.perf_counter() - started, 3))

    def _hear(self, subject: Subject, summons: Summons, triggers: Mapping[str, Arrays]) -> Testimony:
        sworn = self._witnesses.swear_in(subject, summons.candidates, summons.by, summons.most)
        if len(sworn) < summons.least:
            return summons.blank
        return testimony_of(sworn, summons.by, subject, triggers, summons.blank)


def testimony_of(
    sworn: Sworn, by: Witnessed, subject: Subject, triggers: Mapping[str, Arrays], blank: Testimony
) -> Testimony:
    """`triggers` are the arrays of the subject's findings, by group."""
    names, witnesses = {candidate.key: candidate.name for candidate, _ in sworn}, [witness for _, witness in sworn]
    features = {
        group: witnessing.cross_examine(subject.material, arrays, witnesses) for group, arrays in triggers.items()
    }
    return replace(blank, by=by, witnesses=names, features=features)
