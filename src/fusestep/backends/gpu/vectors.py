"""Gathers like computations of a scalar stage into vectors, since Triton compiles long code slowly.

A window reaches a back end unrolled, as many stores or terms that differ only in their constants
and slots. The vectors need three more primitives, and a `load` whose slot is an argument:

| primitive | meaning |
|---|---|
| `lanes` | the numbers below `attr`, a power of two |
| `fold` | the "sum" or "max" of a vector, as `attr` says |
| `scatter` | what a store takes in place of a value: the values, their slots and a mask |
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple, TypeVar

from fusestep.compiler.program import Stage, Store
from fusestep.language.graph import F64, I64, Extent, Node, const, node, select, with_args

T = TypeVar("T")
_LEAST_LANES = 8
_COMBINE = {"sum": Node.__add__, "max": Node.maximum}
_NEUTRAL = {"sum": 0.0, "max": float("-inf")}


class _Link(NamedTuple):
    """One step of an unrolled reduction."""

    fold: str
    before: Node
    term: Node


def vectorized(stage: Stage) -> Stage:
    return _Vectorizer(stage).stage()


class _Vectorizer:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._patterns: dict[Node, int] = {}  # equal where only constants and slots differ
        self._new: dict[Node, Node] = {}
        self._vectors: dict[tuple[Node, ...], Node] = {}
        self._links = {x: link for x in stage.nodes if (link := _link(x))}
        uses = Counter([*stage.roots, *(arg for x in stage.nodes for arg in x.args)])
        self._inner = {
            x.before
            for x in self._links.values()
            if x.before in self._links
            and self._links[x.before].fold == x.fold
            and uses[x.before] == (1 if x.fold == "sum" else 2)
        }

    def stage(self) -> Stage:
        numbers: dict[Hashable, int] = {}
        for x in self._stage.nodes:
            attr = None if x.op == "const" else x.attr[0] if x.op == "load" else x.attr
            pattern = (x.op, x.dtype, attr, *(self._patterns[arg] for arg in x.args))
            self._patterns[x] = numbers.setdefault(pattern, len(numbers))
            self._new[x] = self._folded(x) or with_args(x, (self._new[arg] for arg in x.args))
        groups, others = _grouped(self._stage.stores, lambda x: (x.buffer, self._patterns[x.value]))
        stores = [replace(x, value=self._new[x.value]) for x in others]
        for group in groups:
            values = self._vector([x.value for x in group])
            args = (values, _constants([const(x.slot, I64) for x in group]), _mask(len(group)))
            stores.append(Store(group[0].buffer, node("scatter", args, values.dtype)))
        return replace(self._stage, stores=tuple(stores))

    def _folded(self, last: Node) -> Node | None:
        """The reduction that ends here, if enough of its terms are alike."""
        if last not in self._links or last in self._inner:
            return None
        chain = [self._links[last]]
        while chain[-1].before in self._inner:
            chain.append(self._links[chain[-1].before])
        fold, terms = chain[0].fold, [chain[-1].before, *(x.term for x in reversed(chain))]
        groups, others = _grouped(terms, self._patterns.__getitem__)
        vectors = [select(_mask(len(x)), self._vector(x), _NEUTRAL[fold]) for x in groups]
        results = [node("fold", (x,), F64, fold) for x in vectors]
        return reduce(_COMBINE[fold], results + [self._new[x] for x in others]) if groups else None

    def _vector(self, nodes: Sequence[Node]) -> Node:
        pending = [tuple(nodes)]
        while pending:
            first = (lanes := pending[-1])[0]
            args = list(zip(*(x.args for x in lanes), strict=True))
            if len(set(lanes)) == 1:
                vector = self._new[first]
            elif first.op == "const":
                vector = _constants(lanes)
            elif first.op == "load":
                vector = with_args(first, [_constants([const(x.attr[1], I64) for x in lanes])])
            elif missing := [x for x in args if x not in self._vectors]:
                pending.append(missing[0])
                continue
            else:
                vector = with_args(first, map(self._vectors.__getitem__, args))
            self._vectors[pending.pop()] = vector
        return self._vectors[tuple(nodes)]


def _link(x: Node) -> _Link | None:
    if x.dtype == F64 and x.op == "add":
        return _Link("sum", *x.args)
    if x.dtype == F64 and x.op == "select" and x.args[2].op == "select":
        before, term = x.args[2].args[2], x.args[1]
        return _Link("max", before, term) if before.maximum(term) is x else None
    return None


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> tuple[list[list[T]], list[T]]:
    """The groups that are worth a vector, and the other items."""
    groups: dict[Hashable, list[T]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    others = [item for x in groups.values() if len(x) < _LEAST_LANES for item in x]
    return [x for x in groups.values() if len(x) >= _LEAST_LANES], others


def _lanes(count: int) -> Node:
    return node("lanes", (), I64, 1 << (count - 1).bit_length(), Extent.SHARED)


def _mask(count: int) -> Node:
    return _lanes(count) < count


def _constants(values: Sequence[Node]) -> Node:
    """Triton has no vector literal, so this joins evenly spaced runs. Spare lanes get the last."""
    dtype, lane = values[0].dtype, _lanes(len(values)).minimum(len(values) - 1)
    wide = F64 if dtype.is_floating_point else I64
    vector, start = values[0], 0
    while start < len(values):
        run, end = values[start], start + 1
        first = run.attr
        step = values[min(end, len(values) - 1)].attr - first
        while end < len(values) and const(first + step * (end - start), dtype) is values[end]:
            end += 1
        if end > start + 1 and const(first + step * 0, dtype) is run:
            run = ((lane - start).cast(wide) * step + first).cast(dtype)
        else:
            end = start + 1
        vector, start = select(lane < start, vector, run), end
    return vector
