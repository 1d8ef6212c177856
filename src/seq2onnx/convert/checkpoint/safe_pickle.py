"""Reads the plain data in a pickle without importing or calling anything that the file names.

`pickle.Unpickler` with a restricted `find_class` still lets a file set attributes on the allowed objects,
size the memo table, and crash the interpreter by hashing nested tuples. So the opcodes are followed here.
"""

from __future__ import annotations

import pickletools
from collections.abc import Callable, Mapping
from typing import IO, Any

_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "INT", "LONG", "BINFLOAT"}
_LITERALS |= {"BINUNICODE", "SHORT_BINUNICODE", "BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES"}
_EMPTY: dict[str, Callable[[], object]] = {"EMPTY_DICT": dict, "EMPTY_LIST": list, "EMPTY_TUPLE": tuple}
_EMPTY["EMPTY_SET"] = list  # so that nothing is hashed
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_MAX_OPCODES = 2_000_000  # about 50,000 tensors


class ForbiddenName(Exception):
    """Raised when a pickle names a class or function outside the allow-list."""


def read_pickle(
    file: IO[bytes], allowed: Mapping[str, object], load_reference: Callable[[Any], object]
) -> Any:
    """Read the next pickle in a file. `allowed` gives a stand-in for each `module.name` that it may use."""
    machine = _Machine(allowed, load_reference)
    for count, (opcode, argument, _) in enumerate(pickletools.genops(file)):
        if count > _MAX_OPCODES:
            raise ValueError("it holds far more objects than any model")
        machine.run(opcode.name, argument)
    return machine.stack.pop()


class _Machine:
    """Runs the pickle opcodes that saved weights use, on a stack of plain values."""

    def __init__(self, allowed: Mapping[str, object], load_reference: Callable[[Any], object]) -> None:
        self.allowed = allowed
        self.load_reference = load_reference
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def run(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        match opcode:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _ if opcode in _LITERALS:
                stack.append(argument)
            case _ if opcode in _CONSTANTS:
                stack.append(_CONSTANTS[opcode])
            case _ if opcode in _EMPTY:
                stack.append(_EMPTY[opcode]())
            case "MARK":
                self.marks.append(len(stack))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self.memo[len(self.memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self.memo[argument])
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self.pop(None if opcode == "TUPLE" else int(opcode[-1]))))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self.pop(1 if opcode == "APPEND" else None)
                list.extend(stack[-1], items)
            case "SETITEM" | "SETITEMS":
                items = self.pop(2 if opcode == "SETITEM" else None)
                dict.update(stack[-1], checked_dict(list(zip(items[::2], items[1::2], strict=True))))
            case "GLOBAL" | "INST":
                stack.append(self.look_up(argument.replace(" ", ".")))
            case "STACK_GLOBAL":
                stack.append(self.look_up(".".join(self.pop(2))))
            case "REDUCE" | "NEWOBJ":
                # The stand-ins are the only callables that can reach the stack.
                function, arguments = self.pop(2)
                stack.append(function(*arguments))
            case "BUILD":  # Attributes hold only settings, or a state dict's version numbers.
                stack.pop()
            case "BINPERSID":
                stack.append(self.load_reference(stack.pop()))
            case _:
                raise ValueError(f"saved weights do not use the pickle opcode {opcode}")

    def pop(self, count: int | None) -> list[Any]:
        """Remove and return the top `count` items of the stack, or for None those above the last mark."""
        start = self.marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise ValueError("its pickle is malformed")
        items = self.stack[start:]
        del self.stack[start:]
        return items

    def look_up(self, name: str) -> object:
        if name not in self.allowed:
            raise ForbiddenName(repr(name[:200]))
        return self.allowed[name]


def setting(*_: object) -> dict[str, Any]:
    """Stand in, as an empty dict, for a trainer's settings object while a checkpoint is unpickled."""
    return {}


def checked_dict(pairs: Any = ()) -> dict[str, Any]:
    """Stand in for OrderedDict during unpickling, and refuse keys that are neither text nor numbers."""
    if not all(isinstance(key, str | int | float | None) or key is setting for key, _ in pairs):
        raise ValueError("a dictionary key is neither text nor a number")
    return {str(key): value for key, value in pairs}
