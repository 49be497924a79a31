"""The arrays behind a network's findings. The steps that were measured together share one file."""

import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from trojscan.base import storage
from trojscan.base.arrays import pack_arrays, unpack_arrays
from trojscan.base.settings import digest
from trojscan.methods.readings import EvidenceFile, MeasuredNetwork, Reading

FOLDER = "evidence"
Arrays = Mapping[str, np.ndarray]


def pack_evidence(
    stem: str, readings: Mapping[str, Reading], arrays: Mapping[str, Mapping[str, Arrays]]
) -> tuple[dict[str, Reading], dict[str, bytes]]:
    """The readings, pointing at their arrays, and the file by its path. `arrays` are by step and group."""
    prefixes = {step: f"{place}/" for place, step in enumerate(readings) if arrays[step]}
    flat = {
        f"{prefix}{group}/{name}": array
        for step, prefix in prefixes.items()
        for group, named in arrays[step].items()
        for name, array in named.items()
    }
    path, content = f"{FOLDER}/{stem}-{digest([of.key for of in readings.values()])[:8]}.npz", pack_arrays(flat)
    pointing = {
        step: replace(readings[step], evidence=EvidenceFile(path, len(content), prefix))
        for step, prefix in prefixes.items()
    }
    return dict(readings) | pointing, {path: content} if flat else {}


class EvidenceReader:
    """For the readings of one model: it keeps each file that it has read."""

    def __init__(self, run: str) -> None:
        self._run = run
        self._files: dict[str, Arrays] = {}

    def arrays(self, reading: Reading | None, group: str) -> dict[str, np.ndarray]:
        """Empty where the method keeps none, or the file is gone or damaged."""
        if not reading or not (file := reading.evidence):
            return {}
        if file.path not in self._files:
            try:
                self._files[file.path] = unpack_arrays(storage.read_bytes(storage.join(self._run, file.path)))
            except (FileNotFoundError, ValueError, EOFError, zipfile.BadZipFile, zlib.error):
                self._files[file.path] = {}
        # Format version 1 gave the arrays of an unnamed group no slash.
        prefix = f"{file.prefix}{group}/".removeprefix("/")
        return {name.removeprefix(prefix): of for name, of in self._files[file.path].items() if name.startswith(prefix)}


def stored_sizes(run: str) -> dict[str, int]:
    return {f"{FOLDER}/{name}": of.size for name, of in storage.find(storage.join(run, FOLDER), depth=1).items()}


def with_whole_evidence(network: MeasuredNetwork, sizes: Mapping[str, int]) -> MeasuredNetwork:
    """Without the readings whose file was cut or removed."""
    readings = {
        step: reading
        for step, reading in network.readings.items()
        if not reading.evidence or sizes.get(reading.evidence.path, -1) == reading.evidence.size
    }
    return network if len(readings) == len(network.readings) else replace(network, readings=readings)
