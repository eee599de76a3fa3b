"""Runs kernels on copies of the tensors that they cannot take as they lie, a batch at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fusestep.backends.composite import build_launcher
from fusestep.backends.launcher import Call, Entries, Launcher
from fusestep.language.graph import Buffer
from fusestep.parameters.memory import Form
from fusestep.runtime.plan import Bucket, Indices

# Bytes for the copies of one batch, unless one tensor needs more.
BUDGETS = {"cpu": 1 << 20}
_GPU_BUDGET = 1 << 26
_ALIGNMENT = 64


class _Copy(NamedTuple):
    buffer: Buffer
    original: Tensor
    copy: Tensor


class _Batch(NamedTuple):
    members: slice
    launcher: Launcher
    copies: list[_Copy]  # during a step


class CopyingLauncher(Launcher):
    """One launcher for each batch. All batches use the same memory in turn."""

    def __init__(self, bucket: Bucket, rows: Indices, scratch: Tensor) -> None:
        backend, program, device = bucket.key.launcher_class, bucket.program, bucket.key.device
        self._operands, shapes = bucket.operands, bucket.matrices[rows]
        self._needs = [bucket.assignments[row].copies for row in rows]
        sizes = [sum(_padded(form) for _, form in needs) for needs in self._needs]
        self._batches = [
            _Batch(x, build_launcher(backend, program, device, shapes[x], scratch[x]), [])
            for x in _divided(sizes, BUDGETS.get(device.type, _GPU_BUDGET))
        ]
        self._bytes = max(sum(sizes[batch.members]) for batch in self._batches)
        vars(self).update(name=backend.name, takes_addresses=backend.takes_addresses)
        super().__init__(program, device, shapes, scratch)

    def attach(self, buffer: Buffer, tensors: Sequence[Tensor]) -> None:
        for members, launcher, _ in self._batches:
            launcher.attach(buffer, tensors[members])

    def attach_at(self, buffer: Buffer, memory: Tensor, offsets: Indices) -> None:
        for members, launcher, _ in self._batches:
            launcher.attach_at(buffer, memory, offsets[members])

    def address_calls(self, buffers: Sequence[Buffer], addresses: Indices) -> list[Call]:
        each = (x.launcher.address_calls(buffers, addresses[:, x.members]) for x in self._batches)
        return list(chain(*each))

    def attach_entries(self, gradients: Sequence[Entries], every_row: bool) -> Indices:
        counts = [x.launcher.attach_entries(gradients[x.members], every_row) for x in self._batches]
        return np.concatenate(counts)

    def attach_copies(self, columns: list[list[Tensor]], allocate: Callable[[int], Tensor]) -> None:
        """In place of those that are attached. `columns` has a list of tensors for each operand."""
        memory = allocate(self._bytes)
        for members, launcher, copies in self._batches:
            offset, copies[:] = 0, []
            for i in range(members.start, members.stop):
                for operand, form in self._needs[i]:
                    own = memory[offset : offset + form.nbytes].view(form.dtype)
                    original, copy = columns[operand][i], own.as_strided(form.shape, form.strides)
                    alike = copy if copy.shape == original.shape else copy.view(original.shape)
                    copies.append(_Copy(self._operands[operand], original.detach(), alike))
                    columns[operand][i], offset = copy, offset + _padded(form)
            for operand in {operand for needs in self._needs[members] for operand, _ in needs}:
                launcher.attach(self._operands[operand], columns[operand][members])

    def calls(self, index: int) -> list[Call]:
        program, calls = self.program, list[Call]()
        stage = program.stages[index]
        # A pass over listed rows may bring the passes before it along.
        needed = program.buffers if program.walk.is_sparse and stage.is_pass else stage.buffers
        for _, launcher, copies in self._batches:
            calls += [partial(x.copy.copy_, x.original) for x in copies if x.buffer in needed]
            calls += launcher.calls(index)
            calls += [partial(x.original.copy_, x.copy) for x in copies if x.buffer in stage.writes]
        return calls

    def release(self) -> None:
        for _, launcher, copies in self._batches:
            copies.clear()
            launcher.release()


def _divided(sizes: Sequence[int], budget: int) -> list[slice]:
    starts, used = [0], 0
    for i, size in enumerate(sizes):
        if size and used and used + size > budget:
            starts.append(i)
            used = 0
        used += size
    return [slice(*ends) for ends in pairwise([*starts, len(sizes)])]


def _padded(form: Form) -> int:
    return -(-form.nbytes // _ALIGNMENT) * _ALIGNMENT
