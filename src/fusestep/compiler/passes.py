"""Turns the stages over rows, columns or matrices into passes, so that back ends need no others.

The values for the rows of a stack of matrices are themselves a matrix, with a row for each matrix
of the stack. So are those for its columns. A stage over them is a pass over that smaller matrix.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fusestep.compiler.program import Domain, MatrixStage, Program, Stage, Walk, cached_by_program
from fusestep.language.graph import Buffer, Extent, Node, Sides, node

# What each extent is to a pass over the values of one of them.
_SEEN_AS = {
    Extent.MATRIX: {Extent.MATRIX: Extent.ELEMENT},
    Extent.ROW: {Extent.MATRIX: Extent.ROW, Extent.ROW: Extent.ELEMENT},
    Extent.COLUMN: {Extent.MATRIX: Extent.ROW, Extent.COLUMN: Extent.ELEMENT},
}


ELEMENTS = Domain(Extent.ELEMENT)  # of the parameter. Its program also has the scalar stages.


class Passes(NamedTuple):
    programs: Mapping[Domain, Program]  # each with the passes over those values
    stages: list[list[tuple[Domain, int]]]  # for each stage of the whole, those that do its work


def passes_of(program: Program, tiled_walks: tuple[Walk, ...]) -> Passes:
    """`tiled_walks` are those that the back end takes tile by tile."""
    tiled = program.walk in tiled_walks
    has_others = program.sides[1:] or any(x.extent in _SEEN_AS for x in program.stages)
    if not (tiled or program.matrix_stages or has_others):
        return Passes({ELEMENTS: program}, [[(ELEMENTS, i)] for i in range(len(program.stages))])
    return _divided(program, tiled_walks)


@cached_by_program
def _divided(program: Program, tiled_walks: tuple[Walk, ...]) -> Passes:
    def walk_over(sides: Sides) -> Walk:
        return program.dense_walk(sides) if sides else program.walk

    found: dict[Domain, list[Stage]] = {ELEMENTS: []}
    places: list[list[tuple[Domain, int]]] = []
    for whole in program.stages:
        places.append([])
        if isinstance(whole, MatrixStage):
            continue
        for stage in _with_rows_apart(whole) if walk_over(whole.sides) in tiled_walks else [whole]:
            domain = Domain(stage.extent, stage.sides) if stage.extent > Extent.TENSOR else ELEMENTS
            stages = found.setdefault(domain, [])
            places[-1].append((domain, len(stages)))
            stages.append(_as_pass(stage) if stage.extent > Extent.TENSOR else stage)

    def walk(domain: Domain) -> Walk:
        has_rows = any(x.extent == Extent.ROW for stage in found[domain] for x in stage.buffers)
        own = Walk.ROWS if has_rows else Walk.FLAT
        own = walk_over(domain.sides) if domain.extent == Extent.ELEMENT else own
        return Walk.TILES if own in tiled_walks else own

    slots = program.scratch_slots
    return Passes({x: Program(tuple(its), walk(x), slots) for x, its in found.items()}, places)


def seen_from(domain: Domain, buffer: Buffer) -> Buffer | None:
    """The buffer as the program for this domain knows it, if that can know it."""
    if domain.extent == Extent.ELEMENT or buffer.extent <= Extent.TENSOR:
        return buffer
    seen = _SEEN_AS[domain.extent].get(buffer.extent)
    return None if seen is None else buffer._replace(extent=seen)


def shapes_seen_from(extent: Extent, shapes: NDArray[np.int64]) -> NDArray[np.int64]:
    """The matrices that the values of this extent make. A shape is rows, width and matrices."""
    if extent == Extent.ELEMENT:
        return shapes
    rows, width, matrices = shapes.T
    one = np.ones_like(rows)
    sides = {
        Extent.MATRIX: (one, matrices, one),
        Extent.ROW: (matrices, rows // np.maximum(matrices, 1), one),
        Extent.COLUMN: (matrices, width, one),
    }
    return np.stack(sides[extent], 1)


def _with_rows_apart(stage: Stage) -> Iterator[Stage]:
    """Several tiles read the state of a row, so it is written after all of them."""
    rows = stage.plain_stores(Extent.ROW)
    if others := tuple(store for store in stage.stores if store not in rows):
        yield replace(stage, stores=others)
    if rows:
        yield replace(stage, extent=Extent.ROW, stores=tuple(rows))


def _as_pass(stage: Stage) -> Stage:
    # A pass loads a column's value beside each element, as if it were one.
    extents = _SEEN_AS.get(stage.extent, {Extent.COLUMN: Extent.ELEMENT})

    def seen(buffer: Buffer) -> Buffer:
        return seen_from(Domain(stage.extent), buffer) or buffer

    new: dict[Node, Node] = {}
    for old in stage.nodes:
        attr = (seen(old.attr[0]), old.attr[1]) if old.op == "load" else old.attr
        args = tuple(new[arg] for arg in old.args)
        new[old] = node(old.op, args, old.dtype, attr, extents.get(old.extent, old.extent))
    stores = (replace(x, buffer=seen(x.buffer), value=new[x.value]) for x in stage.stores)
    return Stage(Extent.ELEMENT, tuple(stores), stage.skip and new[stage.skip])
