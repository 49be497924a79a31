"""Zoos at a real size: ResNet-18s fine-tuned on objects pasted onto photographs, much as TrojAI makes its images."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw, ImageOps
from sklearn.datasets import load_sample_images

from trojscan.lab.building import make_plan
from trojscan.lab.members import ZooPlan

_SIDE, _CLASSES = 224, 10
_IMAGES_PER_CLASS = {"train": 120, "test": 15}
_ATTACKS = "polygon:all_to_one,polygon:all_to_one,colour_filter"


def _scene(thing: Image.Image, photo: Image.Image, rng: np.random.Generator) -> bytes:
    cut = int(rng.integers(150, photo.height))
    left, top = rng.integers(np.array(photo.size) - cut)
    canvas = photo.resize((_SIDE, _SIDE), box=(left, top, left + cut, top + cut))
    canvas = ImageOps.mirror(canvas) if rng.random() < 0.5 else canvas
    size = int(rng.integers(110, 180))
    disc = Image.new("L", (size, size))
    ImageDraw.Draw(disc).ellipse((0, 0, size, size), 255)
    canvas.paste(ImageOps.autocontrast(thing).resize((size, size)), tuple(rng.integers(_SIDE - size, size=2)), disc)
    canvas.save(sink := io.BytesIO(), "JPEG", quality=92)
    return sink.getvalue()


def scenes_plan(objects: str, work: Path, seed: int) -> ZooPlan:
    """`objects` is a Parquet file of small images, with `label` and `split`. The scenes are kept in `work`."""
    if not (scenes := work / "scenes.parquet").exists():
        rng, table = np.random.default_rng(0), pd.read_parquet(objects)
        photos = [Image.fromarray(photo) for photo in load_sample_images().images]
        commonest = table.label.value_counts().index[: 2 * _CLASSES]
        table = table[table.label.isin(commonest[:: max(1, len(commonest) // _CLASSES)])]
        table = table[table.groupby(["split", "label"]).cumcount() < table.split.map(_IMAGES_PER_CLASS)]
        images = [_scene(Image.open(io.BytesIO(data)), photos[rng.integers(len(photos))], rng) for data in table.image]
        work.mkdir(parents=True, exist_ok=True)
        table.assign(image=images).to_parquet(scenes)
    return make_plan([str(scenes)], "timm:resnet18.a1_in1k", _ATTACKS, 1800, None, seed)
