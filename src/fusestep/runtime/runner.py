"""Gives a schedule its memory and kernels, and turns it into the calls that make a step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, Protocol, cast

import numpy as np
import torch
from torch import Tensor

from fusestep.backends.cpu.inspection import version_incrementer
from fusestep.backends.cpu.launcher import CpuLauncher
from fusestep.backends.cpu.overlap import Ranges
from fusestep.backends.launcher import Call
from fusestep.compiler.program import MatrixStage
from fusestep.host import pool
from fusestep.language.graph import F64, Buffer, Extent, Role
from fusestep.parameters import shards
from fusestep.parameters.memory import OPAQUE, Form, address_of, check_backed, share_elements
from fusestep.runtime.batches import Batch
from fusestep.runtime.functions import Functions
from fusestep.runtime.inputs import Floats, Inputs
from fusestep.runtime.launch import Launch
from fusestep.runtime.schedule import (
    Collective,
    Copy,
    Function,
    Item,
    Kernel,
    Schedule,
    Sum,
    folds_across_ranks,
)

_SERIAL_SUM = 1 << 14  # terms: PyTorch divides a longer sum among however many threads it has

_KEPT_BYTES = 2 << 20  # of scratch memory, which would take longer to set up again than to use


class Names(Protocol):
    """What errors call the parameters with these ordinals."""

    def title(self, ordinal: int, operand: str = "") -> str: ...
    def describe(self, ordinals: Sequence[int]) -> str: ...


class Runner:
    """`take` the tensors, `load` them, make the calls that this returns, and `release` them.

    It serves for as long as the same parameters are stepped, and their tensors keep their forms.
    """

    def __init__(
        self,
        schedule: Schedule,
        floats: Sequence[Floats],
        can_skip: bool = False,
        process_group: Any | None = None,
        keeps_scratch: bool = False,
    ) -> None:
        """Totals also span the `process_group`. Scratch memory is kept only if it is small."""
        self.schedule, batches = schedule, schedule.batches
        devices = dict.fromkeys(x.bucket.key.device for x in batches)
        self.inputs = {device: Inputs(floats, device, can_skip) for device in devices}
        self.home = next((x for x in devices if x.type != "cpu"), torch.device("cpu"))

        # One address for each operand of each parameter, which the guards fill in.
        spans = [x.bucket.spans.take(x.rows, 1) for x in batches]
        self._addresses, start = np.zeros(sum(x.size for x in spans), np.int64), 0
        self._checked = b""  # the addresses that are known to be apart, and are attached
        self.launches, is_written = {}, []
        for batch, its in zip(batches, spans, strict=True):
            key, addresses = batch.bucket.key, self._addresses[start : start + its.size]
            self.launches[batch] = Launch(batch, addresses, self.inputs[key.device].matrix)
            is_written.append(np.repeat([x.role != Role.GRAD for x in key.operands], its.shape[1]))
            start += its.size
        self._ranges = Ranges(self._addresses, np.concatenate(spans, None), np.hstack(is_written))

        self._increment_versions = version_incrementer(len(self._addresses))
        self.outputs: dict[str, Tensor] = {}  # where a step leaves the totals that it reports
        sums = (x for x in schedule.items if isinstance(x, Sum))
        self._sums = {item: self._sum_calls(item, process_group) for item in sums}
        self.across_ranks = [x.totals for x in self._sums if process_group is not None]
        programs = [x.bucket.program for x in batches]
        self.reported = {name: None for x in programs for name in x.reports}
        vetoes = {name: self.outputs[name] for x in programs for name in x.vetoes}
        flags = self.inputs[self.home].skip, *vetoes.values()
        self.skips = [x for x in flags if x is not None]  # a step is skipped if any is not zero
        self.has_folds = any(x.has_folds for x in programs)
        self._sparse = [x for x in self.launches.values() if x.key.program.walk.is_sparse]
        self._needs_memory = any(x.stacks or x.bucket.has_copies for x in batches)
        forms = (form for x in batches if x.copy_bytes for task in x.tasks for form in task.forms)
        self._has_opaque_addresses = any(form.device.type == OPAQUE for form in forms)
        is_on_cpu = all(x.bucket.key.launcher_class is CpuLauncher for x in batches)
        has_much = any(x.copy_bytes or x.stack_bytes > _KEPT_BYTES * keeps_scratch for x in batches)
        self._is_static = is_on_cpu and not (self._sparse or has_much)
        self._calls: dict[int, list[Call]] = {}  # where they stay the same, for so many threads
        self._floats_and_names: Any = None  # from `load` to `release`
        self._stacks: dict[Batch, dict[Buffer, Tensor]] = {}

    def take(
        self, params: Sequence[Tensor], grads: Sequence[Any], entries: Sequence[Mapping[str, Any]]
    ) -> bool:
        """The guard: reads afresh all that the kernels rely on. `entries` have the states."""
        holds = True
        for launch in self.launches.values():
            holds &= launch.take(params, grads, entries)
        return holds

    def load(
        self,
        floats: Sequence[Floats],
        names: Names,
        grad_scale: Tensor | None = None,
        skips: Sequence[Tensor] = (),
    ) -> list[Call]:
        """After `take`: the last checks, and the step's calls. Changes nothing of the user's."""
        if self._has_opaque_addresses:  # whose kernels run on copies
            self._addresses[:] = [address_of(tensor) for tensor, _, _ in self._operands()]
        addresses = self._addresses.tobytes()
        if has_moved := addresses != self._checked:
            self._checked = b""
            if not self._ranges.are_apart():
                self._refuse_overlap(names)
        is_kept = self._is_static and self._stacks
        calls, copies = [], self._allocate() if self._needs_memory and not is_kept else None
        for launch in self.launches.values():
            launch.load(has_moved, copies[launch.key.device] if copies else None)
            # Before the writes, so that autograd also hears of those of a step that raises.
            calls.append(partial(self._increment_versions, launch.written))
        self._checked = addresses
        for launch in self._sparse:
            skips = [*skips, *launch.load_entries(names.title)]
        for inputs in self.inputs.values():
            inputs.write(floats, grad_scale, skips)
        self._floats_and_names = floats, names
        # A steady step on a CPU reuses the calls of its kernels.
        return calls + (self._calls.get(pool.team()) or self.calls())

    def calls(self) -> list[Call]:
        """The schedule's own, on the tensors that were loaded last."""
        calls = [x for item in self.schedule.items for x in self._calls_of(item)]
        self._calls = {pool.team(): calls} if self._is_static else {}
        return calls

    def release(self) -> None:
        self._floats_and_names = None
        self._stacks = self._stacks if self._is_static else {}
        for launch in self.launches.values():
            launch.release()

    def _allocate(self) -> dict[torch.device, Tensor]:
        """The batches use this memory in turn."""
        copies, stacks = {}, {}
        for device in self.inputs:
            batches = [x for x in self.launches if x.bucket.key.device == device]
            sizes = max(x.stack_bytes for x in batches), max(x.copy_bytes for x in batches)
            empty = partial(torch.empty, dtype=torch.uint8, device=device)
            memory, copies[device] = map(empty, sizes)
            for batch in batches:
                stacks[batch] = {x: memory[at].view(x.dtype) for x, at in batch.stacks.items()}
                for buffer, its in stacks[batch].items():
                    offsets = batch.exchanges[buffer.sides].offsets
                    self.launches[batch].attach_at(buffer, its, offsets)
        self._stacks = stacks
        return copies

    def _calls_of(self, item: Item) -> list[Call]:
        match item:
            case Kernel(batch, _, domain, number):
                return self.launches[batch].launchers[domain].calls(number)
            case Copy(batch, buffers, is_back):
                return self.launches[batch].copy_calls(buffers, is_back)
            case Function(batch, index):
                stage = cast(MatrixStage, batch.bucket.program.stages[index])
                return [partial(self._call, item, Functions(batch, stage, self._stacks[batch]))]
            case Collective():
                return [partial(shards.complete, self._partials(item))]
            case Sum():
                return self._sums[item]

    def _call(self, item: Function, functions: Functions) -> None:
        (floats, names), groups = self._floats_and_names, item.batch.bucket.key.process_groups
        try:
            functions(
                floats, self.skips, [x for _, x in groups if x in self.schedule.process_groups]
            )
        except Exception as error:
            earlier = self.schedule.items[: self.schedule.items.index(item)]
            done = dict.fromkeys(x.batch for x in earlier if isinstance(x, Kernel) and _updates(x))
            ordinals = [i for x in done for i in self.launches[x].ordinals.tolist()]
            error.add_note(
                f"This came from the matrix function {functions.stage.name}. The step had updated "
                + names.describe(ordinals)
            )
            raise

    def _partials(self, item: Collective) -> list[shards.Partial]:
        """In an order that does not depend on where this rank has cut its batches."""
        found: dict[object, list[shards.Partial]] = {}
        for batch, index in item.stages:
            launch = self.launches[batch]
            stage = launch.key.program.stages[index]
            for store, groups in folds_across_ranks(stage, launch.key.process_groups):
                is_scalar = store.buffer.extent == Extent.TENSOR
                values = (
                    launch.scratch[:, store.slot] if is_scalar else launch.results[store.buffer]
                )
                partial = shards.Partial(values, store.fold, groups)
                found.setdefault((batch.bucket, store), []).append(partial)
        return list(chain(*found.values()))

    def _sum_calls(self, item: Sum, process_group: Any | None) -> list[Call]:
        devices, calls = dict.fromkeys([self.home, *self.inputs]), []
        sums = {
            device: torch.zeros(len(item.totals), dtype=F64, device=device) for device in devices
        }
        for i, total in enumerate(item.totals):
            terms = []
            for batch, buffer in self.schedule.terms_of(total):
                launch = self.launches[batch]
                launch.attach_at(buffer, sums[launch.key.device], np.full(len(batch.rows), i))
                if not launch.key.is_placeholder or buffer.name in launch.key.program.vetoes:
                    terms.append(launch.scratch[:, launch.key.program.terms[buffer][1]])
            calls += _adding(terms, sums[self.home][i])
            self.outputs |= {total[0]: sums[self.home][i]} if total[1] is None else {}
        if process_group is not None:
            mine = shards.Partial(sums[self.home], "sum", (process_group,))
            calls.append(partial(shards.complete, [mine]))
        return calls + [partial(sums[x].copy_, sums[self.home]) for x in list(devices)[1:]]

    def refuse_unbacked(self, names: Names) -> None:
        """After a `take` that has failed, though its plan was made for these very tensors."""
        for tensor, buffer, ordinal in self._operands():
            check_backed(tensor, names.title(ordinal, _words_for(buffer)))

    def _refuse_overlap(self, names: Names) -> None:
        operands = self._operands()
        for (a, x, i), (b, y, j) in ((operands[m], operands[n]) for m, n in self._ranges.meeting()):
            # A gradient may be its own parameter: each element is read before it is written.
            is_own = (x.role, y.role, i, a.data_ptr()) == (Role.GRAD, Role.PARAM, j, b.data_ptr())
            if not (is_own and Form.of(a).lies_like(Form.of(b))) and share_elements(a, b):
                raise overlap(names.title(i, _words_for(x)), names.title(j, _words_for(y)))

    def _operands(self) -> list[tuple[Tensor, Buffer, int]]:
        """In the order of the addresses."""
        found = []
        for launch in self.launches.values():
            places = [(x, i) for x in launch.key.operands for i in launch.ordinals.tolist()]
            found += [(x, *place) for x, place in zip(launch.tensors, places, strict=True)]
        return found


