"""How many workers a Ray cluster can hold, now or after autoscaling, and what each one asks for."""

import math
from dataclasses import dataclass
from typing import Any

from trojscan.base.errors import TrojscanError


@dataclass(frozen=True)
class Capacity:
    gpu_share: float
    cpus: float
    workers: int


def node_types(ray: Any) -> list[tuple[dict[str, float], float]]:
    """The resources of each kind of node and how many of it there can be."""
    config = ray._private.state.state.get_cluster_config()
    if config and config.node_group_configs:
        return [
            (dict(group.resources), math.inf if group.max_count < 0 else group.max_count)
            for group in config.node_group_configs
        ]
    return [(node["Resources"], 1) for node in ray.nodes() if node["Alive"]]


def plan_capacity(nodes: list[tuple[dict[str, float], float]], gpu_share: float | None, most: int) -> Capacity:
    nodes = [(resources, count) for resources, count in nodes if count]
    if gpu_share is None:
        gpu_share = 1.0 if any(resources.get("GPU") for resources, _ in nodes) else 0.0
    room = 0.0
    for resources, count in nodes:
        slots = resources.get("GPU", 0) * math.floor(1 / gpu_share + 1e-9) if gpu_share else resources.get("CPU", 0)
        room += math.floor(slots) * count if slots >= 1 else 0
    if not room:
        wanted = f"{gpu_share:g} GPU" if gpu_share else "1 CPU"
        raise TrojscanError(
            f"each worker needs {wanted}, and no node of this cluster can offer that; change --gpu-share or the nodes"
        )
    # A GPU worker reserves no core, so that a node's cores never leave part of its card idle.
    return Capacity(gpu_share, 0 if gpu_share else 1, int(min(room, most)))
