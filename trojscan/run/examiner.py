"""The worker of the second stage: replays a model's triggers on its witnesses."""

import time
from collections.abc import Mapping
from dataclasses import replace

from trojscan.base.errors import PASSING_CAUSES, Cause, UnscannableError
from trojscan.base.hardware import keep_freed_memory, single_threaded
from trojscan.base.secrets import redact
from trojscan.base.settings import Settings
from trojscan.cluster.work import Place
from trojscan.methods.plan import Witnessed
from trojscan.methods.readings import Testimony
from trojscan.methods.subject import Subject
from trojscan.network.classifier import Classifier
from trojscan.run.evidence import Arrays
from trojscan.run.fetching import Contents, Fetcher
from trojscan.run.hearing import Candidate, Summons
from trojscan.run.records import Fetched
from trojscan.run.scanner import failures_of_one_model, make_subject, prepared_networks
from trojscan.searches import witnessing
from trojscan.searches.witnessing import Witness

_KEPT_WEIGHTS = 100_000_000  # many models share their witnesses, which stay loaded up to this many weights


class Examiner:
    def __init__(self, settings: Settings, place: Place) -> None:
        self._settings, self._place = settings, place
        self._subjects, self._witnesses = Fetcher(), Fetcher()  # one for each of the two threads
        self._loaded: dict[str, Classifier] = {}
        keep_freed_memory()

    def fetch(self, task: Summons) -> tuple[Fetched, tuple[Summons, Contents] | None]:
        unloaded = [candidate.task for candidate in task.candidates if candidate.key not in self._loaded]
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
        witnesses: list[Witness] = []
        names = {}
        for candidate in summons.candidates:
            if len(witnesses) < summons.most and (witness := self._sworn(subject, candidate, summons.by)):
                witnesses.append(witness)
                names[candidate.key] = candidate.name
        if len(witnesses) < summons.least:
            return summons.blank
        features = {
            group: witnessing.cross_examine(subject.material, arrays, witnesses) for group, arrays in triggers.items()
        }
        return replace(summons.blank, by=summons.by, witnesses=names, features=features)

    def _sworn(self, subject: Subject, candidate: Candidate, by: Witnessed) -> Witness | None:
        """A sibling that cannot serve is passed over, where a witness that the user named is an error."""
        try:
            classifier = self._classifier(candidate)
            witness = witnessing.agreeing(subject.material, classifier)
            if witness or by is Witnessed.SIBLINGS:
                return witness
            if not subject.plan.fitted_head:
                raise UnscannableError(Cause.ACCURACY, "It does not classify the examples as the model does.")
            return witnessing.with_fitted_head(subject.material, classifier)
        except UnscannableError as error:
            if by is Witnessed.SIBLINGS and error.cause not in PASSING_CAUSES:
                return None
            raise UnscannableError(error.cause, f"{candidate.name}: {error.reason}") from None

    def _classifier(self, candidate: Candidate) -> Classifier:
        classifier = self._loaded.pop(candidate.key, None)
        if classifier is None:
            contents = self._witnesses.fetch(candidate.task)[1]
            classifier = next(prepared_networks(contents, self._settings, self._place)).classifier
        while sum(layer.weight.numel() for kept in self._loaded.values() for layer in kept.layers) > _KEPT_WEIGHTS:
            del self._loaded[next(iter(self._loaded))]
        self._loaded[candidate.key] = classifier
        return classifier