def overlap(first: str, second: str) -> ValueError:
    return ValueError(
        f"{first} shares memory with {second.partition(': ')[2]}, so the result would depend on "
        "the order of writes; list it once, or clone() it"
    )


def _updates(kernel: Kernel) -> bool:
    writes = kernel.batch.bucket.program.stages[kernel.stage].writes
    return any(x.role in (Role.PARAM, Role.STATE) for x in writes)


def _words_for(buffer: Buffer) -> str:
    usual = {Role.PARAM: "", Role.GRAD: "the gradient of "}
    return usual.get(buffer.role, f"state {buffer.name!r} of ")


def _adding(terms: Sequence[Tensor], total: Tensor) -> list[Call]:
    calls: list[Call] = []
    if len(terms) == 1 and terms[0].device == total.device:
        joined = terms[0]
    else:
        joined = total.new_zeros(sum(map(len, terms)))
        places = joined.split(list(map(len, terms))) if terms else ()
        calls += [partial(x.copy_, term) for x, term in zip(places, terms, strict=True)]
    if len(joined) <= _SERIAL_SUM:
        return [*calls, partial(torch.sum, joined, 0, out=total)]
    pieces = joined.split(_SERIAL_SUM)
    subtotals = total.new_zeros(len(pieces))
    calls += [partial(torch.sum, x, 0, out=subtotals[i]) for i, x in enumerate(pieces)]
    return calls + _adding([subtotals], total)
