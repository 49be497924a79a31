"""One trigger, whether it was planted or found."""

import io
import os
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from trojscan.base import storage
from trojscan.base.errors import TrojscanError, describe
from trojscan.base.secrets import redact
from trojscan.base.settings import check_format_version
from trojscan.triggers.steps import PARTS, stamp


@dataclass(frozen=True)
class Trigger:
    """Call it to stamp (images, channels, rows, columns) in [0, 1]. `steps.py` says what each part means."""

    parts: Mapping[str, Tensor]

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> Self:
        """Arrays that are no part of a trigger, such as previews, are left out."""
        return cls({name: torch.tensor(np.asarray(arrays[name], np.float32)) for name in PARTS if name in arrays})

    @classmethod
    def from_row(cls, batch: Mapping[str, Tensor], row: int) -> Self:
        return cls({name: batch[name][row].clone() for name in PARTS if name in batch})

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: part.cpu().numpy() for name, part in self.parts.items()}

    def __call__(self, images: Tensor) -> Tensor:
        return stamp({name: part.to(images)[None] for name, part in self.parts.items()}, images[None])[0]


def load_trigger(location: str | os.PathLike[str]) -> Trigger:
    """A trigger that a scan or `trojscan zoo` saved, which stamps a batch of RGB or grey images in [0, 1]."""
    name = redact(os.fspath(location))
    try:
        arrays = np.load(io.BytesIO(storage.read_bytes(os.fspath(location))))
        check_format_version(arrays["format_version"], name)
        trigger = Trigger.from_arrays(arrays)
    except (OSError, ValueError, KeyError, IndexError, EOFError, zipfile.BadZipFile) as error:
        raise TrojscanError(f"{name} is not a trigger file ({describe(error)})") from None
    if not trigger.parts:
        raise TrojscanError(f"{name} holds no trigger")
    return trigger
