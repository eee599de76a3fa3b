"""The members of one bucket that a step updates: their tensors, and the launcher for those."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fusestep.backends.composite import build_launcher, counts_of
from fusestep.backends.tiling import offsets_for
from fusestep.language.graph import F64, FACTS, INPUTS, Buffer, Extent, Role
from fusestep.language.shapes import AXES
from fusestep.parameters import shards, sparse
from fusestep.parameters.members import Members
from fusestep.parameters.state import Entry
from fusestep.runtime.copies import CopyingLauncher
from fusestep.runtime.guard import Guard
from fusestep.runtime.plan import Bucket


class Operands(NamedTuple):
    """Lives for one step. Nothing else keeps the user's tensors alive, so they can be offloaded."""

    tensors: list[Any]  # this rank's memory, operand by operand
    grads: Sequence[Tensor]
    written: list[Any]  # whose version counters rise
    is_placed_right: bool


class Launch:
    def __init__(
        self,
        bucket: Bucket,
        ordinals: NDArray[np.int64],
        positions: NDArray[np.int64],
        rows: NDArray[np.int64],
        addresses: NDArray[np.int64],
        inputs: Tensor,
    ) -> None:
        """Takes the members' places among all parameters, in the run, and in the bucket.

        `addresses` is its part of the run's, which its guard fills.
        """
        self.bucket, self.key, self.program = bucket, bucket.key, bucket.program
        self.ordinals, self._count = ordinals, len(rows)
        self._pick = self._pick_grads = picker(positions)
        if not self.key.compiled.takes_gradient:
            self._pick_grads = operator.itemgetter(slice(0))
        self._state_names = [x.name for x in bucket.operands if x.role == Role.STATE]
        self._guard = Guard(bucket.expected, rows, addresses)
        is_sparse = self.program.walk.is_sparse
        own = [bucket.assignments[row] for row in rows] if is_sparse or self.key.is_sharded else []
        self._sparse_forms = [x.grad for x in own if is_sparse]
        self._placements = [(*x.layout.sharding, x.layout.shape) for x in own if x.layout.sharding]
        has_gradients = self.key.compiled.takes_gradient and not is_sparse
        self._placed = shards.Placements(self._placements * (1 + has_gradients))

        device, slots = self.key.device, max(self.program.scratch_slots, 1)
        self.scratch = torch.zeros(self._count, slots, dtype=F64, device=device)
        shapes = bucket.matrices[rows]
        self.launcher = (
            CopyingLauncher(bucket, rows, self.scratch)
            if bucket.has_copies
            else build_launcher(self.key.launcher_class, self.program, device, shapes, self.scratch)
        )
        if self.launcher.takes_addresses:
            found = self._guard.addresses
            self._address_calls = self.launcher.address_calls(bucket.operands, found)
        self.launcher.attach_at(FACTS, bucket.facts, rows * bucket.facts.shape[1])
        self.launcher.attach_at(INPUTS, inputs, bucket.groups[rows] * inputs.shape[1])
        self._results: dict[Buffer, Tensor] = {}  # for rows, columns and matrices
        for extent in self.program.extents & {Extent.MATRIX, Extent.ROW, Extent.COLUMN}:
            self._make_results(extent, counts_of(extent, shapes) * (not is_sparse))

    def _make_results(self, extent: Extent, counts: NDArray[np.int64]) -> None:
        offsets, size = offsets_for(counts)
        for buffer in self.program.buffers:
            if buffer.role == Role.SCRATCH and buffer.extent == extent:
                results = torch.empty(size, dtype=buffer.dtype, device=self.key.device)
                self._results[buffer] = results[: offsets[-1] + counts[-1]]  # without padding
                self.launcher.attach_at(buffer, results, offsets)

    def gather(
        self, params: Sequence[Tensor], grads: Sequence[Tensor], entries: Sequence[Entry]
    ) -> Operands:
        """In the order of `Bucket.operands`: all parameters, each state of all, all gradients."""
        params, grads, entries = self._pick(params), self._pick_grads(grads), self._pick(entries)
        written: list[Any] = list(params)
        for name in self._state_names:
            written += map(dict.get, entries, repeat(name))
        if self._sparse_forms:
            return self._beside_rows(params, grads, written)
        if not self._placements:
            return Operands([*written, *grads], grads, written, True)
        is_right = self._placed.hold_for([*params, *grads])
        tensors = shards.local_shards([*written, *grads])
        return Operands(
            tensors, tensors[len(written) :], written + tensors[: len(written)], is_right
        )

    def _beside_rows(
        self, params: Sequence[Tensor], grads: Sequence[Tensor], written: list[Any]
    ) -> Operands:
        """A sparse gradient is no operand: its entries are attached at each step."""
        is_right = list(map(sparse.form_of, grads)) == self._sparse_forms
        if not self._placements:
            return Operands(written, grads, written, is_right)
        is_right &= self._placed.hold_for(params)
        is_right &= list(map(sparse.sharding_of, grads)) == [x[:2] for x in self._placements]
        tensors = shards.local_shards(written)
        return Operands(tensors, grads, written + tensors, is_right)

    def holds(self, operands: Operands) -> bool:
        return operands.is_placed_right and self._guard.holds(operands.tensors)

    def load(self, operands: Operands, members: Members, has_moved: bool) -> list[Tensor]:
        """Readies one step without changing anything. Returns flags that would skip it."""
        launcher, buffers = self.launcher, self.bucket.operands
        if not launcher.takes_addresses:
            for buffer, column in zip(buffers, self._columns(operands), strict=True):
                launcher.attach(buffer, column)
        elif has_moved:
            for call in self._address_calls:
                call()
        if self.bucket.has_copies:
            assert isinstance(launcher, CopyingLauncher)
            launcher.attach_copies(self._columns(operands), self._memory_for_copies)
        return self._list_rows(operands.grads, members) if self._sparse_forms else []

    def _columns(self, operands: Operands) -> list[list[Tensor]]:
        tensors = operands.tensors
        return [tensors[i : i + self._count] for i in range(0, len(tensors), self._count)]

    def _memory_for_copies(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.key.device)

    def _list_rows(self, grads: Sequence[Tensor], members: Members) -> list[Tensor]:
        compiled, gradients, flags = self.key.compiled, [], []
        for ordinal, grad, form in zip(
            self.ordinals.tolist(), grads, self._sparse_forms, strict=True
        ):
            with members[ordinal].named_in_errors():
                entries, out_of_range = sparse.entries_of(
                    grad, sparse.row_dims(form, compiled), compiled.grad.dtype, self.key.device
                )
            gradients.append(entries)
            flags += [] if out_of_range is None else [out_of_range]
        self._make_results(Extent.ROW, self.launcher.attach_entries(gradients, not compiled.lazy))
        return flags

    def partials(self, index: int) -> list[shards.Partial]:
        """What a stage has reduced only over this rank's shards."""
        stage, found = self.program.stages[index], []
        for store in (x for x in stage.stores if x.fold and self.key.process_groups):
            axes = AXES[stage.extent] & ~AXES[store.buffer.extent]
            groups = tuple(group for axis, group in self.key.process_groups if axis in axes)
            if groups:
                is_scalar = store.buffer.extent == Extent.TENSOR
                values = self.scratch[:, store.slot] if is_scalar else self._results[store.buffer]
                found.append(shards.Partial(values, store.fold, groups))
        return found

    def release(self) -> None:
        self.launcher.release()


def picker(indices: NDArray[np.int64]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A quick function that takes these rising places out of a sequence."""
    first, last = int(indices[0]), int(indices[-1])
    if last - first == len(indices) - 1:
        return operator.itemgetter(slice(first, last + 1))
    return operator.itemgetter(*indices.tolist())
