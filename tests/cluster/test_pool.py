import os
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest
from recorder import Recorder

from trojscan import TrojscanError
from trojscan.base.settings import Execution
from trojscan.cluster.capacity import Capacity, machine_capacity
from trojscan.cluster.pool import workers
from trojscan.cluster.work import WorkerLost


def test_a_bad_task_costs_itself_alone_and_a_second_job_shares_the_session(tmp_path):
    class Unruly:  # defined here so that it travels to the actors by value
        def __init__(self, place):
            self.broken = False

        def fetch(self, task):
            if task == "dies fetching":
                os.kill(os.getpid(), signal.SIGKILL)
            return None, task

        def perform(self, task, order):
            with open(tmp_path / task, "a") as tries:
                print(os.getpid(), file=tries)
            first = len(tried(task)) == 1
            if task == "dies" or (task == "dies once" and first):
                os.kill(os.getpid(), signal.SIGKILL)
            self.broken |= task == "breaks" or (task == "breaks once" and first)
            if self.broken:
                raise WorkerLost("an illegal memory access")
            time.sleep(600 if task == "hangs" else 0.2)
            return os.environ["HOME"], os.getppid()  # the parent is the session's raylet

    def tried(task):
        return (tmp_path / task).read_text().split()

    first = Recorder(["dies once", "a", "hangs", "b", "dies", "c", "dies fetching", "d"])
    second = Recorder(["breaks", "e", "breaks once", "f", "g", "h"])
    with workers(Execution(workers=2, timeout=5)) as run:
        run(first, Unruly)
        run(second, Unruly)
    sound = dict(first.outcomes)["a"]
    assert sound[0] == os.environ["HOME"]
    expected = dict.fromkeys([*"abcdefgh", "dies once", "breaks once"], sound)
    expected |= {"hangs": "timeout", "dies": "crash", "dies fetching": "crash", "breaks": "crash"}
    assert sorted(first.outcomes + second.outcomes) == sorted(expected.items())
    assert second.reasons == {"breaks": "Its worker's device failed (an illegal memory access)."}
    assert len(set(tried("breaks"))) == len(tried("breaks")) == 2
    assert [len(tried(task)) for task in "efgh"] == [1] * 4


def test_a_worker_that_cannot_start_is_left_out_unless_all_are_like_it(tmp_path):
    class Choosy:
        def __init__(self, place):
            try:
                (tmp_path / "the only good card").touch(exist_ok=False)
            except FileExistsError:
                with open(tmp_path / "refusals", "a") as refusals:
                    refusals.write("x")
                raise TrojscanError("the driver is too old") from None

        def fetch(self, task):
            return None, task

        def perform(self, task, order):
            while not (tmp_path / "refusals").exists():
                time.sleep(0.1)
            return "done"

    with workers(Execution(workers=2, timeout=300)) as run:
        run(job := Recorder("abc"), Choosy)
        assert job.outcomes == [(task, "done") for task in "abc"]
        assert (tmp_path / "refusals").read_text() == "x"
        with pytest.raises(TrojscanError, match="the driver is too old"):
            run(Recorder("abc"), Choosy)


def test_a_machine_holds_as_many_workers_as_fit():
    machine = {"CPU": 8.0, "GPU": 2.0}
    assert machine_capacity(machine, Execution()) == Capacity(gpu_share=1, workers=2, cores=8)
    assert machine_capacity(machine, Execution(gpu_share=0.3)).workers == 6
    assert machine_capacity(machine, Execution(gpu_share=0)).workers == 8
    assert machine_capacity(machine, Execution(workers=5)) == Capacity(gpu_share=1, workers=2)
    assert machine_capacity({"CPU": 8.0}, Execution()) == Capacity(gpu_share=0, workers=8, cores=8)
    with pytest.raises(TrojscanError, match=r"0\.5 GPU, and Ray finds none"):
        machine_capacity({"CPU": 8.0}, Execution(gpu_share=0.5))


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_local_scan_uses_loopback_only(entries, tmp_path, isolated):
    trace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,bind,sendto", "-o", tmp_path / "trace"]
    scan = [sys.executable, "-m", "trojscan", "scan", entries[0].uri, "--out", tmp_path / "run", "--effort", "quick"]
    # The product must set Ray up by itself, without the variables that protect the other tests.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "AWS_"))}
    assert subprocess.run([*isolated, *trace, *scan], env=environment, timeout=300).returncode in (0, 1)
    addresses = set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', (tmp_path / "trace").read_text()))
    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_a_scan_without_workers_needs_neither_ray_nor_ripser_nor_any_extra(entries, tmp_path):
    absent = dict.fromkeys("ray ripser gudhi h5py huggingface_hub onnx peft s3fs timm transformers".split())
    blocked = f"import sys; sys.modules.update({absent}); import trojscan.__main__"
    arguments = ["scan", entries[0].uri, "--out", tmp_path, "--workers", "0", "--effort", "quick"]
    assert subprocess.run([sys.executable, "-c", blocked, *arguments], timeout=300).returncode in (0, 1)
