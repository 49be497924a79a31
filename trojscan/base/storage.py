"""All use of fsspec. A location is a local path or a URL, as a string.

What is absent raises `FileNotFoundError` or `NotADirectoryError`. Any other failure raises `StorageError`.
"""

import contextlib
import os
import re
import stat
import uuid
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any

import fsspec

from trojscan.base import registry
from trojscan.base.errors import TrojscanError, describe
from trojscan.base.secrets import redact

_URL = re.compile(rf"(?i:[a-z][a-z0-9+.-]+)://|{registry.ROOT}(/|$)")
_S3 = ("s3://", "s3a://")
_HTTP = ("http://", "https://")
_ABSENT = (FileNotFoundError, NotADirectoryError)
_VERSION_CONTROL = frozenset({".git", ".hg", ".svn", ".bzr", ".jj", ".dvc"})
_BLOCK_BYTES = 1 << 18


class StorageError(TrojscanError, OSError):
    """The storage failed, which says nothing about the file: it is neither missing nor damaged."""


class AccessDeniedError(StorageError, PermissionError):
    """Trying again will not help."""


@dataclass(frozen=True, slots=True)
class FileInfo:
    size: int
    stamp: str  # changes whenever the content does; empty where the file system cannot promise that
    is_folder: bool = False


@dataclass
class Tree:
    """All that lies below a folder, by relative path."""

    files: dict[str, FileInfo] = field(default_factory=dict)
    irregular: list[str] = field(default_factory=list)  # pipes, sockets and devices
    dangling: list[str] = field(default_factory=list)  # links to nothing, or to what cannot be seen
    unreadable: dict[str, OSError] = field(default_factory=dict)  # folders
    seen_before: set[str] = field(default_factory=set)  # links to folders that are listed under another path


def is_url(location: str) -> bool:
    return bool(_URL.match(location))


def without_scheme(location: str) -> str:
    return location[scheme.end() :] if (scheme := _URL.match(location)) else location


def absolute(location: str | os.PathLike[str], base: str | None = None) -> str:
    """`location` in a form that means the same in any working directory. A relative one starts at `base`."""
    text = os.fspath(location).removeprefix("file://")
    if is_url(text):
        return text.rstrip("/")
    text = os.path.expanduser(text)
    if not base or not is_url(base) or os.path.isabs(text):
        return os.path.abspath(os.path.join(base or "", text))
    # Not `normpath`: in a key, two slashes are not the same as one.
    for part in text.rstrip("/").split("/"):
        base = parent(base) if part == ".." else base if part == "." else f"{base}/{part}"
    return base.rstrip("/")


def join(location: str, *parts: str) -> str:
    """Undoes `parent` and `name` exactly, also in a key that holds two slashes in a row."""
    start = location if is_url(location) else location.rstrip("/")
    return "/".join([*([start] if location else []), *filter(None, parts)]) or location


def parent(location: str) -> str:
    if not is_url(location):
        return os.path.dirname(location)
    scheme = location.removesuffix(path := without_scheme(location))
    path = path.partition("?")[0] if location.startswith(_HTTP) else path
    return scheme + (path.rpartition("/")[0] or path)


def name(location: str) -> str:
    return (redact(location) if is_url(location) else location).rpartition("/")[2]


@contextlib.contextmanager
def failures(action: str, location: str) -> Iterator[None]:
    """Each client library has errors of its own, and few of them are `OSError`."""
    try:
        yield
    except (TrojscanError, MemoryError):
        raise
    except Exception as error:
        shown = redact(location)
        # fsspec calls every failure of a web server "not found", and keeps the truth as the cause.
        cause = (error.__cause__ if location.startswith(_HTTP) else None) or error
        status = getattr(cause, "status", None)
        if action == "read" and (isinstance(cause, _ABSENT) or status in (404, 410)):
            raise FileNotFoundError(f"there is no file at {shown}") from None
        detail = getattr(cause, "strerror", None) or describe(cause)
        if shown != location:  # clients quote pieces of a URL that no pattern would know for secrets
            detail = type(cause).__name__ + (f" {status}" if status else "")
        kind = AccessDeniedError if isinstance(cause, PermissionError) or status in (401, 403) else StorageError
        raise kind(f"cannot {action} {shown}: {redact(detail)}") from None


