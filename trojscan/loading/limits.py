"""The sizes past which a checkpoint is refused."""

from trojscan.base.errors import Cause, UnscannableError

MAX_FILE_BYTES = 4 << 30
MAX_PICKLE_OPERATIONS = 3_000_000
MAX_NESTING = 100
MAX_MODULES = 100_000
MAX_NETWORKS = 16
_SLACK = 256 << 20


def unpacked_room(file_bytes: int) -> int:
    """Bytes that a file may unpack to, and that its tensors may fill. Weights barely compress."""
    return min(2 * MAX_FILE_BYTES, _SLACK + 8 * file_bytes)


def check(what: str, amount: float, limit: int) -> None:
    if amount > limit:
        raise UnscannableError(
            Cause.TOO_LARGE, f"The file is past the limit of {limit:,} on {what}, so it was not loaded."
        )
