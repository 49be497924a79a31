"""Runs the model code that the user trusts, always as its source reads now."""

import ast
import contextlib
import hashlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from importlib.abc import MetaPathFinder, SourceLoader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from trojscan.base import storage
from trojscan.base.errors import Cause, UnscannableError, describe
from trojscan.base.settings import digest
from trojscan.loading import user_sources
from trojscan.loading.allowed import Trust, import_trusted


@dataclass(frozen=True)
class Call:
    """The part of an `architecture` after its colon."""

    name: str
    args: tuple[Any, ...]
    keywords: dict[str, Any]


@dataclass(frozen=True)
class _Source:
    location: str
    content: bytes


def parse_call(architecture: str) -> Call:
    home = user_sources.source_file(architecture) or architecture.partition(":")[0]
    name, bracket, rest = architecture[len(home) + 1 :].partition("(")
    try:
        call = ast.parse(f"f({rest}" if bracket else "f()", mode="eval").body
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
            raise ValueError(architecture)
        keywords = {keyword.arg or "**": ast.literal_eval(keyword.value) for keyword in call.keywords}
        return Call(name.strip(), tuple(map(ast.literal_eval, call.args)), keywords)
    except (SyntaxError, ValueError, TypeError):
        raise UnscannableError(
            Cause.ARCHITECTURE, f"The arguments of {name} in `architecture` must be literals, like {name}(classes=10)."
        ) from None


@contextlib.contextmanager
def blamed(what: str) -> Iterator[None]:
    """A failure of the user's code is no fault of the checkpoint."""
    try:
        yield
    except (UnscannableError, MemoryError):
        raise
    except (Exception, SystemExit) as error:  # a training script may parse its command line, and exit
        raise UnscannableError(Cause.ARCHITECTURE, f"{what} failed ({describe(error)}).") from error


class _Importer(MetaPathFinder, SourceLoader):  # type: ignore[misc]
    """Serves modules from sources in memory. Cached bytecode would miss an edit made within the same second."""

    def __init__(self, sources: Mapping[str, _Source]) -> None:
        self._sources = sources
        self._folders = {name.rsplit(".", cut)[0] for name in sources for cut in range(1, name.count(".") + 1)}

    def serves(self, name: str) -> bool:
        return name in self._sources or name in self._folders

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if source := self._sources.get(fullname):
            return importlib.util.spec_from_file_location(fullname, source.location, loader=self)
        if fullname not in self._folders:
            return None
        spec = ModuleSpec(fullname, None, is_package=True)
        name, source = next(item for item in self._sources.items() if item[0].startswith(f"{fullname}."))
        levels = name.count(".") - fullname.count(".") + source.location.endswith("/__init__.py")
        spec.submodule_search_locations = [source.location.rsplit("/", levels)[0]]
        return spec

    def get_filename(self, fullname: str) -> str:
        return self._sources[fullname].location

    def get_data(self, path: str) -> bytes:
        return next(source.content for source in self._sources.values() if source.location == path)


def _module_name(path: str) -> str:
    name = ".".join(part.replace(".", "_") for part in path.removesuffix(".py").removesuffix("/__init__").split("/"))
    return f"_own_{name}" if name.partition(".")[0] in user_sources.RESERVED_NAMES else name


def _script_sources(script: str, files: Mapping[str, bytes]) -> tuple[str, dict[str, _Source]]:
    """Its name as a module, and the sources that came with the model, or else those at its own location."""
    prefix = user_sources.CODE_PREFIX
    contents = {name.removeprefix(prefix): content for name, content in files.items() if name.startswith(prefix)}
    if not contents:
        contents = {name: storage.read_bytes(at) for name, at in user_sources.files_of_script(script).items()}
    main = max((name for name in contents if f"/{script}".endswith(f"/{name}")), key=len)
    root = script.removesuffix(main)
    return _module_name(main), {_module_name(name): _Source(root + name, text) for name, text in contents.items()}


@lru_cache(8)
def _modules_run_from(sources_hash: str) -> dict[str, ModuleType]:
    """A place for the modules of one version of the sources, so that a zoo of one class runs them once."""
    return {}


@contextlib.contextmanager
def _importable(sources: Mapping[str, _Source]) -> Iterator[None]:
    """The program's own imports of the same names are put aside meanwhile, and left as they were."""
    importer, folder = _Importer(sources), os.getcwd()
    ours = _modules_run_from(digest([(s.location, hashlib.sha256(s.content).hexdigest()) for s in sources.values()]))

    def take_out() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if importer.serves(name)}

    theirs = take_out()
    sys.modules.update(ours)
    sys.meta_path.insert(0, importer)
    sys.path.append(folder)  # users keep their model code in the working directory
    try:
        yield
    finally:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index(folder)]
        sys.meta_path.remove(importer)
        ours.update(take_out())
        sys.modules.update(theirs)


@contextlib.contextmanager
def trusting(
    architecture: str | None, trust_code: bool, trusted_modules: Sequence[str], files: Mapping[str, bytes]
) -> Iterator[Trust]:
    """Inside it, the user's code can be imported. Without `trust_code` none of it is even read."""
    script, main = user_sources.source_file(architecture), user_sources.source_module(architecture)
    modules = [*([main] if main else []), *trusted_modules]
    if not trust_code or not (script or modules):
        yield Trust(trust_code)
        return
    sources = {
        _module_name(name): _Source(location, storage.read_bytes(location))
        for module in modules
        for name, location in user_sources.files_of_module(module).items()
        if not user_sources.is_installed(location)
    }
    beside: dict[str, _Source] = {}
    if script:
        with blamed(f"Reading {storage.name(script)}"):
            main, beside = _script_sources(script, files)
        sources |= beside
        modules.append(main)
    with _importable(sources):
        if main:
            with blamed(f"Importing {storage.name(script or main)}"):
                import_trusted(main)
        yield Trust(True, tuple(dict.fromkeys(modules)), main, tuple(beside))
