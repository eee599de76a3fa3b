"""The order of a step's work, as plain data. Making one allocates and compiles nothing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from fusestep.compiler.passes import passes_of
from fusestep.compiler.program import Domain, MatrixStage, Program, Stage, Store
from fusestep.language.graph import Buffer, Role
from fusestep.language.shapes import AXES, Axes
from fusestep.parameters.exchange import groups_of
from fusestep.parameters.layout import Layout
from fusestep.runtime.batches import Batch
from fusestep.runtime.plan import BucketKey, Ordinals, Plan

Total = tuple[str, int | None]  # its name, and the part that it spans, or None for all


class Kernel(NamedTuple):
    batch: Batch
    stage: int
    domain: Domain  # the values that it walks
    number: int  # among the kernels that walk those


class Copy(NamedTuple):
    """Moves the tensors that kernels cannot take as they lie into scratch memory, or back."""

    batch: Batch
    buffers: tuple[Buffer, ...]
    is_back: bool


class Function(NamedTuple):
    """Calls a stage's matrix functions. A sharded matrix goes to one rank for that, and back."""

    batch: Batch
    stage: int


class Collective(NamedTuple):
    """Completes across ranks what these stages have reduced over this rank's shards."""

    stages: tuple[tuple[Batch, int], ...]


class Sum(NamedTuple):
    """Adds up every tensor's terms of some totals."""

    totals: tuple[Total, ...]


Item = Kernel | Copy | Function | Collective | Sum


class Schedule:
    """Batches go through their stages together, since a total spans them all, and ranks too."""

    def __init__(self, plan: Plan, ordinals: Ordinals, writes_shared: bool = True) -> None:
        whole = map(Batch, *zip(*plan.subsets(ordinals), strict=True)) if ordinals else ()
        self.batches = [batch for x in whole for batch in x.within_budget()]
        # A matrix function may raise, so those go first, while the least has changed.
        self.batches.sort(key=lambda batch: not batch.bucket.program.matrix_stages)
        self.items: list[Item] = []
        self._next = dict.fromkeys(self.batches, 0)  # stage
        keys = (batch.bucket.key for batch in self.batches)
        self._pending = {total_of(key, buffer) for key in keys for buffer in key.program.terms}
        while self._advance() or self._add_totals():
            pass
        if self._pending:
            raise ValueError(
                "the groups' settings make the rule need its totals in opposite orders"
            )
        if writes_shared:  # after all that read it
            self._advance(writes_shared)

    @cached_property
    def process_groups(self) -> set[Any]:
        """Those over which its batches exchange anything."""
        sharded = (x for x in self.batches if x.bucket.key.is_sharded)
        return {group for x in sharded for group in groups_used(x.bucket.program, x.layouts[0])}

    def terms_of(self, total: Total) -> Iterator[tuple[Batch, Buffer]]:
        for batch in self.batches:
            key = batch.bucket.key
            yield from ((batch, x) for x in key.program.terms if total_of(key, x) == total)

    def _advance(self, writes_shared: bool = False) -> bool:
        """Takes each batch up to its next reduction across ranks, or its next missing total."""
        before, incomplete = len(self.items), []
        for batch in self.batches:
            key, in_stacks = batch.bucket.key, batch.bucket.program.in_stacks
            for index, stage in list(enumerate(key.program.stages))[self._next[batch] :]:
                totals = (total_of(key, x) for x in stage.reads if x.role == Role.TOTAL)
                if self._pending.intersection(totals) or stage.writes_shared > writes_shared:
                    break
                # Batches share their stacks' memory, so one that has begun never waits for others.
                if index in in_stacks and self._pending:
                    break
                self.items += _items_of(batch, index)
                self._next[batch] += 1
                if not (key.process_groups and folds_across_ranks(stage, key.process_groups)):
                    continue
                if index not in in_stacks[:-1]:
                    incomplete.append((batch, index))
                    break
                self.items.append(Collective(((batch, index),)))
        if incomplete:
            self.items.append(Collective(tuple(incomplete)))
        return len(self.items) > before

    def _add_totals(self) -> bool:
        def has_all_terms(total: Total) -> bool:
            terms = self.terms_of(total)
            return all(self._next[x] > x.bucket.program.terms[buffer][0] for x, buffer in terms)

        if ready := sorted(filter(has_all_terms, self._pending), key=str):
            self._pending.difference_update(ready)
            self.items.append(Sum(tuple(ready)))
        return bool(ready)


def total_of(key: BucketKey, buffer: Buffer) -> Total:
    return buffer.name, None if buffer.name in key.program.outputs else key.part


def folds_across_ranks(
    stage: Stage, spread: Sequence[tuple[Axes, Any]]
) -> list[tuple[Store, tuple[Any, ...]]]:
    """A stage's reductions of which other ranks have a part, each with their process groups."""
    found = []
    for store in (x for x in stage.stores if x.fold):
        axes = AXES[stage.extent] & ~AXES[store.buffer.extent]
        if groups := tuple(group for axis, group in spread if axis in axes):
            found.append((store, groups))
    return found


def groups_used(program: Program, layout: Layout) -> list[Any]:
    """The process groups that this program needs, for a parameter that is spread as this one is."""
    folds = (x for stage in program.stages for x in folds_across_ranks(stage, layout.groups))
    for_functions = groups_of(layout) if program.matrix_stages else []
    return [*(group for _, groups in folds for group in groups), *for_functions]


def _items_of(batch: Batch, index: int) -> list[Item]:
    key, stage = batch.bucket.key, batch.bucket.program.stages[index]
    if isinstance(stage, MatrixStage):
        return [Function(batch, index)]
    places = passes_of(key.program, key.launcher_class.tiled_walks).stages[index]
    kernels: list[Item] = [Kernel(batch, index, *place) for place in places]
    if not (batch.copy_bytes and set(key.operands).intersection(stage.buffers)):
        return kernels
    # A pass over listed rows may bring the passes before it along.
    needed = key.program.buffers if key.program.walk.is_sparse and stage.is_pass else stage.buffers
    return [Copy(batch, tuple(needed), False), *kernels, Copy(batch, tuple(stage.writes), True)]
