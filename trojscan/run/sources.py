"""Which files make up a model and its examples, and fetching them."""

import hashlib
import mmap
import os
import posixpath
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

from trojscan.base import storage
from trojscan.base.errors import Cause, UnscannableError, describe
from trojscan.base.secrets import redact
from trojscan.base.settings import digest
from trojscan.base.storage import FileInfo
from trojscan.loading import limits, onnx_files, scope, user_sources
from trojscan.run import hub_files
from trojscan.zoo import model_folders
from trojscan.zoo.entry import ModelEntry
from trojscan.zoo.example_files import list_examples
from trojscan.zoo.listing import HUB_PREFIX
from trojscan.zoo.model_folders import BASE_PREFIX, CONFIG, MARKERS

_LIST_FROM = 20  # models in one remote folder, from which one listing beats a request for each
_RETRY_PAUSES = (0.5, 2.0)
_THREADS = 16
_DOCUMENT = re.compile(r"^(?!\.).*(\.(json|ya?ml|txt|md)|LICEN[SC]E)$")
_MAX_SETTINGS_BYTES = 64 << 20
_MAX_PEEKED_BYTES = 4 << 20  # of a remote graph, which is small when its weights lie elsewhere


@dataclass(frozen=True, slots=True)
class Files:
    """Files below one folder. `contents` is filled only for a worker that cannot see the driver's disk."""

    folder: str
    listing: Mapping[str, FileInfo]
    stamp: str  # empty where only fetching can tell whether they changed
    contents: Mapping[str, bytes] | None = field(default=None, repr=False)
    elsewhere: Mapping[str, str] = field(default_factory=dict)  # where the user's code and an adapter's base lie

    @property
    def size(self) -> int:
        return sum(details.size for details in self.listing.values())

    @property
    def is_remote(self) -> bool:
        """Whether every machine can fetch them all."""
        return all(storage.is_url(self.location(name)) for name in self.listing)

    def location(self, name: str) -> str:
        return self.elsewhere.get(name) or storage.join(self.folder, name)


def _files(folder: str, listing: Mapping[str, FileInfo], elsewhere: Mapping[str, str] | None = None) -> Files:
    files = Files(folder, listing, "", None, elsewhere or {})
    stamps = {redact(files.location(name)): details.stamp for name, details in listing.items()}
    return replace(files, stamp=digest(stamps)) if stamps and all(stamps.values()) else files


def _patiently[T](work: Callable[[], T], location: str) -> T:
    for pause in (*_RETRY_PAUSES, None):
        try:
            return work()
        except UnscannableError:
            raise
        except (FileNotFoundError, NotADirectoryError):
            what = "a link to nothing" if os.path.islink(location) else "no file"
            raise UnscannableError(Cause.MISSING, f"There is {what} at {redact(location)}; check the path.") from None
        except Exception as error:  # each storage client has its own errors
            if pause is None or not storage.is_url(location) or isinstance(error, PermissionError):
                detail = error if isinstance(error, storage.StorageError) else f"{location}: {describe(error)}"
                message = f"The storage failed ({detail}); the next run tries again."
                raise UnscannableError(Cause.STORAGE, redact(message)) from None
            time.sleep(pause)
    raise AssertionError


def _read_bytes(location: str) -> bytes:
    return (hub_files.read_bytes if location.startswith(HUB_PREFIX) else storage.read_bytes)(location)


def _all_below(uri: str) -> Files:
    folder, found = hub_files.find(uri) if uri.startswith(HUB_PREFIX) else (uri, storage.find(uri, hidden=True))
    return Files(folder, found, "")


def _settings_reader(files: Files) -> Callable[[str], bytes]:
    @cache
    def read_settings(name: str) -> bytes:
        limits.check(f"the size of {name}", files.listing[name].size, _MAX_SETTINGS_BYTES)
        return _read_bytes(files.location(name))

    return read_settings


