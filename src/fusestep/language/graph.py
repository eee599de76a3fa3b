"""The graph: one interned node type, over a small set of primitives that every back end has.

| primitives | meaning |
|---|---|
| `const`, `load` | a number, a value from a buffer |
| `ramp` | `start + slope * position` in int32, for the element's position in memory |
| `add sub mul div fmod sqrt abs` | IEEE arithmetic; integers wrap |
| `fma` | `a * b + c` in float32, rounded once where the processor can |
| `exp expm1 log log1p pow` | `compiler.elementary` spells these out for a back end without them |
| `sin cos tanh atan2` | likewise, as are the next four |
| `short_nan` | a float32 or its bits, but a NaN has zeros in its low 16 bits |
| `low_product` | the low 16 bits of a product of int32 |
| `gate` | an int16, or zero where a second one is; that one is never negative |
| `block_max_below` | `block_max` of the numbers below a constant, which nearly all are |
| `lt le eq ne`, `select` | comparison and choice; a `select` with an `attr` is seldom true |
| `and or xor shl shr` | logic and bits; `shr` shifts zeros in |
| `cast`, `bitcast` | another type for the same value, or for the same bits |
| `block_max`, `block_min` | of a block's non-negative int16; the least is zero only if all are |
| `sum`, `max` | reductions of values of the extent in `attr`; `compiler.stages` cuts them out |
| `argument`, `matrix`, `result` | a call of the matrix function in `attr`; likewise cut out |

Values of int16, and masks made from them, meet other types only through a cast to or from int32,
so a back end may keep them in another order.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from enum import IntEnum, StrEnum
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary, ref

import numpy as np
import torch

BOOL, I16, I32, I64 = torch.bool, torch.int16, torch.int32, torch.int64
F32, F64 = torch.float32, torch.float64
BITS_OF = {F32: I32, F64: I64}
_LOADED_AS = {torch.float16: F32, torch.bfloat16: I16, torch.int8: I32}
BLOCK = 32  # elements that share a value of extent BLOCK

# The rows and columns of the matrices that a value belongs with. None stands for the parameter's.
Sides: TypeAlias = tuple[int, int] | None


class Extent(IntEnum):
    """How many values there are: one for all tensors, one for each tensor, and so on."""

    SHARED = 0
    TENSOR = 1
    MATRIX = 2  # of a stack
    ROW = 3
    COLUMN = 4
    BLOCK = 5
    ELEMENT = 6


def broadcast(*extents: Extent) -> Extent:
    """The extent of a value that is made of values of these extents."""
    if Extent.COLUMN in extents and (Extent.ROW in extents or Extent.BLOCK in extents):
        return Extent.ELEMENT
    return max(extents, default=Extent.SHARED)


class Role(StrEnum):
    PARAM = "param"
    GRAD = "grad"
    STATE = "state"
    INPUT = "input"  # the floats of the tensor's group
    FACT = "fact"  # what the runtime knows of the tensor
    TOTAL = "total"
    SCRATCH = "scratch"  # what one stage leaves for a later one


class Buffer(NamedTuple):
    """Memory that a kernel finds through one address for each tensor."""

    role: Role
    name: str
    extent: Extent
    dtype: torch.dtype
    sides: Sides = None

    @property
    def loaded_dtype(self) -> torch.dtype:
        """What a load yields and a store takes. bfloat16 comes as its bits."""
        return _LOADED_AS.get(self.dtype, self.dtype)


INPUTS = Buffer(Role.INPUT, "", Extent.SHARED, F64)
FACTS = Buffer(Role.FACT, "", Extent.TENSOR, F64)


class Fact(IntEnum):
    """The slots of FACTS. Sizes are those of the whole tensor, also where it is sharded."""

    NUMEL = 0
    WIDTH = 1
    ORDINAL = 2
    OFFSET = 3  # elements that come before this shard
    HEIGHT = 4  # the rows of one matrix
    MATRICES = 5
    START = 6  # the place in the whole of this shard's first element
    RUN = 7  # so many of its elements are neighbours there,
    GAP = 8  # and then so many are other ranks'
    RANK = 9  # in `process_group`, whose ranks have other parameters under the same ordinals


Operand: TypeAlias = "Node | float"


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """Equal nodes are one object, so common subexpressions are shared as they are built."""

    op: str
    args: tuple[Node, ...]
    attr: Any
    dtype: torch.dtype
    extent: Extent
    sides: Sides

    def like(self, value: Operand) -> Node:
        return value if isinstance(value, Node) else const(value, self.dtype)

    def apply(self, op: str, *others: Operand) -> Node:
        dtype = BOOL if op in ("lt", "le", "eq", "ne") else self.dtype
        return node(op, (self, *map(self.like, others)), dtype)

    def __add__(self, other: Operand) -> Node:
        return self.apply("add", other)

    def __sub__(self, other: Operand) -> Node:
        return self.apply("sub", other)

    def __mul__(self, other: Operand) -> Node:
        one = self.like(1)
        if self.like(other) is one:
            return self
        return self.like(other) if self is one else self.apply("mul", other)

    def __truediv__(self, other: Operand) -> Node:
        return self.apply("div", other)

    def __neg__(self) -> Node:
        return self * -1

    def __abs__(self) -> Node:
        return self.apply("abs")

    def __and__(self, other: Operand) -> Node:
        return self.apply("and", other)

    def __or__(self, other: Operand) -> Node:
        return self.apply("or", other)

    def __xor__(self, other: Operand) -> Node:
        return self.apply("xor", other)

    def __invert__(self) -> Node:
        return self ^ True

    def __lshift__(self, bits: Operand) -> Node:
        return self.apply("shl", bits)

    def __rshift__(self, bits: Operand) -> Node:
        return self.apply("shr", bits)

    def __lt__(self, other: Operand) -> Node:
        return self.apply("lt", other)

    def __le__(self, other: Operand) -> Node:
        return self.apply("le", other)

    def __gt__(self, other: Operand) -> Node:
        return self.like(other) < self

    def __ge__(self, other: Operand) -> Node:
        return self.like(other) <= self

    def eq(self, other: Operand) -> Node:
        return self.apply("eq", other)

    def ne(self, other: Operand) -> Node:
        return self.apply("ne", other)

    def plus_product(self, a: Node, b: Node) -> Node:
        """Fuses only when asked to: a product must cancel against a stored copy of itself."""
        is_fused = self.dtype == F32 and self.like(1) not in (a, b)
        return a.apply("fma", b, self) if is_fused else self + a * b

    def sqrt(self) -> Node:
        return self.apply("sqrt")

    def is_nan(self) -> Node:
        return self.ne(self)

    def is_finite(self) -> Node:
        return abs(self) < torch.inf

    def maximum(self, other: Operand) -> Node:
        return self._unless(self < other, self.like(other))

    def minimum(self, other: Operand) -> Node:
        return self._unless(self > other, self.like(other))

    def _unless(self, beaten: Node, other: Node) -> Node:
        """A NaN on either side wins, as in PyTorch."""
        is_number = other.op == "const" and other.attr == other.attr
        winner = select(beaten, other, self)  # one instruction on most processors
        may_be_nan = self.dtype.is_floating_point and not is_number
        return select(other.is_nan(), other, winner) if may_be_nan else winner

    def copysign(self, other: Node) -> Node:
        sign = other.bits() & torch.iinfo(BITS_OF[self.dtype]).min
        return (abs(self).bits() | sign).bitcast(self.dtype)

    def cast(self, dtype: torch.dtype) -> Node:
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self.ne(0)
        if self.op == "const":
            return const(self.attr, dtype)
        if self.dtype == BOOL:
            return select(self, const(1, dtype), 0)
        if dtype == I16 and self.op == "load" and self.attr[0].dtype == torch.int8:
            return node("load", (), dtype, self.attr, self.extent)
        return node("cast", (self,), dtype)

    def bitcast(self, dtype: torch.dtype) -> Node:
        if self.op == "bitcast" and self.args[0].dtype == dtype:
            return self.args[0]
        return node("bitcast", (self,), dtype)

    def bits(self) -> Node:
        return self.bitcast(BITS_OF[self.dtype])


_interned: WeakValueDictionary[Hashable, Node] = WeakValueDictionary()


def node(
    op: str,
    args: tuple[Node, ...],
    dtype: torch.dtype,
    attr: Any = None,
    extent: Extent | None = None,
    sides: Sides = None,
) -> Node:
    if extent is None:
        extent = broadcast(*(arg.extent for arg in args))
        sides = next((x.sides for x in args if x.sides and x.extent > Extent.TENSOR), None)
    # Through its text, -0.0 differs from 0.0 and NaN equals itself. A key holds no matrix function,
    # which may hold its rule and so these nodes.
    known_as = repr(attr) if op == "const" else ref(attr) if op == "matrix" else attr
    key = (op, tuple(map(id, args)), dtype, known_as, extent, sides)
    known = _interned.get(key)
    return known or _interned.setdefault(key, Node(op, args, attr, dtype, extent, sides))


def const(value: float, dtype: torch.dtype = F64) -> Node:
    if dtype == BOOL:
        value = bool(value)
    elif dtype.is_floating_point:
        with np.errstate(all="ignore"):
            value = float(np.float32(value) if dtype == F32 else value)
    else:
        half = 1 << (8 * dtype.itemsize - 1)
        value = (int(value) + half) % (2 * half) - half
    return node("const", (), dtype, value)


def load(buffer: Buffer, slot: int = 0) -> Node:
    return node("load", (), buffer.loaded_dtype, (buffer, slot), buffer.extent, buffer.sides)


def fact(slot: Fact, sides: Sides = None) -> Node:
    return load(FACTS._replace(sides=sides), slot)


def ramp(start: Node, slope: Operand) -> Node:
    return node("ramp", (start, start.like(slope)), I32, extent=Extent.ELEMENT)


def select(condition: Node, yes: Operand, no: Operand) -> Node:
    typed = yes if isinstance(yes, Node) else no
    assert isinstance(typed, Node)
    return node("select", (condition, typed.like(yes), typed.like(no)), typed.dtype)


def seldom(condition: Node, yes: Operand, no: Node) -> Node:
    """`select`, where a back end may do better to look first whether any lane needs `yes`."""
    return node("select", (condition, no.like(yes), no), no.dtype, "seldom")


def reduce(
    op: str, value: Node, extent: Extent, source: Extent = Extent.ELEMENT, sides: Sides = None
) -> Node:
    """`value` counts once for each place of the `source`, even if it is the same in all."""
    return node(op, (value,), value.dtype, source, extent, sides)


def of_blocks(op: str, value: Node, *others: float) -> Node:
    return node(op, (value, *map(value.like, others)), value.dtype, extent=Extent.BLOCK)


def in_order(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """Every node that the roots need, each after its arguments, but none behind a `stop`."""
    ordered: dict[Node, None] = {}
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        current, expanded = pending.pop()
        if expanded or stop(current):
            ordered[current] = None
        elif current not in ordered:
            pending.append((current, True))
            pending.extend((arg, False) for arg in reversed(current.args))
    return list(ordered)


def with_args(old: Node, args: Iterable[Node]) -> Node:
    return node(old.op, tuple(args), old.dtype, old.attr, old.extent, old.sides)
