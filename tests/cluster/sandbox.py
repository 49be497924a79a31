"""What the drills share. They run inside namespaces of their own, with loopback alone and no other process in sight."""

import os
import subprocess
import sys
import time
from pathlib import Path

RAY = str(Path(sys.executable).with_name("ray"))
HERE = Path(__file__).parent
DASHBOARD = "http://127.0.0.1:8265"
OBJECT_STORE_BYTES = 100_000_000


def enter(home):
    """Sets everything that `ray start` needs to stay on this machine. Call it before importing Ray."""
    os.environ.update(
        HOME=str(home),
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN="drill" * 8,
        RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_worker_niceness="0",
        RAY_prestart_worker_first_driver="0",
        AWS_EC2_METADATA_DISABLED="true",
        PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        PYTHONPATH=f"{HERE}:{HERE.parents[1]}",
    )
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    # Another drill may be running, and Ray finds `auto` through a file in /tmp/ray.
    os.makedirs("/tmp/ray", exist_ok=True)
    os.mkdir(home / "ray")
    subprocess.run(["mount", "--bind", home / "ray", "/tmp/ray"], check=True)


def start_head(*arguments, **environment):
    command = [RAY, "start", "--head", "--num-cpus=0", f"--object-store-memory={OBJECT_STORE_BYTES}"]
    command += ["--dashboard-host=127.0.0.1", "--disable-usage-stats", *arguments]
    subprocess.run(command, check=True, env=os.environ | environment)


def wait_for(condition):
    deadline = time.monotonic() + 400
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return result


def submit(script, *arguments):
    """As the docs do it."""
    command = [RAY, "job", "submit", "--address", DASHBOARD, "--working-dir", HERE.parents[1] / "ray_jobs"]
    command += ["--", "python", script, *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
