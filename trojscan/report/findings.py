"""The evidence behind each flagged model: trigger files in the run folder, and pictures for the page."""

import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from trojscan.base import storage
from trojscan.base.arrays import pack_arrays
from trojscan.detector.judging import Judgement
from trojscan.report.pictures import data_url, png, trigger_picture
from trojscan.run.evidence import EvidenceReader

_PICTURE_BYTES = 10 << 20  # in one page
_PICTURED_MODELS = 300
_DIAGRAM_POINTS = 200


def diagram_points(pairs: np.ndarray, most: int = _DIAGRAM_POINTS) -> list[list[float]]:
    """The most persistent finite pairs."""
    pairs = pairs[np.isfinite(pairs[:, 1])].astype(float)
    return pairs[np.argsort(pairs[:, 0] - pairs[:, 1])[:most]].round(3).tolist()


def _pictures(diagrams: dict[str, np.ndarray], trigger: dict[str, np.ndarray]) -> dict[str, Any]:
    found: dict[str, Any] = {"diagram": {name: diagram_points(pairs) for name, pairs in diagrams.items()}}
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

    def collect(rank: int, place: int) -> dict[str, Any]:
        record, network, reader = judgement.records[place], judgement.network(place), EvidenceReader(run)
        reading, group, _ = judgement.quoted(place) or (None, "", None)
        slug = re.sub(r"[^A-Za-z0-9]+", "-", record.model_id)[-60:].strip("-") or "model"
        stem = f"{slug}-{record.content_key[:8]}-{reading.key[:4] if reading else ''}-{group or 'trigger'}"
        is_saved, is_pictured = {f"{stem}.png", f"{stem}.npz"} <= saved.keys(), rank < _PICTURED_MODELS
        trigger = reader.arrays(reading, group) if is_pictured or not is_saved else {}
        if trigger and (not is_saved or len(pack_arrays(trigger)) != saved[f"{stem}.npz"].size):
            storage.write_bytes(storage.join(run, "evidence", "triggers", f"{stem}.npz"), pack_arrays(trigger))
            storage.write_bytes(
                storage.join(run, "evidence", "triggers", f"{stem}.png"), png(trigger_picture(trigger), enlarge=True)
            )
        found = {"file": f"evidence/triggers/{stem}.npz"} if trigger or is_saved else {}
        topology = network.readings.get("topology") if network else None
        return found | (_pictures(reader.arrays(topology, ""), trigger) if is_pictured else {})

    ranked, evidence, room = list(ranked), {}, _PICTURE_BYTES
    with ThreadPoolExecutor(8 if storage.is_url(run) else 1) as threads:
        for index, found in zip(ranked, threads.map(collect, range(len(ranked)), ranked), strict=True):
            room -= len(str(found))
            evidence[index] = found if room > 0 else {"file": found.get("file")}
    return evidence
