"""What, beside its own bytes, decides the network that a file becomes. It belongs in every cache key."""

import hashlib
from collections.abc import Sequence

from trojscan.base import storage
from trojscan.base.settings import digest
from trojscan.loading import user_sources

LOADER_VERSION = 2  # raise it whenever some file comes to load differently


def trusted_source_hash(architecture: str | None, trusted_modules: Sequence[str]) -> str:
    """Changes whenever the source of the user's trusted code does, and is empty where there is none.

    It reads that source on every call, and runs none of it.
    """
    script = user_sources.source_file(architecture)
    modules = [module for module in (user_sources.source_module(architecture), *trusted_modules) if module]
    if not script and not modules:
        return ""
    try:
        groups = [user_sources.files_of_script(script)] if script else []
        groups += map(user_sources.files_of_module, modules)
        return digest(
            [
                {name: hashlib.sha256(storage.read_bytes(at)).hexdigest() for name, at in files.items()}
                for files in groups
            ]
        )
    except Exception:  # fetching or loading the model meets the same failure, and names it
        return "unreadable"
