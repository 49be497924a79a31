import io
import struct
import zipfile
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from trojscan.base import storage
from trojscan.base.errors import TrojscanError, UnscannableError
from trojscan.methods.fitness import check_fit
from trojscan.network.classifier import Classifier
from trojscan.searches.samples import Sample
from trojscan.zoo.arrays import examples_in_memory
from trojscan.zoo.entry import Preprocessing
from trojscan.zoo.example_files import choose_files, list_examples
from trojscan.zoo.examples import Examples, natural_shape, read_examples

PLAIN = Preprocessing()


def encoded(image, kind="PNG", **options):
    sink = io.BytesIO()
    image.save(sink, kind, **options)
    return sink.getvalue()


def grey(value):
    return encoded(Image.new("L", (4, 4), value))


@pytest.mark.parametrize("channels", [1, 3])
def test_every_kind_of_png_gives_the_same_pixels(channels):
    grey = np.arange(9, dtype=np.uint8).reshape(3, 3) * 30
    images = [Image.fromarray(grey).convert(mode) for mode in ("L", "LA", "RGB", "RGBA", "P")]
    images.append(Image.fromarray(grey.astype(np.uint16) * 257))
    files = {f"{index}/a.png": encoded(image) for index, image in enumerate(images)}
    examples = read_examples(files, (channels, 3, 3), Preprocessing())
    np.testing.assert_allclose(examples.pixels, np.broadcast_to(grey / 255, (6, channels, 3, 3)), atol=1e-6)
    assert examples.labels.tolist() == list(range(6))


def test_resize_then_crop_takes_the_centre():
    pixels = np.zeros((40, 80), np.uint8)
    pixels[8:32, 28:52] = 255
    examples = read_examples(
        {"a.png": encoded(Image.fromarray(pixels))}, (1, 10, 10), Preprocessing(resize=20, crop=10)
    )
    assert examples.pixels.min() == 1


def test_files_that_give_the_label_away_are_never_examples():
    assert choose_files(["0/a.png", "poisoned-example-data/b.png", "trigger_0.png", "notes.txt"]) == ["0/a.png"]


def test_a_huge_image_is_refused_before_decoding():
    with pytest.raises(UnscannableError, match="above the limit"):
        read_examples({"a.png": encoded(Image.new("1", (8000, 8000)))}, (1, 8, 8), Preprocessing())


def test_few_classes_share_the_whole_allowance():
    chosen = choose_files(f"{label}/{index}.png" for label in range(2) for index in range(400))
    assert [file[0] for file in chosen] == ["0", "1"] * 150


def test_a_pair_of_sizes_stretches_and_a_larger_crop_pads():
    steps = Preprocessing(resize=(2, 4), crop=(4, 2), resample="nearest")
    assert natural_shape({"a.png": grey(255)}, steps) == (1, 4, 2)
    assert read_examples({"a.png": grey(255)}, (1, 4, 2), steps).pixels[0, 0].tolist() == [
        [0, 0],
        [1, 1],
        [1, 1],
        [0, 0],
    ]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_a_photo_is_turned_upright(kind):
    upright = np.zeros((32, 16), np.uint8)
    upright[:16] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    files = {"a": encoded(Image.fromarray(np.rot90(upright)), kind, exif=exif)}
    assert natural_shape(files, PLAIN)[1:] == (32, 16)
    np.testing.assert_allclose(read_examples(files, (1, 32, 16), PLAIN).pixels[0, 0], upright / 255, atol=0.1)


def deep_colour_png(values):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    rows = b"".join(b"\0" + np.repeat(row, 3).astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", *values.shape, 16, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def deep_colour_tiff(values):
    body = np.repeat(values, 3).astype("<u2").tobytes()
    tags = {256: len(values), 257: len(values), 258: 16, 262: 2, 273: 8, 277: 3, 279: len(body)}
    directory = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(body)) + body + struct.pack("<H", len(tags)) + directory + bytes(4)


