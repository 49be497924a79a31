"""`status.json`: a running scan's progress, and its claim on the run folder."""

import json
import logging
import os
import socket
import threading
import time
import uuid
from numbers import Real
from pathlib import Path
from typing import Any, Self

from trojscan.base import storage
from trojscan.base.errors import TrojscanError
from trojscan.base.secrets import redact
from trojscan.base.settings import FORMAT_VERSION

log = logging.getLogger(__name__)
HEARTBEAT_SECONDS = 2.0
SILENCE_SECONDS = 20.0  # after which a scan counts as dead
_FIRST_KEY = b'"format_version"'  # of status.json and of run.json
_FIELDS = {"state": str, "machine": str, "pid": int, "started": Real, "updated": Real, "progress": dict}


def _machine() -> str:
    """Process ids mean something only within one host and, in containers, one namespace."""
    namespace = "/proc/self/ns/pid"
    return socket.gethostname() + (os.readlink(namespace) if os.path.exists(namespace) else "")


def _process_is_gone(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return os.path.exists("/proc/self")


def _is_run_folder(run: str) -> bool:
    try:
        return storage.read_bytes(storage.join(run, "run.json"), 64).lstrip(b"{ \n").startswith(_FIRST_KEY)
    except FileNotFoundError:
        return False


def _parsed(content: bytes) -> dict[str, Any] | None:
    try:
        status = json.loads(content)
    except (ValueError, RecursionError):
        return None
    whole = isinstance(status, dict) and all(isinstance(status.get(key), kind) for key, kind in _FIELDS.items())
    return status if whole else None


def read_status(run: str) -> dict[str, Any] | None:
    """`state` is running, finished, failed or, where the scan was killed, stopped."""
    try:
        content = storage.read_bytes(storage.join(run, "status.json"))
    except FileNotFoundError:
        return None
    if not (status := _parsed(content)):
        # A power cut leaves a file short, or filled up with zeros.
        start, ours = content.rstrip(b"\0\n "), b"{" + _FIRST_KEY
        if not (
            ours.startswith(start)
            or (start.startswith(ours) and start.count(b"{") > start.count(b"}"))
            or _is_run_folder(run)
        ):
            raise TrojscanError(f"status.json in {redact(run)} was not written by trojscan; choose another run folder")
        return {"state": "stopped", "started": time.time(), "updated": time.time(), "progress": {}}
    gone = status["machine"] == _machine() and _process_is_gone(status["pid"])
    # Far longer than a heartbeat, since two machines' clocks may differ.
    if status["state"] == "running" and (gone or time.time() - status["updated"] > 30 * SILENCE_SECONDS):
        status["state"] = "stopped"
    return status


class RunClaim:
    """Held while a run folder is written. A claim whose heartbeat has stopped is taken over."""

    def __init__(self, run: str) -> None:
        self._run = run
        self._owner = uuid.uuid4().hex
        self._started = time.time()
        self._stop = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self._lost = False
        self.progress: dict[str, int] = {}

    def __enter__(self) -> Self:
        first = latest = read_status(self._run)
        deadline = time.monotonic() + SILENCE_SECONDS
        while first and latest and latest["state"] == "running" and time.monotonic() < deadline:
            if latest["updated"] != first["updated"]:
                raise self._busy()
            time.sleep(HEARTBEAT_SECONDS / 4)
            latest = read_status(self._run)
        self.progress = latest["progress"] if latest else {}
        self._write("running")
        self._heart.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._stop.set()
        self._heart.join()
        self._renew("finished" if kind is None else "stopped" if kind is KeyboardInterrupt else "failed")

    def check(self, now: bool = False) -> None:
        """Of two scans that started together, the one whose claim was overwritten gives way."""
        if self._lost or (now and self._overwritten()):
            raise self._busy()

    def _busy(self) -> TrojscanError:
        return TrojscanError(f"another scan is writing to {redact(self._run)}; wait for it, or choose another --out")

    def _overwritten(self) -> bool:
        self._lost = (read_status(self._run) or {}).get("owner", self._owner) != self._owner
        return self._lost

    def _write(self, state: str) -> None:
        status = {
            "format_version": FORMAT_VERSION,
            "state": state,
            "owner": self._owner,
            "machine": _machine(),
            "pid": os.getpid(),
        }
        status |= {"started": self._started, "updated": time.time(), "progress": dict(self.progress)}
        storage.write_bytes(storage.join(self._run, "status.json"), json.dumps(status).encode())

    def _renew(self, state: str) -> None:
        try:
            if not self._overwritten():
                self._write(state)
        except TrojscanError as error:  # a missed beat must not end the scan
            log.debug("status not written: %s", error)

    def _beat(self) -> None:
        while not self._stop.wait(HEARTBEAT_SECONDS) and not self._lost:
            self._renew("running")
