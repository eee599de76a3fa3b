"""The tensors that share a program and a device, and so share each launch."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusestep.backends.launcher import Launcher, Listing
from fusestep.backends.transfer import on_device
from fusestep.compiler.compilation import CompiledRule
from fusestep.language.graph import F64, FACTS, INPUTS, Buffer, Extent, Role
from fusestep.runtime import sparse
from fusestep.runtime.errors import prefixed
from fusestep.runtime.inputs import Inputs
from fusestep.runtime.members import Member
from fusestep.runtime.memory import Written, as_matrix, dense_strides, lies_like
from fusestep.runtime.shards import Partial
from fusestep.runtime.state import Entry
from fusestep.runtime.watch import Operands, Watch

Strides = tuple[int, ...]


class Kind(NamedTuple):
    """What the members of a bucket have in common."""

    variant: CompiledRule
    device: torch.device
    launcher: type[Launcher]
    is_plain: bool  # ordinary memory, whose addresses mean something
    is_sharded: bool
    tensor_groups: tuple[Any, ...]  # the process groups that a reduction over a tensor spans
    row_groups: tuple[Any, ...]
    is_stand_in: bool  # holds a rank's place in collectives, and adds nothing to a total

    @property
    def can_rest(self) -> bool:
        """Whether a parameter will pass for its own gradient, as `Plan` needs while it has none."""
        return self.is_plain and not (self.is_sharded or self.variant.program.walk.is_sparse)


class Bucket:
    """After `activate`, a step calls `load`, the launcher's stages, and `finish`."""

    def __init__(
        self,
        kind: Kind,
        members: Sequence[Member],
        grads: Sequence[Tensor],
        entries: Sequence[Entry],
        inputs: Inputs,
    ) -> None:
        variant = kind.variant
        self.kind, self.members, self.program = kind, members, variant.program
        self.labels = [member.label for member in members]
        self._params = [member.param for member in members]
        operands = self.operands(grads, entries)
        self.watch = Watch(operands, self.labels) if kind.is_plain else None

        params = operands.columns[variant.param.buffer]
        self._shapes = [
            as_matrix(param.shape, param.is_complex(), sparse.row_dims(grad, variant))
            for param, grad in zip(params, grads, strict=True)
        ]
        facts = on_device(np.array(list(map(_facts, members)), np.float64), kind.device)
        self._given = {FACTS: facts.unbind(), INPUTS: [inputs.rows[x.group] for x in members]}
        strides = [dense_strides(param, variant.needs_logical_order) for param in params]
        self._awkward = {
            buffer: misfits
            for buffer, tensors in (operands.columns | {variant.grad: operands.dense_grads}).items()
            if (misfits := self._misfits(buffer, tensors, strides))
        }
        self.active: list[int] = []  # the members that have a gradient
        self._held: list[Any] = []  # memory that lives for one step
        self._copies: list[tuple[Tensor, Tensor]] = []

    def activate(self, active: list[int]) -> None:
        """Makes the launches cover these members, and leave the others alone."""
        if not active or active == self.active:
            self.active = active
            return
        self.active, self._pick, self._attached = active, picker(active), False
        shapes = self._pick(self._shapes)
        self.launcher = self.kind.launcher(self.program, self.kind.device, shapes)
        for buffer, tensors in self._given.items():
            self._attach(buffer, tensors)
        self._row_results: dict[Buffer, Tensor] = {}
        self._make_row_results([0 if self.program.walk.is_sparse else x.rows for x in shapes])

    def _attach(self, buffer: Buffer, tensors: Sequence[Tensor]) -> None:
        self.launcher.attach(buffer, self._pick(tensors))

    def operands(self, grads: Sequence[Any], entries: Sequence[Entry]) -> Operands:
        return Operands(self.kind.variant, self._params, grads, entries, self.kind.is_sharded)

    def _misfits(
        self, buffer: Buffer, tensors: Sequence[Tensor], strides: Sequence[Strides]
    ) -> dict[int, Strides]:
        """The members whose tensor needs a copy before a kernel can use it, and its strides."""
        misfits = {}
        for i, tensor in enumerate(tensors):
            own = strides[i] if buffer.extent == Extent.ELEMENT else dense_strides(tensor, True)
            own = (*own, 1)[: tensor.dim()]  # int8 codes have one more dimension, of size 1
            if tensor.device != self.kind.device or not lies_like(tensor, own):
                misfits[i] = own
        return misfits

    def _make_row_results(self, counts: Sequence[int]) -> None:
        for buffer in self.program.buffers:
            if buffer.role == Role.SCRATCH and buffer.extent == Extent.ROW:
                results = torch.empty(sum(counts), dtype=F64, device=self.kind.device)
                self._row_results[buffer] = results
                self.launcher.attach(buffer, results.split(list(counts)))

    def load(self, operands: Operands, written: Written) -> list[Tensor]:
        """Readies one step without changing anything. Returns flags that would veto it."""
        vetoes, grad, grads = [], self.kind.variant.grad, operands.grads
        if not self._attached:
            for buffer, tensors in operands.columns.items():
                self._attach(buffer, tensors)
        if self.program.walk.is_sparse:
            vetoes = self._list_rows(grads)
        else:
            moved = not self.watch or self.watch.check_moved_gradients(grads, written, self.active)
            if moved or not self._attached:
                self._attach(grad, grads)
        for buffer, misfits in self._awkward.items():
            tensors = list(grads if buffer == grad else operands.columns[buffer])
            for i in filter(misfits.__contains__, self.active):
                original = tensors[i].detach()
                tensors[i] = torch.empty_strided(
                    original.shape, misfits[i], dtype=original.dtype, device=self.kind.device
                ).copy_(original)
                if buffer != grad:
                    self._copies.append((original, tensors[i]))
            self._held.append(tensors)
            self._attach(buffer, tensors)
        return vetoes

    def _list_rows(self, grads: Sequence[Tensor]) -> list[Tensor]:
        listings: list[Listing] = []
        vetoes = []
        for label, grad in zip(self.labels, grads, strict=True):
            with prefixed(label):
                listing, veto = sparse.list_rows(grad, self.kind.variant, self.launcher)
            listings.append(listing)
            vetoes += [] if veto is None else [veto]
        self._held.append(listings)
        self.launcher.attach_listings(listings)
        self._make_row_results([len(listing.ids) for listing in listings])
        return vetoes

    def partials(self, stage: int) -> list[Partial]:
        """What a stage has reduced only over this rank's shards."""
        folds, kind = self.program.stages[stage].folds, self.kind
        scratch = self.launcher.scratch
        found = [
            Partial(scratch[:, x.slot], x.fold, kind.tensor_groups) for x in folds(Extent.TENSOR)
        ]
        found += [
            Partial(self._row_results[x.buffer], x.fold, kind.row_groups) for x in folds(Extent.ROW)
        ]
        return [partial for partial in found if partial.groups]

    def finish(self, operands: Operands) -> None:
        for original, copy in self._copies:
            original.copy_(copy)
        operands.tell_autograd(self._pick)
        self._held, self._copies = [], []
        self._attached = self.launcher.release()


def picker(indices: list[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A quick function that takes these places out of a sequence."""
    if indices == list(range(indices[0], indices[0] + len(indices))):
        return operator.itemgetter(slice(indices[0], indices[-1] + 1))
    return operator.itemgetter(*indices)


def _facts(member: Member) -> tuple[int, int, int, int]:
    """In the order of `Fact`."""
    param = member.param
    rows, width = as_matrix(param.shape, param.is_complex())
    offset = member.sharding.offset(param.shape) if member.sharding else 0
    return rows * width, width, member.ordinal, offset
