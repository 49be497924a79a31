"""Evaluates TorchScript's syntax trees. Names resolve only to the archive's own definitions and to listed operators."""

import ast
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from trojscan.loading import limits, torchscript_quantised
from trojscan.loading.torchscript_code import NAMESPACES, Class, Code, dotted, needs_trust, operator_name
from trojscan.loading.torchscript_operators import (
    CHANGING_OPERATORS,
    MAX_LENGTH,
    OPERATORS,
    PLAIN_OPERATORS,
    call_tensor_operator,
    tensor_operator,
)
from trojscan.loading.torchscript_quantised import KEEP_SCALE, QUANTISED_OPERATORS
from trojscan.loading.torchscript_values import Fields, Instance, Member, Packed, Quantised, keeps_state

MAX_STEPS = 1_000_000
Scope = dict[str, Any]
_HOST = torch.device("cpu")
_CONVERSIONS: dict[str, Callable[[Any], Any]] = {"int": int, "float": float, "bool": bool, "number": Tensor.item}
_TYPES: dict[str, tuple[type, ...]] = {
    "Tensor": (Tensor, Quantised),
    "int": (int,),
    "float": (float,),
    "bool": (bool,),
    "number": (int, float),
    "str": (str,),
    "Device": (torch.device,),
    "NoneType": (type(None),),
}
_ON_ANYTHING = OPERATORS | QUANTISED_OPERATORS
# They take the same time however long their list is, and must see that very list.
_BY_REFERENCE = {"append", "len", "__is__", "__isnot__", "__getitem__", "_unwrap_optional", "wait"}
_ON_CONTAINERS = {"list", "dict", "keys", "values", "items", "get", "prim.TupleIndex", "prim.unchecked_unwrap_optional"}


def is_listed(name: str) -> bool:
    return name in _ON_ANYTHING or name in PLAIN_OPERATORS or name in CHANGING_OPERATORS or bool(tensor_operator(name))


@dataclass
class Script:
    """What lasts from one call to the next."""

    code: Code
    version: int
    constants: Sequence[Any] = ()
    stored: dict[int, Any] = field(default_factory=dict)  # instances, lists and dictionaries, by their id
    placed: dict[Tensor, Tensor] = field(default_factory=dict)  # each stored tensor on the module's device


