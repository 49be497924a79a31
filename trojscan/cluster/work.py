"""What a pool needs from the work that it runs, and the pool of one that runs it in this process."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, runtime_checkable

from trojscan.base.errors import Cause, TrojscanError


class WorkerLost(Exception):
    """Raised by a worker whose device is broken, so that nothing more can run in its process."""

    @property
    def reason(self) -> str:
        return f"Its worker's device failed ({self})."


@dataclass(frozen=True)
class Place:
    """What a worker may use."""

    device: str
    threads: int


class Worker(Protocol):
    """Lives for many tasks. `fetch` runs for the next task, on another thread, while `perform` runs."""

    def fetch(self, task: Any) -> tuple[Any, Any]:
        """A small summary for the job, and a payload that stays with the worker."""

    def perform(self, payload: Any, order: Any) -> Any: ...


class Job(Protocol):
    """The driver's side. It may add to `tasks` at any time."""

    tasks: deque[Any]

    def fetched(self, task: Any, summary: Any) -> Any:
        """The order to perform, or None if there is nothing more to do for this task."""

    def performed(self, task: Any, result: Any) -> None: ...

    def failed(self, task: Any, cause: Cause, reason: str) -> None: ...

    def tick(self) -> None:
        """Called at least once a second on Ray, and between tasks otherwise."""


@runtime_checkable
class BufferingJob(Protocol):
    """A job that holds results back, to write several at once."""

    def save(self) -> None:
        """Write all that is finished now, since the next `tick` may be a whole task away."""


WorkerFactory = Callable[[Place], Worker]


class _PoolOfOne:
    def __init__(self, job: Job, worker: Worker, fetcher: ThreadPoolExecutor | None) -> None:
        self._job, self._worker, self._fetcher = job, worker, fetcher
        self._ahead: tuple[Any, Callable[[], tuple[Any, Any]]] | None = None

    def run(self) -> None:
        while self._ahead or self._job.tasks:
            (task, fetch), self._ahead = self._ahead or self._take(), None
            try:
                self._complete(task, *fetch())
            except WorkerLost as error:
                self._job.failed(task, Cause.CRASH, error.reason)
                self._save()
                raise TrojscanError(
                    f"the device failed ({error}), and nothing more can run in this process; "
                    "run the same command without --workers 0, so that a fresh worker can take over"
                ) from error
            self._job.tick()

    def _take(self) -> tuple[Any, Callable[[], tuple[Any, Any]]]:
        task = self._job.tasks.popleft()
        fetch = partial(self._worker.fetch, task)
        return task, self._fetcher.submit(fetch).result if self._fetcher else fetch

    def _complete(self, task: Any, summary: Any, payload: Any) -> None:
        if (order := self._job.fetched(task, summary)) is None:
            return
        self._save()
        if self._fetcher and self._job.tasks:
            self._ahead = self._take()
        self._job.performed(task, self._worker.perform(payload, order))
        self._save()

    def _save(self) -> None:
        if isinstance(self._job, BufferingJob):
            self._job.save()


def usable_gpu() -> str:
    from trojscan.base.hardware import require_gpu  # only workers pay for importing torch

    require_gpu()
    return "cuda"


def run_in_process(job: Job, make_worker: WorkerFactory, gpu_share: float | None = None) -> None:
    from trojscan.base.hardware import local_device, usable_cores

    place = Place(local_device() if gpu_share is None else usable_gpu() if gpu_share else "cpu", usable_cores())
    with ThreadPoolExecutor(1, "fetch") as fetcher:
        # Without a GPU the current task keeps every core busy, so fetching ahead would only cost memory.
        _PoolOfOne(job, make_worker(place), None if place.device == "cpu" else fetcher).run()
