"""The members of one bucket that a step updates: their tensors, and the calls that run a stage."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise, repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fusestep.backends.composite import build_launcher, counts_of
from fusestep.backends.launcher import Call, Launcher
from fusestep.backends.tiling import offsets_for
from fusestep.language.graph import F64, FACTS, INPUTS, Buffer, Extent, Role
from fusestep.language.shapes import AXES
from fusestep.parameters import shards, sparse
from fusestep.parameters.members import Members
from fusestep.parameters.memory import Form
from fusestep.parameters.state import Entry, States
from fusestep.runtime.guard import Guard
from fusestep.runtime.plan import Bucket

# Tensors that kernels cannot take as they lie are copied a wave at a time, into this many bytes
# or into as many as the largest needs.
COPY_BUDGET = {"cpu": 1 << 20, "cuda": 1 << 26}
_ALIGNMENT = 64
_NO_STATE: Entry = {}


class Operands(NamedTuple):
    """Lives for one step. Nothing else keeps the user's tensors alive, so they can be offloaded."""

    tensors: list[Any]  # this rank's memory, operand by operand
    grads: Sequence[Tensor]
    written: list[Any]  # whose version counters rise
    is_placed_right: bool


class _Copy(NamedTuple):
    buffer: Buffer
    original: Tensor
    copy: Tensor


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
        """The members' places among all parameters, among the gradients, and in the bucket."""
        self.bucket, self.key, self.program = bucket, bucket.key, bucket.program
        self.ordinals, self._rows, self._count = ordinals, rows, len(rows)
        self._pick_params, self._pick_grads = _picker(ordinals), _picker(positions)
        if not self.key.compiled.takes_gradient:
            self._pick_grads = operator.itemgetter(slice(0))
        self._names = [buffer.name for buffer in self.key.compiled.state_buffers]
        self._guard = Guard(bucket.expected, rows, addresses)
        self._addresses = addresses.reshape(len(bucket.operands), -1)
        is_sparse = self.program.walk.is_sparse
        own = [bucket.assignments[row] for row in rows] if is_sparse or self.key.is_sharded else []
        self._sparse_forms = [x.grad for x in own if is_sparse]
        self._placements = [(*x.layout.sharding, x.layout.shape) for x in own if x.layout.sharding]
        has_gradients = self.key.compiled.takes_gradient and not is_sparse
        self._placed = shards.Placements(self._placements * (1 + has_gradients))

        device, slots = self.key.device, max(self.program.scratch_slots, 1)
        self.scratch = torch.zeros(self._count, slots, dtype=F64, device=device)
        self._waves: list[tuple[slice, Launcher]] = []
        for wave in self._divided():
            matrices = bucket.matrices[rows[wave]]
            launcher = build_launcher(
                self.key.launcher, self.program, device, matrices, self.scratch[wave]
            )
            self._waves.append((wave, launcher))
        self.attach_at(FACTS, bucket.facts, rows * bucket.facts.shape[1])
        self.attach_at(INPUTS, inputs, bucket.groups[rows] * inputs.shape[1])
        self._results: dict[Buffer, Tensor] = {}  # for rows, columns and matrices
        for extent in self.program.extents & {Extent.MATRIX, Extent.ROW, Extent.COLUMN}:
            self._make_results(extent, counts_of(extent, bucket.matrices[rows]) * (not is_sparse))
        self._copies: list[list[_Copy]] = []  # of each wave, during a step

    def _divided(self) -> list[slice]:
        budget, starts, used = COPY_BUDGET.get(self.key.device.type, 1 << 26), [0], 0
        for i, row in enumerate(self._rows if self.bucket.has_copies else ()):
            size = sum(_padded(form) for _, form in self.bucket.assignments[row].copies)
            if size and used and used + size > budget:
                starts.append(i)
                used = 0
            used += size
        return [slice(*ends) for ends in pairwise([*starts, self._count])]

    def attach_at(self, buffer: Buffer, memory: Tensor, offsets: NDArray[np.int64]) -> None:
        for wave, launcher in self._waves:
            launcher.attach_at(buffer, memory, offsets[wave])

    def _make_results(self, extent: Extent, counts: NDArray[np.int64]) -> None:
        offsets, size = offsets_for(counts)
        for buffer in self.program.buffers:
            if buffer.role == Role.SCRATCH and buffer.extent == extent:
                results = torch.empty(size, dtype=buffer.dtype, device=self.key.device)
                self._results[buffer] = results[: offsets[-1] + counts[-1]]  # without padding
                self.attach_at(buffer, results, offsets)

    def gather(self, params: Sequence[Tensor], grads: Sequence[Tensor], states: States) -> Operands:
        params, grads = self._pick_params(params), self._pick_grads(grads)
        entries = list(map(states.get, params, repeat(_NO_STATE)))
        written: list[Any] = list(params)
        for name in self._names:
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
        tensors, buffers = operands.tensors, self.bucket.operands
        for wave, launcher in self._waves:
            if not launcher.takes_addresses:
                for buffer, column in zip(buffers, self._columns(tensors), strict=True):
                    launcher.attach(buffer, column[wave])
            elif has_moved:
                launcher.attach_addresses(buffers, self._addresses[:, wave])
        if self.bucket.has_copies:
            self._load_copies(self._columns(tensors))
        return self._list_rows(operands.grads, members) if self._sparse_forms else []

    def _columns(self, tensors: list[Tensor]) -> list[list[Tensor]]:
        return [tensors[i : i + self._count] for i in range(0, len(tensors), self._count)]

    def _memory_for_copies(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.key.device)

    def _load_copies(self, columns: list[list[Tensor]]) -> None:
        needs = [self.bucket.assignments[row].copies for row in self._rows]
        sizes = [sum(_padded(form) for _, form in copies) for copies in needs]
        size = max(sum(sizes[wave]) for wave, _ in self._waves)
        memory = self._memory_for_copies(size)
        self._copies = []
        for wave, launcher in self._waves:
            copies, offset = [], 0
            for i in range(wave.start, wave.stop):
                for operand, form in needs[i]:
                    own = memory[offset : offset + form.nbytes].view(form.dtype)
                    original, copy = columns[operand][i], own.as_strided(form.shape, form.strides)
                    alike = copy if copy.shape == original.shape else copy.view(original.shape)
                    copies.append(_Copy(self.bucket.operands[operand], original.detach(), alike))
                    columns[operand][i], offset = copy, offset + _padded(form)
            for operand in {operand for its in needs[wave] for operand, _ in its}:
                launcher.attach(self.bucket.operands[operand], columns[operand][wave])
            self._copies.append(copies)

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
        counts = [x.attach_entries(gradients[wave], not compiled.lazy) for wave, x in self._waves]
        self._make_results(Extent.ROW, np.concatenate(counts))
        return flags

    def calls(self, index: int) -> list[Call]:
        """What runs one stage for all members."""
        if not self._copies:
            return self._waves[0][1].calls(index)
        stage, calls = self.program.stages[index], []
        # A pass over listed rows may bring the passes before it along.
        needed = self.program.buffers if self._sparse_forms and stage.is_pass else stage.buffers
        for (_, launcher), copies in zip(self._waves, self._copies, strict=True):
            calls += [partial(x.copy.copy_, x.original) for x in copies if x.buffer in needed]
            calls += launcher.calls(index)
            calls += [partial(x.original.copy_, x.copy) for x in copies if x.buffer in stage.writes]
        return calls

    def partials(self, index: int) -> list[shards.Partial]:
        """What a stage has reduced only over this rank's shards."""
        stage, found = self.program.stages[index], []
        for store in (x for x in stage.stores if x.fold and self.key.groups):
            axes = AXES[stage.extent] & ~AXES[store.buffer.extent]
            groups = tuple(group for axis, group in self.key.groups if axis in axes)
            if groups:
                is_scalar = store.buffer.extent == Extent.TENSOR
                values = self.scratch[:, store.slot] if is_scalar else self._results[store.buffer]
                found.append(shards.Partial(values, store.fold, groups))
        return found

    def release(self) -> None:
        self._copies = []
        for _, launcher in self._waves:
            launcher.release()


def _padded(form: Form) -> int:
    return -(-form.nbytes // _ALIGNMENT) * _ALIGNMENT


def _picker(indices: NDArray[np.int64]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A quick function that takes these rising places out of a sequence."""
    first, last = int(indices[0]), int(indices[-1])
    if last - first == len(indices) - 1:
        return operator.itemgetter(slice(first, last + 1))
    return operator.itemgetter(*indices.tolist())