def _locate(url: str) -> tuple[Any, str]:
    """Not fsspec's `url_to_fs`, which would split a key at `::`."""
    if registry.is_registered(url):
        return registry.RegistryFiles(), url
    scheme, _, rest = url.partition("://")
    if "::" in rest.partition("/")[0].rpartition("]")[2] or re.search(r"::[a-z0-9]+://", url):
        raise TrojscanError(f"{redact(url)} chains several file systems, which is not supported")
    if url.startswith(_S3) and re.match(r"(?!arn:)[^/:]*:.*@", rest):
        raise AccessDeniedError(
            f"{redact(url)} has a key inside its URL; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY instead"
        )
    try:
        kind = fsspec.get_filesystem_class(scheme.lower())
    except (ImportError, ValueError) as error:
        raise TrojscanError(f"cannot open {redact(url)}: {error} (S3 needs the `s3` extra)") from None
    # A cached listing would hide what other machines wrote since.
    return kind(use_listings_cache=False, **kind._get_kwargs_from_urls(url)), kind._strip_protocol(url)


def _remote_info(details: dict[str, Any]) -> FileInfo:
    stamp = str(details.get("ETag") or details.get("etag") or "")
    return FileInfo(details["size"] or 0, stamp, details["type"] == "directory")


def _local_info(found: os.stat_result) -> FileInfo:
    # The inode's change time, unlike mtime, cannot be set back.
    stamp = f"{found.st_size}:{found.st_mtime}:{found.st_ctime}:{found.st_ino}"
    return FileInfo(found.st_size, stamp, stat.S_ISDIR(found.st_mode))


def info(location: str) -> FileInfo:
    with failures("read", location):
        if not is_url(location):
            return _local_info(os.stat(location))
        system, path = _locate(location)
        return _remote_info(system.info(path))


def _info_if_any(location: str) -> FileInfo | None:
    """fsspec's own `exists` and `isdir` answer no where they fail."""
    try:
        return info(location)
    except FileNotFoundError:
        return None


def exists(location: str) -> bool:
    return _info_if_any(location) is not None


def is_folder(location: str) -> bool:
    details = _info_if_any(location)
    if details and not details.is_folder and is_url(location) and (not details.size or location.startswith(_HTTP)):
        with failures("list", location):  # an empty object may mark a folder, and a web page may index one
            system, path = _locate(location)
            return bool(system.isdir(path))
    return bool(details and details.is_folder)


def _is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def _walk_local(root: str, depth: int | None, hidden: bool) -> Tree:
    """Follows links, of which zoos and model caches are often made. Each folder is read once, links last."""
    tree, visited, waiting = Tree(), set[str](), deque([""])
    real_root = os.path.realpath(root)
    while waiting:
        relative = waiting.popleft()
        real = os.path.realpath(join(root, relative))
        if relative and (real in visited or _is_within(real_root, real)):
            tree.seen_before.add(relative)
            continue
        visited.add(real)
        try:
            with os.scandir(real) as scan:
                children = sorted(scan, key=lambda child: child.name)
        except _ABSENT:
            continue
        except OSError as error:
            tree.unreadable[relative] = error
            continue
        for child in children:
            path = f"{relative}/{child.name}" if relative else child.name
            if child.name.startswith(".") and not hidden:
                continue
            try:
                found = child.stat()
            except OSError as error:
                if child.is_symlink():
                    tree.dangling.append(path)
                elif not isinstance(error, _ABSENT):
                    tree.unreadable[relative] = error
                continue
            if stat.S_ISREG(found.st_mode):
                tree.files[path] = _local_info(found)
            elif not stat.S_ISDIR(found.st_mode):
                tree.irregular.append(path)
            elif child.name not in _VERSION_CONTROL and (not depth or path.count("/") + 1 < depth):
                (waiting.append if child.is_symlink() else waiting.appendleft)(path)
    return tree


