"""Asks a cluster about nodes that are not up yet. Ray reports no node types, so the question is a real request."""

import json
import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from trojscan.base.errors import TrojscanError

log = logging.getLogger(__name__)
_PATIENCE_SECONDS = 1800
_SECONDS_BETWEEN_LINES = 60
_POLL_SECONDS = 0.5


class Patience:
    """Bounds a wait for nodes, and says now and then that it goes on."""

    def __init__(self, wanted: str) -> None:
        self._wanted = wanted
        self.renew()

    def renew(self) -> None:
        self._since = self._logged_at = time.monotonic()

    @property
    def waited(self) -> float:
        return time.monotonic() - self._since

    def check(self) -> None:
        now = time.monotonic()
        if self.waited > _PATIENCE_SECONDS:
            raise TrojscanError(
                f"the cluster gave no {self._wanted} for {_PATIENCE_SECONDS // 60} minutes; "
                "check `ray status` and run again"
            )
        if now - self._logged_at > _SECONDS_BETWEEN_LINES:
            log.info("waiting for a %s; `ray status` shows what the cluster is doing", self._wanted)
            self._logged_at = now


def is_up(ray: Any, resource: str) -> bool:
    return any(node["Alive"] and node["Resources"].get(resource) for node in ray.nodes())


@contextmanager
def _requesting(ray: Any, cpus: int, gpus: int) -> Iterator[Any]:
    request = ray.remote(num_cpus=cpus, num_gpus=gpus)(lambda: None).remote()
    try:
        yield request
    finally:
        ray.cancel(request)


def _status(ray: Any) -> Any:
    """`ray status` leaves out the requests that the autoscaler cannot meet, so this is its raw source."""
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply  # type: ignore[attr-defined]

    client = ray.experimental.internal_kv.internal_kv_get_gcs_client()
    return GetClusterStatusReply.FromString(client.get_cluster_status(timeout_s=60))


def _any_for_a_gpu(requests: Iterable[Any]) -> bool:
    return any(dict(request.resources_bundle) == {"GPU": 1} for request in requests)


def _second_version_grants_a_gpu(ray: Any) -> bool:
    patience, asked_at = Patience("answer from its autoscaler"), None
    with _requesting(ray, cpus=0, gpus=1) as request:
        while not ray.wait([request], timeout=_POLL_SECONDS)[0] and not is_up(ray, "GPU"):
            patience.check()
            status = _status(ray)
            cluster, answer = status.cluster_resource_state, status.autoscaling_state
            if asked_at is None:
                if _any_for_a_gpu(counted.request for counted in cluster.pending_resource_requests):
                    asked_at = cluster.cluster_resource_state_version
            elif answer.last_seen_cluster_resource_state_version >= asked_at:
                if not _any_for_a_gpu(answer.infeasible_resource_requests):
                    return True
                # Nodes on their way may have GPUs that other jobs asked for first.
                if not answer.pending_instance_requests and not answer.pending_instances:
                    break
    return is_up(ray, "GPU")


def _first_version_adds_nodes(ray: Any) -> bool:
    """It also watches clusters that were started by hand, and then names each node's type after the node."""
    key = ray._private.ray_constants.DEBUG_AUTOSCALING_STATUS
    status = json.loads(ray.experimental.internal_kv._internal_kv_get(key) or "{}")
    return any(not name.startswith("node_") for name in status.get("autoscaler_report", {}).get("active_nodes", ()))


def offers_gpus(ray: Any, insist: bool) -> bool:
    """Whether a node with a GPU is up or can be started. Where that cannot be known, `insist` makes it worth a wait."""
    from ray.autoscaler.v2.utils import is_autoscaler_v2

    if is_up(ray, "GPU"):
        return True
    if ray.util.client.ray.is_connected():  # a ray:// address gives no access to the autoscaler
        if insist:
            return True
    elif is_autoscaler_v2(fetch_from_server=True):
        return _second_version_grants_a_gpu(ray)
    elif insist and _first_version_adds_nodes(ray):
        return True
    if not is_up(ray, "CPU"):  # a head alone: the first worker node shows what the others are like
        patience = Patience("worker node")
        with _requesting(ray, cpus=1, gpus=0) as request:
            while not ray.wait([request], timeout=_POLL_SECONDS)[0] and not is_up(ray, "GPU"):
                patience.check()
    return is_up(ray, "GPU")
