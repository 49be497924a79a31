"""A progress bar on a terminal, and plain log lines elsewhere."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

log = logging.getLogger(__name__)
_SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress(verb: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the number of models done."""
    if total and sys.stderr.isatty():
        with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)) as bar:
            task = bar.add_task(verb, total=total)
            yield lambda done: bar.update(task, completed=done)
        return
    logged, logged_at = 0, time.monotonic()

    def update(done: int) -> None:
        nonlocal logged, logged_at
        if done > logged and (done == total or time.monotonic() - logged_at > _SECONDS_BETWEEN_LINES):
            log.info("%s %d/%d models", verb, done, total)
            logged, logged_at = done, time.monotonic()

    yield update
