"""The rows of a zoo that is an MLflow registry, one of its models or one version."""

from contextlib import suppress

from trojscan.base import registry, storage
from trojscan.base.errors import TrojscanError
from trojscan.zoo.rows import Rows


def registry_rows(zoo: str) -> Rows:
    if registry.split(zoo):
        if not storage.exists(zoo):
            raise TrojscanError(f"the MLflow registry has no {zoo}; check the name, and the version or alias")
        uris = [zoo]
    else:
        with storage.failures("list", zoo):
            uris = registry.versions(storage.without_scheme(zoo))
    return {uri: {"uri": uri, "model_id": storage.without_scheme(uri)} for uri in uris}


def pinned(uri: str) -> str:
    """An alias may move during a scan, and a verdict is of one version. The row of one that is absent will say so."""
    if registry.is_registered(uri):
        with suppress(FileNotFoundError), storage.failures("read", uri):
            return registry.pinned(uri)
    return uri
