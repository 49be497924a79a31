"""Untrusted bytes in, networks out."""

import warnings
from collections.abc import Mapping, Sequence

from trojscan.loading import folders, user_code
from trojscan.loading.loaded import Loaded
from trojscan.loading.single_files import Request, explained, load_file, weights_in
from trojscan.loading.state_dicts import Weights
from trojscan.zoo.entry import Shape
from trojscan.zoo.model_folders import MARKERS, find_layout

__all__ = ["Loaded", "load_checkpoint", "load_networks", "read_weights"]


def load_networks(
    files: Mapping[str, bytes],
    architecture: str | None = None,
    shape: Shape | None = None,
    trust_code: bool = False,
    trusted_modules: Sequence[str] = (),
) -> list[Loaded]:
    """Every network that a standard loader could take from an entry, the main one first.

    `files` begins with the checkpoint, or with the settings file that marks a model's folder. If any one network
    cannot be loaded, the whole entry is refused.
    """
    name, content = next(iter(files.items()))
    with (
        explained(name=name, content=content),
        warnings.catch_warnings(action="ignore"),
        user_code.trusting(architecture, trust_code, trusted_modules, files) as trust,
    ):
        request = Request(architecture, shape, trust)
        if name in MARKERS and (layout := find_layout(files, files.__getitem__)):
            return folders.load_folder(layout, files, request)
        return load_file(content, request, files)


def load_checkpoint(
    files: Mapping[str, bytes],
    architecture: str | None = None,
    shape: Shape | None = None,
    trust_code: bool = False,
    trusted_modules: Sequence[str] = (),
) -> Loaded:
    """The main network alone, for uses that give no verdict."""
    return load_networks(files, architecture, shape, trust_code, trusted_modules)[0]


def read_weights(content: bytes) -> Weights:
    """The main state_dict in a safetensors or pickled file, whatever classes it was saved from."""
    return weights_in(content)[0].weights
