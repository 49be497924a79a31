"""The driver's side of a scan: measures only what is new or changed, and each distinct model once."""

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

from trojscan import __version__
from trojscan.base import storage
from trojscan.base.errors import PASSING_CAUSES, Cause, UnscannableError
from trojscan.base.settings import Execution, Settings, digest
from trojscan.base.text import encodable
from trojscan.cluster.pool import run_job
from trojscan.cluster.work import Place, Worker
from trojscan.methods import method_key
from trojscan.run import sources
from trojscan.run.progress import progress
from trojscan.run.records import Fetched, Measurement, Record, Task
from trojscan.run.status import RunClaim
from trojscan.run.store import FeatureStore, evidence_path
from trojscan.zoo.entry import ModelEntry

log = logging.getLogger(__name__)
_FLUSH_SECONDS = 2.0
_UPLOADS_IN_FLIGHT = 64


@dataclass
class _Claim:
    """One measurement under way, and the copies that wait for it."""

    sha256: str | None
    tasks: list[Task]


class _Audit:
    def __init__(self, run: str, settings: Settings, claim: RunClaim, uploader: ThreadPoolExecutor) -> None:
        self.tasks: deque[Task] = deque()
        self.records: dict[str, Record] = {}
        self.store = FeatureStore(run)
        self.on_progress: Callable[[int], None] = lambda _: None
        self._run, self._settings, self._claim, self._uploader = run, settings, claim, uploader
        self._method_keys = {name: method_key(name, settings) for name in settings.methods}
        self._parked = FeatureStore(run, "evidence/parked")
        earlier = self._parked.read() + self.store.read()
        self._measured_before = {record.model_id: record for record in earlier if not record.measurement.cause}
        self._by_source = {record.source_key: record for record in earlier if record.source_key}
        self._by_content = {record.content_key: record.measurement for record in earlier if record.content_key}
        self._claims: dict[str, _Claim] = {}
        self._claimed_keys: dict[str, str] = {}
        self._uploads: deque[tuple[Future[None], list[Record]]] = deque()

    def plan(self, entries: list[ModelEntry]) -> None:
        self._claim.progress = {"total": len(entries), "done": 0, "measured": 0, "unscanned": 0}
        tasks = []
        for entry, found in zip(entries, sources.locate(entries), strict=True):
            if isinstance(found, UnscannableError):
                self._note(entry, None, "", "", Measurement(cause=found.cause, reason=found.reason))
                continue
            task = Task(entry, *found)
            known = self._by_source.get(self._source_key(task))
            if known and known.measurement.covers(self._method_keys):
                self._note(entry, known.sha256, known.source_key, known.content_key, known.measurement)
            else:
                tasks.append(task)
        # Large models first, so that none is left to hold up the end of the run.
        self.tasks.extend(sorted(tasks, key=lambda task: -task.model.size))

    def fetched(self, task: Task, summary: Fetched) -> list[str] | None:
        if not summary.visible:
            self._ship(task)
            return None
        if summary.problem:
            self.failed(task, *summary.problem)
            return None
        key = self._key(task.entry, summary.sha256, summary.examples_hash)
        if self._claimed_keys.get(task.entry.model_id, key) != key:  # the file changed between two attempts
            self.tasks.extend(self._release(task)[1].tasks[1:])
        known = self._by_content.get(key, Measurement())
        if known.covers(self._method_keys):
            self.store.add(self._note(task.entry, summary.sha256, self._source_key(task), key, known))
            return None
        claim = self._claims.setdefault(key, _Claim(summary.sha256, [task]))
        if claim.tasks[0].entry is not task.entry:
            claim.tasks.append(replace(task, model=replace(task.model, contents=None)))
            return None
        self._claimed_keys[task.entry.model_id] = key
        return [
            name for name, wanted in self._method_keys.items() if known.cause or known.method_keys.get(name) != wanted
        ]

    def performed(self, task: Task, result: tuple[Measurement, dict[str, bytes]]) -> None:
        measurement, evidence = result
        key, claim = self._release(task)
        measurement.method_keys = self._method_keys
        measurement.details["trojscan"] = __version__
        earlier = self._by_content.get(key)
        if earlier and not earlier.cause and not measurement.cause:
            measurement = _merged(earlier, measurement)
        self._by_content[key] = measurement
        self._claim.progress["measured"] += 1
        records = [
            self._note(copy.entry, claim.sha256, self._source_key(copy), key, measurement) for copy in claim.tasks
        ]
        files = {evidence_path(key, name, self._method_keys[name]): content for name, content in evidence.items()}
        self._uploads.append((self._uploader.submit(self._write_evidence, files), records))

    def failed(self, task: Task, cause: Cause, reason: str) -> None:
        failure = Measurement(cause=cause, reason=reason)
        if task.entry.model_id in self._claimed_keys:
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

    def finish(self, entries: list[ModelEntry]) -> list[Record]:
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

    def _ship(self, task: Task) -> None:
        """The worker cannot see the driver's disk, so the bytes travel with the task."""

        def loaded(files: sources.Files) -> sources.Files:
            return files if storage.is_url(files.folder) else replace(files, contents=sources.read(files))

        try:
            self.tasks.appendleft(Task(task.entry, loaded(task.model), task.examples and loaded(task.examples)))
        except UnscannableError as error:
            self.failed(task, error.cause, error.reason)

    def _release(self, task: Task) -> tuple[str, _Claim]:
        key = self._claimed_keys.pop(task.entry.model_id)
        return key, self._claims.pop(key)

    def _key(self, entry: ModelEntry, model: str | None, examples: str | None) -> str:
        trust = (self._settings.trust_code, self._settings.trusted_modules)
        return digest(model, examples, entry.architecture, entry.preprocessing.stated(), trust)

    def _source_key(self, task: Task) -> str:
        stamps = [task.model.stamp, task.examples.stamp if task.examples else None]
        return "" if "" in stamps else self._key(task.entry, *stamps)

    def _note(
        self, entry: ModelEntry, sha256: str | None, source_key: str, content_key: str, measurement: Measurement
    ) -> Record:
        uri = encodable(storage.redact(entry.uri))
        record = Record(entry.model_id, uri, entry.label, entry.columns, sha256, source_key, content_key, measurement)
        self.records[entry.model_id] = record
        self._claim.progress["done"] = len(self.records)
        self._claim.progress["unscanned"] += bool(measurement.cause)
        return record


