"""A manifest, a folder or one checkpoint in, `ModelEntry` records out."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from trojscan.base import registry, storage
from trojscan.base.errors import TrojscanError
from trojscan.base.secrets import redact
from trojscan.base.text import encodable, printable, spreadsheet_cell
from trojscan.zoo.census import Census, take_census
from trojscan.zoo.columns import COLUMNS, anchored, parse_cells
from trojscan.zoo.entry import ModelEntry
from trojscan.zoo.example_files import ARCHIVE_SUFFIXES
from trojscan.zoo.exclusions import Exclusions
from trojscan.zoo.layouts import describe_models
from trojscan.zoo.manifest import MANIFEST_SUFFIXES, format_manifest, read_manifest
from trojscan.zoo.memo import Memo, for_each
from trojscan.zoo.registered import pinned, registry_rows
from trojscan.zoo.rows import free_id, make_entries
from trojscan.zoo.signatures import named_like_model

log = logging.getLogger(__name__)
HUB_PREFIX = "hf://"


@dataclass(frozen=True)
class Survey:
    entries: list[ModelEntry]
    excluded: list[str]  # relative to the zoo's folder where they lie in it
    others: int  # files that are not models
    memo: Memo = field(repr=False)

    def remember(self) -> None:
        """Spares the next survey for this run folder the reading of unchanged remote files."""
        self.memo.save()


class _Surveyor:
    def __init__(self, root: str, defaults: Mapping[str, str], exclude: Sequence[str], memo: Memo) -> None:
        self.exclusions, self.excluded, self.others = Exclusions(exclude, root), set[str](), 0
        self._root, self._defaults, self._memo = root, defaults, memo

    def found(self) -> list[dict[str, str]]:
        census = take_census(self._root, self.exclusions, self._memo)
        self.others = 0  # this count takes in those of the folders within
        self._count(self._root, census)
        return describe_models(self._root, census, self._memo)

    def entries(self, found: list[dict[str, str]]) -> list[ModelEntry]:
        return make_entries({cells["uri"]: cells for cells in found}, self._root, self._defaults, typed=False)

    def listed(self, rows: dict[str, dict[str, str]]) -> list[ModelEntry]:
        entries = [replace(entry, uri=pinned(entry.uri)) for entry in make_entries(rows, self._root, self._defaults)]
        self.excluded |= {entry.uri for entry in entries if entry.uri in self.exclusions}
        return self._with_side_files([entry for entry in entries if entry.uri not in self.excluded])

    def _count(self, folder: str, census: Census) -> None:
        self.excluded |= {storage.join(folder, path) for path in census.excluded}
        self.others += census.others

    def _inside(self, uri: str) -> Census | None:
        try:
            census = take_census(uri, self.exclusions, self._memo)
        except TrojscanError as error:
            # The entry's own row will report a lasting refusal, but it might miss an outage.
            if type(error) is storage.StorageError and storage.exists(uri):
                raise
            return None
        return census if "" in census.model_folders else None

    def _with_side_files(self, entries: list[ModelEntry]) -> list[ModelEntry]:
        """A model in a listed folder that the folder's own entry does not read gets a row after it."""
        uris = dict.fromkeys(entry.uri for entry in entries)
        folders = list(filter(_may_be_folder, uris))
        inside = for_each(self._inside, folders, any(map(storage.is_url, folders)))
        ids, complete = {entry.model_id for entry in entries}, []
        for entry in entries:
            complete.append(entry)
            if census := inside.pop(entry.uri, None):
                self._count(entry.uri, census)
                for path in sorted([*census.model_folders, *census.model_files]):
                    if (uri := storage.join(entry.uri, path)) not in uris:
                        model_id = free_id(f"{entry.model_id}/{path}", ids)
                        complete.append(replace(entry, model_id=model_id, uri=uri, label=None, architecture=None))
                        uris[uri] = None
                        ids.add(model_id)
        return complete


def _may_be_folder(uri: str) -> bool:
    if not storage.is_url(uri):
        return os.path.isdir(uri)
    return not uri.startswith((HUB_PREFIX, "http://", "https://")) and not named_like_model(storage.name(uri))


def checked_defaults(defaults: Mapping[str, str]) -> dict[str, str]:
    parse_cells(defaults, "the options")
    cells = anchored(defaults, storage.absolute("."))
    if examples := cells.get("examples"):
        is_archive = storage.name(examples).lower().endswith(ARCHIVE_SUFFIXES)
        if not (storage.exists if is_archive else storage.is_folder)(examples):
            raise TrojscanError(f"there is no folder of examples, zip or Parquet file at {redact(examples)}")
    return cells


