"""A progress bar on a terminal, and plain log lines elsewhere."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from trojscan.base.text import printable

log = logging.getLogger(__name__)
_SECONDS_BETWEEN_LINES = 10


class _Lines:
    def __init__(self, verb: str, total: int) -> None:
        self._verb, self._total = verb, total
        self._done = self._logged = 0
        self._logged_at = self._started_at = time.monotonic()

    def count(self, done: int) -> None:
        if done > self._done:
            self._done, self._started_at = done, time.monotonic()
        if done > self._logged and (done == self._total or time.monotonic() - self._logged_at > _SECONDS_BETWEEN_LINES):
            self._log("")

    def stage(self, name: str, share: float) -> None:
        if time.monotonic() - max(self._logged_at, self._started_at) > _SECONDS_BETWEEN_LINES:
            self._log(f"; this one: {name}, {share:.0%}")

    def _log(self, detail: str) -> None:
        log.info("%s %d/%d models%s", self._verb, self._done, self._total, detail)
        self._logged, self._logged_at = self._done, time.monotonic()


class _Bars:
    def __init__(self, verb: str, total: int, bars: Progress) -> None:
        self._verb, self._total, self._bars = verb, total, bars
        self._models = bars.add_task(f"{verb} 0/{total}", total=total)
        self._stage = bars.add_task("", total=1, visible=False)

    def count(self, done: int) -> None:
        self._bars.update(self._models, completed=done, description=f"{self._verb} {done}/{self._total}")
        self._bars.reset(self._stage, visible=False)

    def stage(self, name: str, share: float) -> None:
        self._bars.update(self._stage, completed=share, description=f"  {escape(name)}", visible=True)


_display: ContextVar[_Lines | _Bars | None] = ContextVar("display", default=None)


@contextmanager
def progress(verb: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the number of models done."""
    with ExitStack() as stack:
        display: _Lines | _Bars
        if total and sys.stderr.isatty():
            display = _Bars(verb, total, stack.enter_context(Progress(console=Console(stderr=True))))
        else:
            display = _Lines(verb, total)
        stack.callback(_display.reset, _display.set(display))
        yield display.count


def report_stage(name: str, share: float) -> None:
    """Shows what the current model is at, and the share of that model's work that is done.

    It does nothing unless this thread is inside `progress`, as a worker is only with `--workers 0`.
    """
    if display := _display.get():
        display.stage(printable(name), min(max(share, 0.0), 1.0))