def _merged(earlier: Measurement, added: Measurement) -> Measurement:
    """Keeps what other methods measured before."""
    kept = {name: value for name, value in earlier.features.items() if name.partition(".")[0] not in added.details}
    return Measurement(
        earlier.seconds * bool(kept) + added.seconds,
        earlier.passes * bool(kept) + added.passes,
        kept | added.features,
        earlier.details | added.details,
        earlier.method_keys | added.method_keys,
    )


def _scanner(settings: Settings, timeout: float, place: Place) -> Worker:
    from trojscan.run.scanner import Scanner  # only workers pay for importing torch

    return Scanner(settings, timeout, place)


def measure_zoo(
    entries: list[ModelEntry], run: str, settings: Settings, execution: Execution, claim: RunClaim
) -> list[Record]:
    """One record for each entry, in order. What is finished stays in the run folder whatever happens next."""
    with ThreadPoolExecutor(8) as uploader:
        audit = _Audit(run, settings, claim, uploader)
        audit.plan(entries)
        log.info("%d model(s), %d new or changed", len(entries), len(audit.tasks))
        try:
            with progress("measured", len(entries) if audit.tasks else 0) as audit.on_progress:
                run_job(audit, partial(_scanner, settings, execution.timeout), execution)
        finally:
            audit.save()
    return audit.finish(entries)
