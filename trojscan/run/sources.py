"""Which files make up a model and its examples, and fetching them."""

import hashlib
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from trojscan.base import storage
from trojscan.base.errors import Cause, UnscannableError, describe
from trojscan.base.settings import digest
from trojscan.base.storage import FileInfo
from trojscan.loading import limits
from trojscan.zoo.entry import ModelEntry
from trojscan.zoo.examples import MAX_EXAMPLE_BYTES, choose_files
from trojscan.zoo.listing import HUB_PREFIX

T = TypeVar("T")
_HUB_SETTINGS = ("config.json", "preprocessor_config.json")
_LIST_FROM = 20  # models in one remote folder, from which one listing beats a request for each
_RETRY_PAUSES = (0.5, 2.0)
_THREADS = 16


@dataclass(frozen=True, slots=True)
class Files:
    """Files below one folder. `contents` is filled only for a worker that cannot see the driver's disk."""

    folder: str
    listing: Mapping[str, FileInfo]
    stamp: str  # empty where only fetching can tell whether they changed
    contents: Mapping[str, bytes] | None = field(default=None, repr=False)

    @property
    def size(self) -> int:
        return sum(details.size for details in self.listing.values())


def _files(folder: str, listing: Mapping[str, FileInfo]) -> Files:
    stamps = {storage.redact(storage.join(folder, name)): details.stamp for name, details in listing.items()}
    return Files(folder, listing, digest(stamps) if stamps and all(stamps.values()) else "")


def _patiently(work: Callable[[], T], location: str) -> T:
    for pause in (*_RETRY_PAUSES, None):
        try:
            return work()
        except UnscannableError:
            raise
        except (FileNotFoundError, NotADirectoryError):
            raise UnscannableError(
                Cause.MISSING, f"There is no file at {storage.redact(location)}; check the path."
            ) from None
        except Exception as error:  # each storage client has its own errors
            if pause is None or not storage.is_url(location) or isinstance(error, PermissionError):
                message = f"{location} cannot be read ({describe(error)}); the next run tries again."
                raise UnscannableError(Cause.STORAGE, storage.redact_message(message)) from None
            time.sleep(pause)
    raise AssertionError


def _hub_weights(names: Iterable[str]) -> list[str]:
    names = list(names)
    return [name for name in names if re.fullmatch(r"model(-\d+-of-\d+)?\.safetensors", name)] or [
        name for name in names if name == "pytorch_model.bin"
    ]


def _model_files(uri: str, listed: Mapping[str, Mapping[str, FileInfo]]) -> Files:
    if uri.startswith(HUB_PREFIX):
        return Files(uri, {}, "")
    folder, _, name = uri.rpartition("/")
    details = listed.get(folder, {}).get(name) or storage.info(uri)
    if details.is_folder:
        found = storage.find(uri, depth=1)
        if "config.json" not in found or not _hub_weights(found):
            raise UnscannableError(
                Cause.MISSING, "The uri is a folder, but not one with a config.json and Hugging Face weights."
            )
        return _files(uri, {file: found[file] for file in (*_hub_weights(found), *_HUB_SETTINGS) if file in found})
    listing = {name: details}
    if name.lower().endswith(".onnx") and storage.exists(f"{uri}.data"):
        listing[f"{name}.data"] = storage.info(f"{uri}.data")
    return _files(folder or "/", listing)


def example_files(folder: str) -> Files:
    found = storage.find(folder)
    listing = {name: found[name] for name in choose_files(found)}
    if not listing:
        raise UnscannableError(
            Cause.MISSING, f"There are no example images in {storage.redact(folder)}; check `examples`."
        )
    if large := [name for name, details in listing.items() if details.size > MAX_EXAMPLE_BYTES]:
        raise UnscannableError(
            Cause.EXAMPLES, f"The example {large[0]} is past the limit of {MAX_EXAMPLE_BYTES >> 20} MB."
        )
    return _files(folder, listing)


def _each(work: Callable[[str], T], locations: Iterable[str]) -> dict[str, T | UnscannableError]:
    def attempt(location: str) -> T | UnscannableError:
        try:
            return _patiently(partial(work, location), location)
        except UnscannableError as error:
            return error

    distinct = list(dict.fromkeys(locations))
    if not any(map(storage.is_url, distinct)):
        return {location: attempt(location) for location in distinct}
    with ThreadPoolExecutor(_THREADS) as threads:
        return dict(zip(distinct, threads.map(attempt, distinct), strict=True))


def locate(entries: list[ModelEntry]) -> list[tuple[Files, Files | None] | UnscannableError]:
    """Each model's files and examples, from listings alone."""
    folders = Counter(
        storage.parent(e.uri) for e in entries if storage.is_url(e.uri) and not e.uri.startswith(HUB_PREFIX)
    )
    listings = _each(
        partial(storage.find, depth=1), (folder for folder, count in folders.items() if count >= _LIST_FROM)
    )
    listed = {folder: listing for folder, listing in listings.items() if isinstance(listing, dict)}
    models = _each(partial(_model_files, listed=listed), (entry.uri for entry in entries))
    examples = _each(example_files, (entry.examples for entry in entries if entry.examples))
    located: list[tuple[Files, Files | None] | UnscannableError] = []
    for entry in entries:
        model, images = models[entry.uri], examples.get(entry.examples or "")
        if isinstance(model, UnscannableError):
            located.append(model)
        else:
            located.append(images if isinstance(images, UnscannableError) else (model, images))
    return located


def is_visible(files: Files) -> bool:
    """Whether this machine sees the files that the driver listed, and not others at the same paths."""
    if storage.is_url(files.folder) or files.contents is not None:
        return True
    try:
        return all(storage.info(storage.join(files.folder, name)) == details for name, details in files.listing.items())
    except OSError:
        return False


def _from_hub(uri: str) -> dict[str, bytes]:
    from huggingface_hub import errors, hf_hub_download

    repository, _, revision = uri.removeprefix(HUB_PREFIX).partition("@")

    def download(name: str) -> dict[str, bytes]:
        try:
            path = hf_hub_download(repository, name, revision=revision or None)
        except errors.RemoteEntryNotFoundError:
            return {}
        except errors.RepositoryNotFoundError:
            raise FileNotFoundError(uri) from None
        limits.check("file size in bytes", storage.info(path).size, limits.MAX_FILE_BYTES)
        return {name: storage.read_bytes(path)}

    config = download("config.json")
    if not config or not (weights := download("model.safetensors") or download("pytorch_model.bin")):
        raise FileNotFoundError(uri)
    return (
        weights | config | ({} if b'"architecture"' in config["config.json"] else download("preprocessor_config.json"))
    )


def read(files: Files) -> Mapping[str, bytes]:
    if files.contents is not None:
        return files.contents
    if files.folder.startswith(HUB_PREFIX):
        return _patiently(partial(_from_hub, files.folder), files.folder)
    limits.check("file size in bytes", files.size, limits.MAX_FILE_BYTES)
    contents = {}
    for name, content in zip(
        files.listing,
        _each(storage.read_bytes, (storage.join(files.folder, n) for n in files.listing)).values(),
        strict=True,
    ):
        if isinstance(content, UnscannableError):
            raise content
        contents[name] = content
    return contents


def content_hash(contents: Mapping[str, bytes], named: bool = False) -> str:
    """A single file's own SHA-256, or else that of a `sha256sum` listing of them all."""
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    if len(hashes) == 1 and not named:
        return next(iter(hashes.values()))
    return hashlib.sha256(
        "".join(f"{hashes[name]}  {name}\n" for name in sorted(hashes)).encode(errors="replace")
    ).hexdigest()
