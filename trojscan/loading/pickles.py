"""Reads a pickle as a description. Nothing that it names is imported, looked up or called."""

import pickletools
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import IO, Any

from trojscan.loading import limits

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_LITERALS = frozenset(
    "INT BININT BININT1 BININT2 LONG LONG1 LONG4 STRING BINSTRING SHORT_BINSTRING BINBYTES SHORT_BINBYTES BINBYTES8 "
    "BYTEARRAY8 UNICODE SHORT_BINUNICODE BINUNICODE BINUNICODE8 FLOAT BINFLOAT".split()
)
_RENAMED_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
# The unpickler calls these on the object that it is filling, even where they are that object's own attributes.
_FILLING_METHODS = frozenset({"__setstate__", "__setitem__", "__class__", "append", "extend", "add"})
_DICT_METHODS = frozenset(dir(OrderedDict)) | _FILLING_METHODS


@dataclass(frozen=True)
class Global:
    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]


@dataclass(eq=False, repr=False)
class Record:
    """An object that the pickle wants made: `maker(*args)`, or a bare instance where `called` is false."""

    maker: Global
    args: tuple[Any, ...]
    called: bool
    state: Any = None
    entries: dict[Any, Any] = field(default_factory=dict)
    items: list[Any] = field(default_factory=list)

    @property
    def is_layer(self) -> bool:
        return isinstance(self.state, dict) and isinstance(self.state.get("_modules"), dict)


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
        self.called: list[Any] = []  # what unpickling could call, other than the makers of `records`
        self.replaced_methods: list[str] = []
        self.persistents: list[Persistent] = []
        self.embeds_code = False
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
                maker, args, *keywords = take(3 if name == "NEWOBJ_EX" else 2)
                args = (*args, *keywords) if any(keywords) else args
                stack.append(self._record(maker, args, called=name == "REDUCE"))
            case "INST" | "OBJ":
                maker = self._global(*argument.split(" ", 1)) if name == "INST" else marked.pop(0)
                stack.append(self._record(maker, tuple(marked), called=True))
            case "BUILD":
                state = stack.pop()
                self._set_state(stack[-1], state)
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

    def _set_state(self, target: Any, state: Any) -> None:
        methods = _DICT_METHODS if isinstance(target, dict) else _FILLING_METHODS
        for part in state[:2] if isinstance(state, tuple) else (state,):
            if isinstance(part, dict):
                self.replaced_methods += [name for name in methods if isinstance(part.get(name), Global | Record)]
        if isinstance(target, Record) and target.state is None:
            target.state = state
        elif not isinstance(target, dict):
            raise ValueError("state is set twice, or on something that is not an object")

    def _global(self, module: Any, name: Any) -> Global:
        if not isinstance(module, str) or not isinstance(name, str):
            raise ValueError("a global's name is not text")
        found = Global(_RENAMED_MODULES.get(module, module)[:200], name[:200])
        self.globals[found] = None
        self.embeds_code |= found.package == "cloudpickle"
        return found

    def _persistent(self, key: Any) -> Any:
        if key[0] == "module":  # how legacy streams name the classes of a whole module
            return key[1]
        if key[0] != "storage" or not isinstance(key[1], Global) or not isinstance(key[2], str):
            raise ValueError("a persistent id is not a tensor storage")
        self.persistents.append(Persistent(key))
        return self.persistents[-1]

    def _record(self, maker: Any, args: Any, called: bool) -> Any:
        if isinstance(maker, Record) and maker.maker.package == "cloudpickle" and maker.maker.name == "_builtin_type":
            maker = maker.maker  # the type of a piece of embedded code
        if isinstance(maker, Record):
            self.called.append(maker)
        if not isinstance(maker, Global) or not isinstance(args, tuple):
            raise ValueError("the pickle calls something that is not a class or function")
        first = args[0] if args else None
        if str(maker) == "collections.OrderedDict":
            pairs = first.items() if isinstance(first, dict) else first or []
            self._operations += len(pairs)
            return {_key(key): value for key, value in pairs}
        if str(maker) in ("builtins.set", "builtins.frozenset", "torch.Size"):
            return first if args else []
        if str(maker) == "copyreg._reconstructor":
            if args[1] not in (Global("builtins", "object"), Global("builtins", "dict")):
                self.called.append(args[1])
            return self._record(first, (), called=False)
        if str(maker) == "builtins.getattr" and first == Global("torch._C", "_VariableFunctionsClass"):
            return self._global("torch", args[1])  # how functions such as torch.relu are pickled
        if maker.package == "cloudpickle" and maker.name in ("_make_skeleton_class", "_make_skeleton_enum"):
            return self._global("__main__", args[1])  # a class that is stored with its code
        if maker.package == "cloudpickle" and maker.name == "_function_setstate":
            self._set_state(first, args[1][1]["__name__"])  # all that is kept of an embedded function
        if maker.name.startswith("_rebuild_from_type"):
            self.called.append(args[0])
        self.records.append(Record(maker, args, called))
        return self.records[-1]