def saved_as(dtype, kind):
    return lambda values: encoded(Image.fromarray(values.astype(dtype)), kind)


@pytest.mark.parametrize(
    ("white", "save"),
    [
        (4095, saved_as(np.uint16, "PNG")),
        (1023, saved_as(np.uint16, "TIFF")),
        (255, saved_as(np.int32, "TIFF")),
        (1, saved_as(np.float32, "TIFF")),
        (255, saved_as(np.float32, "TIFF")),
        (4095, deep_colour_png),
        (65535, deep_colour_png),
        (4095, deep_colour_tiff),
    ],
)
def test_deep_images_share_one_scale(white, save):
    bright = np.linspace(0, 1, 9).reshape(3, 3)
    files = {"bright": save(bright * white), "dark": save(bright * white / 20)}
    np.testing.assert_allclose(read_examples(files, (1, 3, 3), PLAIN).pixels[:, 0], [bright, bright / 20], atol=0.005)


def test_values_that_are_not_pixels_are_refused():
    with pytest.raises(UnscannableError, match="below zero"):
        read_examples({"a": saved_as(np.float32, "TIFF")(np.array([[-1, 1]]))}, (1, 1, 2), PLAIN)


def test_a_few_corrupt_images_are_left_out_and_many_are_an_error(caplog):
    files = {f"{number % 10}/{number}.png": grey(number) for number in range(100)} | {"0/0.png": grey(0)[:45]}
    examples = read_examples(files, natural_shape(files, PLAIN), PLAIN)
    assert (examples.unreadable, "0/0.png" in caplog.text) == (("0/0.png",), True)
    assert examples.labels.tolist() == [round(value * 255) % 10 for value in examples.pixels[:, 0, 0, 0]]
    with pytest.raises(UnscannableError, match=r"0/0.png cannot be read .* at least 10 more"):
        read_examples(files | dict.fromkeys(list(files)[:20], b"<html>"), (1, 4, 4), PLAIN)


def zipped(files):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return sink.getvalue()


def table(**columns):
    pq.write_table(pa.table(columns), sink := io.BytesIO(), row_group_size=70)
    return sink.getvalue()


SORTED = [0] * 400 + [1] * 5 + [2] * 5
GREYS = [grey(100 * label) for label in range(3)]
ARCHIVES = {
    "a.zip": lambda: zipped(
        {f"val/{label}/{row}.png": GREYS[label] for row, label in enumerate(SORTED)} | {"val/1/._0.png": b"fork"}
    ),
    "plain.parquet": lambda: table(png=[GREYS[label] for label in SORTED], Label=SORTED),
    "hub.parquet": lambda: table(image=[{"bytes": GREYS[label], "path": None} for label in SORTED], label=SORTED),
    "named.parquet": lambda: table(image=[GREYS[label] for label in SORTED], label=[f"a/{n}x" for n in SORTED]),
}


@pytest.mark.parametrize("name", ARCHIVES)
def test_an_archive_reads_like_a_folder(tmp_path, name):
    (tmp_path / name).write_bytes(ARCHIVES[name]())
    folder, listing = list_examples(str(tmp_path / name))
    files = {file: storage.read_bytes(storage.join(folder, file)) for file in listing}
    examples = read_examples(files, natural_shape(files, PLAIN), PLAIN)
    classes = examples.groups if name == "named.parquet" else examples.labels
    assert (np.bincount(classes).tolist(), examples.unreadable) == ([290, 5, 5], ())
    np.testing.assert_allclose(examples.pixels[:, 0, 0, 0] * 255, 100 * classes, atol=0.01)


SMALL = {"a.zip": zipped({"0/a.png": GREYS[0], "1/b.png": GREYS[1]}), "a.parquet": table(image=GREYS, label=[0, 1, 2])}


