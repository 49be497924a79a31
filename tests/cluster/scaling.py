"""A drill on Ray's real autoscaler, whose fake provider starts each node as processes on this machine.

Arguments: the autoscaler's version, a manifest of two models, and a scratch folder, where it leaves seen.json.
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

from pretending import Gathering
from recorder import Recorder
from sandbox import DASHBOARD, OBJECT_STORE_BYTES, enter, start_head, submit, wait_for

from trojscan import TrojscanError
from trojscan.base.settings import Execution
from trojscan.cluster.pool import run_job

VERSION, MANIFEST, SCRATCH = sys.argv[1], sys.argv[2], Path(sys.argv[3])
CONFIG = SCRATCH / "autoscaler.json"
ADDRESS = "127.0.0.1:6379"
HEAD = "f" * 51 + "0" * 5  # the fake provider's name for it
seen = {}


def offer(kind, most, least=0):
    """The autoscaler reads its file again on every round."""
    provider = {
        "type": "external",  # the wheel lacks the defaults of the type `fake_multinode`
        "module": "light_nodes.FakeMultiNodeProvider",
        "gcs_address": ADDRESS,
        "launch_multiple": VERSION == "2",
    }
    provider |= dict.fromkeys(["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"], True)
    kinds = {"ray.head.default": {"resources": {}, "node_config": {}, "max_workers": 0}}
    for name, gpus in {"cpu": 0, "gpu": 1}.items():
        kinds[name] = {
            "resources": {"CPU": 1, "GPU": gpus, "object_store_memory": OBJECT_STORE_BYTES},
            "node_config": {},
            "min_workers": least if name == kind else 0,
            "max_workers": most if name == kind else 0,
        }
    config = {"cluster_name": "drill", "provider": provider, "max_workers": most, "idle_timeout_minutes": 0.2}
    config |= {"available_node_types": kinds, "head_node_type": "ray.head.default", "upscaling_speed": 1.0}
    config |= {"auth": {}, "docker": {}, "file_mounts": {}, "cluster_synced_files": []}
    config |= {f"{name}_commands": [] for name in ("initialization", "setup", "head_setup", "worker_setup")}
    config |= {"head_start_ray_commands": [], "worker_start_ray_commands": []}
    (draft := CONFIG.with_suffix(".new")).write_text(json.dumps(config))
    draft.replace(CONFIG)


def nodes_up():
    return sum(node["Alive"] for node in ray.nodes()) - 1


def gather(size, **options):
    """Runs more tasks than the cluster can have workers, and returns where they ran, or why they did not."""
    job, folder = Recorder(range(3 * size)), Path(tempfile.mkdtemp(dir=SCRATCH))
    try:
        run_job(job, partial(Gathering, folder, size), Execution(address=ADDRESS, timeout=400, **options))
    except TrojscanError as error:
        return str(error)
    devices, nodes = zip(*(place for _, place in job.outcomes), strict=True)
    return {"tasks": len(devices), "devices": sorted(set(devices)), "nodes": len(set(nodes))}


def run_script(script, out):
    from ray.job_submission import JobSubmissionClient

    job = submit(script, MANIFEST, "--out", SCRATCH / out, "--effort", "quick", "--workers", "1")
    log = job.communicate()[0]
    newest = max(
        (info for info in JobSubmissionClient(DASHBOARD).list_jobs() if info.submission_id),
        key=lambda info: info.start_time,
    )
    return {"submit": job.returncode, "status": newest.driver_exit_code, "log": log}


enter(SCRATCH)
import ray  # noqa: E402

offer("gpu", 3 if VERSION == "2" else 2)
start_head(
    f"--autoscaling-config={CONFIG}",
    f"--include-dashboard={VERSION == '2'}",
    RAY_FAKE_CLUSTER="1",
    AUTOSCALER_UPDATE_INTERVAL_S="2",
    RAY_enable_autoscaler_v2=str(int(VERSION == "2")),
    RAY_CLOUD_INSTANCE_ID=HEAD,
)
ray.init(ADDRESS, log_to_driver=False)
seen["nodes at first"] = nodes_up()
seen["from zero"] = gather(3 if VERSION == "2" else 2)
wait_for(lambda: nodes_up() == 0)
seen["nodes afterwards"] = nodes_up()

if VERSION == "2":
    offer("gpu", 1, least=1)
    seen["shared card"] = gather(2, gpu_share=0.5)
    seen["unusable card"] = run_script("scan_zoo.py", "refused")

    offer("cpu", 2, least=1)
    wait_for(lambda: nodes_up() == 1 and "GPU" not in ray.cluster_resources())
    seen["no such node"] = gather(1, gpu_share=1)
    seen["from one"] = gather(2)
    seen["scan"] = run_script("scan_zoo.py", "run")
    seen["nightly"] = run_script("nightly_audit.py", "run")
    seen["round"] = run_script("trojai_round.py", "run")
(SCRATCH / "seen.json").write_text(json.dumps(seen))
