"""A manifest, a folder or one checkpoint in, `ModelEntry` records out."""

from collections.abc import Mapping

from trojscan.base import storage
from trojscan.base.errors import TrojscanError
from trojscan.base.text import spreadsheet_cell
from trojscan.zoo.columns import COLUMNS, anchored, make_entries, parse_cells
from trojscan.zoo.entry import ModelEntry
from trojscan.zoo.layouts import CHECKPOINT_SUFFIXES, find_models
from trojscan.zoo.manifest import MANIFEST_SUFFIXES, format_manifest, read_manifest

HUB_PREFIX = "hf://"


def list_zoo(zoo: str, defaults: Mapping[str, str] | None = None) -> list[ModelEntry]:
    """`defaults` fill the cells that the zoo leaves empty. Several witnesses take a line each."""
    parse_cells(defaults or {}, "the options")
    defaults = anchored(defaults or {}, storage.absolute("."))
    if (examples := defaults.get("examples")) and not storage.is_folder(examples):
        raise TrojscanError(f"there is no folder of examples at {storage.redact(examples)}")
    zoo = storage.absolute(zoo)
    base = storage.parent(zoo)
    if zoo.startswith(HUB_PREFIX):
        rows = {zoo: {"uri": zoo}}
    elif not storage.exists(zoo):
        raise TrojscanError(f"there is no manifest, folder or checkpoint at {storage.redact(zoo)}")
    elif not storage.is_folder(zoo):
        single = {zoo: {"uri": zoo if storage.is_url(zoo) else storage.name(zoo), "model_id": storage.name(zoo)}}
        rows = read_manifest(zoo) if storage.name(zoo).lower().endswith(MANIFEST_SUFFIXES) else single
    elif storage.exists(manifest := storage.join(zoo, "manifest.csv")):
        base, rows = zoo, read_manifest(manifest)
        _refuse_unlisted(zoo, {entry.uri for entry in make_entries(rows, base, defaults)})
    else:
        base, rows = zoo, {row["uri"]: row for row in find_models(zoo)}
    if not rows:
        raise TrojscanError(
            f"{storage.redact(zoo)} holds no models (checkpoints end in {', '.join(CHECKPOINT_SUFFIXES)})"
        )
    return make_entries(rows, base, defaults)


def _refuse_unlisted(folder: str, listed: set[str]) -> None:
    """A folder's manifest must not hide a checkpoint from someone who asked for the whole folder."""
    unlisted = [row["uri"] for row in find_models(folder) if storage.absolute(row["uri"], folder) not in listed]
    if unlisted:
        raise TrojscanError(
            f"manifest.csv in {storage.redact(folder)} leaves out {len(unlisted)} checkpoint(s), "
            f"such as {unlisted[0]}; add them, or scan the manifest itself"
        )


def folder_manifest(folder: str, out: str | None) -> str:
    """Writes a manifest to `out` and returns a line saying so, or else returns the manifest."""
    root = storage.absolute(folder)
    if not storage.is_folder(root) or not (found := find_models(root)):
        raise TrojscanError(
            f"{storage.redact(root)} is not a folder with checkpoints ({', '.join(CHECKPOINT_SUFFIXES)})"
        )
    target = storage.absolute(out) if out else None
    if target and storage.exists(target):
        raise TrojscanError(
            f"{storage.redact(target)} already exists and may hold your edits; remove it or choose another name"
        )
    rows = []
    for cells, entry in zip(found, make_entries({row["uri"]: row for row in found}, root, {}), strict=True):
        row = dict.fromkeys(COLUMNS, "") | cells | {"model_id": entry.model_id, "label": entry.label}
        for column, location in (("uri", entry.uri), ("examples", entry.examples)):
            if location:
                row[column] = (
                    f"./{cells[column]}" if target and storage.parent(target) == root else storage.redact(location)
                )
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
    return f"Wrote {len(rows)} model(s) to {storage.redact(target)}\n"
