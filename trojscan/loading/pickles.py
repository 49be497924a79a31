"""Reads a pickle as a description. Nothing that it names is imported, looked up or called."""

import pickletools
from dataclasses import dataclass, field
from typing import IO, Any

from trojscan.loading import limits

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_LITERALS = frozenset(
    "INT BININT BININT1 BININT2 LONG LONG1 LONG4 STRING BINSTRING SHORT_BINSTRING BINBYTES SHORT_BINBYTES BINBYTES8 "
    "BYTEARRAY8 UNICODE SHORT_BINUNICODE BINUNICODE BINUNICODE8 FLOAT BINFLOAT".split()
)
_RENAMED_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}


@dataclass(frozen=True)
class Global:
    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(eq=False, repr=False)
class Record:
    """An object that the pickle wants made: `maker(*args)`, or a bare instance where `called` is false."""

    maker: Global
    args: tuple[Any, ...]
    called: bool
    state: Any = None
    entries: dict[Any, Any] = field(default_factory=dict)
    items: list[Any] = field(default_factory=list)


@dataclass(eq=False, repr=False)
class Persistent:
    """A reference to data outside the pickle."""

    key: Any


def _key(value: Any) -> Any:
    """Hashing nested tuples can take exponential time or overflow the C stack."""
    if isinstance(value, tuple) and (len(value) > 64 or any(isinstance(item, tuple) for item in value)):
        raise ValueError("a dictionary key is a nested or very long tuple")
    return value


class Reader:
    """One reader may read several pickles; it remembers every global that they named."""

    def __init__(self) -> None:
        self.globals: dict[Global, None] = {}
        self.records: list[Record] = []
        self.persistents: list[Persistent] = []
        self._operations = 0

    def read(self, stream: IO[bytes]) -> Any:
        stack: list[Any] = []
        outer: list[list[Any]] = []
        memo: dict[Any, Any] = {}
        for opcode, argument, _ in pickletools.genops(stream):
            self._operations += 1
            limits.check("pickle instructions", self._operations, limits.MAX_PICKLE_OPERATIONS)
            name = opcode.name
            if name in ("BINGET", "LONG_BINGET", "GET"):
                stack.append(memo[argument])
            elif name in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
                memo[len(memo) if name == "MEMOIZE" else argument] = stack[-1]
            elif name in _LITERALS or name in _CONSTANTS:
                stack.append(_CONSTANTS.get(name, argument))
            elif name == "MARK":
                outer.append(stack)
                stack = []
            elif name == "STOP":
                return stack.pop()
            elif name not in ("PROTO", "FRAME"):
                marked: list[Any] = []
                if pickletools.markobject in opcode.stack_before:
                    marked, stack = stack, outer.pop()
                self._apply(name, argument, stack, marked)
        raise ValueError("the pickle has no end")

    def _apply(self, name: str, argument: Any, stack: list[Any], marked: list[Any]) -> None:
        def take(count: int) -> list[Any]:
            return [stack.pop() for _ in range(count)][::-1]

        match name:
            case "EMPTY_TUPLE" | "TUPLE":
                stack.append(tuple(marked))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(take(int(name[-1]))))
            case "EMPTY_LIST" | "LIST" | "EMPTY_SET" | "FROZENSET":
                stack.append(marked)
            case "EMPTY_DICT" | "DICT":
                stack.append({})
                self._apply("SETITEMS", None, stack, marked)
            case "APPEND" | "APPENDS" | "ADDITEMS":
                added = take(1) if name == "APPEND" else marked
                (stack[-1].items if isinstance(stack[-1], Record) else stack[-1]).extend(added)
            case "SETITEM" | "SETITEMS":
                added = take(2) if name == "SETITEM" else marked
                entries = stack[-1].entries if isinstance(stack[-1], Record) else stack[-1]
                entries.update(zip(map(_key, added[::2]), added[1::2], strict=True))
            case "GLOBAL" | "STACK_GLOBAL":
                stack.append(self._global(*(argument.split(" ", 1) if name == "GLOBAL" else take(2))))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                maker, args = take(3 if name == "NEWOBJ_EX" else 2)[:2]
                stack.append(self._record(maker, args, called=name == "REDUCE"))
            case "INST" | "OBJ":
                maker = self._global(*argument.split(" ", 1)) if name == "INST" else marked.pop(0)
                stack.append(self._record(maker, tuple(marked), called=True))
            case "BUILD":
                state = stack.pop()
                if isinstance(stack[-1], Record):
                    stack[-1].state = state
                elif not isinstance(stack[-1], dict):
                    raise ValueError("state is set on something that is not an object")
            case "BINPERSID":
                stack.append(self._persistent(stack.pop()))
            case "POP":
                stack.pop()
            case "DUP":
                stack.append(stack[-1])
            case "POP_MARK":
                pass
            case _:
                raise ValueError(f"the pickle instruction {name} is not supported")

    def _global(self, module: Any, name: Any) -> Global:
        if not isinstance(module, str) or not isinstance(name, str):
            raise ValueError("a global's name is not text")
        found = Global(_RENAMED_MODULES.get(module, module)[:200], name[:200])
        self.globals[found] = None
        return found

    def _persistent(self, key: Any) -> Any:
        if key[0] == "module":  # how legacy streams name the classes of a whole module
            return key[1]
        if key[0] != "storage" or not isinstance(key[1], Global) or not isinstance(key[2], str):
            raise ValueError("a persistent id is not a tensor storage")
        self.persistents.append(Persistent(key))
        return self.persistents[-1]

    def _record(self, maker: Any, args: Any, called: bool) -> Any:
        if not isinstance(maker, Global) or not isinstance(args, tuple):
            raise ValueError("the pickle calls something that is not a class or function")
        if str(maker) == "collections.OrderedDict":
            pairs = args[0] if args else []
            self._operations += len(pairs)
            return {_key(key): value for key, value in pairs}
        if str(maker) in ("builtins.set", "builtins.frozenset", "torch.Size"):
            return args[0] if args else []
        if str(maker) == "copyreg._reconstructor":
            return self._record(args[0], (), called=False) if isinstance(args[0], Global) else None
        self.records.append(Record(maker, args, called))
        return self.records[-1]
