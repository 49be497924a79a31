import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections import deque

import pytest

from trojscan import TrojscanError
from trojscan.base.settings import Execution
from trojscan.cluster.capacity import plan_capacity
from trojscan.cluster.pool import run_job


class Recorder:
    def __init__(self, tasks):
        self.tasks, self.outcomes = deque(tasks), []

    def fetched(self, task, summary):
        return "go"

    def performed(self, task, result):
        self.outcomes.append((task, result))

    def failed(self, task, cause, reason):
        self.outcomes.append((task, cause))

    def tick(self):
        pass


def test_a_bad_task_costs_itself_alone(tmp_path):
    class Unruly:  # defined here so that it travels to the actors by value
        def __init__(self, place):
            pass

        def fetch(self, task):
            if task == "dies fetching":
                os.kill(os.getpid(), signal.SIGKILL)
            return None, task

        def perform(self, task, order):
            if task == "dies" or (task == "dies once" and not (tmp_path / "died").exists()):
                (tmp_path / "died").touch(exist_ok=True)
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(600 if task == "hangs" else 0.2)
            return os.environ["HOME"]

    job = Recorder(["dies once", "a", "hangs", "b", "dies", "c", "dies fetching", "d"])
    run_job(job, Unruly, Execution(workers=2, timeout=3))
    expected = dict.fromkeys(["a", "b", "c", "d", "dies once"], os.environ["HOME"])
    assert sorted(job.outcomes) == sorted(
        (expected | {"hangs": "timeout", "dies": "crash", "dies fetching": "crash"}).items()
    )


def test_capacity_counts_nodes_that_the_autoscaler_could_add():
    nodes = [({"CPU": 0}, 1), ({"CPU": 8, "GPU": 2}, 5)]
    assert plan_capacity(nodes, None, 1000).workers == 10
    assert plan_capacity(nodes, 0.3, 1000).workers == 30
    assert plan_capacity(nodes, 0, 1000).workers == 40
    assert plan_capacity([({"GPU": 1}, math.inf)], None, 7).workers == 7
    with pytest.raises(TrojscanError, match=r"0\.5 GPU, and no node"):
        plan_capacity([({"CPU": 8}, 3), ({"GPU": 1}, 0)], 0.5, 10)


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_local_scan_uses_loopback_only(entries, tmp_path, isolated):
    trace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,bind,sendto", "-o", tmp_path / "trace"]
    scan = [sys.executable, "-m", "trojscan", "scan", entries[0].uri, "--out", tmp_path / "run", "--methods", "head"]
    # The product must set Ray up by itself, without the variables that protect the other tests.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "AWS_"))}
    assert subprocess.run([*isolated, *trace, *scan], env=environment, timeout=300).returncode in (0, 1)
    addresses = set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', (tmp_path / "trace").read_text()))
    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_no_workers_means_neither_ray_nor_ripser(entries, tmp_path):
    blocked = "import sys; sys.modules.update(ray=None, ripser=None); import trojscan.__main__"
    arguments = ["scan", entries[0].uri, "--out", tmp_path, "--workers", "0", "--effort", "quick"]
    assert subprocess.run([sys.executable, "-c", blocked, *arguments], timeout=300).returncode in (0, 1)
