"""Takes launches through their stages together, since a total spans them all, and ranks too."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusestep.backends.launcher import Call
from fusestep.compiler.options import NONFINITE, SQUARED_NORMS
from fusestep.compiler.program import MatrixStage
from fusestep.language.graph import F64, Buffer, Extent, Role
from fusestep.parameters import shards
from fusestep.runtime.inputs import Inputs
from fusestep.runtime.launch import Launch
from fusestep.runtime.waves import Wave

_SERIAL_SUM = 1 << 14  # terms: PyTorch divides a longer sum among however many threads it has

Total = tuple[str, int]  # its name, and the part that it spans
ALL_PARTS = -1


class Lockstep:
    """Works out the order of stages and collectives once, and gives it again for every step."""

    def __init__(self, launches: Sequence[Launch], home: Inputs, group: Any | None) -> None:
        # A matrix function may raise, so those go first, while the least has changed.
        self._launches = sorted(launches, key=lambda launch: not isinstance(launch, Wave))
        self._home, self._skip, self._group = home.device, home.skip, group
        self._updated: list[Launch] = []  # in the order in which they write their parameters
        self.totals: dict[Total, Tensor] = {}
        self.has_folds = any(x.bucket.has_folds for x in launches)
        # Mostly `Launcher.calls` for some stage, with sums and collectives between those.
        self._order: list[Callable[[], list[Call]]] = []
        self._next = dict.fromkeys(launches, 0)
        self._pending = {_total(x, buffer) for x in launches for buffer in x.program.terms}
        while self._pending and (self._advance(to_the_end=False) or self._add_totals()):
            pass
        while self._advance(to_the_end=False):
            pass
        self._own = len(self._order)
        self._advance(to_the_end=True)
        if self._pending:
            raise ValueError(
                "the groups' settings make the rule need its totals in opposite orders"
            )

    def calls(self) -> list[Call]:
        return list(chain(*map(operator.call, self._order[: self._own])))

    def shared_calls(self) -> list[Call]:
        """The writes to shared state, which come after all that read it."""
        return list(chain(*map(operator.call, self._order[self._own :])))

    def squared_norm(self) -> list[Tensor]:
        """Where a step leaves it, if it has one."""
        names = ((name, ALL_PARTS) for name in SQUARED_NORMS)
        return [self.totals[x] for x in names if x in self.totals][:1]

    def reasons_to_skip(self) -> list[Tensor]:
        flags = self._skip, self.totals.get((NONFINITE, ALL_PARTS))
        return [flag for flag in flags if flag is not None]

    def _then(self, *calls: Call) -> None:
        self._order.append(partial(list, calls))

    def _advance(self, to_the_end: bool) -> bool:
        """Runs each launch up to its next reduction across ranks, or its next missing total."""
        before, partials = len(self._order), []
        for launch in self._launches:
            for stage in launch.program.stages[self._next[launch] :]:
                totals = (_total(launch, x) for x in stage.reads if x.role == Role.TOTAL)
                writes_shared = any(buffer.extent == Extent.SHARED for buffer in stage.writes)
                if self._pending.intersection(totals) or (writes_shared and not to_the_end):
                    break
                index, in_waves = self._next[launch], launch.program.in_waves
                # Waves share their scratch memory, so one that has begun never waits for others.
                if index in in_waves and self._pending:
                    break
                self._add_stage(launch, index)
                found = launch.partials(index) if launch.key.is_sharded else []
                if found and index in in_waves[:-1]:
                    self._then(partial(shards.complete, found))
                elif found:
                    partials += found
                    break
        if partials:
            self._then(partial(shards.complete, partials))
        return len(self._order) > before

    def _add_stage(self, launch: Launch, index: int) -> None:
        stage = launch.program.stages[index]
        if isinstance(launch, Wave) and isinstance(stage, MatrixStage):
            so_far = tuple(self._updated), self.reasons_to_skip()
            self._order.append(partial(launch.function_calls, stage, *so_far))
        else:
            self._order.append(partial(launch.launcher.calls, index))
        if any(buffer.role == Role.PARAM for buffer in stage.writes):
            self._updated.append(launch)
        self._next[launch] += 1

    def _add_totals(self) -> bool:
        ready = sorted(filter(self._has_all_terms, self._pending))
        if not ready:
            return False
        self._pending.difference_update(ready)
        devices = dict.fromkeys([self._home, *(launch.key.device for launch in self._launches)])
        sums = {device: torch.zeros(len(ready), dtype=F64, device=device) for device in devices}
        for i, total in enumerate(ready):
            self.totals[total], terms = sums[self._home][i], []
            for launch, buffer in self._users(total):
                offsets = np.full(len(launch.ordinals), i)
                launch.launcher.attach_at(buffer, sums[launch.key.device], offsets)
                if not launch.key.is_placeholder:
                    terms.append(launch.scratch[:, launch.program.terms[buffer][1]])
            self._add_up(terms, self.totals[total])
        if self._group is not None:
            mine = shards.Partial(sums[self._home], "sum", (self._group,))
            self._then(partial(shards.complete, [mine]))
        self._then(*(partial(sums[x].copy_, sums[self._home]) for x in list(devices)[1:]))
        return True

    def _users(self, total: Total) -> list[tuple[Launch, Buffer]]:
        pairs = ((launch, buffer) for launch in self._launches for buffer in launch.program.terms)
        return [pair for pair in pairs if _total(*pair) == total]

    def _has_all_terms(self, total: Total) -> bool:
        return all(self._next[x] > x.program.terms[buffer][0] for x, buffer in self._users(total))

    def _add_up(self, terms: Sequence[Tensor], total: Tensor) -> None:
        if len(terms) == 1 and terms[0].device == total.device:
            joined = terms[0]
        else:
            joined = total.new_zeros(sum(map(len, terms)))
            places = joined.split(list(map(len, terms))) if terms else ()
            self._then(*(partial(x.copy_, term) for x, term in zip(places, terms, strict=True)))
        if len(joined) <= _SERIAL_SUM:
            self._then(partial(torch.sum, joined, 0, out=total))
            return
        pieces = joined.split(_SERIAL_SUM)
        subtotals = total.new_zeros(len(pieces))
        self._then(*(partial(torch.sum, x, 0, out=subtotals[i]) for i, x in enumerate(pieces)))
        self._add_up([subtotals], total)


def _total(launch: Launch, buffer: Buffer) -> Total:
    """The options' totals span all parts, and a rule's own only its part."""
    spans_all = buffer.name in (*SQUARED_NORMS, NONFINITE)
    return buffer.name, ALL_PARTS if spans_all else launch.key.part