def _list_by_level(system: Any, path: str, depth: int | None) -> Iterator[dict[str, Any]]:
    """fsspec's own walk takes a folder that cannot be listed for an empty one."""
    try:
        children = system.ls(path, detail=True)
    except FileNotFoundError as error:
        if error.__cause__ and "s3" in system.protocol:  # the request itself failed, as for a missing bucket
            raise
        return
    for details in children:
        if details["type"] != "directory":
            yield details
        elif depth != 1 and details["name"].rstrip("/").startswith(f"{path.rstrip('/')}/"):
            yield from _list_by_level(system, details["name"], depth and depth - 1)


def _walk_remote(folder: str, depth: int | None, hidden: bool) -> Tree:
    system, path = _locate(folder)
    path, slashes = path.rstrip("/"), folder.removeprefix(folder.rstrip("/"))
    if folder.startswith(_S3) and (depth != 1 or slashes):
        listed = system.find(path, detail=True).values()
    else:
        listed = _list_by_level(system, path, depth)
    tree, prefix = Tree(), f"{path}{slashes if folder.startswith(_S3) else ''}/"
    for details in listed:
        *folders, file = parts = details["name"].removeprefix(prefix).split("/")
        skipped = _VERSION_CONTROL.intersection(folders) or not (hidden or all(part[:1] != "." for part in parts))
        if file and details["name"].startswith(prefix) and not skipped and len(parts) <= (depth or len(parts)):
            tree.files["/".join(parts)] = _remote_info(details)
    return tree


def walk(folder: str, depth: int | None = None, hidden: bool = True) -> Tree:
    """Leaves out only the folders of version control. Empty if there is no such folder."""
    with failures("list", folder):
        return (_walk_remote if is_url(folder) else _walk_local)(folder, depth, hidden)


def find(folder: str, depth: int | None = None, hidden: bool = False) -> dict[str, FileInfo]:
    """The files below `folder` by relative path, sorted. Empty if there is no such folder."""
    tree = walk(folder, depth, hidden)
    for path, error in tree.unreadable.items():
        with failures("list", join(folder, path)):
            raise error
    return dict(sorted(tree.files.items()))


def _open_local(path: str) -> IO[bytes]:
    if not stat.S_ISREG(os.stat(path).st_mode):  # a pipe or a device might never end
        raise OSError(0, "it is not a regular file")
    return open(path, "rb")


def read_bytes(location: str, most: int | None = None) -> bytes:
    """The whole file, or its first `most` bytes."""
    with failures("read", location):
        if not is_url(location):
            with _open_local(location) as file:
                return file.read(most or -1)
        system, path = _locate(location)
        content: bytes = system.cat_file(path, start=0, end=most)[:most] if most else system.cat_file(path)
        return content


@contextlib.contextmanager
def opened(location: str) -> Iterator[IO[bytes]]:
    """For reading a few parts of a large file. Whatever the caller lets rise counts as a failure to read."""
    with failures("read", location):
        if is_url(location):
            system, path = _locate(location)
            file = system.open(path, "rb", block_size=_BLOCK_BYTES)
        else:
            file = _open_local(location)
        with file:
            yield file


def write_bytes(location: str, content: bytes) -> None:
    """Readers see the old content or the new, never a part."""
    with failures("write", location):
        if is_url(location):
            system, path = _locate(location)
            system.pipe_file(path, content)
            return
        folder = parent(os.path.abspath(location))
        os.makedirs(folder, exist_ok=True)
        partial = join(folder, f".{uuid.uuid4().hex}.partial")
        try:
            with open(partial, "wb") as file:
                file.write(content)
            os.replace(partial, location)
        except BaseException:
            remove([partial])
            raise


def remove(locations: list[str]) -> None:
    for location in locations:
        with failures("remove", location), contextlib.suppress(FileNotFoundError):
            if is_url(location):
                system, path = _locate(location)
                system.rm_file(path)
            else:
                os.remove(location)
