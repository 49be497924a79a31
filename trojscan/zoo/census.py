"""Accounts for every file below a folder: it is a model, a part of one, excluded, or no model."""

import bisect
import re
from collections import defaultdict
from dataclasses import dataclass
from statistics import median

from trojscan.base import storage
from trojscan.base.secrets import redact
from trojscan.base.storage import FileInfo, Tree
from trojscan.zoo.exclusions import Exclusions
from trojscan.zoo.images import IMAGE_SUFFIXES
from trojscan.zoo.memo import Memo, for_each
from trojscan.zoo.model_folders import MARKERS, own_files
from trojscan.zoo.signatures import SMALLEST_MODEL_BYTES, holds_model, named_like_model

MAX_SETTINGS_BYTES = 64 << 20
_MANY_IMAGES = 10
_USUAL_SIZE = 3  # times the median
_EXTERNAL_DATA = re.compile(rb"\x0a\x08location\x12([\x01-\x7f])")


@dataclass(frozen=True)
class Census:
    """Paths are relative to the folder, which is itself the empty path."""

    tree: Tree
    model_folders: list[str]
    model_files: list[str]
    excluded: list[str]
    others: int


def folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def read_small(location: str, details: FileInfo) -> bytes:
    return storage.read_bytes(location, MAX_SETTINGS_BYTES) if details.size else b""


def _model_folders(root: str, files: dict[str, FileInfo], exclusions: Exclusions, memo: Memo) -> dict[str, list[str]]:
    """Each with the files that its entry reads."""
    paths = sorted(files)

    def claimed_by(folder: str) -> list[str]:
        prefix, location = folder and f"{folder}/", storage.join(root, folder)
        # "0" is the character after "/".
        inside = paths[bisect.bisect_left(paths, prefix) : bisect.bisect_left(paths, f"{folder}0")] if folder else paths
        below = {path.removeprefix(prefix): files[path] for path in inside}

        def read(name: str) -> bytes:
            return read_small(storage.join(location, name), below[name])

        return [prefix + name for name in memo.ask("own files", location, below, lambda: own_files(below, read))]

    marked = {folder_of(path) for path in paths if path.rpartition("/")[2] in MARKERS}
    candidates = sorted(folder for folder in marked if not folder or storage.join(root, folder) not in exclusions)
    found, claimed = {}, set[str]()
    for folder, own in for_each(claimed_by, candidates, storage.is_url(root)).items():
        weights = [storage.join(root, path) for path in own if named_like_model(path)]
        # An outer folder comes first, as an MLflow folder does before the Hugging Face one that it holds.
        if set(own) - claimed and not (weights and all(location in exclusions for location in weights)):
            found[folder] = own
            claimed.update(own)
    return found


def _plainly_images(files: dict[str, FileInfo]) -> set[str]:
    """Where each head costs a request, an image among many of its own size is taken at its name."""
    folders: dict[str, dict[str, int]] = defaultdict(dict)
    for path, details in files.items():
        if path.lower().endswith(IMAGE_SUFFIXES):
            folders[folder_of(path)][path] = details.size
    plain = set[str]()
    for sizes in folders.values():
        if len(sizes) >= _MANY_IMAGES:
            most = _USUAL_SIZE * median(sizes.values())
            plain.update(path for path, size in sizes.items() if size <= most)
    return plain


def _by_content(root: str, files: dict[str, FileInfo], memo: Memo) -> list[str]:
    def is_model(path: str) -> bool:
        try:
            return memo.ask("model", root, {path: files[path]}, lambda: holds_model(storage.join(root, path)))
        except FileNotFoundError:  # removed since the listing
            return False
        except storage.StorageError:  # its row will say why
            return True

    remote = storage.is_url(root)
    known = _plainly_images(files) if remote else set()
    unknown = (path for path, details in files.items() if details.size >= SMALLEST_MODEL_BYTES and path not in known)
    return [path for path, found in for_each(is_model, unknown, remote).items() if found]


def _external_data(root: str, files: dict[str, FileInfo], models: list[str], memo: Memo) -> set[str]:
    """Raw weights that an ONNX graph beside them names, and that only their ending would make a model."""
    beside = {folder_of(path) for path in models if path.lower().endswith((".bin", ".weights", ".params"))}
    graphs = (path for path in models if path.lower().endswith(".onnx") and folder_of(path) in beside)

    def names_in(graph: str) -> list[str]:
        content = read_small(storage.join(root, graph), files[graph])
        found = _EXTERNAL_DATA.finditer(content)
        return sorted({content[match.end() : match.end() + match[1][0]].decode(errors="replace") for match in found})

    def named_by(graph: str) -> list[str]:
        try:
            return memo.ask("external data", root, {graph: files[graph]}, lambda: names_in(graph))
        except OSError:  # its row will say why
            return []

    named = {
        path: files[path]
        for graph, names in for_each(named_by, graphs, storage.is_url(root)).items()
        for name in names
        if (path := storage.join(folder_of(graph), name)) in files
    }
    return set(named) - set(_by_content(root, named, memo))


def take_census(root: str, exclusions: Exclusions, memo: Memo) -> Census:
    tree = storage.walk(root)
    for folder, error in tree.unreadable.items():
        if storage.join(root, folder) not in exclusions:
            raise storage.AccessDeniedError(
                f"the folder {redact(storage.join(root, folder))} cannot be read ({error.strerror}), and "
                "may hold models; allow reading it, or leave it out with --exclude"
            )
    folders = _model_folders(root, tree.files, exclusions, memo)
    claimed = {path for own in folders.values() for path in own}
    loose = {*tree.files, *tree.dangling, *tree.irregular} - claimed
    excluded = {path for path in loose if storage.join(root, path) in exclusions}
    loose -= excluded
    named = [path for path in loose if named_like_model(path)]
    # A model cache keeps its files under hashes, and links to them by name.
    linked = set() if storage.is_url(root) else {tree.files[p].stamp for p in (*claimed, *named) if p in tree.files}
    unnamed = {
        p: tree.files[p] for p in loose.difference(named) if p in tree.files and tree.files[p].stamp not in linked
    }
    models = {*named, *loose.intersection(tree.dangling), *_by_content(root, unnamed, memo)}
    models -= _external_data(root, tree.files, [path for path in named if path in tree.files], memo)
    return Census(tree, list(folders), sorted(models), sorted({*excluded, *tree.unreadable}), len(loose) - len(models))
