"""Finds the paths in a function's bytecode: names with their attributes and indices."""

from __future__ import annotations

import dis
from collections.abc import Iterator
from enum import Enum, auto
from types import CodeType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from fusestep.language.introspection import start_of

_WITHOUT_EFFECT = ("NOP", "PUSH_NULL", "RESUME")


class Root(Enum):
    CONSTANT = auto()
    GLOBAL = auto()
    VARIABLE = auto()  # a local, or a cell of the closure
    IMPORT = auto()
    RESULT = auto()  # of a call or an operator


class Path(NamedTuple):
    """Such as `config.rates[EPOCH]`."""

    root: Root
    name: Any
    links: tuple[str | Path, ...] = ()  # attributes and indices
    start: tuple[int | None, int] | None = None  # in the source

    @property
    def is_constant(self) -> bool:
        return self.root == Root.CONSTANT and not self.links

    @property
    def is_self(self) -> bool:
        return self.root == Root.VARIABLE and self.name in ("self", "cls") and not self.links


class Operands(NamedTuple):
    """Paths that are loaded one after another, and the instruction that follows them."""

    paths: list[Path]
    instruction: dis.Instruction
    offset: int  # of the instruction, or of its prefix


_known: WeakKeyDictionary[CodeType, list[Operands]] = WeakKeyDictionary()


def operands_in(code: CodeType) -> list[Operands]:
    if code not in _known:
        _known[code] = list(_parsed(code))
    return _known[code]


def paths_read(code: CodeType) -> Iterator[Operands]:
    """Without the targets of assignments: to count or log its calls gives a rule no value."""
    found = operands_in(code)
    stores = (x.instruction for x in found if x.instruction.opname.startswith(("STORE", "DELETE")))
    targets = set(map(start_of, stores)) - {None}
    return (x._replace(paths=[y for y in x.paths if y.start not in targets]) for x in found)


def with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_inner(constant)


def _parsed(code: CodeType) -> Iterator[Operands]:
    stack: list[Path] = []
    prefix = None
    for x in dis.get_instructions(code):
        name, start, offset = x.opname, start_of(x), prefix or x.offset
        prefix = offset if name == "EXTENDED_ARG" else None
        if name in ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT"):
            stack.append(Path(Root.CONSTANT, x.argval))
        elif name in ("LOAD_GLOBAL", "LOAD_NAME"):
            stack.append(Path(Root.GLOBAL, x.argval, (), start))
        elif name.startswith(("LOAD_FAST", "LOAD_DEREF")):
            names = x.argval if isinstance(x.argval, tuple) else [x.argval]
            stack += [Path(Root.VARIABLE, each, (), start) for each in names]
        elif name in ("LOAD_ATTR", "LOAD_METHOD") and stack:
            stack[-1] = stack[-1]._replace(links=(*stack[-1].links, x.argval), start=start)
        elif (name == "BINARY_SUBSCR" or x.argrepr == "[]") and len(stack) > 1:
            index = stack.pop()
            stack[-1] = stack[-1]._replace(links=(*stack[-1].links, index), start=start)
        elif name == "IMPORT_NAME":
            stack[-2:] = [Path(Root.IMPORT, "." * stack[-2].name + x.argval)]
        elif not (prefix or name in _WITHOUT_EFFECT):
            yield Operands(stack, x, offset)
            stack = []
            if name in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
                stack.append(Path(Root.RESULT, None, (x.argval,), start))
            elif name == "IMPORT_FROM":
                stack.append(Path(Root.RESULT, None, (x.argval,)))
            elif name == "STORE_FAST_LOAD_FAST":
                stack.append(Path(Root.VARIABLE, x.argval[1]))
