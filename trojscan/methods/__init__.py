"""The table of methods. It imports none of them, so a driver can plan a run without torch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from trojscan.base.errors import TrojscanError
from trojscan.base.settings import Settings, digest


@dataclass(frozen=True)
class Method:
    """`trojscan.methods.<name>.measure` does the work. Raise `version` whenever its features change."""

    version: int
    share: float  # of the effort's passes and FLOPs; the default methods' shares add up to at most 1
    default: bool = False
    directed: bool = True  # each feature, named `<group>.<name>`, rises with suspicion
    needs: tuple[str, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)  # defaults; a tuple lists choices, the default first


_SAMPLING = {
    "sampling": ("pixels", "grid"),
    "correlation": ("pearson", "cosine", "distance"),
    "neurons": 1500,
}
METHODS = {
    "head": Method(1, 0.0, default=True),
    "weights": Method(1, 0.0, directed=False),
    "topology": Method(1, 0.02, default=True, directed=False, options=_SAMPLING),
    "margin": Method(1, 0.07, default=True),
    "inversion": Method(1, 0.9, default=True),
    "topology_shift": Method(1, 0.02, directed=False, needs=("inversion",)),
    "corr": Method(1, 0.02, directed=False, options=_SAMPLING),
    "nc": Method(1, 0.6),
    "dltnd": Method(
        1, 1.0, options={"images_per_class": 5, "rule": ("threshold", "mad"), "quantile": (0.5, 0.25, 0.75)}
    ),
    "dftnd": Method(
        1, 0.1, options={"seeds": ("clean", "noise"), "sparsity": 0.001, "refine": False, "threshold": 10.0}
    ),
    "ulp": Method(1, 0.01),
}
DEFAULT_METHODS = tuple(name for name, method in METHODS.items() if method.default)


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
        raise TrojscanError(f"{key} must be a positive number like {default}, not {given!r}")
    return value


def select(
    names: str | Iterable[str] | None, options: Mapping[str, Any] | None = None, fitted: Mapping[str, Any] | None = None
) -> dict[str, dict[str, Any]]:
    """The named methods and those that they need, in running order, with their options.

    `options` are keyed `method.option`, and override those that a detector was `fitted` with.
    """
    listed = DEFAULT_METHODS if names is None else names.split(",") if isinstance(names, str) else names
    wanted = {name.strip().lower() for name in listed} - {""}
    if (unknown := wanted - set(METHODS)) or not wanted:
        problem = f"unknown method {', '.join(sorted(unknown))}" if unknown else "no method given"
        raise TrojscanError(f"{problem}; choose from {', '.join(METHODS)}")
    wanted |= {needed for name in wanted for needed in METHODS[name].needs}
    chosen = {
        name: {key: value[0] if isinstance(value, tuple) else value for key, value in method.options.items()}
        | (fitted or {}).get(name, {})
        for name, method in METHODS.items()
        if name in wanted
    }
    for key, value in (options or {}).items():
        name, _, option = key.partition(".")
        if option not in chosen.get(name, {}):
            known = ", ".join(f"{method}.{option}" for method in chosen for option in chosen[method]) or "none"
            raise TrojscanError(f"{key} is not an option of the chosen methods; they have {known}")
        chosen[name][option] = _option_value(key, METHODS[name].options[option], value)
    return chosen


def method_key(name: str, settings: Settings) -> str:
    """Changes whenever the method would measure the same model differently."""
    needed = [method_key(other, settings) for other in METHODS[name].needs]
    return digest(name, METHODS[name].version, settings.methods[name], settings.effort, settings.seed, needed)
