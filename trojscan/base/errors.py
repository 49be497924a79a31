"""The two kinds of failure that users see."""

from enum import StrEnum

from trojscan.base.text import encodable


class TrojscanError(Exception):
    """The run cannot start or finish. The message names the cause."""


class Cause(StrEnum):
    """Why a model is unscanned."""

    UNSAFE = "unsafe"
    NEEDS_TRUST = "needs_trust"
    MISSING = "missing"
    CORRUPT = "corrupt"
    TOO_LARGE = "too_large"
    ARCHITECTURE = "architecture"
    EXAMPLES = "examples"
    INPUT = "input"
    ACCURACY = "accuracy"
    NUMERIC = "numeric"
    UNSUPPORTED = "unsupported"
    OUT_OF_SCOPE = "out_of_scope"
    NO_EVIDENCE = "no_evidence"
    STORAGE = "storage"
    TIMEOUT = "timeout"
    CRASH = "crash"


# The same bytes and settings may well succeed next time, so these are never cached.
PASSING_CAUSES = frozenset({Cause.MISSING, Cause.STORAGE, Cause.TIMEOUT, Cause.CRASH})


class UnscannableError(TrojscanError):
    """One model cannot be measured. The rest of the zoo goes on."""

    def __init__(self, cause: Cause, reason: str) -> None:
        super().__init__(cause, reason)
        self.cause = cause
        self.reason = encodable(reason)

    def __str__(self) -> str:
        return self.reason


def describe(error: BaseException) -> str:
    """One bounded line about an error whose text may come from a stranger's file."""
    return encodable(f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")
