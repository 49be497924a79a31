"""The words that `trojscan repair` leaves in a file. They are plain text in every format, and anyone can forge them."""

import re
from collections.abc import Iterable

MARK_NAME = "trojscan_repair"  # of the archive's member or the header's entry that holds them
_LEAD = b"mitigated by trojscan repair, from sha256:"
_HASH = re.compile(rb"[0-9a-f]{64}")


def mark_for(sha256: str) -> str:
    return _LEAD.decode() + sha256


def repaired_from(contents: Iterable[bytes]) -> str | None:
    """The hash of the original that a model's files name."""
    for content in contents:
        if (start := content.rfind(_LEAD)) >= 0 and (found := _HASH.match(content, start + len(_LEAD))):
            return found[0].decode()
    return None