def _with_base(found: Files, uri: str) -> Files:
    """An adapter's folder, and the model that it names. A file on a disk never causes a download."""
    adapter = model_folders.settings_in(_settings_reader(found)(model_folders.ADAPTER_CONFIG))
    name = str(adapter.get("base_model_name_or_path"))
    if uri.startswith(HUB_PREFIX):
        if CONFIG in found.listing and not f"{uri}@".startswith(f"{HUB_PREFIX}{name}@"):
            raise UnscannableError(
                Cause.UNSUPPORTED,
                f"The repository holds both a model and an adapter for {name[:100]}, and loaders differ in which "
                "base they take; download what you deploy, and give that folder as `uri`.",
            )
        places = [f"{HUB_PREFIX}{name}"]
    else:
        starts = (None, storage.parent(uri), uri)
        places = [] if storage.is_url(name) or storage.is_url(uri) else [storage.absolute(name, at) for at in starts]
        places = [place for place in places if storage.exists(storage.join(place, CONFIG))]
    if CONFIG in found.listing or not places:
        return found
    base = _all_below(places[0])
    listing = {BASE_PREFIX + name: details for name, details in base.listing.items()}
    places_of = {BASE_PREFIX + name: base.location(name) for name in base.listing}
    return Files(found.folder, {**found.listing, **listing}, "", None, places_of)


def _folder_files(uri: str) -> Files:
    found = _all_below(uri)
    if model_folders.ADAPTER_CONFIG in found.listing:
        found = _with_base(found, uri)
    read_settings = _settings_reader(found)
    if not (layout := model_folders.find_layout(found.listing, read_settings)):
        if CONFIG in found.listing:
            scope.check_config(read_settings(CONFIG))
        raise UnscannableError(
            Cause.UNSUPPORTED if uri.startswith(HUB_PREFIX) else Cause.MISSING,
            f"{redact(uri)} holds neither a config.json with PyTorch weights nor an MLmodel; "
            "give the checkpoint in it, as a file, as `uri`.",
        )
    scope.check(layout, read_settings)
    listing = {name: found.listing[name] for name in layout.files() if name in found.listing}
    return _files(found.folder, listing, {name: at for name, at in found.elsewhere.items() if name in listing})


def _links_away(location: str, neighbour: str) -> bool:
    """Whether it really lies outside its neighbour's folder. The hub's cache links both into one other folder."""
    homes = (os.path.realpath(storage.parent(neighbour)), os.path.dirname(os.path.realpath(neighbour)))
    return not storage.is_url(neighbour) and not os.path.realpath(location).startswith(tuple(f"{h}/" for h in homes))


def _external_data(files: Files, name: str, content: Any) -> dict[str, FileInfo]:
    """The files in which a graph keeps its weights, by their paths from the entry's folder."""
    if name.startswith(user_sources.CODE_PREFIX) or not onnx_files.is_onnx(content[:8]):
        return {}
    found, graph = {}, files.location(name)
    for external in onnx_files.external_files(content):
        path = posixpath.join(posixpath.dirname(name), external)
        location = storage.join(storage.parent(graph), external)
        if _links_away(location, graph):
            raise UnscannableError(
                Cause.UNSAFE, f"The graph's weights, {external}, are a link out of its folder; that was not read."
            )
        info = hub_files.info if graph.startswith(HUB_PREFIX) else storage.info
        found[path] = _patiently(partial(info, location), location)
    return found


