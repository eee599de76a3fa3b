"""Steps parameter groups with a rule, keeping the last plan for as long as it holds."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from fusestep.backends.choice import requested
from fusestep.backends.transfer import is_capturing
from fusestep.compiler.options import NONFINITE, SQUARED_NORMS, Options
from fusestep.compiler.settings import Settings
from fusestep.language.graph import F64, I64
from fusestep.runtime import shards
from fusestep.runtime.members import Member, members_of
from fusestep.runtime.plan import Plan, Scaling, States

Groups = Sequence[Mapping[str, Any]]

_gradient = operator.attrgetter("grad")


class Engine:
    def __init__(self, rule: type[Options], process_group: Any | None = None) -> None:
        self.rule, self.process_group = rule, process_group
        self.grad_norm: Tensor | None = None
        with torch.inference_mode(False):
            self.skipped_steps = torch.zeros((), dtype=I64, device="cpu")
        self.plan: Plan | None = None
        self._plan_key: object = None
        self._settings: list[Settings] = []
        self._stand_ins: list[Tensor] = []
        self._norm: Tensor | None = None  # kept in place, for CUDA graphs

    def settings(self, groups: Groups) -> list[Settings]:
        if len(groups) != len(self._settings):
            self._settings, self.plan = [Settings(self.rule, group) for group in groups], None
        for settings, group in zip(self._settings, groups, strict=True):
            settings.refresh(group)
        return self._settings

    def step(self, groups: Groups, states: States, scaling: Scaling) -> None:
        if not groups:
            return
        self.settings(groups)
        lists = [group["params"] for group in groups]
        params = list(chain(*lists))
        stand_ins = self._stand_ins_for(len(groups), params)
        params, grads = params + stand_ins, [*map(_gradient, params), *stand_ins]
        key = (
            requested.get(),
            torch.is_inference_mode_enabled(),
            scaling.grad_scale is None,
            scaling.found_inf is None,
            list(map(len, lists)),
        )
        # A plan that fails is not used again. A captured step gets one of its own, since each
        # replay writes its tables again.
        last, self.plan, capturing = self.plan, None, is_capturing()
        plan = None
        if last and not capturing:
            # A fresh plan says what is wrong, unless the fault is with a parameter that rests.
            with suppress(ValueError):
                if key == self._plan_key and last.take(params, grads, states):
                    last.load(scaling)
                    plan = last
                elif resting := last.might_rest(params, grads):
                    plan = self._loaded_plan(groups, grads, states, scaling, resting)
        plan = plan or self._loaded_plan(groups, grads, states, scaling)
        plan.run(states)
        self._report(plan)
        self.plan, self._plan_key = None if capturing else plan, key

    def _loaded_plan(
        self,
        groups: Groups,
        grads: Sequence[Tensor | None],
        states: States,
        scaling: Scaling,
        resting: Sequence[int] = (),
    ) -> Plan:
        members, stand_ins = members_of(groups), self._stand_ins[: len(groups)]
        members += [
            Member(x, i, len(members) + i, is_stand_in=True) for i, x in enumerate(stand_ins)
        ]
        _put_last(stand_ins, states)
        plan = Plan(self._settings, members, grads, states, scaling, self.process_group, resting)
        if plan.buckets:
            self._move_reports(plan.home)
        plan.load(scaling)
        return plan

    def _stand_ins_for(self, groups: int, params: Sequence[Tensor]) -> list[Tensor]:
        """An empty tensor in each group, so that a rank without gradients joins the collectives."""
        while self.process_group is not None and len(self._stand_ins) < groups:
            device = params[0].device if params else shards.usual_device(self.process_group)
            self._stand_ins.append(torch.empty(0, device=device))
        return self._stand_ins[:groups]

    def _move_reports(self, device: torch.device) -> None:
        if self._norm is not None and self._norm.device == device:
            return
        if is_capturing():
            raise ValueError(f"{self.rule.__name__}: step once before capturing a CUDA graph")
        with torch.inference_mode(False):
            self._norm = torch.zeros((), dtype=F64, device=device)
            self.skipped_steps = self.skipped_steps.to(
                device, non_blocking=device.type != "cpu", copy=True
            )

    def _report(self, plan: Plan) -> None:
        totals, self.grad_norm = plan.lockstep.totals, None
        if not (totals or plan.skippable):
            return
        squared = next((totals[name] for name in SQUARED_NORMS if name in totals), None)
        self.grad_norm = None if squared is None else torch.sqrt(squared, out=self._norm)
        reasons = [plan.inputs[plan.home].vetoed] if plan.skippable else []
        reasons += [totals[NONFINITE]] if NONFINITE in totals else []
        if reasons:
            self.skipped_steps += sum(reasons[1:], reasons[0]) != 0


def _put_last(stand_ins: Sequence[Tensor], states: States) -> None:
    """The first copy of shared state counts, and a checkpoint fills only the parameters' copies."""
    for stand_in in stand_ins:
        if stand_in in states:
            states[stand_in] = states.pop(stand_in)