@given(st.sampled_from(list(SMALL)), st.integers(0, 10**6), st.binary(max_size=4))
def test_a_damaged_archive_gives_images_or_a_reason(name, place, junk):
    content = SMALL[name]
    place %= len(content)
    try:
        examples = read_examples({name: content[:place] + junk + content[place + 2 :]}, (1, 4, 4), PLAIN)
    except UnscannableError as error:
        assert "example" in error.reason  # noqa: PT017
    else:
        assert examples.pixels.shape[1:] == (1, 4, 4)


LABELS = torch.arange(1000) // 250
IMAGES = (LABELS / 4).view(-1, 1, 1, 1).expand(-1, 3, 4, 4)
DATA = TensorDataset(IMAGES, LABELS)
NORMALISED = Preprocessing(mean=(0.5, 0.4, 0.3), std=(0.2,))


@pytest.mark.parametrize(
    "make",
    [
        lambda: (IMAGES, LABELS),
        lambda: ((IMAGES * 255).byte().permute(0, 2, 3, 1).numpy(), LABELS.tolist()),
        lambda: (IMAGES, nn.functional.one_hot(LABELS)),
        lambda: DATA,
        lambda: DataLoader(DATA, batch_size=64),
        lambda: DataLoader(DATA, batch_size=7, shuffle=True),
        lambda: DataLoader([{"pixel_values": image, "label": label} for image, label in DATA], batch_size=2),
        lambda: TensorDataset((IMAGES - torch.tensor(NORMALISED.mean).view(3, 1, 1)) / 0.2, LABELS),
        lambda: [(Image.new("RGB", (4, 4), (64 * label,) * 3), label) for label in LABELS.tolist()],
    ],
)
def test_data_in_memory_gives_the_same_examples_in_any_form(make):
    examples = examples_in_memory(make(), NORMALISED)
    assert examples.names == examples_in_memory(IMAGES).names
    assert examples.labels.tolist() == [int(name) // 250 for name in examples.names]
    assert set(examples.labels) == {0, 1, 2, 3}
    np.testing.assert_allclose(examples.pixels, IMAGES[list(map(int, examples.names))], atol=0.005)


def test_a_loader_keeps_to_its_sampler_and_a_stream_need_not_end():
    assert set(examples_in_memory(DataLoader(DATA, 8, sampler=SubsetRandomSampler(range(500)))).labels) == {0, 1}
    assert len(examples_in_memory(iter(lambda: DATA[0][0].tolist(), None)).names) == 300


@pytest.mark.parametrize(
    ("examples", "complaint"),
    [([], "empty"), (IMAGES * 9, r"in \[0, 1\]"), ((IMAGES, [1]), "as many"), ([{"x": 1}], "none of"), (7, "cannot")],
)
def test_bad_data_in_memory_names_the_cause(examples, complaint):
    with pytest.raises(TrojscanError, match=complaint):
        examples_in_memory(examples)


def fit(numbers, **options):
    """A model that is always right, on examples whose folders have these numbers for its first classes."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 12, bias=False))
    model[1].weight.data = 5 * torch.eye(12, 16)
    images = torch.eye(16)[: len(numbers)].repeat(5, 1).view(-1, 1, 4, 4)
    classifier = Classifier(model.eval(), (1, 4, 4), PLAIN)
    sample = Sample(images, classifier.logits(images), torch.arange(len(images)))
    return check_fit(classifier, sample, Examples([], images.numpy(), np.tile(numbers, 5)), **options)


@pytest.mark.parametrize(
    "numbers",
    [
        range(12),
        range(1, 13),
        range(1, 9),
        sorted(range(12), key=str)[:10],
        sorted(range(1, 13), key=str),
        sorted(range(0, 120, 10), key=str),
        [907, 15, 4400],
    ],
)
def test_class_folders_may_count_in_any_usual_way(numbers):
    assert fit(list(numbers)) == 1


def test_wrong_class_numbers_are_refused_unless_the_model_is_multi_label():
    wrong = [(number + 5) % 12 for number in range(12)]
    with pytest.raises(UnscannableError, match="of its examples right"):
        fit(wrong)
    assert fit(wrong, multi_label=True) is None
