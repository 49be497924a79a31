"""The driver's side of a scan: measures only what is new or changed, and each distinct model once."""

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import cache, partial

from trojscan import __version__
from trojscan.base import storage
from trojscan.base.errors import PASSING_CAUSES, Cause, UnscannableError
from trojscan.base.secrets import redact
from trojscan.base.settings import Execution, Settings, digest
from trojscan.base.text import encodable
from trojscan.cluster.pool import workers
from trojscan.cluster.work import Place, Worker
from trojscan.loading.versions import LOADER_VERSION, trusted_source_hash
from trojscan.methods.plan import Plan, StoppingRule, make_plan, stopped
from trojscan.methods.readings import MeasuredNetwork
from trojscan.run import evidence, sources
from trojscan.run.fetching import shipped
from trojscan.run.hearing import Hearing
from trojscan.run.progress import progress
from trojscan.run.records import Fetched, Measurement, ModelRecord, Order, Task
from trojscan.run.status import RunClaim
from trojscan.run.store import FeatureStore
from trojscan.zoo.entry import ModelEntry

log = logging.getLogger(__name__)
_FLUSH_SECONDS = 2.0
_UPLOADS_IN_FLIGHT = 64


@dataclass
class _UnderWay:
    """One measurement, and the copies that wait for it."""

    sha256: str | None
    tasks: list[Task]


class _Audit:
    def __init__(
        self, run: str, settings: Settings, claim: RunClaim, uploader: ThreadPoolExecutor, rule: StoppingRule | None
    ) -> None:
        self.tasks: deque[Task] = deque()
        self.located: dict[str, Task] = {}
        self.records: dict[str, ModelRecord] = {}
        self.store = FeatureStore(run)
        self.on_progress: Callable[[int], None] = lambda _: None
        self._run, self._settings, self._claim, self._uploader = run, settings, claim, uploader
        self._attempt = digest(asdict(settings), __version__)  # another release may load what this one could not
        self._plan_for, self._rule = cache(partial(make_plan, settings=settings)), rule
        self._source_hash = cache(partial(trusted_source_hash, trusted_modules=settings.trusted_modules))
        self._parked = FeatureStore(run, "evidence/parked")
        stored, sizes = (
            self._parked.read(skip_damaged=True) + self.store.read(skip_damaged=True),
            evidence.stored_sizes(run),
        )
        earlier = [replace(record, measurement=self._replanned(record.measurement, sizes)) for record in stored]
        self._measured_before = {record.model_id: record for record in earlier if record.measurement.networks}
        self._by_source = {record.source_key: record for record in earlier if record.source_key}
        self._by_content = {record.content_key: record.measurement for record in earlier if record.content_key}
        self._under_way: dict[str, _UnderWay] = {}
        self._keys_under_way: dict[str, str] = {}
        self._uploads: deque[tuple[Future[None], list[ModelRecord]]] = deque()

    def _replanned(self, measurement: Measurement, sizes: dict[str, int]) -> Measurement:
        """Under today's settings, and without what has been damaged since."""
        networks = (evidence.with_whole_evidence(network, sizes) for network in measurement.networks)
        return replace(measurement, networks=tuple(replace(of, plan=self._plan_of(of)) for of in networks))

    def _plan_of(self, network: MeasuredNetwork) -> Plan:
        """A scan stays stopped only under the same rule, and while the readings that met it stand."""
        plan, earlier = self._plan_for(network.facts), network.plan
        if self._rule and earlier.stopped_by and network.is_complete:
            shorter = stopped(plan, network.facts, {step.name for step in earlier.steps}, self._rule)
            if (shorter.stopped_by, shorter.steps) == (earlier.stopped_by, earlier.steps):
                return shorter
        return plan

    def _suffices(self, measurement: Measurement) -> bool:
        """Whether measuring again would tell nothing new."""
        if measurement.cause:
            return measurement.attempt == self._attempt and measurement.cause not in PASSING_CAUSES
        return bool(measurement.networks) and all(network.is_complete for network in measurement.networks)

    def list_work(self, entries: list[ModelEntry]) -> None:
        self._claim.progress = {"total": len(entries), "done": 0, "measured": 0, "unscanned": 0}
        tasks = []
        for entry, found in zip(entries, sources.locate(entries), strict=True):
            if isinstance(found, UnscannableError):
                self._note(entry, None, "", "", Measurement(cause=found.cause, reason=found.reason))
                continue
            self.located[entry.model_id] = task = Task(entry, *found)
            known = self._by_source.get(self._source_key(task))
            if known and self._suffices(known.measurement):
                self._note(entry, known.sha256, known.source_key, known.content_key, known.measurement)
            else:
                tasks.append(task)
        # Large models first, so that none is left to hold up the end of the run.
        self.tasks.extend(sorted(tasks, key=lambda task: -task.model.size))

    def fetched(self, task: Task, summary: Fetched) -> Order | None:
        if not summary.visible:
            try:
                self.tasks.appendleft(shipped(task))
            except UnscannableError as error:
                self.failed(task, error.cause, error.reason)
            return None
        if summary.problem:
            self.failed(task, *summary.problem)
            return None
        if not summary.stamped:
            task = replace(task, model=replace(task.model, stamp=""))
        key = self._key(task.entry, summary.sha256, summary.examples_hash)
        if self._keys_under_way.get(task.entry.model_id, key) != key:  # the file changed between two attempts
            self.tasks.extend(self._release(task)[1].tasks[1:])
        known = self._by_content.get(key, Measurement())
        if self._suffices(known):
            self.store.add(self._note(task.entry, summary.sha256, self._source_key(task), key, known))
            return None
        under_way = self._under_way.setdefault(key, _UnderWay(summary.sha256, [task]))
        if under_way.tasks[0].entry is not task.entry:
            under_way.tasks.append(replace(task, model=replace(task.model, contents=None)))
            return None
        self._keys_under_way[task.entry.model_id] = key
        return Order(key, tuple(frozenset(reading.key for reading in network.planned) for network in known.networks))

    def performed(self, task: Task, result: tuple[Measurement, dict[str, bytes]]) -> None:
        (measurement, files), (key, under_way) = result, self._release(task)
        if measurement.cause:
            measurement = replace(measurement, attempt=self._attempt)
        else:
            measurement = _merged(self._by_content.get(key, Measurement()), measurement)
        self._by_content[key] = measurement
        self._claim.progress["measured"] += 1
        records = [
            self._note(copy.entry, under_way.sha256, self._source_key(copy), key, measurement)
            for copy in under_way.tasks
        ]
        self._uploads.append((self._uploader.submit(self._write_evidence, files), records))

    def failed(self, task: Task, cause: Cause, reason: str) -> None:
        failure = Measurement(cause=cause, reason=reason)
        if task.entry.model_id in self._keys_under_way:
            self.performed(task, (failure, {}))
        else:
            self.store.add(self._note(task.entry, None, "", "", failure))

    def tick(self) -> None:
        self._claim.check()
        self.save(_UPLOADS_IN_FLIGHT, _FLUSH_SECONDS)
        self.on_progress(len(self.records))

    def save(self, in_flight: int = 0, after_seconds: float = 0.0) -> None:
        """A row is stored only after its evidence."""
        while self._uploads and (len(self._uploads) > in_flight or self._uploads[0][0].done()):
            upload, records = self._uploads.popleft()
            upload.result()
            for record in records:
                self.store.add(record)
        self.store.flush(after_seconds)

    def finish(self, entries: list[ModelEntry]) -> list[ModelRecord]:
        """A model that could not be read today keeps its earlier measurement aside, for when it can."""
        records = [self.records[entry.model_id] for entry in entries]
        unread = [record.model_id for record in records if record.measurement.cause in PASSING_CAUSES]
        self._claim.check(now=True)
        self._parked.compact([self._measured_before[name] for name in unread if name in self._measured_before])
        self.store.compact(records)
        return records

    def _write_evidence(self, files: dict[str, bytes]) -> None:
        for path, content in files.items():
            storage.write_bytes(storage.join(self._run, path), content)

    def _release(self, task: Task) -> tuple[str, _UnderWay]:
        key = self._keys_under_way.pop(task.entry.model_id)
        return key, self._under_way.pop(key)

    def _key(self, entry: ModelEntry, model: str | None, examples: str | None) -> str:
        code = (self._settings.trust_code, self._settings.trusted_modules, self._source_hash(entry.architecture))
        stated = (entry.architecture, entry.preprocessing.stated(), entry.task)
        return digest(model, examples, stated, code, LOADER_VERSION)

    def _source_key(self, task: Task) -> str:
        stamps = [task.model.stamp, task.examples.stamp if task.examples else None]
        return "" if "" in stamps else self._key(task.entry, *stamps)

    def _note(
        self, entry: ModelEntry, sha256: str | None, source_key: str, content_key: str, measurement: Measurement
    ) -> ModelRecord:
        uri = encodable(redact(entry.uri))
        record = ModelRecord(
            entry.model_id, uri, entry.label, entry.columns, sha256, source_key, content_key, measurement
        )
        self.records[entry.model_id] = record
        self._claim.progress["done"] = len(self.records)
        self._claim.progress["unscanned"] += bool(measurement.cause)
        return record


