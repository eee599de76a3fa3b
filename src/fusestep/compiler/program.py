"""What the compiler hands to a back end: stages of loads, arithmetic and stores."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property, wraps
from typing import Any, Concatenate, NamedTuple, ParamSpec, Self, TypeVar
from weakref import WeakKeyDictionary

from fusestep.language.graph import BLOCK, F64, Buffer, Extent, Node, Role, Sides, in_order

P = ParamSpec("P")
T = TypeVar("T")

SCRATCH = Buffer(Role.SCRATCH, "", Extent.TENSOR, F64)
ALONG_ROWS = (Extent.COLUMN, Extent.ELEMENT)  # buffers of which a pass moves a value in each lane


class Walk(Enum):
    """How a pass goes through a tensor."""

    FLAT = "flat memory"
    ROWS = "row by row"
    TILES = "tile by tile"  # some rows by some columns of a matrix
    SUMMED_ROWS = "each listed row once"
    EACH_ENTRY = "each listed row, as often as it is listed"

    @cached_property
    def is_sparse(self) -> bool:
        return self in (Walk.SUMMED_ROWS, Walk.EACH_ENTRY)


class Domain(NamedTuple):
    """What a stage has a lane for: each of these, in the matrices with these sides."""

    extent: Extent
    sides: Sides = None


@dataclass(frozen=True)
class Store:
    """Writes a value, or with `fold` ("sum" or "max") its reduction to the buffer's extent."""

    buffer: Buffer
    value: Node
    slot: int = 0
    fold: str | None = None

    @property
    def neutral(self) -> float:
        """The reduction of no values."""
        return 0.0 if self.fold == "sum" else float("-inf")


@dataclass(frozen=True)
class Stage:
    """One launch. All of a lane's loads come before any of its stores.

    A scalar stage has one lane for each tensor, and a pass one for each element. Between them are
    stages with a lane for each matrix, row or column.
    """

    extent: Extent  # of the lanes
    stores: tuple[Store, ...]
    skip: Node | None = None  # per tensor: the pass leaves it alone
    sides: Sides = None

    @property
    def is_pass(self) -> bool:
        return self.extent == Extent.ELEMENT

    @property
    def roots(self) -> list[Node]:
        return [*([self.skip] if self.skip else []), *(store.value for store in self.stores)]

    @cached_property
    def nodes(self) -> list[Node]:
        return in_order(self.roots)

    @cached_property
    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys(node.attr[0] for node in self.nodes if node.op == "load"))

    @cached_property
    def writes(self) -> list[Buffer]:
        return list(dict.fromkeys(store.buffer for store in self.stores))

    @cached_property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(self.reads + self.writes))

    @cached_property
    def writes_shared(self) -> bool:
        return any(buffer.extent == Extent.SHARED for buffer in self.writes)

    def folds(self, extent: Extent) -> list[Store]:
        return [store for store in self.stores if store.fold and store.buffer.extent == extent]

    def plain_stores(self, *extents: Extent) -> list[Store]:
        return [x for x in self.stores if not x.fold and x.buffer.extent in extents]

    @property
    def bytes_per_element(self) -> float:
        shares = {Extent.ELEMENT: 1.0, Extent.BLOCK: 1 / BLOCK}
        return sum(x.dtype.itemsize * shares.get(x.extent, 0) for x in self.reads + self.writes)

    def mapped(self, replacement: Callable[[Node], Node]) -> Self:
        stores = tuple(replace(store, value=replacement(store.value)) for store in self.stores)
        return replace(self, stores=stores, skip=self.skip and replacement(self.skip))


@dataclass(frozen=True, kw_only=True)
class MatrixStage(Stage):
    """Calls PyTorch on the stacks in some scratch buffers, and fills others. It has no kernel."""

    extent: Extent = Extent.TENSOR

    @cached_property
    def calls(self) -> list[Node]:
        return [node for node in self.nodes if node.op == "matrix"]

    @property
    def name(self) -> str:
        return ", ".join(dict.fromkeys(call.attr.name for call in self.calls))


@dataclass(frozen=True, eq=False)
class Program:
    stages: tuple[Stage, ...]
    walk: Walk
    scratch_slots: int = 0
    # For each total: the stage that leaves this tensor's term, and the term's scratch slot.
    terms: Mapping[Buffer, tuple[int, int]] = field(default_factory=dict)
    reports: Mapping[str, int] = field(default_factory=dict)  # each statistic's scratch slot
    has_rough_norms: bool = False  # its sums of squares need only the precision of float32
    outputs: frozenset[str] = frozenset()  # the totals that a step reports, over all its programs
    vetoes: frozenset[str] = frozenset()  # those of them that skip the step, unless they are zero

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        used = (buffer for stage in self.stages for buffer in stage.buffers)
        return tuple(dict.fromkeys((SCRATCH, *used)))

    @cached_property
    def domains(self) -> list[Domain]:
        """Of its buffers and of its stages."""
        found = [Domain(x.extent, x.sides) for x in self.buffers]
        return list(dict.fromkeys(found + [Domain(x.extent, x.sides) for x in self.stages]))

    @cached_property
    def sides(self) -> list[Sides]:
        return list(dict.fromkeys([None, *(x.sides for x in self.domains)]))

    def extents(self, sides: Sides = None) -> set[Extent]:
        return {x.extent for x in self.domains if x.sides == sides}

    def dense_walk(self, sides: Sides = None) -> Walk:
        extents = self.extents(sides)
        if extents & {Extent.COLUMN, Extent.MATRIX}:
            return Walk.TILES
        return Walk.ROWS if Extent.ROW in extents else Walk.FLAT

    @cached_property
    def has_folds(self) -> bool:
        return any(store.fold for stage in self.stages for store in stage.stores)

    @cached_property
    def matrix_stages(self) -> list[MatrixStage]:
        return [stage for stage in self.stages if isinstance(stage, MatrixStage)]

    @cached_property
    def stacks(self) -> list[Buffer]:
        """The scratch buffers of its matrix stages."""
        return list(dict.fromkeys(x for stage in self.matrix_stages for x in stage.buffers))

    @cached_property
    def in_stacks(self) -> range:
        """The stages during which elements lie in scratch memory, for a few tensors at a time."""
        users = [i for i, stage in enumerate(self.stages) if {*self.stacks} & {*stage.buffers}]
        return range(users[0], users[-1] + 1) if users else range(0)

    @property
    def bytes_per_element(self) -> float:
        """By the passes over what is shaped like the parameter."""
        return sum(x.bytes_per_element for x in self.stages if x.is_pass and not x.sides)

    def runs_backwards(self, index: int) -> bool:
        """A pass starts with what the one before has left in the cache. The last goes forwards."""
        return sum(stage.is_pass for stage in self.stages[index + 1 :]) % 2 == 1


def cached_by_program(
    function: Callable[Concatenate[Program, P], T],
) -> Callable[Concatenate[Program, P], T]:
    """Keeps each result for as long as its program lives, so it must not refer to that."""
    results: WeakKeyDictionary[Program, dict[Any, T]] = WeakKeyDictionary()

    @wraps(function)
    def cached(program: Program, /, *args: P.args, **kwargs: P.kwargs) -> T:
        known, key = results.setdefault(program, {}), (*args, *kwargs.items())
        if key not in known:
            known[key] = function(program, *args, **kwargs)
        return known[key]

    return cached
