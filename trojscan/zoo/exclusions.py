"""The patterns of `--exclude`."""

import fnmatch
import re
from collections.abc import Iterable

from trojscan.base import storage


def _with_all_below(glob: str, start: str = "") -> str:
    forms = {re.escape(glob), *(fnmatch.translate(form)[: -len(r"\Z")] for form in (glob, glob.replace("**/", "")))}
    return f"(?s:{start}(?:{'|'.join(sorted(forms))})(?:/.*)?)"


class Exclusions:
    """A pattern with no slash names a file or folder at any depth. Others start at `root` or at the working folder."""

    def __init__(self, patterns: Iterable[str], root: str) -> None:
        self._prefix = f"{root.removesuffix('/')}/"
        self._rules: dict[str, tuple[re.Pattern[str], re.Pattern[str] | None]] = {}
        for pattern in patterns:
            glob = pattern.rstrip("/")
            self._rules[pattern] = (
                re.compile(_with_all_below(glob.removeprefix("./"), "" if "/" in glob else "(?:.*/)?")),
                re.compile(_with_all_below(storage.absolute(glob))) if "/" in glob else None,
            )
        self.unused = set(self._rules)

    def relative(self, location: str) -> str:
        return location.removeprefix(self._prefix)

    def __contains__(self, location: str) -> bool:
        matching = {
            pattern
            for pattern, (from_root, whole) in self._rules.items()
            if from_root.fullmatch(self.relative(location)) or (whole and whole.fullmatch(location))
        }
        self.unused -= matching
        return bool(matching)
