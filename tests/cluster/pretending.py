"""A worker for nodes whose GPUs exist only in Ray's books. A process that imports it takes them for real."""

import os
import sys
import time
from types import SimpleNamespace

sys.modules["trojscan.base.hardware"] = SimpleNamespace(require_gpu=lambda: None)


class Gathering:
    """No task ends before `size` workers have one, so a pool that does not grow that far never finishes."""

    def __init__(self, folder, size, place):
        self._folder, self._size, self._device = folder, size, place.device

    def fetch(self, task):
        return None, task

    def perform(self, task, order):
        import ray

        (self._folder / str(os.getpid())).touch()
        while len(os.listdir(self._folder)) < self._size:
            time.sleep(0.2)
        return self._device, ray.get_runtime_context().get_node_id()
