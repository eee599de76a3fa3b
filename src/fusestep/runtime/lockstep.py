"""Takes buckets through their stages together, since a total spans them all, and ranks too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from fusestep import torch_private
from fusestep.compiler.program import Program
from fusestep.language.graph import F64, Buffer, Extent, Role, in_order
from fusestep.runtime import shards
from fusestep.runtime.bucket import Bucket


class Lockstep:
    """Works out the order of launches and collectives once, and repeats it at every step."""

    def __init__(self, buckets: Sequence[Bucket], home: torch.device, group: Any | None) -> None:
        for bucket in buckets:
            _check_reach(bucket, group)
        self._buckets, self._home, self._group = buckets, home, group
        self.totals: dict[str, Tensor] = {}
        self._actions: list[Callable[[], object]] = []
        self._next = dict.fromkeys(buckets, 0)
        self._pending = {total for bucket in buckets for total in bucket.program.terms}
        while self._advance(to_the_end=False) or self._add_totals():
            pass
        self._advance(to_the_end=True)
        if self._pending:
            raise ValueError(
                "the groups' variants of the rule need their totals in opposite orders"
            )

    def run(self) -> None:
        for action in self._actions:
            action()

    def _advance(self, to_the_end: bool) -> bool:
        """Runs each bucket up to its next reduction or missing total."""
        before, partials = len(self._actions), []
        for bucket in self._buckets:
            for stage in bucket.program.stages[self._next[bucket] :]:
                writes_shared = any(buffer.extent == Extent.SHARED for buffer in stage.writes)
                if self._pending.intersection(stage.reads) or (writes_shared and not to_the_end):
                    break
                index = self._next[bucket]
                self._actions.append(partial(bucket.launcher.run, index))
                self._next[bucket] += 1
                if found := bucket.partials(index):
                    partials += found
                    break
        if partials:
            self._actions.append(partial(shards.complete, partials))
        return len(self._actions) > before

    def _add_totals(self) -> bool:
        ready = sorted(filter(self._has_all_terms, self._pending), key=lambda total: total.name)
        if not ready:
            return False
        self._pending.difference_update(ready)
        devices = dict.fromkeys([self._home, *(bucket.kind.device for bucket in self._buckets)])
        sums = {device: torch.zeros(len(ready), dtype=F64, device=device) for device in devices}
        for i, total in enumerate(ready):
            self.totals[total.name] = sums[self._home][i]
            terms = []
            for bucket in self._buckets:
                bucket.launcher.attach(total, [sums[bucket.kind.device][i]] * len(bucket.active))
                if total in bucket.program.terms and not bucket.kind.is_stand_in:
                    terms.append(bucket.launcher.scratch[:, bucket.program.terms[total][1]])
            self._actions.append(partial(_add_up, terms, sums[self._home][i]))
        if self._group is not None:
            mine = shards.Partial(sums[self._home], "sum", (self._group,))
            self._actions.append(partial(shards.complete, [mine]))
        for device in list(devices)[1:]:
            self._actions.append(partial(sums[device].copy_, sums[self._home]))
        return True

    def _has_all_terms(self, total: Buffer) -> bool:
        return all(
            self._next[bucket] > bucket.program.terms[total][0]
            for bucket in self._buckets
            if total in bucket.program.terms
        )


def _check_reach(bucket: Bucket, group: Any | None) -> None:
    """Refuses reductions that would miss some elements, or count some twice."""
    sums_over_group = group is not None and bucket.program.terms
    if sums_over_group and any(shards.shares_ranks(group, x) for x in bucket.kind.tensor_groups):
        raise ValueError(
            f"{bucket.labels[0]} is a DTensor sharded over ranks of process_group, so a global "
            "norm would count it twice: name only ranks that hold other parameters"
        )
    flattened = (x for x in bucket.members if torch_private.is_fsdp1_shard(x.param))
    if _needs_whole_tensors(bucket.program) and (member := next(flattened, None)):
        raise ValueError(
            f"FSDP1 has flattened and cut {member.label}, so a reduction over the tensor or its "
            "rows would cover one piece: use FSDP2 (fully_shard)"
        )


@cache
def _needs_whole_tensors(program: Program) -> bool:
    """Whether a reduction reaches a parameter or state by another way than through a total."""
    reduced: set[tuple[Buffer, int]] = set()
    for store in (store for stage in program.stages for store in stage.stores):
        loads = {node.attr for node in in_order([store.value]) if node.op == "load"}
        if loads & reduced and (store.fold or store.buffer.role != Role.SCRATCH):
            return True
        if loads & reduced or store.fold:
            reduced.add((store.buffer, store.slot))
    return False


def _add_up(terms: Sequence[Tensor], total: Tensor) -> None:
    if len(terms) == 1 and terms[0].device == total.device:
        torch.sum(terms[0], 0, out=total)
    elif terms:
        torch.sum(torch.cat([term.to(total.device) for term in terms]), 0, out=total)
    else:
        total.zero_()