def survey_zoo(
    zoo: str, defaults: Mapping[str, str] | None = None, exclude: Sequence[str] = (), run: str | None = None
) -> Survey:
    """`defaults` fill the cells that the zoo leaves empty; several witnesses take a line each.

    `run` is the run folder that may hold what an earlier survey remembered.
    """
    zoo, memo = storage.absolute(zoo), Memo(run)
    cells = checked_defaults(defaults or {})
    on_hub, registered = zoo.startswith(HUB_PREFIX), registry.is_registered(zoo)
    if not (on_hub or registered or storage.exists(zoo)):
        raise TrojscanError(f"there is no manifest, folder or checkpoint at {redact(zoo)}")
    is_folder = not (on_hub or registered) and storage.is_folder(zoo)
    root = registry.ROOT if registered else zoo if is_folder else storage.parent(zoo)
    surveyor = _Surveyor(root, cells, exclude, memo)
    if on_hub:
        entries = surveyor.listed({zoo: {"uri": zoo}})
    elif registered:
        entries = surveyor.listed(registry_rows(zoo))
    elif not is_folder:
        is_manifest = storage.name(zoo).lower().endswith(MANIFEST_SUFFIXES)
        single = {redact(zoo): {"uri": zoo, "model_id": storage.name(zoo)}}
        entries = surveyor.listed(read_manifest(zoo) if is_manifest else single)
    elif storage.exists(manifest := storage.join(zoo, "manifest.csv")):
        entries = surveyor.listed(read_manifest(manifest))
        _refuse_unlisted(zoo, surveyor.entries(surveyor.found()), {entry.uri for entry in entries})
    else:
        entries = surveyor.entries(surveyor.found())
    for pattern in sorted(surveyor.exclusions.unused):
        log.warning("--exclude %s matches nothing", printable(redact(pattern)))
    excluded = sorted(encodable(redact(surveyor.exclusions.relative(location))) for location in surveyor.excluded)
    if not entries:
        rest = f" ({surveyor.others} file(s) are not models, {len(excluded)} excluded)"
        raise TrojscanError(f"{redact(zoo)} holds no models{rest if excluded or surveyor.others else ''}")
    return Survey(entries, excluded, surveyor.others, memo)


def list_zoo(zoo: str, defaults: Mapping[str, str] | None = None, exclude: Sequence[str] = ()) -> list[ModelEntry]:
    return survey_zoo(zoo, defaults, exclude).entries


def _refuse_unlisted(folder: str, found: list[ModelEntry], listed: set[str]) -> None:
    """A folder's manifest must not hide a checkpoint from someone who asked for the whole folder."""
    if unlisted := [entry.uri.removeprefix(f"{folder}/") for entry in found if entry.uri not in listed]:
        raise TrojscanError(
            f"manifest.csv in {redact(folder)} leaves out {len(unlisted)} checkpoint(s), such as "
            f"{redact(unlisted[0])}; add them, leave them out with --exclude, or scan the manifest itself"
        )


def folder_manifest(folder: str, out: str | None) -> str:
    """Writes a manifest to `out` and returns a line saying so, or else returns the manifest."""
    root = storage.absolute(folder)
    surveyor = _Surveyor(root, {}, (), Memo())
    if not storage.is_folder(root) or not (found := surveyor.found()):
        raise TrojscanError(f"{redact(root)} is not a folder with models")
    target = storage.absolute(out) if out else None
    if target and storage.exists(target):
        raise TrojscanError(
            f"{redact(target)} already exists and may hold your edits; remove it or choose another name"
        )
    rows = []
    for cells, entry in zip(found, surveyor.entries(found), strict=True):
        row = dict.fromkeys(COLUMNS, "") | cells | {"model_id": entry.model_id, "label": entry.label}
        for column, location in (("uri", entry.uri), ("examples", entry.examples)):
            if location:
                row[column] = f"./{cells[column]}" if target and storage.parent(target) == root else redact(location)
        # A name that starts like a formula would run in the spreadsheet that edits this file.
        rows.append(
            {
                name: spreadsheet_cell(value) if isinstance(value, str) and name not in ("uri", "examples") else value
                for name, value in row.items()
            }
        )
    if not target:
        return format_manifest(rows)
    storage.write_bytes(target, format_manifest(rows).encode())
    return f"Wrote {len(rows)} model(s) to {redact(target)}\n"
