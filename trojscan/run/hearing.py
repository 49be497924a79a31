"""The second stage of a scan, in the driver: chooses each model's witnesses and keeps what they say.

A model meets a fixed number of others, so the stage is linear in the zoo's size.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace

from trojscan.base import storage
from trojscan.base.errors import Cause, UnscannableError
from trojscan.base.secrets import redact
from trojscan.base.settings import Settings, digest
from trojscan.methods.plan import Witnessed
from trojscan.methods.readings import Reading, Testimony
from trojscan.methods.table import INVERSION
from trojscan.run import sources
from trojscan.run.evidence import Arrays, EvidenceReader
from trojscan.run.fetching import shipped
from trojscan.run.records import Fetched, ModelRecord, Task
from trojscan.run.status import RunClaim
from trojscan.run.store import FeatureStore
from trojscan.zoo.entry import ModelEntry
from trojscan.zoo.listing import HUB_PREFIX

VERSION = 1  # raise it whenever the witnesses' features change
LEAST_SIBLINGS = 3  # one odd sibling must not decide
SPARE_CANDIDATES = 2  # times the number wanted, since some will disagree with the model
_FLUSH_SECONDS = 2.0


@dataclass(frozen=True)
class Candidate:
    key: str
    name: str
    task: Task


@dataclass(frozen=True)
class Summons:
    """One model and those that may bear witness on it. `blank` is its testimony if none can."""

    subject: Task
    by: Witnessed
    candidates: tuple[Candidate, ...]
    least: int
    most: int
    blank: Testimony


def _searches(record: ModelRecord) -> list[Reading]:
    return [reading for reading in record.measurement.networks[0].planned if reading.method == INVERSION]


def _as_witness(uri: str, entry: ModelEntry, records: Mapping[str, ModelEntry]) -> ModelEntry:
    """A witness of the zoo loads as its own row says. Any other file is taken to be saved as the model is."""
    if uri in records:
        return records[uri]
    if uri.startswith(HUB_PREFIX) or storage.is_folder(uri):
        return ModelEntry(uri, uri)
    return replace(entry, model_id=uri, uri=uri)


def locate_vouched(
    entries: Iterable[ModelEntry], zoo: Iterable[ModelEntry]
) -> dict[str, list[Candidate | UnscannableError]]:
    """The witnesses that each entry names, by its id."""
    by_uri = {entry.uri: entry for entry in zoo}
    wanted = [
        (entry, _as_witness(uri, entry, by_uri)) for entry in entries for uri in entry.witnesses if uri != entry.uri
    ]
    vouched: dict[str, list[Candidate | UnscannableError]] = defaultdict(list)
    for (entry, witness), found in zip(wanted, sources.locate([witness for _, witness in wanted]), strict=True):
        if isinstance(found, UnscannableError):
            vouched[entry.model_id].append(found)
        else:
            key = digest(found[0].stamp or witness.uri, witness.architecture, witness.preprocessing.stated())
            vouched[entry.model_id].append(Candidate(key, redact(witness.uri), Task(witness, *found)))
    return vouched


def kinds_of(record: ModelRecord, entry: ModelEntry) -> tuple[Hashable, Hashable]:
    """Models with the very same examples are the likeliest siblings, and others of the same shape come next."""
    facts = record.measurement.networks[0].facts
    shape = (facts.input_shape, facts.classes, facts.multi_label)
    return (*shape, entry.examples), shape


class Hearing:
    def __init__(
        self,
        run: str,
        settings: Settings,
        records: dict[str, ModelRecord],
        located: Mapping[str, Task],
        store: FeatureStore,
        claim: RunClaim,
    ) -> None:
        """`records` are updated in place."""
        self.on_progress: Callable[[int], None] = lambda _: None
        self._run, self._settings, self._records, self._located = run, settings, records, located
        self._store, self._claim, self._done = store, claim, 0
        # An order that looks random, and that a new model does not upset.
        measured = sorted((of for of in records.values() if of.measurement.networks), key=lambda of: of.content_key)
        self._present = {record.content_key for record in measured}
        self._kin: dict[Hashable, list[ModelRecord]] = defaultdict(list)
        for record in {record.content_key: record for record in measured}.values():
            for kind in self._kinds(record):
                self._kin[kind].append(record)
        zoo = [task.entry for task in located.values()]
        self._vouched = locate_vouched((located[record.model_id].entry for record in measured), zoo)
        self.tasks = deque(filter(None, map(self._summons, sorted(measured, key=lambda of: str(self._kinds(of))))))

    def _kinds(self, record: ModelRecord) -> tuple[Hashable, Hashable]:
        return kinds_of(record, self._located[record.model_id].entry)

    def _siblings(self, record: ModelRecord) -> tuple[Candidate, ...]:
        wanted = SPARE_CANDIDATES * self._settings.siblings
        kin = itertools.chain.from_iterable(self._kin[kind][: wanted + 1] for kind in self._kinds(record))
        others = {other.sha256: other for other in kin if other.sha256 != record.sha256}
        chosen = list(others.values())[:wanted]
        return tuple(Candidate(other.content_key, other.model_id, self._located[other.model_id]) for other in chosen)

    def _summons(self, record: ModelRecord) -> Summons | None:
        """None where the model needs no witnesses, or has been heard."""
        network, vouched, siblings = (
            record.measurement.networks[0],
            self._vouched[record.model_id],
            self._settings.siblings,
        )
        by = Witnessed.VOUCHED if vouched else Witnessed.SIBLINGS
        problems = [found.reason for found in vouched if isinstance(found, UnscannableError)]
        if problems or by not in network.plan.witnesses:
            problem = problems[0] if problems else "they need inversion, examples and, on small images, four classes"
            self._keep(record, Testimony("", problem=problem) if vouched else None)
            return None
        named = tuple(found for found in vouched if isinstance(found, Candidate))
        candidates, least = (named, len(named)) if named else (self._siblings(record), min(siblings, LEAST_SIBLINGS))
        key = digest(VERSION, [reading.key for reading in _searches(record)], [of.key for of in named] or siblings)
        blank, heard = Testimony(key, candidates=digest([of.key for of in candidates])), network.testimony
        if heard and heard.key == key:
            # Witnesses are kept while they stay in the zoo, so that tonight's new model moves no older verdict.
            stayed = heard.by is Witnessed.SIBLINGS and heard.witnesses.keys() <= self._present
            if stayed or heard.candidates == blank.candidates:
                return None
        self._keep(record, None)
        if len(candidates) < max(1, least):
            return None
        return Summons(self._located[record.model_id], by, candidates, least, len(named) or siblings, blank)

    def _keep(self, record: ModelRecord, testimony: Testimony | None) -> None:
        first, *others = record.measurement.networks
        if first.testimony != testimony:
            networks = (replace(first, testimony=testimony), *others)
            self._records[record.model_id] = replace(record, measurement=replace(record.measurement, networks=networks))

    def fetched(self, task: Summons, summary: Fetched) -> dict[str, Arrays] | None:
        """The triggers to replay, by group."""
        record, reader = self._records[task.subject.entry.model_id], EvidenceReader(self._run)
        try:
            if not summary.visible:
                candidates = tuple(replace(of, task=shipped(of.task)) for of in task.candidates)
                self.tasks.appendleft(replace(task, subject=shipped(task.subject), candidates=candidates))
                return None
            if summary.problem or summary.sha256 != record.sha256:
                raise UnscannableError(*summary.problem or (Cause.STORAGE, "The model changed during the scan."))
        except UnscannableError as error:
            self.failed(task, error.cause, error.reason)
            return None
        return {group: reader.arrays(reading, group) for reading in _searches(record) for group in reading.findings}

    def performed(self, task: Summons, result: Testimony) -> None:
        self._keep(self._records[name := task.subject.entry.model_id], result)
        self._store.add(self._records[name])
        self._done += 1

    def failed(self, task: Summons, cause: Cause, reason: str) -> None:
        """The model is judged alone, and without a key the next scan tries again."""
        self.performed(task, Testimony("", problem=reason))

    def tick(self) -> None:
        self._claim.check()
        self._store.flush(_FLUSH_SECONDS)
        self.on_progress(self._done)
