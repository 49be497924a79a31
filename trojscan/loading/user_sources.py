"""Finds the source files of the user's own model code, without importing or running any of it."""

import ast
import contextlib
import importlib.util
import os
import re
import site
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder

from trojscan.base import storage

LIBRARIES = ("torchvision", "timm")
CODE_PREFIX = "<code>/"  # marks a source file among the files of a model
RESERVED_NAMES = sys.stdlib_module_names | {"__main__", "trojscan", "torch", "numpy", "transformers", *LIBRARIES}
_SOURCE_FILE = re.compile(r"(.+?\.py):[A-Za-z_][\w.]*\s*(\(.*\))?\s*", re.DOTALL)


def source_file(architecture: str | None) -> str | None:
    """The `net.py` of `net.py:Net(...)`."""
    match = _SOURCE_FILE.fullmatch(architecture or "")
    return match[1] if match else None


def source_module(architecture: str | None) -> str | None:
    """The `package.module` of `package.module:factory`, unless that is a library."""
    module = (architecture or "").partition(":")[0]
    return module if module and module not in LIBRARIES and not source_file(architecture) else None


def _imports(location: str, name: str) -> Iterator[list[str]]:
    """The dotted names that a file may import. A syntax error is reported when the file is run."""
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        for node in ast.walk(ast.parse(storage.read_bytes(location))):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                above = name.split("/")[: -node.level] if node.level else []
                home = above + (node.module.split(".") if node.module else [])
                yield from ([*home, alias.name] for alias in node.names)


def _files_of(dotted: list[str], root: str) -> dict[str, str]:
    """A module's file, or all the files of its package."""
    for count in range(1, len(dotted) + 1):
        path = "/".join(dotted[:count])
        location = storage.join(root, path)
        if storage.exists(storage.join(location, "__init__.py")):
            return {f"{path}/{n}": storage.join(location, n) for n in storage.find(location) if n.endswith(".py")}
        if storage.exists(f"{location}.py"):
            return {f"{path}.py": f"{location}.py"}
        if not storage.is_folder(location):
            break
    return {}


def _with_imports(files: dict[str, str], roots: list[str]) -> dict[str, str]:
    found, waiting = dict(files), list(files)
    while waiting:
        name = waiting.pop()
        for dotted in _imports(found[name], name):
            if dotted[0] in RESERVED_NAMES or f"{dotted[0]}/__init__.py" in found:
                continue
            more = next((files for root in roots if (files := _files_of(dotted, root))), {})
            waiting += [name for name in more if name not in found]
            found = more | found
    return found


def files_of_script(location: str) -> dict[str, str]:
    """The locations of a file and of the neighbours that it imports, by their paths as modules."""
    folder = root = storage.parent(location)
    while storage.exists(storage.join(root, "__init__.py")) and storage.parent(root) != root:
        root = storage.parent(root)
    name = location.removeprefix(root).lstrip("/")
    files = _files_of(name.split("/")[:1], root) if root != folder else {}
    return _with_imports(files | {name: location}, list(dict.fromkeys([folder, root])))


def files_of_module(module: str) -> dict[str, str]:
    """The same for a module on Python's path or in the working directory. Empty if there is none."""
    top = module.partition(".")[0]
    if top in RESERVED_NAMES or not top.isidentifier():
        return {}
    importlib.invalidate_caches()
    # A module that was made in memory has no specification to find.
    spec = PathFinder.find_spec(top, [*sys.path, os.getcwd()]) or (
        getattr(sys.modules[top], "__spec__", None) if top in sys.modules else importlib.util.find_spec(top)
    )
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    for root in (os.path.dirname(os.path.abspath(place)) for place in places):
        if files := _files_of(module.split("."), root):
            return files if is_installed(root) else _with_imports(files, [root])
    return {}


def is_installed(location: str) -> bool:
    return f"{location}/".startswith(tuple(f"{f}/" for f in (*site.getsitepackages(), site.getusersitepackages())))
