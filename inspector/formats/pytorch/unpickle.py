"""Pickles as inert data. The standard library splits them into opcodes; nothing is ever imported or called.

`pickle.Unpickler` with a harmless `find_class` would still let a file hash, allocate and set attributes at will.
"""

import copy
import io
import pickle
import pickletools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from inspector.core import limits, words
from inspector.core.job import Job
from inspector.core.manifest import Import, Pickled
from inspector.errors import FormatError
from inspector.formats.cursor import Cursor, EndOfFileError
from inspector.formats.pytorch.imports import LONGEST_PATH, dangerous

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_SIZED_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_IGNORED = ("PROTO", "FRAME", "READONLY_BUFFER")
_OVERWRITING = ("PUT", "BINPUT", "LONG_BINPUT")
_GETATTR = ("builtins.getattr", "__builtin__.getattr")
_GETTERS = ("operator.attrgetter", "operator.methodcaller", "_operator.attrgetter", "_operator.methodcaller")
_STEPS_BETWEEN_CHECKS = 65536
_ARGUMENT_BYTES = {opcode.code.encode("latin-1"): opcode.arg.n if opcode.arg else 0 for opcode in pickletools.opcodes}
"""A negative number is pickletools' mark for an argument that ends with its line, or that begins with its length."""
_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}


@dataclass(frozen=True)
class Global:
    """A class or function that a real load would import."""

    path: str
    source: Import


@dataclass(eq=False, repr=False, slots=True)
class Call:
    """An object that a real load would build."""

    function: Any
    arguments: Any
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)
    appended: list[Any] = field(default_factory=list)

    @property
    def path(self) -> str:
        return self.function.path if isinstance(self.function, Global) else "object"


@dataclass(eq=False, repr=False, slots=True)
class Persistent:
    """A reference to a storage outside the pickle."""

    id: Any


@dataclass(eq=False, repr=False, slots=True)
class Key:
    """A compound dict key, hashed by identity: hashing a nest of tuples can take forever."""

    value: Any


@dataclass(frozen=True, eq=False, repr=False)
class Pickle:
    root: Any
    asks: Pickled
    storages: tuple[Persistent, ...]


def load(
    stream: Cursor | io.BytesIO,
    file: str,
    job: Job,
    shortcut: "Callable[[Machine], None] | None" = None,
    watch: "Callable[[Machine, str, Any], None] | None" = None,
) -> Pickle:
    """Read one pickle, from the stream's position on.

    Where a record may begin, `shortcut` may do the work of the instructions ahead and move the stream past them.
    After each instruction, `watch` is told its name and where it began.
    """
    machine, opcodes = Machine(), set()
    try:
        for steps, (opcode, argument, start) in enumerate(pickletools.genops(stream), 1):  # type: ignore[arg-type]
            if not steps % _STEPS_BETWEEN_CHECKS:
                job.check()
                limits.enforce(file, "or more pickle instructions", steps, limits.PICKLE_STEPS)
            if steps == _STEPS_BETWEEN_CHECKS and opcode.name != "STOP" and not shortcut:
                rest = stream.rest() if isinstance(stream, Cursor) else copy.copy(stream)
                limits.enforce(file, "or more pickle instructions", steps + _count(rest), limits.PICKLE_STEPS)
            opcodes.add(opcode.name)
            machine.step(opcode.name, argument)
            if watch:
                watch(machine, opcode.name, start)
            if shortcut and opcode.name in ("BUILD", "MARK") and opcodes.isdisjoint(_OVERWRITING):
                shortcut(machine)
        return Pickle(
            machine.stack.pop(), Pickled(frozenset(machine.imports), frozenset(opcodes)), tuple(machine.storages)
        )
    except EndOfFileError:
        damage = "is truncated inside its pickle"
    except (ValueError, IndexError, KeyError, TypeError, AttributeError, OverflowError):
        damage = "holds a damaged or truncated pickle"
    # A pickle runs as it is read, so breaking it after the payload hides nothing from a real load.
    if reached := dangerous(machine.imports):
        raise FormatError(f"{file} {damage}, which first reaches for {words.some(reached)}. Do not load it.")
    raise FormatError(f"{file} {damage}. Download it again.")


def _count(stream: io.BufferedIOBase) -> int:
    """The instructions up to the end, or enough to pass the limit. Skipping them is far faster than following them."""
    read, width_of = stream.read, _ARGUMENT_BYTES.get
    for steps in range(1, limits.PICKLE_STEPS):
        code = read(1)
        width = width_of(code)
        if width is None or code == pickle.STOP:
            return steps
        if not width:
            continue
        if width > 0:
            read(width)
        elif width in _LENGTH_BYTES:
            stream.seek(int.from_bytes(read(_LENGTH_BYTES[width]), "little"), io.SEEK_CUR)
        else:
            for _ in range(2 if code in (pickle.GLOBAL, pickle.INST) else 1):
                stream.readline(limits.PICKLE_BYTES)
    return limits.PICKLE_STEPS


class Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.imports: set[Import] = set()
        self._attributes: dict[Call, Import] = {}
        self.storages: list[Persistent] = []
        self._marked: list[list[Any]] = []
        self.memo: dict[int, Any] = {}

    def step(self, name: str, argument: Any) -> None:
        stack = self.stack
        if name.endswith("PUT") or name == "MEMOIZE":
            self.memo[len(self.memo) if argument is None else argument] = stack[-1]
        elif name.endswith("GET"):
            stack.append(self.memo[argument])
        elif name == "MARK":
            self._marked.append(stack)
            self.stack = []
        elif name in ("APPEND", "APPENDS", "ADDITEMS"):
            items = [stack.pop()] if name == "APPEND" else self._since_mark()
            target = self.stack[-1]
            (target.appended if isinstance(target, Call) else target).extend(items)
        elif name in ("SETITEM", "SETITEMS"):
            items = self._pop(2) if name == "SETITEM" else self._since_mark()
            target = self.stack[-1]
            (target.items if isinstance(target, Call) else target).update(_pairs(items))
        elif name == "BUILD":
            state = stack.pop()
            stack[-1].state = state
        elif name == "POP_MARK" or (name == "POP" and not stack):
            self._since_mark()
        elif name == "POP":
            stack.pop()
        elif name not in _IGNORED and name != "STOP":
            value = self._make(name, argument)
            self.stack.append(value)

    def tried(self, code: bytes) -> tuple[list[Any], list[Any]]:
        """What these instructions would leave on the stack, marks aside, and what they would add to the memo."""
        scratch, added = Machine(), []
        scratch.memo, scratch.imports = self.memo, self.imports
        for opcode, argument, _ in pickletools.genops(code + pickle.STOP):
            if opcode.name == "MEMOIZE":
                added.append(scratch.stack[-1])
            else:
                scratch.step(opcode.name, argument)
        return [item for stack in (*scratch._marked, scratch.stack) for item in stack], added

    def _make(self, name: str, argument: Any) -> Any:
        if name in _CONSTANTS:
            return _CONSTANTS[name]
        if name in _SIZED_TUPLES:
            return tuple(self._pop(_SIZED_TUPLES[name]))
        match name:
            case "TUPLE":
                return tuple(self._since_mark())
            case "LIST" | "FROZENSET":
                return self._since_mark()
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "DICT" | "EMPTY_DICT":
                return _pairs(self._since_mark() if name == "DICT" else [])
            case "DUP":
                return self.stack[-1]
            case "GLOBAL":
                return self._global(*argument.split(" ", 1))
            case "STACK_GLOBAL":
                return self._global(*self._pop(2))
            case "EXT1" | "EXT2" | "EXT4":
                return self._global("extension", str(argument))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                function, arguments, *_ = self._pop(3 if name == "NEWOBJ_EX" else 2)
                return self._call(function, arguments)
            case "INST":
                return self._call(self._global(*argument.split(" ", 1)), tuple(self._since_mark()))
            case "OBJ":
                function, *arguments = self._since_mark()
                return self._call(function, tuple(arguments))
            case "BINPERSID" | "PERSID":
                self.storages.append(Persistent(self.stack.pop() if name == "BINPERSID" else argument))
                return self.storages[-1]
        if argument is None:
            raise ValueError(name)
        return bytes(argument) if isinstance(argument, bytearray) else argument

    def _global(self, module: str, name: str) -> Global:
        source = self._import(module, name)
        return Global(source.path[:LONGEST_PATH], source)

    def _import(self, module: Any, name: Any) -> Import:
        if not isinstance(module, str) or not isinstance(name, str):
            raise TypeError
        source = Import(module[:LONGEST_PATH], name[:LONGEST_PATH])
        self.imports.add(source)
        return source

    def _call(self, function: Any, arguments: Any) -> Call:
        """Fetching an attribute is importing by another road, so it is recorded as the dotted name that it reaches."""
        call = Call(function, arguments)
        if type(function) is Global and function.path not in _GETATTR:
            return call
        match function, arguments:
            case Global(), [owner, str(name), *_]:
                pass
            case Call(Global(getter), [str(name), *_]), [owner] if getter in _GETTERS:
                pass
            case _:
                return call
        known = self._attributes.get(owner) if isinstance(owner, Call) else None
        module, within = owner.source if isinstance(owner, Global) else known or ("an object", "")
        self._attributes[call] = self._import(module, f"{within}.{name[:LONGEST_PATH]}".lstrip("."))
        return call

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _since_mark(self) -> list[Any]:
        items, self.stack = self.stack, self._marked.pop()
        return items


def _pairs(items: list[Any]) -> dict[Any, Any]:
    keys = (Key(key) if isinstance(key, tuple | list | dict) else key for key in items[::2])
    return dict(zip(keys, items[1::2], strict=True))
