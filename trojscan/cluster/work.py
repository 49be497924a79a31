"""What a pool needs from the work that it runs, and the pool of one that runs it in this process."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from trojscan.base.errors import Cause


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


WorkerFactory = Callable[[Place], Worker]


def run_in_process(job: Job, make_worker: WorkerFactory) -> None:
    from trojscan.base.hardware import local_device, usable_cores

    worker = make_worker(Place(local_device(), usable_cores()))
    while job.tasks:
        task = job.tasks.popleft()
        summary, payload = worker.fetch(task)
        if (order := job.fetched(task, summary)) is not None:
            job.performed(task, worker.perform(payload, order))
        job.tick()
