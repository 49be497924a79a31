"""The evidence behind each flagged model: trigger files in the run folder, and pictures for the page."""

import io
import json
import re
import zipfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pandas as pd

from trojscan.base import storage
from trojscan.base.arrays import pack_arrays
from trojscan.base.settings import FORMAT_VERSION
from trojscan.detector.judging import Judgement
from trojscan.report.pictures import data_url, png, trigger_picture
from trojscan.run.evidence import EvidenceReader

_TRIGGERS = "evidence/triggers"
_INSIDE = "evidence/inside.json"
_PICTURE_BYTES = 10 << 20  # in one page
_PICTURED_MODELS = 300
_DIAGRAM_POINTS = 200


def diagram_points(pairs: np.ndarray, most: int = _DIAGRAM_POINTS) -> list[list[float]]:
    """The most persistent finite pairs."""
    pairs = pairs[np.isfinite(pairs[:, 1])].astype(float)
    return pairs[np.argsort(pairs[:, 0] - pairs[:, 1])[:most]].round(3).tolist()


def _pictures(trigger: dict[str, np.ndarray], multi_label: bool) -> dict[str, Any]:
    """A model with several labels has no one class to name under an image."""
    pixels, caption = trigger_picture(trigger)
    shown = zip(
        *(trigger.get(name, ()) for name in ("before", "after", "classes_before", "classes_after")), strict=True
    )
    examples = [
        [data_url(before), data_url(after), *(() if multi_label else (int(was), int(now)))]
        for before, after, was, now in shown
        if multi_label or was != now
    ]
    return {"trigger": data_url(pixels), "caption": caption, "examples": examples}


def _trigger_stem(judgement: Judgement, place: int, model_id: str) -> str:
    """The name holds the keys of all that made the trigger, so a whole file of that name is the right one."""
    reading, group, _ = judgement.quoted(place) or (None, "", None)
    slug = re.sub(r"[^A-Za-z0-9]+", "-", model_id)[-60:].strip("-") or "model"
    keys = f"{judgement.records[place].content_key[:8]}-{reading.key[:4] if reading else ''}"
    return f"{slug}-{keys}-{group or 'trigger'}"


def collect_evidence(run: str, judgement: Judgement, verdicts: pd.DataFrame) -> dict[int, dict[str, Any]]:
    """Saves each flagged model's trigger as arrays and as a picture. The most urgent also get pictures for the page."""
    saved = storage.find(storage.join(run, _TRIGGERS))

    def collect(rank: int, place: int, model_id: str) -> dict[str, Any]:
        network, reader = judgement.network(place), EvidenceReader(run)
        reading, group, _ = judgement.quoted(place) or (None, "", None)
        stem, is_pictured = _trigger_stem(judgement, place, model_id), rank < _PICTURED_MODELS
        path, is_saved = storage.join(run, _TRIGGERS, stem), {f"{stem}.png", f"{stem}.npz"} <= saved.keys()
        if is_saved and is_pictured:
            is_saved = zipfile.is_zipfile(io.BytesIO(storage.read_bytes(f"{path}.npz")))
        trigger = reader.arrays(reading, group) if is_pictured or not is_saved else {}
        if trigger and not is_saved:
            storage.write_bytes(f"{path}.npz", pack_arrays(trigger))
            storage.write_bytes(f"{path}.png", png(trigger_picture(trigger)[0], enlarge=True))
        found: dict[str, Any] = {"file": f"{_TRIGGERS}/{stem}.npz"} if trigger or is_saved else {}
        if is_pictured and network:
            diagrams = reader.arrays(network.readings.get("topology"), "")
            found["diagram"] = {name: diagram_points(pairs) for name, pairs in diagrams.items()}
            found |= _pictures(trigger, network.facts.multi_label) if trigger else {}
        return found

    flagged = verdicts.loc[verdicts.verdict == "flagged", ["model_id", "acknowledged"]]
    ranked = flagged.join(judgement.judged.score.round(2)).sort_values(
        ["acknowledged", "score"], ascending=[True, False], kind="stable"
    )
    evidence, room = {}, _PICTURE_BYTES
    with ThreadPoolExecutor(8 if storage.is_url(run) else 1) as threads:
        collected = threads.map(collect, range(len(ranked)), ranked.index, ranked.model_id)
        for place, found in zip(ranked.index, collected, strict=True):
            room -= len(str(found))
            evidence[place] = found if room > 0 else {"file": found.get("file")}
    return evidence


def keep_inside(run: str, judgement: Judgement, pictures: dict[str, Any]) -> None:
    """What `explain` drew of its one model, for every later report of that model."""
    kept = {"format_version": FORMAT_VERSION, "content_key": judgement.records[0].content_key, "pictures": pictures}
    storage.write_bytes(storage.join(run, _INSIDE), json.dumps(kept).encode())


def stored_inside(run: str, judgement: Judgement) -> dict[str, Any] | None:
    try:
        kept = json.loads(storage.read_bytes(storage.join(run, _INSIDE)))
    except (FileNotFoundError, ValueError):
        return None
    return kept["pictures"] if [kept["content_key"]] == [record.content_key for record in judgement.records] else None
