"""All use of MLflow: the versions in a model registry, their files and their tags.

Failures rise as they would from any file system, for `storage.failures` to word.
"""

import io
import os
import posixpath
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fsspec import AbstractFileSystem

from trojscan.base.errors import TrojscanError

ROOT = "models:"
_LOCATION = re.compile(rf"{ROOT}/([^/]+/[0-9]+|[^/]+@[^/]+|[^/]+/[^/]+)(?:/(.*))?", re.DOTALL)
_QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",  # an audit contacts no host that the user did not name
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",  # its own seven wait for minutes, and a scan retries too
}


def is_registered(location: str) -> bool:
    return f"{location}/".startswith(f"{ROOT}/")


def split(location: str) -> tuple[str, str] | None:
    """A version's URI, and the path within it. None for a whole registry or a model's name alone."""
    return (f"{ROOT}/{found[1]}", found[2] or "") if (found := _LOCATION.fullmatch(location)) else None


@contextmanager
def _client() -> Iterator[Any]:
    os.environ.update(_QUIET | {name: os.environ[name] for name in _QUIET if name in os.environ})
    try:
        import mlflow
    except ModuleNotFoundError:
        raise TrojscanError(f"{ROOT}/ needs an extra; run `pip install 'trojscan[mlflow]'`") from None
    if not mlflow.is_tracking_uri_set():  # MLflow would start an empty registry in the working folder
        raise TrojscanError(f"{ROOT}/ needs the address of your MLflow server; set MLFLOW_TRACKING_URI")
    try:
        yield mlflow.MlflowClient()
    except mlflow.MlflowException as error:
        status = error.get_http_status_code()
        if status == 404 or re.search(r"alias .* not found|No versions of model", error.message):
            raise FileNotFoundError(error.message) from None
        if status in (401, 403):
            raise PermissionError(error.message) from None
        raise


def _name_and_number(client: Any, version: str) -> tuple[str, str]:
    from mlflow.store.artifact.utils.models import get_model_name_and_version

    return get_model_name_and_version(client, version)


def pinned(location: str) -> str:
    """With an alias, a stage or `latest` replaced by the number that it stands for now."""
    if not (parts := split(location)):
        raise FileNotFoundError(location)
    with _client() as client:
        return "/".join(filter(None, (ROOT, *map(str, _name_and_number(client, parts[0])), parts[1])))


def versions(name: str = "") -> list[str]:
    """The URIs of every version of one registered model, or of all."""
    quote = '"' if "'" in name else "'"
    found, token = [], None
    with _client() as client:
        while True:
            page = client.search_model_versions(name and f"name = {quote}{name}{quote}", page_token=token)
            found += [(version.name, int(version.version)) for version in page]
            if not (token := page.token):
                return [f"{ROOT}/{name}/{number}" for name, number in sorted(found)]


def set_tags(version: str, tags: Mapping[str, str]) -> None:
    with _client() as client:
        for key, value in tags.items():
            client.set_model_version_tag(*_name_and_number(client, version), key, value)


class RegistryFiles(AbstractFileSystem):  # type: ignore[misc]
    """Each version is a folder. Its files get no stamp, since the store behind a version can be overwritten."""

    protocol = "models"

    @contextmanager
    def _artifacts(self, location: str) -> Iterator[tuple[Any, str]]:
        if not (parts := split(location)):
            raise FileNotFoundError(location)
        with _client():
            from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

            yield get_artifact_repository(parts[0]), parts[1]

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[dict[str, Any]]:
        with self._artifacts(path) as (artifacts, inner):
            return [
                {
                    "name": f"{path}/{posixpath.basename(file.path)}",
                    "size": file.file_size,
                    "type": "directory" if file.is_dir else "file",
                }
                for file in artifacts.list_artifacts(inner or None)
            ]

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        with self._artifacts(path) as (_artifacts, inner):
            listed = self.ls(posixpath.dirname(path)) if inner else [{"name": path, "size": 0, "type": "directory"}]
        if not (details := next((details for details in listed if details["name"] == path), None)):
            raise FileNotFoundError(path)
        return details

    def _open(self, path: str, mode: str = "rb", **_: Any) -> io.BytesIO:
        if mode != "rb":
            raise PermissionError(0, "a registered version cannot be changed")
        with self._artifacts(path) as (artifacts, inner), tempfile.TemporaryDirectory() as folder:
            return io.BytesIO(Path(artifacts.download_artifacts(inner, folder)).read_bytes())

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        return self._open(path).getvalue()[start:end]
