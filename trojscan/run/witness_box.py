"""Loads the models that may bear witness on another, and keeps them for the next one."""

from collections.abc import Iterable

from trojscan.base.errors import PASSING_CAUSES, Cause, UnscannableError
from trojscan.base.settings import Settings
from trojscan.cluster.work import Place
from trojscan.methods.plan import Witnessed
from trojscan.methods.subject import Subject
from trojscan.network.classifier import Classifier
from trojscan.run.fetching import Fetcher
from trojscan.run.hearing import Candidate
from trojscan.run.scanner import prepared_networks
from trojscan.searches import witnessing
from trojscan.searches.witnessing import Witness

_KEPT_WEIGHTS = 100_000_000  # many models share their witnesses, which stay loaded up to this many weights
Sworn = list[tuple[Candidate, Witness]]


class WitnessBox:
    def __init__(self, settings: Settings, place: Place) -> None:
        self._settings, self._place, self._fetcher = settings, place, Fetcher()
        self._loaded: dict[str, Classifier] = {}

    def __contains__(self, candidate: Candidate) -> bool:
        return candidate.key in self._loaded

    def swear_in(self, subject: Subject, candidates: Iterable[Candidate], by: Witnessed, most: int) -> Sworn:
        """The first that can serve."""
        sworn: Sworn = []
        for candidate in candidates:
            if len(sworn) < most and (witness := self._witness(subject, candidate, by)):
                sworn.append((candidate, witness))
        return sworn

    def _witness(self, subject: Subject, candidate: Candidate, by: Witnessed) -> Witness | None:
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
            contents = self._fetcher.fetch(candidate.task)[1]
            classifier = next(prepared_networks(contents, self._settings, self._place)).classifier
        while sum(layer.weight.numel() for kept in self._loaded.values() for layer in kept.layers) > _KEPT_WEIGHTS:
            del self._loaded[next(iter(self._loaded))]
        self._loaded[candidate.key] = classifier
        return classifier
