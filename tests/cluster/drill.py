"""Runs inside a network namespace: S3, a head and two GPU nodes, and a scan that loses an actor, a node and its driver.

Arguments: the zoo's folder and a scratch folder, where it leaves the verdicts of each scan.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import s3fs

ZOO, SCRATCH = map(Path, sys.argv[1:])
RAY = str(Path(sys.executable).with_name("ray"))
JOBS = Path(__file__).parents[2] / "ray_jobs"
# Everything that `ray start` needs to stay on this machine.
os.environ.update(
    HOME=str(SCRATCH),
    RAY_AUTH_MODE="token",
    RAY_AUTH_TOKEN="drill" * 8,
    RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_health_check_period_ms="1000",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:5000",
    PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}",
)
(SCRATCH / "ray_bootstrap_config.yaml").write_text("{}")


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return result


def pids(pattern):
    return [int(pid) for pid in subprocess.run(["pgrep", "-f", pattern], capture_output=True).stdout.split()]


def submit(script, *arguments):
    command = [RAY, "job", "submit", "--address", "http://127.0.0.1:8265", "--", "python", JOBS / script, *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def start_node(name, address):
    """Each node has a disk of its own, without the driver's files."""
    start = f"{RAY} start --address 127.0.0.1:6379 --node-name {name} --num-cpus 1 --num-gpus 1"
    start += f" --object-store-memory 100000000 --node-ip-address {address}"
    # Ray lets no node join while this is 0. The namespace, which has only loopback, keeps it local instead.
    joining = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
    subprocess.run(["unshare", "--mount", "sh", "-c", f"mount -t tmpfs none {ZOO} && {start}"], check=True, env=joining)


def measured():
    return (
        json.loads(s3.cat("bucket/run/status.json"))["progress"].get("measured", 0)
        if s3.exists("bucket/run/status.json")
        else 0
    )


subprocess.Popen([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", "5000"], stderr=subprocess.DEVNULL)
head = ["--head", "--num-cpus", "0", "--object-store-memory", "100000000", "--dashboard-host", "127.0.0.1"]
subprocess.run([RAY, "start", *head, "--disable-usage-stats"], check=True)
start_node("first", "127.0.0.2")
start_node("second", "127.0.0.3")
s3 = s3fs.S3FileSystem(use_listings_cache=False)
s3.mkdir("bucket")
s3.put(str(ZOO), "bucket/zoo", recursive=True)

scan = ["s3://bucket/zoo/manifest.csv", "--out", "s3://bucket/run", "--methods", "inversion", "--seed", "1"]
job = submit("scan_zoo.py", *scan)
wait_for(measured)
os.kill(wait_for(lambda: pids("^ray::_Host"))[0], signal.SIGKILL)
done = measured()
wait_for(lambda: measured() > done)
os.kill(pids("raylet/raylet .*node-name=second")[0], signal.SIGKILL)
done = measured()
wait_for(lambda: measured() > done)
for pid in pids("^python .*scan_zoo.py"):
    os.kill(pid, signal.SIGKILL)
logs = {"killed": job.communicate()[0], "before_resuming": measured()}
logs["resumed"] = submit("scan_zoo.py", *scan).communicate()[0]
s3.get("bucket/run/verdicts.parquet", str(SCRATCH / "resumed.parquet"))
s3.get("bucket/run/features", str(SCRATCH / "features"), recursive=True)

local = [
    ZOO / "manifest.csv",
    "--out",
    SCRATCH / "local",
    "--methods",
    "head",
    "--effort",
    "quick",
    "--gpu-share",
    "0.5",
]
logs["local"] = submit("nightly_audit.py", *local).communicate()[0]
logs["round"] = submit("trojai_round.py", *local).communicate()[0]
(SCRATCH / "logs.json").write_text(json.dumps(logs))
