"""Starts a private Ray on this machine, or joins a cluster, without contacting any other host."""

import logging
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from trojscan.base.errors import TrojscanError, describe

_ALWAYS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
# Despite its name, this keeps every Ray process on the loopback address.
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_TOKEN = secrets.token_hex(32)  # keeps other users of this machine out; Ray reads it once in a process
# Without this module Ray starts minimal agents. The full ones serve only the dashboard, and a busy machine cannot start
# them in the 15 s that Ray allows.
_NO_DASHBOARD = {"ray.dashboard.optional_deps": None}
_OBJECT_STORE_BYTES = 256 << 20  # only results pass through it


@dataclass(frozen=True)
class Session:
    ray: Any  # the module, connected
    private: bool = False  # started here, on this machine alone
    environment: dict[str, str] = field(default_factory=dict)  # what actors must set


@contextmanager
def _overriding(table: MutableMapping[str, Any], values: Mapping[str, Any]) -> Iterator[None]:
    before = {name: table[name] for name in values if name in table}
    table.update(values)
    try:
        yield
    finally:
        for name in values:
            table.pop(name, None)
        table.update(before)


def _descendants() -> set[int]:
    return {child.pid for child in psutil.Process().children(recursive=True)}


@contextmanager
def _ending_with_this_process(pids: set[int]) -> Iterator[None]:
    """Ray's agents outlive a killed driver by a minute. This shell ends them if its input closes without a line."""
    command = ["sh", "-c", 'read -r _ || kill -9 "$@"', "sh", *map(str, pids)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True) as guard:
        try:
            yield
        finally:
            guard.communicate(b"\n")


@contextmanager
def ray_session(address: str | None, cpus: int | None) -> Iterator[Session]:
    local = not address or address.startswith(("127.", "localhost"))
    with (
        _overriding(os.environ, _ALWAYS | (_LOOPBACK if local else {})),
        tempfile.TemporaryDirectory(prefix="trojscan-") as home,
    ):
        try:
            import ray
        except ImportError:
            raise TrojscanError("Ray is not installed; install it, or pass --workers 0") from None
        if ray.is_initialized():  # the calling program's own session
            yield Session(ray)
            return
        others = _descendants()
        quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
        session = Session(ray) if address else Session(ray, True, {"HOME": os.path.expanduser("~")})
        try:
            if address:
                ray.init(address, **quiet)
            else:
                # Without this file in HOME, Ray asks three cloud metadata addresses where it is running.
                Path(home, "ray_bootstrap_config.yaml").write_text("{}")
                private = {"HOME": home, "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN", _TOKEN)}
                with _overriding(os.environ, private), _overriding(sys.modules, _NO_DASHBOARD):
                    ray.init(
                        "local",
                        num_cpus=cpus,
                        include_dashboard=False,
                        object_store_memory=_OBJECT_STORE_BYTES,
                        **quiet,
                    )
        except Exception as error:  # a node that starts too slowly raises the bare class
            raise TrojscanError(
                f"cannot {f'join the Ray cluster at {address}' if address else 'start Ray'}: {describe(error)}"
            ) from error
        try:
            with _ending_with_this_process(_descendants() - others):
                yield session
        finally:
            ray.shutdown()
