"""All use of fsspec. A location is a local path or a URL, as a string."""

import contextlib
import os
import posixpath
import re
import uuid
from dataclasses import dataclass
from typing import Any

from fsspec.core import url_to_fs

from trojscan.base.errors import TrojscanError

_URL = re.compile(r"^[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_USER_INFO = re.compile(r"(?<=://)[^/\s@]+@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\"]*")
_SECRET_VARIABLE = re.compile(r"SECRET|TOKEN|PASSWORD|ACCESS_KEY")


@dataclass(frozen=True, slots=True)
class FileInfo:
    size: int
    stamp: str  # changes whenever the content does; empty where the file system cannot promise that
    is_folder: bool = False


def is_url(location: str) -> bool:
    return bool(_URL.match(location))


def absolute(location: str | os.PathLike[str], base: str | None = None) -> str:
    """`location` in a form that means the same in any working directory. A relative one starts at `base`."""
    text = os.fspath(location).removeprefix("file://")
    if is_url(text):
        return text.rstrip("/")
    text = os.path.expanduser(text)
    if base and is_url(base) and not os.path.isabs(text):
        scheme, _, path = base.partition("://")
        return f"{scheme}://{posixpath.normpath(posixpath.join(path, text))}"
    return os.path.abspath(os.path.join(base or "", text))


def join(location: str, *parts: str) -> str:
    return posixpath.join(location, *parts)


def parent(location: str) -> str:
    return posixpath.dirname(location)


def name(location: str) -> str:
    return posixpath.basename(redact(location))


def redact(text: str) -> str:
    """`text` without the passwords and signed queries of its URLs."""
    return _QUERY.sub(r"\1", _USER_INFO.sub("", text)) if "://" in text else text


def redact_message(text: str) -> str:
    """Also removes the values of secret environment variables, which client libraries may quote."""
    for variable, value in os.environ.items():
        if len(value) >= 8 and _SECRET_VARIABLE.search(variable):
            text = text.replace(value, "***")
    return redact(text)


def _locate(location: str) -> tuple[Any, str]:
    if not is_url(location):
        return url_to_fs("/")[0], os.path.abspath(location)
    if "::" in location.partition("://")[2].partition("/")[0] or re.search(r"::[a-z0-9]+://", location):
        raise TrojscanError(f"{redact(location)} chains several file systems, which is not supported")
    try:
        # A cached listing would hide what other machines wrote since.
        return url_to_fs(location, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise TrojscanError(f"cannot open {redact(location)}: {error} (S3 needs the `s3` extra)") from error


def _file_info(details: dict[str, Any]) -> FileInfo:
    if "mtime" in details and "ino" in details:
        # `created` holds the inode's change time, which unlike mtime cannot be set back.
        stamp = f"{details['size']}:{details['mtime']}:{details['created']}:{details['ino']}"
    else:
        stamp = str(details.get("ETag") or details.get("etag") or "")
    return FileInfo(details["size"] or 0, stamp, details["type"] == "directory")


def info(location: str) -> FileInfo:
    system, path = _locate(location)
    return _file_info(system.info(path if is_url(location) else os.path.realpath(path)))


def exists(location: str) -> bool:
    system, path = _locate(location)
    return bool(system.exists(path))


def is_folder(location: str) -> bool:
    system, path = _locate(location)
    return bool(system.isdir(path))


def find(folder: str, depth: int | None = None) -> dict[str, FileInfo]:
    """The files below `folder` by relative path, sorted, without hidden ones. Empty if there is no such folder."""
    system, path = _locate(folder)
    found = {}
    if is_url(folder):
        for file, details in system.find(path, maxdepth=depth, detail=True).items():
            found[file[len(path) :].lstrip("/")] = _file_info(details)
    else:
        # fsspec does not follow links, and zoos and model caches are often made of them.
        for directory, folders, files in os.walk(path, followlinks=True):
            relative = directory[len(path) :].strip("/")
            loops = os.path.islink(directory) and f"{os.path.realpath(parent(directory))}/".startswith(
                f"{os.path.realpath(directory)}/"
            )
            if loops or (depth and len(relative.split("/")) + bool(relative) > depth):
                folders.clear()
            for file in [] if loops else files:
                if os.path.isfile(full := join(directory, file)):
                    found[join(relative, file)] = info(full)
    return {file: found[file] for file in sorted(found) if file and "/." not in f"/{file}"}


def read_bytes(location: str) -> bytes:
    system, path = _locate(location)
    if not is_url(location) and os.path.exists(path) and not os.path.isfile(path):
        raise IsADirectoryError(f"{location} is not a regular file")
    content: bytes = system.cat_file(path)
    return content


def write_bytes(location: str, content: bytes) -> None:
    """Readers see the old content or the new, never a part."""
    system, path = _locate(location)
    partial = join(parent(path), f".{uuid.uuid4().hex}.partial")
    try:
        if is_url(location):
            system.pipe_file(path, content)
        else:
            os.makedirs(parent(path), exist_ok=True)
            system.pipe_file(partial, content)
            os.replace(partial, path)
    except OSError as error:
        if not is_url(location) and os.path.exists(partial):
            os.remove(partial)
        raise TrojscanError(redact_message(f"cannot write {location}: {error.strerror or error}")) from error


def remove(locations: list[str]) -> None:
    for location in locations:
        system, path = _locate(location)
        with contextlib.suppress(FileNotFoundError):
            system.rm_file(path)
