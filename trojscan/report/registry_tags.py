"""Writes verdicts back to an MLflow registry, as tags of the versions that were scanned."""

from collections.abc import Iterable

import pandas as pd

from trojscan.base import registry, storage
from trojscan.base.errors import Cause, TrojscanError
from trojscan.report.rows import short

_WORST_FIRST = {"flagged": 0, "unscanned": 1, "clear": 2}


def versions_among(uris: Iterable[str]) -> list[str]:
    """A row for one file of a version cannot speak for the whole of it."""
    if not (found := [uri for uri in dict.fromkeys(uris) if registry.split(uri) == (uri, "")]):
        raise TrojscanError("--tag-versions writes to an MLflow registry, but no model here is a models:/NAME/VERSION")
    return found


def tag_versions(verdicts: pd.DataFrame) -> None:
    """A version with several rows gets the worst one's verdict, and fails if any of them does."""
    ranked = verdicts.sort_values("verdict", key=lambda words: words.map(_WORST_FIRST), kind="stable")
    homes = ranked.uri.map(lambda uri: (registry.split(uri) or (None,))[0])
    versions = set(versions_among(verdicts.uri))
    for version, rows in ranked[homes.isin(versions)].groupby(homes):
        worst = rows.iloc[0]
        if short(worst.cause) == Cause.MISSING and not storage.exists(str(version)):
            continue
        tags = {
            "verdict": worst.verdict,
            "gate": "fails" if rows.fails.any() else "passes",
            "reason": short(worst.reason),
            "sha256": short(worst.sha256),
            "audit": verdicts.attrs["summary"]["audit"],
        }
        with storage.failures("tag", str(version)):
            registry.set_tags(str(version), {f"trojscan.{name}": value for name, value in tags.items()})
