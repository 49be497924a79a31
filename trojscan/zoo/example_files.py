"""Which of a folder's, a zip's or a Parquet table's images serve as examples."""

import io
import posixpath
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import islice, zip_longest

import pyarrow as pa
import pyarrow.parquet

from trojscan.base import storage
from trojscan.base.errors import Cause, UnscannableError, describe
from trojscan.base.secrets import redact
from trojscan.base.storage import FileInfo
from trojscan.zoo.images import IMAGE_SUFFIXES

MAX_EXAMPLES = 300
MAX_EXAMPLE_BYTES = 64 << 20
MAX_ARCHIVE_BYTES = 2 << 30  # packed, and again for what is unpacked at once
MAX_TABLE_ROWS = 5_000_000
ARCHIVE_SUFFIXES = (".zip", ".parquet")
IMAGE_FIELDS = ("image", "img", "pixel_values", "images")
LABEL_FIELDS = ("label", "labels", "fine_label", "class", "class_id", "target")
# These would give the label away, and would make a trigger look like clean data.
_NOT_CLEAN = re.compile(r"(^|/)(poisoned[^/]*example[^/]*|__MACOSX|foregrounds)/|(^|/)trigger[^/]*$")
_HIDDEN = re.compile(r"(^|/)\.(?!\.?/)")


def class_name(file: str) -> str:
    if match := re.match(r"class_(\d+)_example_", posixpath.basename(file)):
        return match[1]
    return posixpath.basename(posixpath.dirname(file))


def sidecar(file: str) -> str:
    return f"{posixpath.splitext(file)[0]}.json"


def _in_turn(classes: Iterable[list[str]]) -> list[str]:
    groups = list(classes)
    if len(groups) == 1:
        # A flat folder is often sorted by class, so take its files at even steps.
        (files,) = groups
        count = min(len(files), MAX_EXAMPLES)
        return [files[step * len(files) // count] for step in range(count)]
    return list(islice((file for turn in zip_longest(*groups) for file in turn if file), MAX_EXAMPLES))


def choose_files(listing: Iterable[str]) -> list[str]:
    """The images to use, taken from each class in turn, then the files that hold their classes."""
    present = set(listing)
    by_class = defaultdict(list)
    for file in sorted(present):
        if file.lower().endswith(IMAGE_SUFFIXES) and not _NOT_CLEAN.search(file) and not _HIDDEN.search(file):
            by_class[class_name(file)].append(file)
    images = _in_turn(by_class.values())
    return images + [sidecar(file) for file in images if sidecar(file) in present]


def _check_sizes(sizes: Mapping[str, int], limit: int) -> None:
    for name, size in sizes.items():
        if size > limit:
            raise UnscannableError(Cause.EXAMPLES, f"In the examples, {name} is past the limit of {limit >> 20} MB.")


def list_examples(location: str) -> tuple[str, dict[str, FileInfo]]:
    """A folder, and the files to fetch from it."""
    if storage.name(location).lower().endswith(ARCHIVE_SUFFIXES) and not (details := storage.info(location)).is_folder:
        _check_sizes({storage.name(location): details.size}, MAX_ARCHIVE_BYTES)
        folder = storage.parent(location)
        return folder, {location.removeprefix(folder).removeprefix("/"): details}
    found = storage.find(location)
    listing = {name: found[name] for name in choose_files(found)}
    if not listing:
        archive = next((name for name in found if name.lower().endswith(ARCHIVE_SUFFIXES)), None)
        advice = f"name one file, such as {archive}, in `examples`" if archive else "check `examples`"
        raise UnscannableError(Cause.MISSING, f"There are no example images in {redact(location)}; {advice}.")
    _check_sizes({name: details.size for name, details in listing.items()}, MAX_EXAMPLE_BYTES)
    return location, listing


def read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, most: int) -> bytes | None:
    """None if it is damaged or locked, or packed by a method that `zipfile` would unpack without a limit."""
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        return None
    try:
        with archive.open(member) as file:
            return file.read(most)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError):
        return None


