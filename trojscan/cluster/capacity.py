"""What each worker asks Ray for, and how many there may be."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trojscan.base.errors import TrojscanError
from trojscan.base.settings import Execution
from trojscan.cluster.autoscaler import offers_gpus


@dataclass(frozen=True)
class Capacity:
    gpu_share: float
    workers: float  # infinite on a cluster, which may grow
    cores: int = 0  # to divide among the workers, where the machine is theirs alone

    @property
    def cpus(self) -> int:
        """A GPU worker reserves no core, so that a node's cores never leave part of its card idle."""
        return 0 if self.gpu_share else 1

    def __str__(self) -> str:
        return f"{self.gpu_share:g} GPU" if self.gpu_share else "a CPU"


def _gpu_share(stated: float | None, has_gpus: bool, lack: str) -> float:
    if stated and not has_gpus:
        raise TrojscanError(f"each worker needs {stated:g} GPU, and {lack}; pass --gpu-share 0 to use CPUs")
    return float(has_gpus) if stated is None else stated


def machine_capacity(resources: Mapping[str, float], execution: Execution) -> Capacity:
    gpus, cores = int(resources.get("GPU", 0)), int(resources["CPU"])
    share = _gpu_share(execution.gpu_share, gpus > 0, "Ray finds none on this machine")
    slots = gpus * math.floor(1 / share + 1e-9) if share else cores
    return Capacity(share, min(slots, execution.workers)) if execution.workers else Capacity(share, slots, cores)


def cluster_capacity(ray: Any, execution: Execution) -> Capacity:
    has_gpus = execution.gpu_share != 0 and offers_gpus(ray, insist=execution.gpu_share is not None)
    share = _gpu_share(execution.gpu_share, has_gpus, "this cluster neither has one nor can start one")
    return Capacity(share, execution.workers or math.inf)
