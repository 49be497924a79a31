"""The table of methods, and a user's choice among them. It imports none of them, so a driver needs no torch."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass, field
from functools import cache
from importlib.metadata import entry_points
from typing import Any

from trojscan.base.errors import TrojscanError
from trojscan.base.settings import Settings, digest
from trojscan.loading import user_sources
from trojscan.loading.versions import trusted_source_hash
from trojscan.searches.catalogue import SEARCHES

INVERSION = "inversion"
SUBJECT_VERSION = 2  # raise it whenever the images that all steps share, or the inspection, come out differently
ENTRY_POINTS = "trojscan.methods"
_REFERENCE = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_]\w*")


@dataclass(frozen=True)
class Method:
    """`trojscan.methods.<name>.measure` does the work. Raise `version` whenever its features change."""

    version: int | str
    share: float  # of the effort's passes and FLOPs
    group: str = ""  # its features are `<name>.<group>.<feature>`
    default: bool = False
    directed: bool = True  # each feature rises with suspicion
    probes: bool = True  # it looks for a trigger, so that finding none can clear a model
    one_architecture: bool = False  # its features compare only between models of the same layers
    beside_inversion: tuple[float, float] | None = None  # in place of `share`: on small images, and on large ones
    joins_class_images: bool = False  # its score then counts beside that of the searches, which have less to go on
    needs: tuple[str, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)  # defaults; a tuple lists choices, the default first


_GRAPH = {"correlation": ("pearson", "cosine", "distance"), "neurons": 1500}
_SEARCHES_VERSION = digest({name: astuple(search) for name, search in SEARCHES.items()}, SUBJECT_VERSION)[:8]
METHODS = {
    "head": Method(2, 0.0, "row", default=True, probes=False),
    "weights": Method(2, 0.0, directed=False, probes=False, one_architecture=True),
    "topology": Method(
        3,
        0.02,
        default=True,
        probes=False,
        beside_inversion=(0.01, 0.002),  # it does not count there, so it must stay under 3% of the time
        options={"sampling": ("stimuli", "pixels", "grid", "patches"), **_GRAPH, "responses": False},
    ),
    # On large images the ascent from noise reaches every class alike, and would only cost time.
    "margin": Method(2, 0.05, "noise", default=True, beside_inversion=(0.05, 0.0), joins_class_images=True),
    INVERSION: Method(_SEARCHES_VERSION, 0.0, default=True),  # each of its searches has a budget of its own
    "topology_shift": Method(2, 0.02, directed=False, probes=False, needs=(INVERSION,)),
    "corr": Method(2, 0.02, directed=False, probes=False, options={"sampling": ("pixels", "grid"), **_GRAPH}),
    "nc": Method(2, 0.6, "mask"),
    "dltnd": Method(
        3,
        1.0,
        "similarity",
        # `passes` replaces its share of the effort, unless it is 0.
        options={"images_per_class": 5, "rule": ("threshold", "mad"), "quantile": (0.5, 0.25, 0.75), "passes": 0.0},
    ),
    "dftnd": Method(
        3, 0.1, "rise", options={"seeds": ("clean", "noise"), "sparsity": 0.001, "refine": False, "threshold": 10.0}
    ),
    "ulp": Method(2, 0.01, "litmus"),
}
_DEFAULTS_BEFORE_VERSION_3: dict[str, dict[str, Any]] = {
    "topology": {"sampling": "pixels", "correlation": "pearson", "neurons": 1500},
    "dltnd": {"images_per_class": 5, "rule": "threshold", "quantile": 0.5},
}
DEFAULT_METHODS = tuple(name for name, method in METHODS.items() if method.default)
_PLUG_IN = Method("", 0.25, directed=False, probes=False)


def method_named(name: str) -> Method:
    """Any name outside the table is a user's own method, which need not be installed here."""
    return METHODS.get(name, _PLUG_IN)


@cache
def _installed() -> dict[str, str]:
    return {point.name: point.value for point in entry_points(group=ENTRY_POINTS)}