def _merged(earlier: Measurement, added: Measurement) -> Measurement:
    """Keeps what other steps measured before."""
    networks, seconds, passes = list(added.networks), added.seconds, added.passes
    for place, (old, new) in enumerate(zip(earlier.networks, added.networks, strict=False)):
        kept = {step: reading for step, reading in old.readings.items() if step not in new.readings}
        networks[place] = replace(new, readings=kept | new.readings, testimony=old.testimony)
        seconds += sum(reading.seconds for reading in kept.values())
        passes += sum(reading.passes for reading in kept.values())
    return replace(added, networks=tuple(networks), seconds=seconds, passes=passes)


# Only workers pay for importing torch.
def _scanner(settings: Settings, timeout: float, rule: StoppingRule | None, place: Place) -> Worker:
    from trojscan.run.scanner import Scanner

    return Scanner(settings, timeout, place, rule)


def _examiner(settings: Settings, place: Place) -> Worker:
    from trojscan.run.examiner import Examiner

    return Examiner(settings, place)


def measure_zoo(
    entries: list[ModelEntry],
    run: str,
    settings: Settings,
    execution: Execution,
    claim: RunClaim,
    rule: StoppingRule | None = None,
) -> list[ModelRecord]:
    """One record for each entry, in order. What is finished stays in the run folder whatever happens next."""
    with ThreadPoolExecutor(8) as uploader, workers(execution) as run_job:
        audit = _Audit(run, settings, claim, uploader, rule)
        audit.list_work(entries)
        log.info("%d model(s), %d new or changed", len(entries), len(audit.tasks))
        try:
            with progress("measured", len(entries) if audit.tasks else 0) as audit.on_progress:
                run_job(audit, partial(_scanner, settings, execution.timeout, rule))
            audit.save()
            hearing = Hearing(run, settings, audit.records, audit.located, audit.store, claim)
            with progress("cross-examined", len(hearing.tasks)) as hearing.on_progress:
                run_job(hearing, partial(_examiner, settings))
        finally:
            audit.save()
    return audit.finish(entries)