class Interpreter:
    """Serves one call of the model, or the loading of it."""

    def __init__(self, script: Script, device: torch.device = _HOST) -> None:
        self._script, self._device = script, device
        self._steps = self._depth = 0
        self._read: set[tuple[Instance, str]] = set()
        self._written: dict[tuple[Instance, str], Any] = {}

    def step(self, count: int = 1) -> None:
        self._steps += count
        limits.check("steps of code", self._steps, MAX_STEPS)

    def call_method(self, instance: Instance, name: str, *args: Any) -> Any:
        return self._call(instance.kind.methods[name], [instance, *args], {})

    def leaves(self, value: Any) -> Iterator[Any]:
        """Lists may share their parts, so every visit is counted."""
        pending = [value]
        while pending:
            self.step()
            value = pending.pop()
            if isinstance(value, list | tuple | dict):
                self.step(len(value) // 8)
                pending += [*value, *value.values()] if isinstance(value, dict) else value
            else:
                self.step(len(value) // 100 if isinstance(value, str) else 0)
                yield value

    def conformed(self, value: Any, declared: ast.expr) -> Any:
        """Torch calls the methods of the declared class, so a value of another one would not run as it does here."""
        self.step()
        name, parts = dotted(declared) or "NoneType", []
        if isinstance(declared, ast.Subscript):
            name = dotted(declared.value)
            parts = declared.slice.elts if isinstance(declared.slice, ast.Tuple) else [declared.slice]
        kind = self._script.code.definitions.get(name)
        match name, value:
            case ("Any", _) | ("Optional", None):
                return value
            case "Optional" | "Union" | "Future", _:
                for part in parts:
                    if self._is_instance(value, part):
                        return self.conformed(value, part)
            case "List", list():
                value[:] = [self.conformed(item, parts[0]) for item in value]
                return value
            case "Dict", dict():
                value.update(
                    {self.conformed(key, parts[0]): self.conformed(item, parts[1]) for key, item in value.items()}
                )
                return value
            case "Tuple", tuple() if len(value) == len(parts):
                return tuple(map(self.conformed, value, parts))
            case _, tuple() if isinstance(kind, Class) and kind.base == "NamedTuple":
                types = kind.attributes.values()
                return _fields(kind, [self.conformed(*pair) for pair in zip(value, types, strict=True)])
            case _, Instance() | Member() if isinstance(kind, Class) and (
                value.kind is kind or "Interface" in kind.base
            ):
                return value
            case _, Packed() if name.startswith("__torch__.torch.classes."):
                return value
            case _ if type(value) in _TYPES.get(name, ()) or (name == "Tensor" and isinstance(value, Tensor)):
                return value
        raise TypeError(f"a value is not of its declared type {name}")

    def _is_instance(self, value: Any, declared: ast.expr) -> bool:
        if isinstance(declared, ast.Tuple):
            return any(self._is_instance(value, option) for option in declared.elts)
        try:
            self.conformed(value, declared)
        except TypeError:
            return False
        return True

    def members(self, kind: Class) -> list[Member]:
        return [Member(kind, name, self.evaluate(value, {})) for name, value in kind.constants.items()]

    def _call(self, function: ast.FunctionDef, args: list[Any], kwargs: Scope, outer: Scope | None = None) -> Any:
        self._depth += 1
        limits.check("nesting", self._depth, limits.MAX_NESTING)
        names, defaults = [argument.arg for argument in function.args.args], function.args.defaults
        scope = {name: self.evaluate(value, {}) for name, value in zip(names[::-1], defaults[::-1], strict=False)}
        scope |= dict(zip(names, args, strict=False)) | kwargs
        if len(args) > len(names) or scope.keys() != set(names):
            raise TypeError(f"{function.name} takes the arguments {', '.join(names)[:200]}")
        scope, (*body, last) = (outer or {}) | scope, function.body
        self._run(body if isinstance(last, ast.Return) else function.body, scope)
        result = self.evaluate(last.value, scope) if isinstance(last, ast.Return) and last.value else None
        self._depth -= 1
        return result

    def _run(self, statements: list[ast.stmt], scope: Scope) -> None:
        for statement in statements:
            self.step()
            match statement:
                case (
                    ast.Assign(targets=[target], value=value) | ast.AnnAssign(target=target, value=ast.expr() as value)
                ):
                    self._assign(target, self.evaluate(value, scope), scope)
                case ast.Expr(value=value):
                    self.evaluate(value, scope)
                case ast.If(test=test, body=body, orelse=otherwise):
                    self._run(body if self.evaluate(test, scope) else otherwise, scope)
                case ast.While(test=test, body=body):
                    while self.evaluate(test, scope):
                        self._run(body, scope)
                case ast.For(target=target, iter=ast.Call(func=ast.Name(id="range"), args=[count]), body=body):
                    for index in range(self.evaluate(count, scope)):
                        self._assign(target, index, scope)
                        self._run(body, scope)
                case ast.With(items=[item], body=body):
                    manager = self.evaluate(item.context_expr, scope)
                    entered = self.call_method(manager, "__enter__")
                    if item.optional_vars:
                        self._assign(item.optional_vars, entered, scope)
                    self._run(body, scope)
                    self.call_method(manager, "__exit__", None, None, None)
                case ast.FunctionDef(name=name) if name.startswith("__forked_function"):
                    scope[name] = statement
                case ast.Pass():
                    pass
                case _:
                    raise needs_trust(f"a form of {type(statement).__name__} that torch does not write")

    def _assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        match target:
            case ast.Name(id=name):
                scope[name] = value
            case ast.Tuple(elts=targets) if isinstance(value, list | tuple):
                self.step(len(targets))
                for part, item in zip(targets, value, strict=True):
                    self._assign(part, item, scope)
            case ast.Attribute(value=owner, attr=name):
                self._set_attribute(self.evaluate(owner, scope), name, value)
            case _:
                raise needs_trust("a form of assignment that torch does not write")

    def _set_attribute(self, owner: Any, name: str, value: Any) -> None:
        if not isinstance(owner, Instance) or name not in owner.kind.attributes:
            raise AttributeError(f"there is no attribute {name} to set")
        if id(owner) not in self._script.stored:
            owner.attributes[name] = value
        elif (owner, name) in self._read:
            raise keeps_state(f"its attribute {name}")
        else:  # written before it is read, it carries nothing over from an earlier call
            self._written[owner, name] = value

    def _attribute(self, owner: Any, name: str) -> Any:
        match owner:
            case Instance() if (owner, name) in self._written:
                return self._written[owner, name]
            case Instance() if name in owner.attributes:
                self._read.add((owner, name))
                return owner.attributes[name]
            case Instance() if name in owner.kind.constants:
                return self.evaluate(owner.kind.constants[name], {})
            case Fields() if name in owner.names:
                return owner[owner.names.index(name)]
            case Member() if name in ("name", "value"):
                return owner.name if name == "name" else owner.value
        raise needs_trust(f"the attribute {name} of a {type(owner).__name__}")

    def evaluate(self, node: ast.expr, scope: Scope) -> Any:
        self.step()
        match node:
            case ast.Name(id=name):
                return scope[name] if name in scope else {"inf": math.inf, "nan": math.nan}[name]
            case ast.Constant(value=None | int() | float() | str() as value):
                return _checked(value)
            case ast.UnaryOp(operand=ast.Constant(value=int() | float() as value)):
                return _checked(-value)
            case ast.UnaryOp(operand=ast.Name(id="inf" | "nan" as name)):
                return -float(name)
            case ast.Call():
                return self._evaluate_call(node, scope)
            case ast.Attribute(value=owner, attr=name):
                path = dotted(node)
                if path.partition(".")[0] in NAMESPACES:
                    return self._global(path)
                return self._attribute(self.evaluate(owner, scope), name)
            case ast.List(elts=items):
                return [self.evaluate(item, scope) for item in items]
            case ast.Tuple(elts=items):
                return tuple(self.evaluate(item, scope) for item in items)
            case ast.Dict(keys=keys, values=values) if all(keys):
                pairs = zip(filter(None, keys), values, strict=True)
                return self._operate(
                    "dict", [[(self.evaluate(k, scope), self.evaluate(v, scope)) for k, v in pairs]], {}
                )
            case ast.Subscript(value=owner, slice=index):
                return self._operate("__getitem__", [self.evaluate(owner, scope), self.evaluate(index, scope)], {})
        raise needs_trust(f"a form of {type(node).__name__} that torch does not write")

    def _global(self, path: str) -> Any:
        owner, _, name = path.rpartition(".")
        if owner == "CONSTANTS":
            return self._script.constants[int(name.removeprefix("c"))]
        if path in self._script.code.definitions:
            return self._script.code.definitions[path]
        kind = self._script.code.find_class(owner)
        return Member(kind, name, self.evaluate(kind.constants[name], {}))

    def _evaluate_call(self, node: ast.Call, scope: Scope) -> Any:
        path = dotted(node.func)
        match path, node.args:
            case "annotate", [declared, source]:
                value = self.evaluate(source, scope)
                return _CONVERSIONS.get(dotted(declared), lambda x: x)(value) if isinstance(value, Tensor) else value
            case "unchecked_cast", [declared, source]:
                return self.conformed(self.evaluate(source, scope), declared)
            case "isinstance", [source, declared]:
                return self._is_instance(self.evaluate(source, scope), declared)
            case "uninitialized", _:
                return _UNINITIALISED
        args = [self.evaluate(argument, scope) for argument in node.args]
        kwargs = {keyword.arg or "": self.evaluate(keyword.value, scope) for keyword in node.keywords}
        if path.startswith(("torch.", "ops.")) or path == "str":
            return self._operate(operator_name(path), args, kwargs)
        match path, args:
            case "int" | "float" | "bool", [value]:
                return _checked(_CONVERSIONS[path](value))
            case "getattr", [owner, str(name)]:
                return self._attribute(owner, name)
            case "print", _:
                return None
            case "fork", [ast.FunctionDef() as function]:
                self.step(len(scope))
                return self._call(function, [], {}, scope)
            case _, [Class() as kind] if path == f"{kind.name}.__new__":
                return Instance(kind)
        if isinstance(node.func, ast.Attribute) and not path.startswith("__torch__."):
            owner = self.evaluate(node.func.value, scope)
            if not isinstance(owner, Instance) or node.func.attr not in owner.kind.methods:
                raise needs_trust(f"the method {node.func.attr}")
            return self._call(owner.kind.methods[node.func.attr], [owner, *args], kwargs)
        if path and path not in scope and not path.startswith("__torch__."):
            raise needs_trust(f"the function {path}")
        match self.evaluate(node.func, scope):
            case ast.FunctionDef() as function:
                return self._call(function, args, kwargs)
            case Class(base="NamedTuple") as kind if len(args) == len(kind.attributes):
                return _fields(kind, args)
        raise needs_trust(f"a call of {path or 'a value'}")

    def _operate(self, name: str, args: list[Any], kwargs: Scope) -> Any:
        leaves = list(self.leaves([args[1:] if name in _BY_REFERENCE else args, list(kwargs.values())]))
        if any(leaf is _UNINITIALISED for leaf in leaves + args):
            raise needs_trust("a value that was never set")
        if name in CHANGING_OPERATORS and isinstance(args[0], list | dict):
            if id(args[0]) in self._script.stored:
                raise keeps_state("a stored list or dictionary")
            return _checked(CHANGING_OPERATORS[name](*args))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor | Quantised | Packed)]
        on_list = name in ("slice", "add", "mul", "copy") and isinstance(args[0], list)
        if name in PLAIN_OPERATORS and (on_list or not tensors):
            return _checked(PLAIN_OPERATORS[name](*args, **kwargs))
        if name in _BY_REFERENCE or name in _ON_CONTAINERS:
            return _checked(OPERATORS[name](*args, **kwargs))
        # Sizes are traced as tensors with no axes. Sums on those alone stay on the host.
        device = _HOST if tensors and all(map(_is_size, tensors)) and name not in ("stack", "to") else self._device
        args, kwargs = self._on(device, args), {key: self._on(device, value) for key, value in kwargs.items()}
        if name in _ON_ANYTHING:
            result = _ON_ANYTHING[name](*args, **kwargs)
            return result.to(device) if name in ("tensor", "as_tensor") else _checked(result)
        return self._on_tensors(name, args, kwargs, device)

    def _on_tensors(self, name: str, args: list[Any], kwargs: Scope, device: torch.device) -> Any:
        packet = tensor_operator(name)
        if not packet:
            raise needs_trust(f"the operator {name}")
        if args and isinstance(source := args[0], Quantised):
            pure = name.removesuffix("_")
            if pure not in (*KEEP_SCALE, "sigmoid", "hardsigmoid"):
                raise needs_trust(f"the operator {name} on quantised values")
            result = self._on_tensors(pure, [source.values, *args[1:]], kwargs, device)
            scaled = source if pure in KEEP_SCALE else replace(source, scale=1 / 256, zero=0)
            result = torchscript_quantised.like(scaled, result)
            if pure != name:
                if id(source) in self._script.stored:
                    raise keeps_state("its stored tensors")
                source.values = result.values
            return result
        # Two operators changed their meaning, and old archives keep the old one.
        if name in ("div", "div_") and self._script.version < 4 and all(map(_is_whole, args[:2])):
            kwargs = {"rounding_mode": "trunc"} | kwargs
        if name == "full" and self._script.version < 5 and kwargs.get("dtype") is None:
            args = [args[0], float(args[1])]
        return call_tensor_operator(packet, args, kwargs, device)

    def _on(self, device: torch.device, value: Any) -> Any:
        match value:
            case Tensor():
                return value if value.device == device else self._script.placed.get(value, value).to(device)
            case Packed():
                return replace(value, weight=self._on(device, value.weight), bias=self._on(device, value.bias))
            case list():
                return [self._on(device, item) for item in value]
        return value


class _Uninitialised:
    """Torch gives such a value whatever its memory held."""

    def __bool__(self) -> bool:
        raise needs_trust("a value that was never set")


_UNINITIALISED = _Uninitialised()


def _is_size(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and not value.ndim


def _is_whole(value: Any) -> bool:
    return not (value.is_floating_point() if isinstance(value, Tensor) else isinstance(value, float))


def _fields(kind: Class, values: list[Any]) -> Fields:
    fields = Fields(values)
    fields.names = list(kind.attributes)
    return fields


def _checked(value: Any) -> Any:
    """Python's integers grow where TorchScript's wrap."""
    if isinstance(value, int) and not -(1 << 63) <= value < 1 << 63:
        raise needs_trust("a whole number past 64 bits")
    if isinstance(value, list | tuple | dict | str):
        limits.check("the length of a list", len(value), MAX_LENGTH)
    return value
