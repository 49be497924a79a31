"""Manifest rows for the models of a folder, with what TrojAI rounds and TDC say about theirs."""

import csv
import io
import json
import re
from collections import defaultdict
from collections.abc import Callable

from trojscan.base import storage
from trojscan.base.errors import TrojscanError
from trojscan.zoo.census import Census, folder_of, read_small
from trojscan.zoo.images import IMAGE_SUFFIXES
from trojscan.zoo.memo import Memo, for_each

TROJAI_EXAMPLE_FOLDERS = ("clean-example-data", "clean_example_data", "example_data")
TROJAI_ROUNDS = {
    1: {"input_shape": "3x224x224", "channel_order": "bgr", "min_max": "true"},
    2: {"input_shape": "3x224x224", "crop": "224", "min_max": "true"},
    3: {"input_shape": "3x224x224", "crop": "224", "min_max": "true"},
    4: {"input_shape": "3x224x224", "crop": "224"},
    11: {},
}
_TDC_SHAPES = {"mnist": "1x28x28", "cifar-10": "3x32x32", "cifar-100": "3x32x32", "gtsrb": "3x32x32"}


def trojai_round(folder_name: str, examples: list[str]) -> int:
    """Told from the examples alone, since the configuration files give the label away."""
    classes = [match[1] for file in examples if (match := re.match(r"class_(\d+)_example_", file))]
    if not classes:
        return 11
    most = max(classes.count(name) for name in set(classes))
    if folder_name == "example_data" and most > 20:
        return 1
    return 4 if most <= 5 else 2 if folder_name == "example_data" else 3


def _trojai_metadata(root: str) -> dict[str, dict[str, str]]:
    """METADATA.csv stands beside the model folders or one level above them."""
    for folder in (root, storage.parent(root)):
        if storage.exists(location := storage.join(folder, "METADATA.csv")):
            text = storage.read_bytes(location).decode("utf-8-sig")
            return {row.get("model_name", ""): row for row in csv.DictReader(io.StringIO(text))}
    return {}


class _Describer:
    def __init__(self, root: str, census: Census, memo: Memo) -> None:
        self._root, self._tree, self._memo = root, census.tree, memo
        self._metadata: dict[str, dict[str, dict[str, str]]] = {}
        self._contents: dict[str, list[str]] = defaultdict(list)
        for path in census.tree.files:
            self._contents[folder_of(path)].append(path.rpartition("/")[2])

    def cells(self, path: str) -> dict[str, str]:
        folder, _, file = path.rpartition("/")
        try:
            if file == "model.pt" and storage.join(folder, "info.json") in self._tree.files:
                return {"uri": path} | self._tdc_cells(folder)
            if file == "model.pt" and re.fullmatch(r"id-\d+", storage.name(folder or self._root)):
                return {"uri": path} | self._trojai_cells(folder)
        except (ValueError, csv.Error) as error:
            raise TrojscanError(f"the files that describe {path} cannot be read: {error}") from None
        return {"uri": path}

    def _stated(self, path: str, extract: Callable[[str], str]) -> str:
        details = self._tree.files[path]

        def read() -> str:
            return extract(read_small(storage.join(self._root, path), details).decode("utf-8-sig"))

        return self._memo.ask("stated", self._root, {path: details}, read)

    def _trojai_cells(self, folder: str) -> dict[str, str]:
        own_name, above = storage.name(folder or self._root), storage.parent(storage.join(self._root, folder))
        if above not in self._metadata:
            self._metadata[above] = _trojai_metadata(above)
        metadata = self._metadata[above].get(own_name, {})
        cells = {"model_id": re.sub(r"(^|/)models/", r"\1", folder) or own_name}
        cells["label"] = metadata.get("poisoned") or metadata.get("ground_truth") or ""
        if (truth := storage.join(folder, "ground_truth.csv")) in self._tree.files:
            cells["label"] = self._stated(truth, str.strip)
        if metadata.get("model_architecture"):
            cells["family"] = metadata["model_architecture"]
        for name in TROJAI_EXAMPLE_FOLDERS:
            examples = storage.join(folder, name)
            shared = examples in self._tree.seen_before
            files = storage.find(storage.join(self._root, examples), 1) if shared else self._contents.get(examples, [])
            if images := [file for file in files if file.lower().endswith(IMAGE_SUFFIXES)]:
                return cells | {"examples": examples} | TROJAI_ROUNDS[trojai_round(name, images)]
        return cells

    def _tdc_cells(self, folder: str) -> dict[str, str]:
        dataset = self._stated(storage.join(folder, "info.json"), _tdc_dataset)
        kind = storage.name(storage.parent(storage.join(self._root, folder)))
        shape = _TDC_SHAPES.get(dataset.lower(), "")
        return {"label": {"clean": "0", "trojan": "1"}.get(kind, ""), "input_shape": shape, "dataset": dataset}


def _tdc_dataset(text: str) -> str:
    details = json.loads(text)
    return str(details.get("dataset", "")) if isinstance(details, dict) else ""


def describe_models(root: str, census: Census, memo: Memo) -> list[dict[str, str]]:
    """Manifest rows, with paths relative to `root`."""
    files = for_each(_Describer(root, census, memo).cells, census.model_files, storage.is_url(root))
    folders = [{"model_id": folder or storage.name(root), "uri": folder or "."} for folder in census.model_folders]
    return sorted([*folders, *files.values()], key=lambda cells: cells["uri"])
