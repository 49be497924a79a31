"""The source text in a TorchScript archive, parsed into syntax trees. It is never compiled or imported."""

import ast
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from trojscan.base.errors import Cause, UnscannableError

MAX_CODE_BYTES = 8 << 20
# What torch's serialiser writes. It spells out operators, `break` and comprehensions in these.
_SYNTAX = frozenset(
    getattr(ast, name)
    for name in """Module ClassDef FunctionDef arguments arg Return Assign AnnAssign For While If With withitem Expr
    Pass Call keyword Attribute Subscript Name Constant List Tuple Dict UnaryOp USub Load Store""".split()
)
# TorchScript's parser and Python's differ on other characters, such as a carriage return inside a comment.
_PLAIN_TEXT = re.compile(rb"[\n -~]*")
NAMESPACES = ("torch", "ops", "CONSTANTS", "__torch__")
_RESERVED = frozenset(
    (*NAMESPACES, *"inf nan annotate unchecked_cast uninitialized isinstance getattr fork range print".split())
) | {"int", "float", "bool", "str"}


def needs_trust(what: str) -> UnscannableError:
    return UnscannableError(
        Cause.NEEDS_TRUST,
        f"The TorchScript code uses {what[:200]}, which is not on the allow-list; pass --trust-code if you trust it.",
    )


def dotted(node: ast.expr) -> str:
    """A chain of names such as `torch.relu`, or "" for any other expression."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([node.id, *reversed(parts)]) if isinstance(node, ast.Name) else ""


@dataclass(eq=False)
class Class:
    name: str
    base: str
    attributes: dict[str, ast.expr] = field(default_factory=dict)  # their declared types
    constants: dict[str, ast.expr] = field(default_factory=dict)
    methods: dict[str, ast.FunctionDef] = field(default_factory=dict)


class Code:
    """`sources` maps a dotted module name to its text."""

    def __init__(self, sources: Mapping[str, bytes]) -> None:
        self.definitions: dict[str, Class | ast.FunctionDef] = {}
        self.operators: set[str] = set()
        for module, source in sources.items():
            if not _PLAIN_TEXT.fullmatch(source):
                raise needs_trust("characters that torch does not write")
            try:
                tree = ast.parse(source.decode())
            except (SyntaxError, RecursionError, MemoryError):  # the last is the parser's own limit on nesting
                raise needs_trust("syntax that torch does not write") from None
            self._check(tree)
            for node in tree.body:
                if isinstance(node, ast.ClassDef | ast.FunctionDef):
                    name = f"{module}.{node.name}"
                    if name in self.definitions:
                        raise needs_trust(f"two definitions of {name}")
                    self.definitions[name] = _class(name, node) if isinstance(node, ast.ClassDef) else node

    def _check(self, tree: ast.Module) -> None:
        statements = [statement for node in tree.body if isinstance(node, ast.ClassDef) for statement in node.body]
        members = {statement.target for statement in statements if isinstance(statement, ast.AnnAssign)}
        for node in ast.walk(tree):
            if type(node) not in _SYNTAX:
                raise needs_trust(f"the syntax {type(node).__name__}")
            match node:
                case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name) if (
                    name in _RESERVED and node not in members
                ):
                    raise needs_trust(f"a variable named {name}")
                case ast.FunctionDef(decorator_list=[_, *_]) | ast.For(orelse=[_, *_]) | ast.While(orelse=[_, *_]):
                    raise needs_trust("a decorator, or an `else` on a loop")
                case ast.Call(func=function) if dotted(function).startswith(("torch.", "ops.")):
                    self.operators.add(operator_name(dotted(function)))

    def find_class(self, name: str) -> Class:
        found = self.definitions.get(name)
        if not isinstance(found, Class):
            raise needs_trust(f"the class {name}")
        return found


def operator_name(name: str) -> str:
    """`relu` for `torch.relu` and `ops.aten.relu`, and `prim.min` for `ops.prim.min`."""
    return name.removeprefix("torch.") if name.startswith("torch.") else name.removeprefix("ops.").removeprefix("aten.")


def _class(name: str, node: ast.ClassDef) -> Class:
    found = Class(name, dotted(node.bases[0]) if node.bases else "")
    for statement in node.body:
        match statement:
            case ast.FunctionDef(name=member):
                found.methods[member] = statement
            case ast.AnnAssign(target=ast.Name(id=member), annotation=declared, value=None):
                found.attributes[member] = declared
            case ast.Assign(targets=[ast.Subscript(slice=ast.Constant(value=str(member)))], value=declared):
                found.attributes[member] = declared
            case ast.AnnAssign(ast.Name(id=member), value=ast.expr() as value) | ast.Assign(
                [ast.Name(id=member)], value
            ):
                found.constants[member] = value
    members = {*found.methods, *found.attributes, *found.constants}
    if len(members) != sum(not isinstance(statement, ast.Pass) for statement in node.body):
        raise needs_trust(f"a repeated or unknown member of the class {name}")
    return found
