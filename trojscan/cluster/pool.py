"""A supervised pool of long-lived Ray actors.

Each actor holds a shard of at most two tasks: one being performed and the next being fetched. A task that hangs, kills
its actor or breaks its device is tried once more, alone on a fresh actor, and then reported as failed. Its shard-mate
is not blamed.
"""

import itertools
import logging
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from trojscan.base.errors import Cause, TrojscanError, describe
from trojscan.base.settings import Execution
from trojscan.cluster.autoscaler import Patience
from trojscan.cluster.capacity import Capacity, cluster_capacity, machine_capacity
from trojscan.cluster.ray_session import Session, ray_session
from trojscan.cluster.work import Job, Place, WorkerFactory, WorkerLost, run_in_process, usable_gpu

log = logging.getLogger(__name__)
ATTEMPTS = 2
_NODE_LOSSES = 8  # a task that outlives this many nodes is probably what brings them down
_FAILED_STARTS = 3
_SECONDS_AFTER_REFUSAL = 60  # for any other worker to start
_AHEAD = 32  # workers asked for before any has started; later, as many again as have


class _Host:
    """The actor."""

    def __init__(self) -> None:
        self._payloads: dict[int, Any] = {}

    def start(self, make_worker: WorkerFactory, threads: int, environment: dict[str, str]) -> str:
        import ray

        os.environ.update(environment)
        # An actor without a GPU share can still see the node's GPUs.
        self._worker = make_worker(Place(usable_gpu() if ray.get_gpu_ids() else "cpu", threads))
        return ray.get_runtime_context().get_node_id()

    def fetch(self, number: int, task: Any, dropped: int | None) -> Any:
        self._payloads.pop(dropped, None)  # type: ignore[arg-type]
        summary, self._payloads[number] = self._worker.fetch(task)
        return summary

    def perform(self, number: int, order: Any) -> Any:
        return self._worker.perform(self._payloads.pop(number), order)


@dataclass(eq=False)
class _Ticket:
    number: int
    task: Any
    order: Any = None
    failures: int = 0
    node_losses: int = 0


@dataclass(eq=False)
class _Actor:
    handle: Any
    node: str | None = None  # known once it has started
    performing: _Ticket | None = None
    upcoming: _Ticket | None = None
    dropped: int | None = None
    calls: dict[str, tuple[Any, float]] = field(default_factory=dict)  # by method: its reference and start time


