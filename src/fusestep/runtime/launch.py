"""What a batch's kernels run on: its tensors, its scratch memory and the back end's launchers."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusestep.backends.launcher import Call, Launcher, SparseEntries
from fusestep.backends.table import own_dtype
from fusestep.backends.tiling import offsets_for
from fusestep.backends.transfer import on_device
from fusestep.compiler.passes import ELEMENTS, passes_of, seen_from, shapes_seen_from
from fusestep.compiler.program import Domain
from fusestep.host.recycling import Recycler
from fusestep.language.graph import F64, FACTS, INPUTS, Buffer, Extent, Role, Sides
from fusestep.parameters import shards, sparse
from fusestep.runtime.batches import Batch, padded_bytes
from fusestep.runtime.plan import Indices, Ordinals

_PARAM = Role.PARAM  # an enum is slow to give its members


class Launch:
    """It holds the user's tensors only from `take` to `release`, so they can be offloaded."""

    def __init__(self, batch: Batch, addresses: Indices, inputs: Tensor) -> None:
        """Its guard fills `addresses`. `inputs` has a row of floats for each group."""
        bucket, rows = batch.bucket, batch.rows
        self.batch, self.key, self.ordinals = batch, bucket.key, bucket.ordinals[rows]
        program, backend, device = bucket.program, self.key.launcher_class, self.key.device
        self.tensors: list[Any] = []  # this rank's memory, operand by operand
        self.written: list[Any] = []  # whose version counters rise
        self._sparse: Sequence[Any] = ()
        self._entries: Sequence[SparseEntries] = ()
        self._recycler = Recycler()  # for the results of listed rows
        self._copies: list[tuple[Buffer, int, Tensor, Tensor]] = []  # with member and original
        self._pick, self._guard = picker(batch.positions), bucket.expected.guard(rows, addresses)
        self._written_count = len(rows) * sum(x.role != Role.GRAD for x in self.key.operands)
        self.is_plain = not (self.key.is_sharded or program.walk.is_sparse)
        if self.key.is_sharded:
            wanted = [(*x.sharding, x.shape) for x in batch.layouts if x.sharding]
            grads = sum(x.role == Role.GRAD for x in self.key.operands)
            self._placements = shards.Placements(wanted * (1 + grads))

        self.scratch = torch.zeros(
            len(rows), max(program.scratch_slots, 1), dtype=F64, device=device
        )
        shapes: dict[Sides, Indices] = {None: bucket.matrices[rows]}
        facts: dict[Sides, Any] = {None: bucket.facts[rows]}
        for sides in program.sides[1:]:
            own = {x: x.with_sides(sides) for x in set(batch.layouts)}
            shapes[sides] = np.array([own[x].matrix() for x in batch.layouts], np.int64)
            facts[sides] = np.array([own[x].facts for x in batch.layouts], np.float64)
        self.launchers = {
            x: backend(part, device, shapes_seen_from(x.extent, shapes[x.sides]), self.scratch)
            for x, part in passes_of(program, backend.tiled_walks).programs.items()
        }
        each: dict[Launcher, dict[Buffer, Indices]] = defaultdict(dict)
        for buffer, its in zip(self.key.operands, addresses.reshape(-1, len(rows)), strict=True):
            for launcher, seen in self._users(buffer) if backend.takes_addresses else ():
                each[launcher][seen] = its
        self._address_calls = [call for x, its in each.items() for call in x.address_calls(its)]
        self._facts = {sides: on_device(its, device) for sides, its in facts.items()}
        for sides, table in self._facts.items():
            offsets = np.arange(len(rows)) * table.shape[1]
            self.attach_at(FACTS._replace(sides=sides), table, offsets)
        self.attach_at(INPUTS, inputs, bucket.groups[rows] * inputs.shape[1])
        self.results: dict[Buffer, Tensor] = {}  # for rows, columns and matrices
        for domain in (x for x in program.domains if Extent.TENSOR < x.extent < Extent.BLOCK):
            counts = shapes_seen_from(domain.extent, shapes[domain.sides])[:, :2].prod(1)
            self._make_results(domain, counts * (not program.walk.is_sparse))

    def _users(self, buffer: Buffer) -> Iterator[tuple[Launcher, Buffer]]:
        for domain, launcher in self.launchers.items():
            if (seen := seen_from(domain, buffer)) and seen in launcher.program.buffers:
                yield launcher, seen

    def attach_at(self, buffer: Buffer, memory: Tensor, offsets: Indices) -> None:
        for launcher, seen in self._users(buffer):
            launcher.attach_at(seen, memory, offsets)

    def _make_results(self, domain: Domain, counts: Indices) -> None:
        offsets, size = offsets_for(counts)
        empty = self._recycler.empty if self.key.program.walk.is_sparse else torch.empty
        for buffer in self.key.program.buffers:
            if buffer.role == Role.SCRATCH and (buffer.extent, buffer.sides) == domain:
                results = empty([size], dtype=buffer.dtype, device=self.key.device)
                self.results[buffer] = results[: offsets[-1] + counts[-1]]  # without padding
                self.attach_at(buffer, results, offsets)

    def take(
        self, params: Sequence[Tensor], grads: Sequence[Any], entries: Sequence[Mapping[str, Any]]
    ) -> bool:
        """Picks its own from the step's tensors, and says whether they are as it was planned."""
        params, grads, entries = self._pick(params), self._pick(grads), self._pick(entries)
        tensors: list[Any] = []
        for role, name, _, _, _ in self.key.operands:
            if name:  # only a state has one
                tensors += map(dict.get, entries, repeat(name))  # type: ignore[arg-type]
            else:
                tensors += params if role is _PARAM else grads
        self.tensors, self.written = tensors, tensors[: self._written_count]
        return (self.is_plain or self._unwrap(params, grads)) and self._guard(self.tensors)

    def _unwrap(self, params: Sequence[Tensor], grads: Sequence[Any]) -> bool:
        """A sparse gradient is no operand, and of a DTensor the kernels see this rank's shard."""
        if self.key.program.walk.is_sparse:
            self._sparse = grads
            for grad, task in zip(grads, self.batch.tasks, strict=True):
                assert task.sparse
                found = sparse.form_of(grad), sparse.sharding_of(grad)
                if found != (task.sparse[0], task.layout and task.layout.sharding):
                    return False
        if not self.key.is_sharded:
            return True
        is_placed_right = self._placements.hold_for([*params, *self.tensors[self._written_count :]])
        self.tensors = shards.local_shards(self.tensors)
        self.written += self.tensors[: self._written_count]
        return is_placed_right

    def load(self, has_moved: bool, memory: Tensor | None) -> None:
        """Shows the launchers the tensors, or their copies in this memory."""
        takes_addresses = self.key.launcher_class.takes_addresses
        if has_moved:
            list(map(operator.call, self._address_calls))
        if takes_addresses and not self.batch.copy_bytes:
            return
        count, offset, self._copies = len(self.ordinals), 0, []  # an interrupt may have left some
        columns = [self.tensors[i : i + count] for i in range(0, len(self.tensors), count)]
        for i, task in enumerate(self.batch.tasks):
            for operand, form in task.copies:
                assert memory is not None
                own = memory[offset : offset + form.nbytes].view(form.dtype)
                original, copy = columns[operand][i], own.as_strided(form.shape, form.strides)
                alike = copy if copy.shape == original.shape else copy.view(original.shape)
                self._copies.append((self.key.operands[operand], i, alike, original.detach()))
                columns[operand][i], offset = copy, offset + padded_bytes(form)
        for buffer, column in zip(self.key.operands, columns, strict=True):
            for launcher, seen in self._users(buffer):
                launcher.attach(seen, column)

    def load_entries(self, title_of: Callable[[int], str]) -> list[Tensor]:
        """Those of sparse gradients. Returns flags that say whether an id is out of range."""
        gradients, flags = [], []
        dtype = own_dtype(self.key.program)
        for ordinal, grad, task in zip(self.ordinals, self._sparse, self.batch.tasks, strict=True):
            assert task.sparse
            try:
                entries, flag = sparse.entries_of(grad, task.sparse[1], dtype, self.key.device)
            except ValueError as error:
                raise ValueError(f"{title_of(int(ordinal))}: {error}") from None
            gradients.append(entries)
            flags += [] if flag is None else [flag]
        self._entries = gradients
        counts = self.launchers[ELEMENTS].attach_entries(gradients, not self.key.is_lazy)
        self._make_results(Domain(Extent.ROW), counts)
        return flags

    def copy_calls(self, buffers: Sequence[Buffer], is_back: bool) -> list[Call]:
        calls: list[Call] = []
        for buffer, i, copy, its in (x for x in self._copies if x[0] in buffers):
            listed = self.batch.tasks[i].sparse
            if is_back and listed and self.key.is_lazy and buffer.extent > Extent.TENSOR:
                calls.append(partial(sparse.copy_rows, its, copy, self._entries[i], listed[1]))
            else:
                calls.append(partial(its.copy_, copy) if is_back else partial(copy.copy_, its))
        return calls

    def release(self) -> None:
        self.tensors, self.written, self._copies = [], [], []
        self._sparse = self._entries = ()
        for launcher in self.launchers.values():
            launcher.release()
        if not self.key.launcher_class.takes_addresses:  # it holds the stacks' memory itself
            for buffer in self.key.program.stacks:
                self.attach_at(buffer, torch.empty(0), np.zeros_like(self.ordinals))


def picker(indices: Indices | Ordinals) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A quick function that takes these rising places out of a sequence."""
    first, last = int(indices[0]), int(indices[-1])
    if last - first == len(indices) - 1:
        return operator.itemgetter(slice(first, last + 1))
    return operator.itemgetter(*indices.tolist() if isinstance(indices, np.ndarray) else indices)
