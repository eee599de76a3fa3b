"""What steps report: the gradient's norm, statistics, and how many were skipped."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from fusestep.backends.launcher import Call
from fusestep.backends.transfer import is_capturing
from fusestep.compiler.options import SQUARED_NORMS, STATISTICS
from fusestep.language.graph import BOOL, F64, I64
from fusestep.language.reports import NORMS
from fusestep.optim.statistics import Statistics
from fusestep.parameters import shards
from fusestep.parameters.members import Members
from fusestep.runtime.runner import Runner


class Outcome:
    """Its tensors stay in place on the steps' device, for CUDA graphs."""

    def __init__(self) -> None:
        self.has_norm = self.could_skip = False
        self._runners: Sequence[Runner] = ()  # of the last step, whose scratch has its statistics
        self._steady: tuple[Runner, Any, list[Call]] | None = None  # with its `_record`
        self._names: dict[str, None] = {}
        self.skipped_steps = torch.zeros((), dtype=I64, device="cpu")
        self._move_to(torch.device("cpu"))

    def _move_to(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.norm = torch.zeros((), dtype=F64, device=device)
            self._is_skipped = torch.zeros((), dtype=BOOL, device=device)
            self.skipped_steps = self.skipped_steps.to(
                device, non_blocking=device.type != "cpu", copy=True
            )
        self._device = device

    def calls(self, runners: Sequence[Runner], group: Any | None = None) -> list[Call]:
        """What records a step. One that came in pieces has yet to sum its norm over the `group`."""
        is_whole = len(runners) == 1 and group is None
        if is_whole and self._steady and self._steady[0] is runners[0]:
            _, last, calls = self._steady
        else:
            self._steady = None
            last, calls = self._record(runners, group)
            self._steady = (runners[0], last, calls) if is_whole else None
        return [partial(vars(self).update, last), *calls]

    def _record(self, runners: Sequence[Runner], group: Any | None) -> tuple[Any, list[Call]]:
        """The attributes that the step leaves, and the calls that fill in its tensors."""
        home = runners[0].home if runners else self._device
        squares, skips = list[Any](), list[Any]()
        for runner in runners:
            home = home if runner.home.type == "cpu" else runner.home
            squares += [*filter(_is_given, map(runner.outputs.get, SQUARED_NORMS))][:1]
            skips += runner.skips
            self._names |= runner.reported
        if home != self._device:
            if is_capturing():
                raise ValueError("step once before capturing a CUDA graph")
            self._move_to(home)
        if len(runners) > 1 or group is not None:  # they have run by now
            squares, skips = _added(squares, home, group), _added(skips, home, None)
        last = {"has_norm": bool(squares), "could_skip": bool(skips), "_runners": runners}
        calls: list[Call] = []
        if squares:
            calls.append(partial(torch.sqrt, squares[0], out=self.norm))
        if skips:
            calls.append(partial(torch.logical_or, skips[0], skips[-1], out=self._is_skipped))
            calls += [partial(self._is_skipped.logical_or_, x) for x in skips[1:-1]]
            calls.append(partial(self.skipped_steps.add_, self._is_skipped))
        return last, calls

    def statistics(self, members: Members) -> Statistics:
        names = dict.fromkeys(NORMS if any(x[STATISTICS] for x in members.settings) else ())
        return Statistics(names | self._names, self._runners, members, self._device)

    def forget(self) -> None:
        self._runners, self._steady = (), None


_is_given = partial(operator.is_not, None)


def _added(terms: list[Any], device: torch.device, group: Any | None) -> list[Any]:
    if not terms and group is None:
        return []
    total = torch.stack([torch.zeros((), dtype=F64, device=device), *(x.to(device) for x in terms)])
    total = total.sum(0, keepdim=True)
    if group is not None:
        shards.complete([shards.Partial(total, "sum", (group,))])
    return [total[0]]