class _Supervisor:
    def __init__(
        self, session: Session, capacity: Capacity, job: Job, make_worker: WorkerFactory, timeout: float
    ) -> None:
        self._ray, self._job, self._capacity, self._timeout = session.ray, job, capacity, timeout
        self._most = int(min(capacity.workers, len(job.tasks)))
        # Cores that have no task of their own help with the others'.
        self._start_arguments = make_worker, max(1, capacity.cores // self._most), session.environment
        self._host = self._ray.remote(num_cpus=capacity.cpus, num_gpus=capacity.gpu_share, max_concurrency=2)(_Host)
        self._actors: list[_Actor] = []
        # These refused to start. They keep their GPUs, so that Ray does not hand a broken one out again.
        self._benched: dict[_Actor, TrojscanError] = {}
        self._retries: deque[_Ticket] = deque()
        self._numbers = itertools.count()
        self._failed_starts = 0
        self._patience = Patience(f"worker with {capacity}")

    def run(self) -> None:
        log.info("up to %d worker(s), each with %s", self._most, self._capacity)
        try:
            while self._waiting() or any(actor.performing or actor.upcoming for actor in self._actors):
                self._dispatch()
                self._resize()
                self._collect()
                self._job.tick()
        finally:
            for actor in (*self._actors, *self._benched):
                self._ray.kill(actor.handle)

    def _waiting(self) -> int:
        return len(self._retries) + len(self._job.tasks)

    def _started(self) -> int:
        return sum(actor.node is not None for actor in self._actors)

    def _call(self, actor: _Actor, method: str, *arguments: Any) -> None:
        actor.calls[method] = getattr(actor.handle, method).remote(*arguments), time.monotonic()

    def _retire(self, actor: _Actor) -> None:
        self._ray.kill(actor.handle)
        self._actors.remove(actor)

    def _dispatch(self) -> None:
        started = self._started()
        for actor in sorted(self._actors, key=lambda actor: actor.performing is not None):
            if actor.upcoming and "fetch" not in actor.calls and not actor.performing:
                actor.performing, actor.upcoming = actor.upcoming, None
                self._call(actor, "perform", actor.performing.number, actor.performing.order)
            if not actor.node or actor.upcoming:
                continue
            if actor.performing:
                # The last tasks go to whoever is free first, and a retry runs alone so that the blame is certain.
                if actor.performing.failures or self._retries or len(self._job.tasks) < started:
                    continue
            elif not self._waiting():
                continue
            actor.upcoming = (
                self._retries.popleft() if self._retries else _Ticket(next(self._numbers), self._job.tasks.popleft())
            )
            self._call(actor, "fetch", actor.upcoming.number, actor.upcoming.task, actor.dropped)

    def _resize(self) -> None:
        """Pending actors make the autoscaler add nodes, and idle ones would keep nodes up."""
        idle = [actor for actor in self._actors if not actor.performing and not actor.upcoming]
        # The newest go first, since they are the least likely to have a node.
        for actor in idle[self._waiting() :]:
            self._retire(actor)
        started = self._started()
        room = min(self._most, max(_AHEAD, 2 * started)) - len(self._actors) - len(self._benched)
        for _ in range(min(room, self._waiting() - len(idle))):
            self._actors.append(_Actor(self._host.remote()))
            self._call(self._actors[-1], "start", *self._start_arguments)
        if started:
            self._patience.renew()
        elif self._benched and self._waiting() and (not self._actors or self._patience.waited > _SECONDS_AFTER_REFUSAL):
            raise next(iter(self._benched.values()))
        self._patience.check()

    def _collect(self) -> None:
        pending = {call[0]: (actor, method) for actor in self._actors for method, call in actor.calls.items()}
        if pending and self._ray.wait(list(pending), timeout=0.5)[0]:
            ready = self._ray.wait(list(pending), num_returns=len(pending), timeout=0)[0]
            for reference in sorted(ready, key=lambda reference: pending[reference][1] != "perform"):
                if pending[reference][0] in self._actors:
                    self._receive(*pending[reference])
        for actor in list(self._actors):
            for method, ticket in (("perform", actor.performing), ("fetch", actor.upcoming)):
                if ticket and method in actor.calls and time.monotonic() - actor.calls[method][1] > self._timeout:
                    if not self._ray.wait([actor.calls[method][0]], timeout=0)[0]:
                        reason = f"It did not finish within {self._timeout:g} s; raise --timeout or lower --effort."
                        self._replace(actor, ticket, Cause.TIMEOUT, reason)
                    break

    def _receive(self, actor: _Actor, method: str) -> None:
        try:
            result = self._ray.get(actor.calls.pop(method)[0])
        except self._ray.exceptions.RayError as error:
            self._handle_error(actor, method, error)
            return
        if method == "start":
            actor.node, self._failed_starts = result, 0
        elif method == "perform" and actor.performing:
            ticket, actor.performing = actor.performing, None
            self._job.performed(ticket.task, result)
        elif actor.upcoming:
            actor.upcoming.order = self._job.fetched(actor.upcoming.task, result)
            if actor.upcoming.order is None:
                actor.dropped, actor.upcoming = actor.upcoming.number, None

    def _handle_error(self, actor: _Actor, method: str, error: Exception) -> None:
        raised = getattr(error, "cause", None)
        if isinstance(raised, TrojscanError):
            if method != "start":
                raise raised
            log.warning("leaving a worker unused: %s", raised)
            self._actors.remove(actor)
            self._benched[actor] = raised
            self._patience.renew()
            return
        problem = describe(raised or error)
        if method == "start":
            self._retire(actor)
            self._failed_starts += 1
            if self._failed_starts >= _FAILED_STARTS + min(self._most, _AHEAD):
                raise TrojscanError(f"workers cannot start ({problem}); is this trojscan installed on every node?")
            return
        # A dead process or a broken device fails both calls, whichever caused it.
        fetch_alone = raised and method == "fetch" and not isinstance(raised, WorkerLost)
        ticket = actor.upcoming if fetch_alone else actor.performing or actor.upcoming
        node_lost = not raised and not any(node["NodeID"] == actor.node and node["Alive"] for node in self._ray.nodes())
        if ticket and node_lost and ticket.node_losses < _NODE_LOSSES:
            ticket.node_losses += 1
            ticket = None
        if isinstance(error, self._ray.exceptions.OutOfMemoryError):
            reason = "Its worker ran out of memory; use fewer workers or larger nodes."
        elif isinstance(raised, WorkerLost):
            reason = raised.reason
        else:
            reason = (
                f"Its worker failed ({problem})." if raised else "Its worker process died, perhaps for lack of memory."
            )
        self._replace(actor, ticket, Cause.CRASH, reason)

    def _replace(self, actor: _Actor, blamed: _Ticket | None, cause: Cause, reason: str) -> None:
        self._retire(actor)
        log.warning("replacing a worker: %s", reason if blamed else "its node was lost")
        for ticket in filter(None, (actor.performing, actor.upcoming)):
            ticket.failures += ticket is blamed
            if ticket.failures >= ATTEMPTS:
                self._job.failed(ticket.task, cause, reason)
            else:
                self._retries.append(ticket)


@contextmanager
def workers(execution: Execution) -> Iterator[Callable[[Job, WorkerFactory], None]]:
    """Yields `run(job, make_worker)`, which returns when every task is done or has failed.

    The jobs share one Ray session. Ray is not even imported until one of them has work for it.
    """
    with ExitStack() as stack:

        @cache
        def connect() -> tuple[Session, Capacity]:
            session = stack.enter_context(ray_session(execution.address, execution.workers))
            if session.private:
                return session, machine_capacity(session.ray.cluster_resources(), execution)
            return session, cluster_capacity(session.ray, execution)

        def run(job: Job, make_worker: WorkerFactory) -> None:
            if not job.tasks:
                return
            if execution.workers == 0:
                run_in_process(job, make_worker, execution.gpu_share)
            else:
                _Supervisor(*connect(), job, make_worker, execution.timeout).run()

        yield run


def run_job(job: Job, make_worker: WorkerFactory, execution: Execution) -> None:
    with workers(execution) as run:
        run(job, make_worker)