def _with_external_data(files: Files) -> Files:
    """Looks into the graphs for which that is cheap, so that the stamp covers their weights. `read` does the rest."""
    listing = dict(files.listing)
    for name, details in files.listing.items():
        location = files.location(name)
        if not storage.is_url(location) and details.size and onnx_files.is_onnx(storage.read_bytes(location, 8)):
            with open(location, "rb") as file:
                listing |= _external_data(files, name, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        elif storage.is_url(location) and name.lower().endswith(".onnx") and details.size <= _MAX_PEEKED_BYTES:
            listing |= _external_data(files, name, _read_bytes(location))
    return _files(files.folder, listing, files.elsewhere)


def _model_files(uri: str, listed: Mapping[str, Mapping[str, FileInfo]]) -> Files:
    if not uri.startswith(HUB_PREFIX):
        folder, _, name = uri.rpartition("/")
        details = listed.get(folder, {}).get(name) or storage.info(uri)
        if not details.is_folder and (details.size or not storage.is_folder(uri)):
            # A settings file stands for its folder.
            single = _folder_files(folder) if name in MARKERS else _files(folder or "/", {name: details})
            return _with_external_data(single)
    return _with_external_data(_folder_files(uri))


def _code_files(script: str) -> Files:
    places = {user_sources.CODE_PREFIX + name: at for name, at in user_sources.files_of_script(script).items()}
    return _files(storage.parent(script), {name: storage.info(at) for name, at in places.items()}, places)


def example_files(location: str) -> Files:
    return _files(*list_examples(location))


def _each[T](work: Callable[[str], T], locations: Iterable[str]) -> dict[str, T | UnscannableError]:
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
    """Each model's files and examples, from listings and settings files."""
    folders = Counter(
        storage.parent(e.uri) for e in entries if storage.is_url(e.uri) and not e.uri.startswith(HUB_PREFIX)
    )
    listings = _each(
        partial(storage.find, depth=1), (folder for folder, count in folders.items() if count >= _LIST_FROM)
    )
    listed = {folder: listing for folder, listing in listings.items() if isinstance(listing, dict)}
    models = _each(partial(_model_files, listed=listed), (entry.uri for entry in entries))
    examples = _each(example_files, (entry.examples for entry in entries if entry.examples))
    scripts = [user_sources.source_file(entry.architecture) for entry in entries]
    code = _each(_code_files, filter(None, scripts))
    return [
        _together(models[entry.uri], code.get(script or ""), examples.get(entry.examples or ""))
        for entry, script in zip(entries, scripts, strict=True)
    ]


def _together(
    model: Files | UnscannableError, code: Files | UnscannableError | None, images: Files | UnscannableError | None
) -> tuple[Files, Files | None] | UnscannableError:
    if isinstance(model, UnscannableError):
        return model
    if isinstance(code, UnscannableError):
        return code
    if code:
        model = _files(model.folder, {**model.listing, **code.listing}, {**model.elsewhere, **code.elsewhere})
    return images if isinstance(images, UnscannableError) else (model, images)


def is_visible(files: Files) -> bool:
    """Whether this machine sees the files that the driver listed, and not others at the same paths."""
    if files.contents is not None:
        return True
    places = ((files.location(name), details) for name, details in files.listing.items())
    try:
        return all(storage.is_url(location) or storage.info(location) == details for location, details in places)
    except OSError:
        return False


def _fetched(files: Files) -> dict[str, bytes]:
    limits.check("file size in bytes", files.size, limits.MAX_FILE_BYTES)
    found = _each(_read_bytes, map(files.location, files.listing))
    contents = {}
    for name in files.listing:
        if isinstance(content := found[files.location(name)], UnscannableError):
            raise content
        contents[name] = content
    return contents


def read(files: Files) -> Mapping[str, bytes]:
    """It may return more than the listing names: see `is_stamped`."""
    if files.contents is not None:
        return files.contents
    contents = _fetched(files)
    external = {
        path: d for name, content in contents.items() for path, d in _external_data(files, name, content).items()
    }
    if unlisted := {path: details for path, details in external.items() if path not in contents}:
        contents |= _fetched(replace(files, listing=unlisted))
    return contents


def read_documents(files: Files) -> dict[str, bytes]:
    """The text in a model's folder that no loader of weights reads: its card, licence, requirements and settings."""
    below, marker = _all_below(files.folder), files.location(next(iter(files.listing)))
    chosen = {
        name: details
        for name, details in below.listing.items()
        if _DOCUMENT.search(name) and name not in files.listing and details.size <= _MAX_SETTINGS_BYTES
        if not _links_away(below.location(name), marker)
    }
    return _fetched(replace(below, listing=chosen))


def is_stamped(files: Files, contents: Mapping[str, bytes]) -> bool:
    """Whether the stamp covers all that was read. If not, an unchanged stamp proves nothing on the next run."""
    return contents.keys() <= files.listing.keys()


def content_hash(contents: Mapping[str, bytes], named: bool = False) -> str:
    """A single file's own SHA-256, or else that of a `sha256sum` listing of them all."""
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    if len(hashes) == 1 and not named:
        return next(iter(hashes.values()))
    return hashlib.sha256(
        "".join(f"{hashes[name]}  {name}\n" for name in sorted(hashes)).encode(errors="replace")
    ).hexdigest()
