"""Imports a user's own method, in the worker that runs it."""

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from trojscan.base.errors import TrojscanError, describe
from trojscan.loading.versions import trusted_source_hash

_imported: dict[str, str] = {}  # the hash of each module's source when it was last imported


def load_plug_in(reference: str) -> Callable[..., Any]:
    """`reference` is `package.module:function`. A module whose source has changed is imported again."""
    module, _, function = reference.partition(":")
    source = trusted_source_hash(None, [module])
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    if _imported.setdefault(module, source) != source:
        package = module.partition(".")[0]
        for name in [name for name in sys.modules if name.partition(".")[0] == package]:
            del sys.modules[name]
        _imported[module] = source
    try:
        measure: Callable[..., Any] = getattr(importlib.import_module(module), function)
    except Exception as error:  # the user's code can fail in any way
        raise TrojscanError(f"the method {reference} cannot be imported ({describe(error)})") from error
    return measure
