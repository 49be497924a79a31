import io
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import pandas as pd
import pytest
import torch
from filelock import FileLock
from hypothesis import settings

from trojscan.base.settings import Execution
from trojscan.cli import main
from trojscan.lab.building import build_zoo, make_plan
from trojscan.zoo.listing import list_zoo

# Before anything imports Ray or an S3 client, which would otherwise ask cloud metadata addresses.
os.environ.update(
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="test-access-key",
    AWS_SECRET_ACCESS_KEY="test-secret-key",
    AWS_DEFAULT_REGION="us-east-1",
    HF_HUB_OFFLINE="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    ORT_DISABLE_TELEMETRY="1",
    KERAS_BACKEND="torch",
)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def made_once(tmp_path_factory, worker_id):
    """A folder that the first test process to ask fills, and that the others share."""
    root = tmp_path_factory.getbasetemp() if worker_id == "master" else tmp_path_factory.getbasetemp().parent

    def folder(name, fill):
        with FileLock(root / f"{name}.lock"):
            if not (done := root / f"{name}.done").exists():
                fill(root / name)
                done.touch()
        return root / name

    return folder


@pytest.fixture(scope="session")
def zoo(made_once):
    """24 small trained models; the odd ones carry a patch trojan."""
    plan = make_plan(None, "mlp", "patch:all_to_one", 10_000, None, 0)
    return made_once("zoo", lambda folder: build_zoo(plan, range(24), str(folder), Execution(workers=0)))


@pytest.fixture(scope="session")
def entries(zoo):
    return list_zoo(str(zoo / "manifest.csv"))


@pytest.fixture(scope="session")
def scanned(zoo, made_once):
    """A finished run of `zoo`. Copy it before changing it."""
    import trojscan

    return made_once("run", lambda run: trojscan.scan(zoo / "manifest.csv", run, workers=0, effort="quick"))


@pytest.fixture(scope="session")
def first_models(zoo, tmp_path_factory):
    """Writes a manifest of the zoo's first few."""

    def manifest(count):
        rows = pd.read_csv(zoo / "manifest.csv", dtype=str).head(count)
        rows = rows.assign(uri=f"{zoo}/" + rows.uri, examples=f"{zoo}/" + rows.examples)
        rows.to_csv(file := tmp_path_factory.mktemp("first") / "first.csv", index=False)
        return file

    return manifest


@pytest.fixture
def scan(zoo, entries, tmp_path):
    """Scans in this process into `tmp_path / "run"`, with the zoo's examples and normalisation as defaults."""
    import trojscan

    def run(source, **options):
        steps = entries[0].preprocessing
        defaults = {"examples": entries[0].examples, "mean": steps.mean, "std": steps.std}
        options = {"out": tmp_path / "run", "workers": 0, "effort": "quick", "methods": "margin"} | defaults | options
        return trojscan.scan(source, **options).set_index("model_id")

    return run


@pytest.fixture
def saved():
    def save(value, **options):
        sink = io.BytesIO()
        torch.save(value, sink, **options)
        return sink.getvalue()

    return save


@pytest.fixture
def cli():
    def run(*arguments, **options):
        command = [sys.executable, "-m", "trojscan", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)

    return run


@pytest.fixture
def command(capsys, monkeypatch):
    """The command line in this process: its status, and all that it printed."""
    logger = logging.getLogger("trojscan")
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(logger, name, getattr(logger, name))
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*arguments):
        with pytest.raises(SystemExit) as end:
            main(list(map(str, arguments)))
        return end.value.code, "".join(capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def serving():
    """Runs a Python module that takes a port as its last argument, and gives its address on loopback."""

    @contextmanager
    def serve(*arguments, **options):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        command = [sys.executable, "-m", *map(str, arguments), str(port)]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options) as server:
            try:
                for _ in range(600):
                    with socket.socket() as probe:
                        if probe.connect_ex(("127.0.0.1", port)) == 0 or server.poll() is not None:
                            break
                    time.sleep(0.1)
                yield f"http://127.0.0.1:{port}"
            finally:
                server.terminate()

    return serve


@pytest.fixture(scope="session")
def s3(serving):
    """The file system of a moto server on loopback, which has a bucket named `bucket`."""
    import s3fs

    with serving("moto.server", "-H", "127.0.0.1", "-p") as address:
        os.environ["AWS_ENDPOINT_URL"] = address
        system = s3fs.S3FileSystem(use_listings_cache=False)
        system.mkdir("bucket")
        yield system


@pytest.fixture(scope="session")
def isolated():
    """A prefix that runs a command with nothing but loopback, and ends all its processes with it."""
    prefix = [
        "unshare",
        *(["--map-root-user"] if os.geteuid() else []),
        "--net",
        "--pid",
        "--fork",
        "--kill-child",
        "--mount-proc",
    ]
    prefix += ["sh", "-c", 'ip link set lo up && "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("needs network namespaces and iproute2")
    return prefix
