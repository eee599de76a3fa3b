"""A plan, applied to the parameters that have a gradient. Its cost follows those alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusestep.compiler.compilation import CompiledRule
from fusestep.language.graph import Extent, Role
from fusestep.runtime import memory
from fusestep.runtime.inputs import Inputs
from fusestep.runtime.launch import Launch, Operands
from fusestep.runtime.lockstep import Lockstep
from fusestep.runtime.members import Members
from fusestep.runtime.memory import Form
from fusestep.runtime.plan import Plan
from fusestep.runtime.state import States


class Run:
    """Serves for as long as the same parameters have gradients."""

    def __init__(
        self,
        plan: Plan,
        ordinals: list[int],
        inputs_on: Callable[[torch.device], Inputs],
        process_group: Any | None,
    ) -> None:
        self.plan, self.ordinals = plan, ordinals
        active = np.array(ordinals, np.int64)
        buckets, rows = plan.places[:, active]
        # In the order of their first members, so that totals add alike whatever else is planned.
        used = {
            plan.buckets[i]: np.flatnonzero(buckets == i) for i in dict.fromkeys(buckets.tolist())
        }
        spans = [bucket.spans[:, rows[its]].ravel() for bucket, its in used.items()]
        self._spans = np.concatenate(spans)
        self._addresses = np.zeros_like(self._spans)
        self._ends = np.cumsum(list(map(len, spans)))
        self._checked = b""  # the addresses that are known not to overlap, and are attached
        self.inputs = {bucket.key.device: inputs_on(bucket.key.device) for bucket in used}
        self.launches = [
            Launch(
                bucket,
                active[its],
                its,
                rows[its],
                addresses,
                self.inputs[bucket.key.device].matrix,
            )
            for (bucket, its), addresses in zip(
                used.items(), np.split(self._addresses, self._ends[:-1]), strict=True
            )
        ]
        self._with_memory = slice(None) if self._spans.all() else np.flatnonzero(self._spans)
        self.home = next((x for x in self.inputs if x.type != "cpu"), torch.device("cpu"))
        self.lockstep = Lockstep(self.launches, self.home, process_group)
        # For each part with shared state: the groups that write it, and its names.
        self.sharing: dict[int, set[tuple[int, CompiledRule]]] = defaultdict(set)
        self.shared_names: dict[int, set[str]] = defaultdict(set)
        for (bucket, its), key in ((pair, pair[0].key) for pair in used.items()):
            if names := {x.name for x in bucket.operands if x.extent == Extent.SHARED}:
                self.shared_names[key.part] |= names
                self.sharing[key.part] |= {
                    (x, key.compiled) for x in bucket.groups[rows[its]].tolist()
                }

    def gather(
        self, params: Sequence[Tensor], grads: Sequence[Tensor], states: States, private: States
    ) -> list[Operands]:
        return [
            x.gather(params, grads, private if x.key.is_placeholder else states)
            for x in self.launches
        ]

    def holds(self, operands: Sequence[Operands]) -> bool:
        """Reads afresh all that the kernels rely on."""
        return all(map(Launch.holds, self.launches, operands))

    def load(self, operands: Sequence[Operands], members: Members) -> list[Tensor]:
        """After `holds`: the last checks, which change nothing. Returns flags that would skip."""
        addresses = self._addresses.tobytes()
        if has_moved := addresses != self._checked:
            self._checked = b""
            self._refuse_overlap(operands, members)
        flags = []
        for launch, its in zip(self.launches, operands, strict=True):
            flags += launch.load(its, members, has_moved)
        self._checked = addresses
        return flags

    def release(self) -> None:
        for launch in self.launches:
            launch.release()

    def refuse_unbacked(self, operands: Sequence[Operands], members: Members) -> None:
        for index in range(len(self._spans)):
            tensor, _, name, rule = self._operand(index, operands, members)
            memory.check_backed(tensor, f"{rule}: {name}")

    def _refuse_overlap(self, operands: Sequence[Operands], members: Members) -> None:
        starts = self._addresses[self._with_memory]
        ends = starts + self._spans[self._with_memory]
        if memory.are_apart(starts, ends):
            return
        places = np.arange(len(self._spans))[self._with_memory]
        is_written = np.concatenate(
            [
                np.repeat(
                    [x.role != Role.GRAD for x in launch.bucket.operands], len(launch.ordinals)
                )
                for launch in self.launches
            ]
        )
        for pair in memory.meeting_pairs(starts, ends, is_written[places]):
            indices = places[list(pair)]
            found = (self._operand(index, operands, members) for index in indices)
            (a, _, a_name, rule), (b, _, b_name, _) = sorted(found, key=lambda x: x[1] != Role.GRAD)
            # A gradient may be its own parameter: each element is read before it is written.
            is_own = a_name == f"the gradient of {b_name}" and a.data_ptr() == b.data_ptr()
            if not (is_own and Form.of(a).lies_like(Form.of(b))) and memory.share_elements(a, b):
                raise ValueError(
                    f"{rule}: {a_name} shares memory with {b_name}, so the result would depend on "
                    "the order of writes; list it once, or clone() it"
                )

    def _operand(
        self, index: int, operands: Sequence[Operands], members: Members
    ) -> tuple[Tensor, Role, str, str]:
        which = int(self._ends.searchsorted(index, side="right"))
        launch, place = self.launches[which], index - (self._ends[which - 1] if which else 0)
        operand, position = divmod(int(place), len(launch.ordinals))
        buffer, member = launch.bucket.operands[operand], members[int(launch.ordinals[position])]
        what = {Role.PARAM: "", Role.GRAD: "the gradient of "}.get(
            buffer.role, f"state {buffer.name!r} of "
        )
        return (
            operands[which].tensors[place],
            buffer.role,
            what + member.label,
            member.settings.rule.__name__,
        )
