"""Which verdicts fail the job."""

from collections.abc import Iterable

import pandas as pd

from trojscan.base.errors import Cause, TrojscanError
from trojscan.report.confirmations import DISMISSED

FLAGGED = "flagged"
_MEANINGS = {
    FLAGGED: {FLAGGED},
    "unscanned": {cause.value for cause in Cause},
    **{cause.value: {cause.value} for cause in Cause},
    "none": set(),
}
_SPARE_DISMISSED = f"-{DISMISSED}"


def parse_fail_on(given: str | Iterable[str]) -> list[str]:
    listed = given if isinstance(given, str) else ",".join(given) or "none"
    names = list(dict.fromkeys(listed.lower().replace(",", " ").split()))
    unknown = [name for name in names if name.removeprefix("-") not in _MEANINGS and name != _SPARE_DISMISSED]
    if unknown or not names:
        raise TrojscanError(
            f"--fail-on takes any of {', '.join(_MEANINGS)}, {_SPARE_DISMISSED}, not {', '.join(unknown)!r}"
        )
    if all(name.startswith("-") for name in names):
        raise TrojscanError(f"--fail-on needs names to take that from, as in flagged,unscanned,{','.join(names)}")
    return names


def outcomes(verdicts: pd.DataFrame) -> pd.Series:
    """`flagged`, `clear`, or the cause of an unscanned model."""
    return verdicts.cause.fillna(verdicts.verdict)


def failing(verdicts: pd.DataFrame, fail_on: Iterable[str]) -> pd.Series:
    chosen, spared = set[str](), set[str]()
    for name in fail_on:
        meant = {DISMISSED} if name == _SPARE_DISMISSED else _MEANINGS[name.removeprefix("-")]
        (spared if name.startswith("-") else chosen).update(meant)
    fails = outcomes(verdicts).isin(chosen - spared) & ~verdicts.acknowledged
    if DISMISSED in spared:
        fails &= ~((verdicts.verdict == FLAGGED) & verdicts.confirmation.isin([DISMISSED]))
    return fails.astype(bool)


def exit_status(verdicts: pd.DataFrame) -> int:
    failed = set(verdicts.verdict[verdicts.fails])
    return 1 if FLAGGED in failed else 3 if failed else 0
