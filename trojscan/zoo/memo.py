"""What earlier listings learned from remote files, so that an unchanged zoo costs no request for each file."""

import contextlib
import json
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

from trojscan.base import storage
from trojscan.base.settings import digest
from trojscan.base.storage import FileInfo

_THREADS = 16


def for_each[T](work: Callable[[str], T], items: Iterable[str], remote: bool) -> dict[str, T]:
    """Remote requests mostly wait, so they run side by side."""
    items = list(items)
    if not remote or len(items) < 2:
        return {item: work(item) for item in items}
    with ThreadPoolExecutor(_THREADS) as threads:
        return dict(zip(items, threads.map(work, items), strict=True))


class Memo:
    def __init__(self, run: str | None = None) -> None:
        self._location = run and storage.join(run, "evidence", "listing.json")
        self._used: dict[str, Any] = {}
        self._stored: dict[str, Any] = {}
        if self._location:
            with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
                self._stored = dict(json.loads(storage.read_bytes(self._location)))

    @cached_property
    def _rules(self) -> str:
        """An answer holds only as long as the code that gave it."""
        return digest([file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))])

    def ask[T](self, question: str, folder: str, files: Mapping[str, FileInfo], answer: Callable[[], T]) -> T:
        """`answer` may depend only on these `files` below `folder`, and gives plain JSON values."""
        stamps = {name: details.stamp for name, details in files.items()}
        if not storage.is_url(folder) or not all(stamps.values()):
            return answer()
        key = digest(self._rules, question, folder, stamps)
        self._used[key] = self._stored[key] if key in self._stored else answer()
        return self._used[key]

    def save(self) -> None:
        if self._location and self._used and self._used != self._stored:
            storage.write_bytes(self._location, json.dumps(self._used).encode())
