"""A plan, applied to the parameters that have a gradient. Its cost follows those alone."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusestep.backends.cpu.overlap import Ranges
from fusestep.compiler.compiled import CompiledRule
from fusestep.language.graph import Buffer, Extent, Role
from fusestep.parameters.members import Member, Members
from fusestep.parameters.memory import Form, check_backed, share_elements
from fusestep.parameters.state import States, entries_for
from fusestep.runtime import refusals
from fusestep.runtime.inputs import Inputs
from fusestep.runtime.launch import Launch, Operands, picker
from fusestep.runtime.lockstep import Lockstep
from fusestep.runtime.plan import Ordinals, Plan
from fusestep.runtime.waves import Scratch, Wave, divided


class _Operand(NamedTuple):
    tensor: Tensor
    buffer: Buffer
    member: Member

    def __str__(self) -> str:
        what = {Role.PARAM: "", Role.GRAD: "the gradient of "}
        return what.get(self.buffer.role, f"state {self.buffer.name!r} of ") + self.member.label

    @property
    def title(self) -> str:
        return f"{self.member.settings.rule.__name__}: {self}"


class Run:
    """Serves for as long as the same parameters have gradients."""

    def __init__(
        self,
        plan: Plan,
        ordinals: Ordinals,
        inputs_on: Callable[[torch.device], Inputs],
        process_group: Any | None,
    ) -> None:
        self.ordinals = ordinals
        active = np.array(ordinals, np.int64)
        self._pick = picker(active)
        subsets = [wave for subset in plan.subsets(active) for wave in divided(*subset)]
        self.inputs = {bucket.key.device: inputs_on(bucket.key.device) for bucket, *_ in subsets}
        self.home = next((x for x in self.inputs if x.type != "cpu"), torch.device("cpu"))

        # One address for each operand of each member, which the guards fill in.
        spans = np.concatenate([bucket.spans.take(rows, 1).ravel() for bucket, _, rows in subsets])
        self._addresses, is_written = np.zeros_like(spans), np.ones(len(spans), bool)
        self._checked = b""  # the addresses that are known to be apart, and are attached
        self.launches: list[Launch] = []
        start, scratch = 0, {device: Scratch(device) for device in self.inputs}
        for bucket, positions, rows in subsets:
            end, inputs = start + len(bucket.operands) * len(rows), self.inputs[bucket.key.device]
            addresses = self._addresses[start:end]
            arguments = bucket, active[positions], positions, rows, addresses, inputs.matrix
            self.launches.append(
                Wave(scratch[bucket.key.device], *arguments)
                if bucket.program.matrix_stages
                else Launch(*arguments)
            )
            is_written[end - len(rows) : end] = bucket.operands[-1].role != Role.GRAD
            start = end
        self._ranges = Ranges(self._addresses, spans, is_written)
        self.lockstep = Lockstep(self.launches, self.inputs[self.home], process_group)
        self.findings = self.lockstep.squared_norm(), self.lockstep.reasons_to_skip()

        # For each part with shared state: its names, and the groups that write it.
        self.shared_names: dict[int, set[str]] = defaultdict(set)
        self.sharing: dict[int, set[tuple[int, CompiledRule]]] = defaultdict(set)
        for bucket, _, rows in subsets:
            if names := {x.name for x in bucket.operands if x.extent == Extent.SHARED}:
                part, compiled = bucket.key.part, bucket.key.compiled
                self.shared_names[part] |= names
                self.sharing[part] |= {(group, compiled) for group in bucket.groups[rows].tolist()}

    def gather(
        self,
        members: Members,
        grads: Sequence[Tensor],
        states: States,
        of_placeholders: States,
    ) -> list[Operands]:
        params = self._pick(members.params)
        entries = entries_for(params, states)
        if members.placeholders:
            first = bisect_left(self.ordinals, members.count)
            entries[first:] = entries_for(params[first:], of_placeholders)
        return [launch.gather(params, grads, entries) for launch in self.launches]

    def holds(self, operands: Sequence[Operands]) -> bool:
        """The guard: reads afresh all that the kernels rely on."""
        return all(map(Launch.holds, self.launches, operands))

    def load(self, operands: Sequence[Operands], members: Members) -> list[Tensor]:
        """After `holds`: the last checks, which change nothing. Returns flags that would skip."""
        addresses = self._addresses.tobytes()
        if has_moved := addresses != self._checked:
            self._checked = b""
            if not self._ranges.are_apart():
                self._refuse_overlap(self._each(operands, members))
        flags = []
        for launch, its in zip(self.launches, operands, strict=True):
            flags += launch.load(its, members, has_moved)
        self._checked = addresses
        return flags

    def release(self) -> None:
        for launch in self.launches:
            launch.release()

    def refuse_unbacked(self, operands: Sequence[Operands], members: Members) -> None:
        for operand in self._each(operands, members):
            check_backed(operand.tensor, operand.title)

    def _refuse_overlap(self, operands: Sequence[_Operand]) -> None:
        for a, b in ((operands[i], operands[j]) for i, j in self._ranges.meeting()):
            # A gradient may be its own parameter: each element is read before it is written.
            is_own = (a.buffer.role, b.buffer.role) == (Role.GRAD, Role.PARAM) and (
                (a.member.ordinal, a.tensor.data_ptr()) == (b.member.ordinal, b.tensor.data_ptr())
                and Form.of(a.tensor).lies_like(Form.of(b.tensor))
            )
            if not is_own and share_elements(a.tensor, b.tensor):
                raise refusals.overlap(a.title, str(b))

    def _each(self, operands: Sequence[Operands], members: Members) -> list[_Operand]:
        """In the order of the addresses."""
        found = []
        for launch, its in zip(self.launches, operands, strict=True):
            own = [members[ordinal] for ordinal in launch.ordinals.tolist()]
            places = [(buffer, member) for buffer in launch.bucket.operands for member in own]
            found += [_Operand(x, *place) for x, place in zip(its.tensors, places, strict=True)]
        return found