def function_of(name: str) -> str:
    """As `package.module:function`."""
    return f"trojscan.methods.{name}:measure" if name in METHODS else _installed().get(name, name)


def _version(name: str, trust_code: bool) -> int | str:
    """A user's own method changes whenever its source does."""
    if name in METHODS:
        return METHODS[name].version
    if name not in _installed():
        if not _REFERENCE.fullmatch(name):
            known = ", ".join([*METHODS, *_installed()])
            raise TrojscanError(f"unknown method {name}; choose from {known}, or give package.module:function")
        if not trust_code:
            raise TrojscanError(f"the method {name} runs your own code, so it needs --trust-code")
    module = function_of(name).partition(":")[0]
    if not user_sources.files_of_module(module):
        raise TrojscanError(f"the method {name} needs the module {module}, which is not on Python's path")
    return trusted_source_hash(None, [module])[:8]


def _option_value(key: str, default: Any, given: Any) -> Any:
    choices = default if isinstance(default, tuple) else (False, True) if isinstance(default, bool) else None
    if choices:
        for choice in choices:
            if str(choice).lower() == str(given).lower():
                return choice
        raise TrojscanError(
            f"{key} must be one of {', '.join(str(choice).lower() for choice in choices)}, not {given!r}"
        )
    try:
        value = type(default)(given)
    except ValueError:
        value = -1
    if not (value >= 1 if isinstance(default, int) else 0 <= value < float("inf")):
        raise TrojscanError(f"{key} must be a positive number like {default or 1000}, not {given!r}")
    return value


def default_options(name: str, version: int | str | None = None) -> dict[str, Any]:
    """Today's, or those of the `version` that measured a stored run."""
    if version in (1, 2) and name in _DEFAULTS_BEFORE_VERSION_3:
        return dict(_DEFAULTS_BEFORE_VERSION_3[name])
    return {key: value[0] if isinstance(value, tuple) else value for key, value in method_named(name).options.items()}


def is_by_stimulus(name: str, options: Mapping[str, Any]) -> bool:
    """Whether the method gives features for each fixed stimulus: thousands, of which a trigger moves a few."""
    return name == "topology" and options.get("sampling") in ("grid", "patches")


def _in_running_order(names: str | Iterable[str] | None) -> list[str]:
    listed = DEFAULT_METHODS if names is None else names.split(",") if isinstance(names, str) else names
    wanted = {name.lower() if name.lower() in METHODS else name for name in map(str.strip, listed)} - {""}
    if not wanted:
        raise TrojscanError(f"no method given; choose from {', '.join(METHODS)}")
    wanted |= {needed for name in wanted for needed in method_named(name).needs}
    return [*(name for name in METHODS if name in wanted), *sorted(wanted - set(METHODS))]


def choose_methods(
    names: str | Iterable[str] | None = None,
    options: Mapping[str, Any] | None = None,
    fitted: Mapping[str, Any] | None = None,
    **others: Any,
) -> Settings:
    """Settings with the named methods and those that they need. `others` are the remaining fields of `Settings`.

    `options` are keyed `method.option`, and override those that a detector was `fitted` with.
    """
    chosen = {name: default_options(name) | (fitted or {}).get(name, {}) for name in _in_running_order(names)}
    versions = {name: _version(name, others.get("trust_code", False)) for name in chosen}
    for key, value in (options or {}).items():
        name, _, option = key.rpartition(".")
        if name in chosen and name not in METHODS:
            chosen[name][option] = value
        elif name in chosen and option in METHODS[name].options:
            chosen[name][option] = _option_value(key, METHODS[name].options[option], value)
        else:
            known = ", ".join(f"{method}.{option}" for method in chosen for option in method_named(method).options)
            raise TrojscanError(f"{key} is not an option of the chosen methods; they have {known or 'none'}")
    if chosen.get("topology", {}).get("responses") and not is_by_stimulus("topology", chosen["topology"]):
        raise TrojscanError("topology.responses needs fixed stimuli; add --option topology.sampling=patches, or grid")
    return Settings(chosen, versions, **others)
