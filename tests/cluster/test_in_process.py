import threading

import pytest
from recorder import Recorder

from trojscan import TrojscanError
from trojscan.base import hardware
from trojscan.base.settings import Execution
from trojscan.cluster import pool
from trojscan.cluster.work import WorkerLost

HERE = Execution(workers=0)


class Buffering(Recorder):
    saved = ()

    def save(self):
        self.saved = [task for task, _ in self.outcomes]


class Echo:
    def __init__(self, place):
        pass

    def fetch(self, task):
        return None, task

    def perform(self, task, order):
        return task


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    monkeypatch.setattr(hardware, "local_device", lambda: request.param)
    return request.param


def test_a_result_is_saved_before_the_next_task_starts(device):
    class Peeking(Echo):
        def perform(self, task, order):
            return "".join(job.saved)

    pool.run_job(job := Buffering("abc"), Peeking, HERE)
    assert job.outcomes == [("a", ""), ("b", "a"), ("c", "ab")]
    assert job.saved == ["a", "b", "c"]


def test_only_with_a_gpu_is_the_next_task_fetched_meanwhile(device):
    fetched = {task: threading.Event() for task in "abc"}

    class Waiting(Echo):
        def fetch(self, task):
            fetched[task].set()
            return None, task

        def perform(self, task, order):
            if task == "a" and device == "cuda":
                fetched["b"].wait(60)
            return "".join(name for name, event in fetched.items() if event.is_set())

    pool.run_job(job := Recorder("abc"), Waiting, HERE)
    assert job.outcomes[0] == ("a", "ab" if device == "cuda" else "a")
    assert [task for task, _ in job.outcomes] == list("abc")


def test_tasks_can_be_dropped_and_added_on_the_way(device):
    class Changing(Recorder):
        def fetched(self, task, summary):
            return None if task == "b" else "go"

        def performed(self, task, result):
            super().performed(task, result)
            self.tasks.extend("d" if task == "c" else "")

    pool.run_job(job := Changing("abc"), Echo, HERE)
    assert job.outcomes == [("a", "a"), ("c", "c"), ("d", "d")]


@pytest.mark.parametrize("step", ["fetch", "perform"])
def test_a_broken_device_fails_one_task_and_ends_the_run(device, step):
    def breaking(self, task, *order):
        if task == "b":
            raise WorkerLost("an illegal memory access")
        return getattr(Echo, step)(self, task, *order)

    with pytest.raises(TrojscanError, match=r"an illegal memory access.*without --workers 0"):
        pool.run_job(job := Buffering("abcd"), type("Breaking", (Echo,), {step: breaking}), HERE)
    assert job.outcomes == [("a", "a"), ("b", "crash")]
    assert job.saved == ["a", "b"]
    assert "an illegal memory access" in job.reasons["b"]


def test_jobs_without_tasks_start_neither_ray_nor_a_worker(monkeypatch):
    started = []
    monkeypatch.setattr(pool, "ray_session", lambda *_: started.append("ray"))
    for execution in (HERE, Execution()):
        with pool.workers(execution) as run:
            run(Recorder(""), started.append)
    assert not started


def test_a_stated_gpu_share_is_honoured(monkeypatch):
    def refuse():
        raise TrojscanError("the driver is too old")

    class Placed(Echo):
        def __init__(self, place):
            self.perform = lambda *_: place.device

    monkeypatch.setattr(hardware, "local_device", lambda: "cuda")
    monkeypatch.setattr(hardware, "require_gpu", refuse)
    pool.run_job(job := Recorder("a"), Placed, Execution(workers=0, gpu_share=0))
    assert job.outcomes == [("a", "cpu")]
    with pytest.raises(TrojscanError, match="the driver is too old"):
        pool.run_job(Recorder("a"), Placed, Execution(workers=0, gpu_share=1))
