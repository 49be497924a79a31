"""Finds the models in a folder: plain checkpoints, Hugging Face folders, TrojAI rounds and TDC."""

import csv
import io
import json
import posixpath
import re
from collections import defaultdict

from trojscan.base import storage
from trojscan.base.errors import TrojscanError
from trojscan.zoo.images import IMAGE_SUFFIXES

CHECKPOINT_SUFFIXES = (
    ".pt",
    ".pth",
    ".th",
    ".tar",
    ".ckpt",
    ".bin",
    ".pkl",
    ".safetensors",
    ".onnx",
    ".pt2",
    ".ts",
    ".jit",
)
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


def _text(location: str) -> str:
    return storage.read_bytes(location).decode("utf-8-sig")


def _trojai_metadata(root: str) -> dict[str, dict[str, str]]:
    """METADATA.csv stands beside the model folders or one level above them."""
    for folder in (root, storage.parent(root)):
        if storage.exists(location := storage.join(folder, "METADATA.csv")):
            return {row.get("model_name", ""): row for row in csv.DictReader(io.StringIO(_text(location)))}
    return {}


def _trojai_cells(root: str, folder: str, contents: dict[str, list[str]], metadata: dict[str, str]) -> dict[str, str]:
    cells = {"label": metadata.get("poisoned") or metadata.get("ground_truth") or ""}
    if "ground_truth.csv" in contents[folder]:
        cells["label"] = _text(storage.join(root, folder, "ground_truth.csv")).strip()
    if metadata.get("model_architecture"):
        cells["family"] = metadata["model_architecture"]
    for name in TROJAI_EXAMPLE_FOLDERS:
        examples = storage.join(folder, name)
        if images := [file for file in contents.get(examples, []) if file.lower().endswith(IMAGE_SUFFIXES)]:
            return cells | {"examples": examples} | TROJAI_ROUNDS[trojai_round(name, images)]
    return cells


def _tdc_cells(root: str, folder: str) -> dict[str, str]:
    details = json.loads(_text(storage.join(root, folder, "info.json")))
    dataset = str(details.get("dataset", "")) if isinstance(details, dict) else ""
    kind = storage.name(storage.parent(storage.absolute(folder, root)))
    shape = _TDC_SHAPES.get(dataset.lower(), "")
    return {"label": {"clean": "0", "trojan": "1"}.get(kind, ""), "input_shape": shape, "dataset": dataset}


def find_models(root: str) -> list[dict[str, str]]:
    """Manifest rows, with paths relative to `root`."""
    contents: dict[str, list[str]] = defaultdict(list)
    for file in storage.find(root):
        contents[posixpath.dirname(file)].append(posixpath.basename(file))
    metadata: dict[str, dict[str, dict[str, str]]] = {}
    rows = []
    for folder, files in contents.items():
        checkpoints = [file for file in files if file.lower().endswith(CHECKPOINT_SUFFIXES)]
        own_name = storage.name(folder or root)
        if "config.json" in files and any(
            re.fullmatch(r"model(-.*)?\.safetensors|pytorch_model\.bin", file) for file in files
        ):
            rows.append({"model_id": folder or own_name, "uri": folder or "."})
            continue
        for file in checkpoints:
            cells = {"uri": storage.join(folder, file)}
            try:
                if file == "model.pt" and "info.json" in files:
                    cells |= _tdc_cells(root, folder)
                elif file == "model.pt" and re.fullmatch(r"id-\d+", own_name):
                    above = storage.parent(storage.absolute(folder, root))
                    if above not in metadata:
                        metadata[above] = _trojai_metadata(above)
                    cells |= _trojai_cells(root, folder, contents, metadata[above].get(own_name, {}))
                    cells["model_id"] = re.sub(r"(^|/)models/", r"\1", folder) or own_name
            except (ValueError, csv.Error) as error:
                raise TrojscanError(f"the files that describe {cells['uri']} cannot be read: {error}") from None
            rows.append(cells)
    return rows
