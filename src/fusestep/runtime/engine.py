"""Steps parameter groups, each with its own rule, keeping the plan for as long as it holds."""

from __future__ import annotations

import operator
import threading
from collections.abc import Sequence
from functools import partial
from itertools import compress, count, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep.backends.choice import requested
from fusestep.backends.cpu.inspection import version_incrementer
from fusestep.backends.launcher import Call
from fusestep.backends.transfer import is_capturing
from fusestep.compiler import settings as settings_module
from fusestep.compiler.settings import Part, Settings
from fusestep.runtime import refusals, shards
from fusestep.runtime.atomic import run_atomically
from fusestep.runtime.inputs import Inputs
from fusestep.runtime.launch import Operands
from fusestep.runtime.members import Groups, Members
from fusestep.runtime.outcome import Outcome
from fusestep.runtime.plan import Conditions, Plan
from fusestep.runtime.planner import Planner
from fusestep.runtime.run import Run
from fusestep.runtime.state import StateOwner, States, Transaction

PART = (
    "fusestep:part"  # the key of a group that says which rule it follows, where there are several
)


class Scaling(NamedTuple):
    """What `GradScaler` leaves to the step."""

    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None


class Engine:
    def __init__(self, parts: Sequence[Part], process_group: Any | None = None) -> None:
        self.parts, self.process_group = parts, process_group
        self.lock = threading.RLock()  # steps, saving and loading take turns
        self.state_owner, self.outcome = StateOwner(), Outcome()
        self.was_captured = False  # a CUDA graph holds the addresses of the state
        self.plan: Plan | None = None
        self.run: Run | None = None  # the last one
        self._settings: list[Settings] = []
        self._placeholders: list[Tensor] = []
        self._has_remote_ids = self._is_stepping = False

    def members(self, groups: Groups) -> Members:
        """Reads the groups again."""
        if [group.get(PART, 0) for group in groups] != [x.part for x in self._settings]:
            self._settings, self.plan = [self.settings_of(group) for group in groups], None
        for settings, group in zip(self._settings, groups, strict=True):
            settings.refresh(group)
        while self.process_group is not None and len(self._placeholders) < len(groups):
            first = next((x for group in groups for x in group["params"] if not x.is_meta), None)
            device = shards.usual_device(self.process_group) if first is None else first.device
            self._placeholders.append(torch.empty(0, device=device))
        return Members(groups, self._settings, self._placeholders[: len(groups)])

    def settings_of(self, group: Any) -> Settings:
        index = group.get(PART, 0)
        return Settings(self.parts[index], group, index)

    def transaction(self, members: Members, states: States) -> Transaction:
        return Transaction(self.state_owner, members, states)

    def forget(self) -> None:
        """After a checkpoint has replaced the groups' values and the state."""
        self._settings, self.plan, self.state_owner = [], None, StateOwner()

    def step(
        self, members: Members, grads: Sequence[Tensor | None], states: States, scaling: Scaling
    ) -> None:
        """Updates the parameters whose gradient is not None."""
        is_active = list(map(operator.is_not, grads, repeat(None)))
        active: list[Any] = list(compress(grads, is_active))
        self.update(members, list(compress(count(), is_active)), active, states, scaling)

    def update(
        self,
        members: Members,
        ordinals: list[int],
        grads: Sequence[Tensor],
        states: States,
        scaling: Scaling,
    ) -> None:
        """Steps these parameters, whose ordinals rise. The caller holds the lock."""
        if self._is_stepping:
            raise RuntimeError("a step cannot begin in the middle of another of the same optimizer")
        if not ordinals:
            self.outcome.has_norm = False
            return
        # A captured step gets a plan of its own, since each replay writes its tables again.
        capturing, run = is_capturing(), None
        try:
            self._is_stepping, self.plan = True, None if capturing else self.plan
            run, operands, calls = self._planned(members, ordinals, grads, states, scaling)
            for uses in run.sharing.values():
                refusals.check_agreement(uses, members.settings)
            skips = run.load(operands, members)
            skips += [] if scaling.found_inf is None else [scaling.found_inf]
            for inputs in run.inputs.values():
                inputs.write(members.settings, scaling.grad_scale, skips)
            calls += run.lockstep.calls()
            calls += self.outcome.calls(run)
            calls += [partial(version_incrementer(), x.written) for x in operands]
            self.was_captured |= capturing
            run_atomically(calls, has_numpy=run.lockstep.has_folds)
        finally:
            self._is_stepping, self.plan = False, None if capturing else self.plan
            if run:
                run.release()

    def _planned(
        self,
        members: Members,
        ordinals: list[int],
        grads: Sequence[Tensor],
        states: States,
        scaling: Scaling,
    ) -> tuple[Run, list[Operands], list[Call]]:
        """The run, its tensors, and the call that installs new state if there is any."""
        owner, plan = self.state_owner, self._plan_for(members, scaling)
        if run := self._run_of(plan, ordinals, members):
            operands = run.gather(members.params, grads, states, owner.of_placeholders)
            shared = run.shared_names.items()
            if run.holds(operands) and all(
                owner.has_one_copy(names, part, members, states) for part, names in shared
            ):
                return run, operands, []

        self._has_remote_ids |= any(
            x.is_sparse and not settings_module.host_can_read(x) for x in grads
        )
        plan, transaction = self._plan_for(members, scaling), self.transaction(members, states)
        with torch.inference_mode(False), torch.no_grad():  # state outlives the mode
            plan = self.plan = self._planner.extend(plan, members, ordinals, grads, transaction)
        run = self._run_of(plan, ordinals, members)
        assert run
        operands = run.gather(members.params, grads, transaction.entries, transaction.entries)
        if not run.holds(operands):
            run.refuse_unbacked(operands, members)
            raise RuntimeError("a parameter, gradient or state was changed while the step began")
        return run, operands, [partial(transaction.commit)]

    def _plan_for(self, members: Members, scaling: Scaling) -> Plan:
        settings = members.settings
        conditions = Conditions(
            requested.get(),
            members.ends,
            [one.structure for one in settings],
            scaling.grad_scale is not None,
            scaling.found_inf is not None or self._has_remote_ids,
        )
        if not (self.plan and self.plan.holds(conditions, settings)):
            self._planner = Planner(conditions, settings, self.process_group)
            self._inputs: dict[torch.device, Inputs] = {}
            self.plan = Plan(conditions, {}, len(members.params))
        return self.plan

    def _run_of(self, plan: Plan, ordinals: list[int], members: Members) -> Run | None:
        if self.run and self.run.plan is plan and self.run.ordinals == ordinals:
            return self.run
        if not plan.covers(ordinals):
            return None

        def inputs_on(device: torch.device) -> Inputs:
            if device not in self._inputs:
                self._inputs[device] = Inputs(members.settings, device, self._planner.skippable)
            return self._inputs[device]

        with torch.inference_mode(False):
            self.run = Run(plan, ordinals, inputs_on, self.process_group)
        return self.run
