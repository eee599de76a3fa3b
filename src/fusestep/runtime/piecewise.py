"""One step that is taken a few parameters at a time, and what it owes at its end."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusestep.backends.launcher import Call
from fusestep.language.graph import F64
from fusestep.parameters import shards
from fusestep.runtime.atomic import run_atomically
from fusestep.runtime.inputs import Inputs
from fusestep.runtime.launch import Operands
from fusestep.runtime.outcome import Outcome
from fusestep.runtime.run import Run


class Piecewise:
    def __init__(self) -> None:
        self.written: set[Inputs] = set()  # the groups' floats are the same for all pieces
        self._home = torch.device("cpu")
        self.updated: list[int] = []
        self._squared_norms: list[Tensor] = []
        self._skips: list[Tensor] = []
        # Every piece reads shared state as the step found it, so one piece writes it, at the end.
        self._last: dict[frozenset[int], tuple[list[Call], object]] = {}

    def calls(self, run: Run, operands: list[Operands]) -> list[Call]:
        """What follows a piece's own writes."""
        if run.shared_names:
            kept_alive = run, [x.written for x in operands]
            self._last[frozenset(run.shared_names)] = run.lockstep.shared_calls(), kept_alive
        self._home = self._home if run.home.type == "cpu" else run.home
        squared, reasons = run.findings
        calls: list[Call] = [partial(self.updated.extend, run.ordinals)]
        for found, kept in ((squared, self._squared_norms), (reasons, self._skips)):
            kept += [torch.zeros_like(x) for x in found]
            calls += [partial(x.copy_, y) for x, y in zip(kept[::-1], found, strict=False)]
        return calls

    def finish(self, outcome: Outcome, group: Any | None) -> None:
        """`group` has the ranks over which the norm is summed, if there is a norm."""
        home = self._home

        def added(terms: list[Tensor]) -> list[Tensor]:
            return [torch.stack([x.to(home) for x in terms]).sum()] if terms else []

        squared = added(self._squared_norms)
        if group is not None:
            squared = squared or [torch.zeros((), dtype=F64, device=home)]
            shards.complete([shards.Partial(squared[0][None], "sum", (group,))])
        calls = [call for calls, _ in self._last.values() for call in calls]
        run_atomically(calls + outcome.calls(home, squared, added(self._skips)))
