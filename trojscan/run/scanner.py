"""The worker of a scan: bytes in, features out."""

import gc
import time
from collections.abc import Mapping
from dataclasses import dataclass

from trojscan.base import storage
from trojscan.base.errors import Cause, UnscannableError, describe
from trojscan.base.hardware import keep_freed_memory, single_threaded
from trojscan.base.settings import Settings
from trojscan.cluster.work import Place
from trojscan.loading.checkpoints import load_checkpoint
from trojscan.methods.runner import run_methods
from trojscan.methods.subject import Evidence, Subject
from trojscan.run import sources
from trojscan.run.preparing import prepare
from trojscan.run.records import Fetched, Measurement, Task
from trojscan.run.store import pack_arrays
from trojscan.zoo.entry import ModelEntry

_LARGE_FILE_BYTES = 16 << 20


@dataclass
class _Payload:
    entry: ModelEntry
    model: Mapping[str, bytes]
    examples: Mapping[str, bytes] | None
    sha256: str


def to_measurement(subject: Subject, evidence: Mapping[str, Evidence]) -> Measurement:
    return Measurement(
        passes=subject.classifier.cost.passes,
        features={
            f"{method}.{name}": value for method, found in evidence.items() for name, value in found.features.items()
        },
        details={"model": subject.describe()} | {method: found.details() for method, found in evidence.items()},
    )


class Scanner:
    def __init__(self, settings: Settings, timeout: float, place: Place) -> None:
        self._settings, self._timeout, self._place = settings, timeout, place
        self._recent_examples: dict[str, tuple[Mapping[str, bytes], str]] = {}
        keep_freed_memory()

    def fetch(self, task: Task) -> tuple[Fetched, _Payload | None]:
        cached = task.examples and task.examples.stamp in self._recent_examples
        if not sources.is_visible(task.model) or (
            task.examples and not cached and not sources.is_visible(task.examples)
        ):
            return Fetched(visible=False), None
        try:
            model = sources.read(task.model)
            examples, examples_hash = self._examples(task.examples) if task.examples else (None, None)
        except UnscannableError as error:
            return Fetched(problem=(error.cause, error.reason)), None
        sha256 = sources.content_hash(model)
        return Fetched(sha256, examples_hash), _Payload(task.entry, model, examples, sha256)

    def _examples(self, files: sources.Files) -> tuple[Mapping[str, bytes], str]:
        """Many models share their examples, so the last few sets are kept."""
        found = self._recent_examples.pop(files.stamp, None) if files.stamp else None
        if not found:
            contents = sources.read(files)
            found = contents, sources.content_hash(contents, named=True)
        self._recent_examples = dict(list(self._recent_examples.items())[-7:]) | {files.stamp or "unstamped": found}
        return found

    def perform(self, payload: _Payload, methods: list[str]) -> tuple[Measurement, dict[str, bytes]]:
        if sum(map(len, payload.model.values())) > _LARGE_FILE_BYTES:
            gc.collect()  # earlier models' graphs are cyclic, and hold their weights until a full collection
        started = time.perf_counter()
        evidence: dict[str, Evidence] = {}
        try:
            with single_threaded():
                subject = self.subject(payload.entry, payload.model, payload.examples)
                subject.sha256, payload.model = payload.sha256, {}
                evidence = run_methods(subject, self._settings, methods)
            measurement = to_measurement(subject, evidence)
        except UnscannableError as error:
            measurement = Measurement(cause=error.cause, reason=storage.redact_message(error.reason))
        except Exception as error:  # a stranger's model can fail in any way, and costs only itself
            if isinstance(error, MemoryError) or "memory" in str(error).lower():
                measurement = Measurement(
                    cause=Cause.CRASH, reason="It ran out of memory; use fewer workers or larger nodes."
                )
            else:
                reason = storage.redact_message(f"Running the model failed ({describe(error)}).")
                measurement = Measurement(cause=Cause.CRASH, reason=reason)
        measurement.seconds = time.perf_counter() - started
        return measurement, {name: pack_arrays(found.arrays) for name, found in evidence.items() if found.arrays}

    def subject(self, entry: ModelEntry, model: Mapping[str, bytes], images: Mapping[str, bytes] | None) -> Subject:
        deadline, settings, steps = time.monotonic() + self._timeout, self._settings, entry.preprocessing
        loaded = load_checkpoint(
            model, entry.architecture, steps.input_shape, settings.trust_code, settings.trusted_modules
        )
        prepared = prepare(loaded, steps, images, self._place)[0]
        subject = Subject(prepared.classifier, prepared.examples, settings)
        subject.classifier.deadline = deadline
        return subject