def _from_zip(content: bytes) -> dict[str, bytes]:
    archive = zipfile.ZipFile(io.BytesIO(content))
    members = {member.filename.replace("\\", "/"): member for member in archive.infolist()}
    sizes = {name: members[name].file_size for name in choose_files(members)}
    _check_sizes(sizes, MAX_EXAMPLE_BYTES)
    _check_sizes({"the unpacked zip": sum(sizes.values())}, MAX_ARCHIVE_BYTES)
    files = {name: read_member(archive, members[name], size) or b"" for name, size in sizes.items()}
    if files and not any(files.values()):
        raise ValueError("it has a password, or is packed by another method than deflate")
    return files


def _holds_files(kind: pa.DataType) -> bool:
    """Encoded images stand alone or, as Hugging Face's datasets write them, under `bytes`."""
    if pa.types.is_struct(kind):
        return "bytes" in kind.names and _holds_files(kind.field("bytes").type)
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def _row_names(table: pyarrow.parquet.ParquetFile) -> list[str]:
    """A path for each row, as if the table were a folder for each class."""
    plain = {field.name.lower(): field.name for field in table.schema_arrow if not pa.types.is_nested(field.type)}
    column = next((plain[name] for name in LABEL_FIELDS if name in plain), None)
    labels = table.read([column]).column(0).to_pylist() if column else [None] * table.metadata.num_rows
    folders = {
        label: f"{int(label) if isinstance(label, int | float) else re.sub(r'[/]', '_', str(label))}/"
        for label in set(labels)
        if label not in (None, -1) and label == label
    }
    return [f"{folders.get(label, '')}row {row}" for row, label in enumerate(labels)]


def _from_parquet(content: bytes) -> dict[str, bytes]:
    table = pyarrow.parquet.ParquetFile(io.BytesIO(content))
    columns = [field.name for field in table.schema_arrow if _holds_files(field.type)]
    if not (column := next((name for name in (*IMAGE_FIELDS, *columns) if name in columns), None)):
        raise ValueError(f"none of its columns holds encoded images: {', '.join(table.schema_arrow.names)}")
    if table.metadata.num_rows > MAX_TABLE_ROWS:
        raise ValueError(f"it is past the limit of {MAX_TABLE_ROWS:,} rows")
    groups = map(table.metadata.row_group, range(table.num_row_groups))
    _check_sizes({"a row group": max((group.total_byte_size for group in groups), default=0)}, MAX_ARCHIVE_BYTES)
    names, by_class = _row_names(table), defaultdict(list)
    for name in names:
        by_class[class_name(name)].append(name)
    files, start = dict.fromkeys(_in_turn(by_class.values()), b""), 0
    for batch in table.iter_batches(32, columns=[column], use_threads=False):
        for offset, name in enumerate(names[start : start + len(batch)]):
            if name in files:
                cell = batch.column(0)[offset].as_py()
                files[name] = (cell["bytes"] if isinstance(cell, dict) else cell) or b""
                _check_sizes({name: len(files[name])}, MAX_EXAMPLE_BYTES)
                _check_sizes({"the unpacked table": sum(map(len, files.values()))}, MAX_ARCHIVE_BYTES)
        start += len(batch)
    return files


@lru_cache(maxsize=1)  # many models share their examples
def _from_archive(name: str, content: bytes) -> dict[str, bytes]:
    try:
        files = (_from_zip if name.lower().endswith(".zip") else _from_parquet)(content)
    except (zipfile.BadZipFile, pa.ArrowException, OSError, ValueError, OverflowError, NotImplementedError) as error:
        raise UnscannableError(Cause.EXAMPLES, f"The examples in {name} cannot be read ({describe(error)}).") from None
    if not files:
        raise UnscannableError(Cause.EXAMPLES, f"There are no example images in {name}; check `examples`.")
    return files


def unpacked(files: Mapping[str, bytes]) -> Mapping[str, bytes]:
    """What was fetched after `list_examples`, as image files and their sidecars."""
    name = next(iter(files)).partition("?")[0]
    if len(files) == 1 and name.lower().endswith(ARCHIVE_SUFFIXES):
        return _from_archive(name, *files.values())
    return files
