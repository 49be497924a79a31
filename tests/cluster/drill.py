"""Runs inside a network namespace: S3, a head and two nodes, and a scan that loses an actor, a node and its driver.

Arguments: the zoo's folder and a scratch folder, where it leaves the verdicts of each scan.
"""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import s3fs
from sandbox import OBJECT_STORE_BYTES, enter, start_head, submit, wait_for

ZOO, SCRATCH = map(Path, sys.argv[1:])
enter(SCRATCH)
os.environ.update(RAY_health_check_period_ms="1000", AWS_ENDPOINT_URL="http://127.0.0.1:5000")


def pids(pattern):
    return [int(pid) for pid in subprocess.run(["pgrep", "-f", pattern], capture_output=True).stdout.split()]


def start_node(name, address):
    """Each node has a disk of its own, without the driver's files."""
    start = (
        f"{sys.executable} -m light_nodes start --address 127.0.0.1:6379 --node-name {name} --num-cpus 1 --num-gpus 0"
    )
    start += f" --object-store-memory {OBJECT_STORE_BYTES} --node-ip-address {address}"
    subprocess.run(["unshare", "--mount", "sh", "-c", f"mount -t tmpfs none {ZOO} && {start}"], check=True)


def measured():
    return (
        json.loads(s3.cat("bucket/run/status.json"))["progress"].get("measured", 0)
        if s3.exists("bucket/run/status.json")
        else 0
    )


subprocess.Popen([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", "5000"], stderr=subprocess.DEVNULL)
start_head("--num-gpus=0")
start_node("first", "127.0.0.2")
start_node("second", "127.0.0.3")
s3 = s3fs.S3FileSystem(use_listings_cache=False)
s3.mkdir("bucket")
s3.put(str(ZOO), "bucket/zoo", recursive=True)

scan = ["s3://bucket/zoo/manifest.csv", "--out", "s3://bucket/run", "--effort", "quick"]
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

one = pd.read_csv(ZOO / "manifest.csv").iloc[0]
local = [ZOO / one.uri, "--examples", ZOO / one.examples, "--mean", str(one["mean"]), "--std", str(one["std"])]
local += ["--out", SCRATCH / "local", "--effort", "quick"]
logs["no card"] = submit("scan_zoo.py", *local, "--gpu-share", "0.5").communicate()[0]
logs["local"] = submit("nightly_audit.py", *local).communicate()[0]
(SCRATCH / "logs.json").write_text(json.dumps(logs))
