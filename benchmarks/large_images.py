"""The built-in detector on ResNet-18s fine-tuned at 224 pixels, with polygon and filter triggers as in TrojAI."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
from common import DETECTION_COLUMNS, header, labelled, report, scan, zoo_arguments
from PIL import Image, ImageDraw, ImageOps
from sklearn.datasets import load_sample_images

from trojscan.settings import Execution
from trojscan.synth.building import build_zoo, make_plan

SIDE, CLASSES = 224, 10
IMAGES_PER_CLASS = {"train": 120, "test": 15}
ATTACKS = "polygon:all_to_one,polygon:all_to_one,colour_filter"


def scene(sign: Image.Image, photo: Image.Image, rng: np.random.Generator) -> bytes:
    """A traffic sign somewhere on a piece of a photograph."""
    cut = rng.integers(150, photo.height)
    left, top = rng.integers(np.array(photo.size) - cut)
    canvas = photo.resize((SIDE, SIDE), box=(left, top, left + cut, top + cut))
    canvas = ImageOps.mirror(canvas) if rng.random() < 0.5 else canvas
    size = int(rng.integers(110, 180))
    disc = Image.new("L", (size, size))
    ImageDraw.Draw(disc).ellipse((0, 0, size, size), 255)
    canvas.paste(ImageOps.autocontrast(sign).resize((size, size)), tuple(rng.integers(SIDE - size, size=2)), disc)
    canvas.save(sink := io.BytesIO(), "JPEG", quality=92)
    return sink.getvalue()


def write_scenes(gtsrb: str, out: Path) -> None:
    rng, table = np.random.default_rng(0), pd.read_parquet(gtsrb)
    photos = [Image.fromarray(photo) for photo in load_sample_images().images]
    table = table[table.label.isin(table.label.value_counts().index[: 2 * CLASSES : 2])]
    table = table[table.groupby(["split", "label"]).cumcount() < table.split.map(IMAGES_PER_CLASS)]
    images = [scene(Image.open(io.BytesIO(sign)), photos[rng.integers(len(photos))], rng) for sign in table.image]
    table.assign(image=images).to_parquet(out)


def main() -> None:
    parser = zoo_arguments(__doc__)
    parser.add_argument("--models", type=int, default=16)
    parser.add_argument("--seed", type=int, default=6, help="5 was used in development")
    parser.add_argument("--train-only", action="store_true")
    arguments = parser.parse_args()
    work = arguments.work / f"large-{arguments.seed}"
    work.mkdir(parents=True, exist_ok=True)
    if not (scenes := arguments.work / "scenes.parquet").exists():
        write_scenes(arguments.data[3], scenes)
    plan = make_plan([str(scenes)], "timm:resnet18.a1_in1k", ATTACKS, 1800, None, arguments.seed)
    models = labelled(build_zoo(plan, range(arguments.models), str(work / "zoo"), Execution(arguments.workers)))
    if not arguments.train_only:
        header(*DETECTION_COLUMNS)
        report("224 pixels", work / "run", scan(models, work / "run", arguments.workers), ["attack"])


if __name__ == "__main__":
    main()
