"""The evidence behind each flagged model: trigger files in the run folder, and pictures for the page."""

import io
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from trojscan.base import storage
from trojscan.detector.reducer import Judgement
from trojscan.report.pictures import data_url, png, trigger_picture
from trojscan.run.records import Record
from trojscan.run.store import evidence_path, pack_arrays

_PICTURE_BYTES = 10 << 20  # in one page
_PICTURED_MODELS = 300
_DIAGRAM_POINTS = 200


def _arrays(run: str, record: Record, method: str, prefix: str = "") -> dict[str, np.ndarray]:
    if method not in record.measurement.method_keys:
        return {}
    try:
        content = storage.read_bytes(
            storage.join(run, evidence_path(record.content_key, method, record.measurement.method_keys[method]))
        )
    except FileNotFoundError:  # the method keeps no arrays, or someone cleared the folder
        return {}
    stored = np.load(io.BytesIO(content))
    return {
        name.removeprefix(prefix): stored[name]
        for name in stored
        if name.startswith(prefix) and name != "format_version"
    }


def diagram_points(pairs: np.ndarray, most: int = _DIAGRAM_POINTS) -> list[list[float]]:
    """The most persistent finite pairs."""
    pairs = pairs[np.isfinite(pairs[:, 1])].astype(float)
    return pairs[np.argsort(pairs[:, 0] - pairs[:, 1])[:most]].round(3).tolist()


def _pictures(run: str, record: Record, trigger: dict[str, np.ndarray]) -> dict[str, Any]:
    found: dict[str, Any] = {
        "diagram": {name: diagram_points(pairs) for name, pairs in _arrays(run, record, "topology").items()}
    }
    if trigger:
        found["trigger"] = data_url(trigger_picture(trigger))
        shown = zip(
            *(trigger.get(name, ()) for name in ("before", "after", "classes_before", "classes_after")), strict=True
        )
        found["examples"] = [
            [data_url(before), data_url(after), int(was), int(now)] for before, after, was, now in shown
        ]
    return found


def collect_evidence(run: str, judgement: Judgement, ranked: Iterable[int]) -> dict[int, dict[str, Any]]:
    """Saves each model's trigger as arrays and as a picture. The first ones also get pictures for the page."""
    saved = storage.find(storage.join(run, "evidence", "triggers"))

    def collect(rank: int, index: int) -> dict[str, Any]:
        record, method, group = judgement.records[index], judgement.judged.method[index], judgement.judged.group[index]
        slug = re.sub(r"[^A-Za-z0-9]+", "-", record.model_id)[-60:].strip("-") or "model"
        stem = f"{slug}-{record.content_key[:8]}-{record.measurement.method_keys.get(method, '')[:4]}-{group}"
        is_saved, is_pictured = f"{stem}.png" in saved, rank < _PICTURED_MODELS
        trigger = _arrays(run, record, method, f"{group}/") if is_pictured or not is_saved else {}
        if trigger and not is_saved:
            storage.write_bytes(storage.join(run, "evidence", "triggers", f"{stem}.npz"), pack_arrays(trigger))
            storage.write_bytes(
                storage.join(run, "evidence", "triggers", f"{stem}.png"), png(trigger_picture(trigger), enlarge=True)
            )
        found = {"file": f"evidence/triggers/{stem}.npz"} if trigger or is_saved else {}
        return found | (_pictures(run, record, trigger) if is_pictured else {})

    ranked, evidence, room = list(ranked), {}, _PICTURE_BYTES
    with ThreadPoolExecutor(8 if storage.is_url(run) else 1) as threads:
        for index, found in zip(ranked, threads.map(collect, range(len(ranked)), ranked), strict=True):
            room -= len(str(found))
            evidence[index] = found if room > 0 else {"file": found.get("file")}
    return evidence
