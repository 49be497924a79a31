"""The worker of a scan: bytes in, readings out."""

import itertools
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from trojscan.base.errors import Cause, TrojscanError, UnscannableError, describe
from trojscan.base.hardware import device_is_broken, is_out_of_memory, keep_freed_memory, single_threaded
from trojscan.base.secrets import redact
from trojscan.base.settings import Settings, digest
from trojscan.cluster.work import Place, WorkerLost
from trojscan.loading.checkpoints import load_networks
from trojscan.loading.repair_marks import repaired_from
from trojscan.methods.plan import StoppingRule
from trojscan.methods.readings import MeasuredNetwork, Reading
from trojscan.methods.runner import run_plan
from trojscan.methods.subject import Subject
from trojscan.run.evidence import pack_evidence
from trojscan.run.fetching import Contents, Fetcher
from trojscan.run.preparing import Prepared, prepare
from trojscan.run.progress import report_stage
from trojscan.run.records import Fetched, Measurement, Order, Task
from trojscan.zoo.entry import ModelEntry


def prepared_networks(
    contents: Contents, settings: Settings, place: Place, keep_source: bool = False
) -> Iterator[Prepared]:
    """Every network of an entry, each traced only when it is asked for."""
    entry, steps = contents.entry, contents.entry.preprocessing
    loaded = load_networks(
        contents.model, entry.architecture, steps.input_shape, settings.trust_code, settings.trusted_modules
    )
    contents.model = {}  # the file's bytes weigh as much as the weights
    while loaded:
        yield from prepare(loaded.pop(0), steps, contents.examples, place, keep_source)


def prepared_network(contents: Contents, settings: Settings, place: Place, index: int) -> Prepared:
    return next(itertools.islice(prepared_networks(contents, settings, place), index, None))


def make_subject(prepared: Prepared, entry: ModelEntry, settings: Settings) -> Subject:
    return Subject(prepared.classifier, prepared.examples, settings, entry.task == "multi_label")


def load_subject(task: Task, settings: Settings, place: Place, network: int = 0) -> Subject:
    """One network of an entry, for work outside a scan."""
    contents = Fetcher().fetch(task)[1]
    subject = make_subject(prepared_network(contents, settings, place, network), task.entry, settings)
    subject.sha256 = contents.sha256
    return subject


def measured(prepared: Prepared, subject: Subject, readings: dict[str, Reading]) -> MeasuredNetwork:
    classifier = subject.classifier
    return MeasuredNetwork(
        prepared.network,
        subject.facts,
        classifier.preprocessing.describe(),
        subject.accuracy,
        digest([layer.weight.shape for layer in classifier.layers]),
        subject.plan,
        readings,
        len(prepared.examples.unreadable) if prepared.examples else 0,
    )


@contextmanager
def failures_of_one_model(device: str) -> Iterator[None]:
    """A stranger's model can fail in any way, and costs only itself, unless the device is left broken."""
    try:
        yield
    except TrojscanError:
        raise
    except Exception as error:
        if device_is_broken(device):
            raise WorkerLost(describe(error)) from None
        if is_out_of_memory(error):
            raise UnscannableError(Cause.CRASH, "It ran out of memory; use fewer workers or larger nodes.") from None
        raise UnscannableError(Cause.CRASH, f"Running the model failed ({describe(error)}).") from None


@dataclass
class _Payload:
    contents: Contents
    repaired_from: str | None
    networks: Iterable[Prepared]


class Scanner:
    def __init__(self, settings: Settings, timeout: float, place: Place, rule: StoppingRule | None = None) -> None:
        self._settings, self._timeout, self._place, self._rule = settings, timeout, place, rule
        self._fetcher = Fetcher()
        keep_freed_memory()

    def fetch(self, task: Task) -> tuple[Fetched, _Payload | None]:
        if not self._fetcher.can_see(task):
            return Fetched(visible=False), None
        try:
            summary, contents = self._fetcher.fetch(task)
        except UnscannableError as error:
            return Fetched(problem=(error.cause, error.reason)), None
        networks = prepared_networks(contents, self._settings, self._place)
        original = repaired_from(contents.model.values())
        return summary, _Payload(contents, original, networks if self._place.device == "cpu" else self._ahead(networks))

    def _ahead(self, networks: Iterator[Prepared]) -> Iterator[Prepared]:
        """Loads and traces the first network now, while the card is busy with the model before."""
        first: Prepared | UnscannableError
        try:
            with failures_of_one_model(self._place.device):
                first = next(networks)
        except UnscannableError as error:
            first = error

        def all_networks() -> Iterator[Prepared]:
            if isinstance(first, UnscannableError):
                raise first
            yield first
            yield from networks

        return all_networks()

    def perform(self, payload: _Payload, order: Order) -> tuple[Measurement, dict[str, bytes]]:
        """Only the new readings, and their evidence files by path."""
        started = time.perf_counter()
        try:
            with single_threaded(), failures_of_one_model(self._place.device):
                measurement, files = self._measure(payload, order)
        except UnscannableError as error:
            measurement, files = Measurement(cause=error.cause, reason=redact(error.reason)), {}
        return replace(measurement, seconds=time.perf_counter() - started), files

    def _measure(self, payload: _Payload, order: Order) -> tuple[Measurement, dict[str, bytes]]:
        deadline, networks, passes = time.monotonic() + self._timeout, [], 0.0
        files: dict[str, bytes] = {}
        for place, prepared in enumerate(payload.networks):
            prepared.classifier.deadline = deadline
            try:
                subject = make_subject(prepared, payload.contents.entry, self._settings)
                subject.sha256 = payload.contents.sha256
                known = order.known[place] if place < len(order.known) else ()
                taken = run_plan(subject, self._settings, known, report_stage, self._rule)
            except UnscannableError as error:
                if not place:
                    raise
                raise UnscannableError(error.cause, f"It also holds {prepared.network}. {error.reason}") from None
            readings, file = pack_evidence(
                f"{order.content_key}-{place}",
                {step: one.reading for step, one in taken.items()},
                {step: one.arrays for step, one in taken.items()},
            )
            networks.append(measured(prepared, subject, readings))
            files |= file
            passes += prepared.classifier.cost.passes
        return Measurement(tuple(networks), passes=passes, repaired_from=payload.repaired_from), files
