"""Steps parameter groups, each with its own rule, keeping the plan for as long as it holds."""

from __future__ import annotations

import operator
import sys
import threading
import traceback
from collections.abc import Sequence
from functools import partial
from itertools import compress, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep.backends.choice import requested
from fusestep.backends.cpu.inspection import version_incrementer
from fusestep.backends.launcher import Call
from fusestep.backends.transfer import is_capturing, keep_for_replays
from fusestep.compiler.settings import Part, Settings
from fusestep.parameters import shards, sparse
from fusestep.parameters.groups import PART
from fusestep.parameters.members import Groups, Members
from fusestep.parameters.state import StateOwner, States, Transaction
from fusestep.runtime import refusals
from fusestep.runtime.atomic import run_atomically
from fusestep.runtime.launch import Operands
from fusestep.runtime.outcome import Outcome
from fusestep.runtime.piecewise import Piecewise
from fusestep.runtime.plan import Ordinals, Plan
from fusestep.runtime.planner import Conditions, Planner
from fusestep.runtime.run import Run

_part, _structure = operator.attrgetter("part"), operator.attrgetter("structure")


class Scaling(NamedTuple):
    """What `GradScaler` leaves to the step."""

    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None


class Engine:
    """Its caller holds the lock, so steps, saving and loading take turns."""

    def __init__(
        self, parts: Sequence[Part], process_group: Any | None = None, method: str = "update"
    ) -> None:
        self.parts, self.process_group, self._method = parts, process_group, method
        self.lock = threading.RLock()
        self.state_owner, self.outcome = StateOwner(), Outcome()
        self.was_captured = False  # a CUDA graph holds the addresses of the state
        self.plan: Plan | None = None
        self._planner: Planner  # of that plan
        self.last_run: Run | None = None
        self._settings: list[Settings] = []
        self._placeholders: list[Tensor] = []
        self._has_remote_ids = self._is_stepping = False

    def members(self, groups: Groups) -> Members:
        """Reads the groups again."""
        parts = [group.get(PART, 0) for group in groups]
        if parts != list(map(_part, self._settings)):
            if len(self.parts) > 1 and any(PART not in group for group in groups):
                raise ValueError(
                    f"Combined: a group lacks {PART!r}, which names its rule: use "
                    "add_param_group(group, part=...)"
                )
            self.plan = None
            self._settings = [
                Settings(self.parts[i], x, i) for i, x in zip(parts, groups, strict=True)
            ]
        for settings, group in zip(self._settings, groups, strict=True):
            settings.refresh(group)
        while self.process_group is not None and len(self._placeholders) < len(groups):
            first = next((x for group in groups for x in group["params"] if not x.is_meta), None)
            device = shards.usual_device(self.process_group) if first is None else first.device
            self._placeholders.append(torch.empty(0, device=device))
        return Members(groups, self._settings, self._placeholders[: len(groups)])

    def transaction(self, members: Members, states: States) -> Transaction:
        return Transaction(self.state_owner, members, states)

    def forget(self) -> None:
        """After a checkpoint has replaced the groups' values and the state."""
        self._settings, self.plan, self.state_owner = [], None, StateOwner()

    def step(
        self, members: Members, grads: Sequence[Any], states: States, scaling: Scaling
    ) -> None:
        """Updates the parameters whose gradient is not None."""
        ordinals: Ordinals = range(len(grads))
        if not all(is_active := list(map(operator.is_not, grads, repeat(None)))):
            ordinals, grads = tuple(compress(ordinals, is_active)), list(compress(grads, is_active))
        if not ordinals:
            self.outcome.has_norm = False
            return
        self.planner_for(members, scaling)
        self.update(members, ordinals, grads, states, scaling)

    def run_method(
        self, name: str, members: Members, ordinals: Ordinals, states: States, then: list[Call]
    ) -> None:
        """Runs `to_eval` or `to_train` on these parameters, and with it the calls in `then`."""
        if not ordinals:
            run_atomically(then)
            return
        engine = Engine(self.parts, method=name)  # so that the plan of the steps stays
        engine.planner_for(members, Scaling())
        grads: list[Any] = [None] * len(ordinals)
        engine.update(members, ordinals, grads, states, Scaling(), then=then)

    def planner_for(self, members: Members, scaling: Scaling) -> Planner:
        """Starts afresh if the groups have changed in anything but their floats."""
        settings = members.settings
        conditions = Conditions(
            requested.get(),
            members.ends,
            list(map(_structure, settings)),
            scaling.grad_scale is not None,
            scaling.found_inf is not None or self._has_remote_ids,
            self._method,
        )
        if not (self.plan and self._planner.holds(conditions, settings)):
            self.plan = None
            self._planner = Planner(conditions, settings, self.process_group)
            self.plan = Plan({})
        self._planner.is_captured = is_capturing()
        return self._planner

    def update(
        self,
        members: Members,
        ordinals: Ordinals,
        grads: Sequence[Tensor],
        states: States,
        scaling: Scaling,
        piecewise: Piecewise | None = None,
        then: Sequence[Call] = (),
    ) -> None:
        """After `planner_for`: steps these parameters."""
        if self._is_stepping and _is_nested(self):  # an interrupt can leave the flag set
            raise RuntimeError("a step cannot begin in the middle of another of the same optimizer")
        run = None
        try:
            self._is_stepping = True
            found = self._guarded(members, ordinals, grads, states, bool(piecewise))
            run, operands, calls = found or self._planned(
                members, ordinals, grads, states, scaling, bool(piecewise)
            )
            self._load(run, operands, members, scaling, piecewise)
            # Before the writes, so that autograd also hears of those of a step that raises.
            calls += [partial(version_incrementer(), x.written) for x in operands]
            calls += run.lockstep.calls()
            if piecewise:
                calls += piecewise.calls(run, operands)
            else:
                calls += run.lockstep.shared_calls()
                calls += self.outcome.calls(run.home, *run.findings)
            self.last_run = run
            if self._planner.is_captured:
                self.was_captured = True
                keep_for_replays(run, self)
            calls += then
            run_atomically(calls, has_numpy=run.lockstep.has_folds)
        finally:
            self._is_stepping = False
            if run:
                run.release()

    def _guarded(
        self,
        members: Members,
        ordinals: Ordinals,
        grads: Sequence[Tensor],
        states: States,
        is_piece: bool,
    ) -> tuple[Run, list[Operands], list[Call]] | None:
        """The fast path: the run and its tensors, if all is as it was planned."""
        owner = self.state_owner
        run = self.plan and self._planner.run(self.plan, ordinals, members.settings, is_piece)
        if not run:
            return None
        operands = run.gather(members, grads, states, owner.of_placeholders)
        holds = run.holds(operands)
        for part, names in run.shared_names.items():
            holds = holds and owner.has_one_copy(names, part, members, states)
        return (run, operands, []) if holds else None

    def _planned(
        self,
        members: Members,
        ordinals: Ordinals,
        grads: Sequence[Tensor],
        states: States,
        scaling: Scaling,
        is_piece: bool,
    ) -> tuple[Run, list[Operands], list[Call]]:
        """The slow path, which also gives the call that installs new state."""
        has_remote_ids = any(map(sparse.has_remote_ids, grads))
        if not self.plan or has_remote_ids > self._has_remote_ids:
            self._has_remote_ids |= has_remote_ids
            self.planner_for(members, scaling)
        planner, transaction = self._planner, self.transaction(members, states)
        with torch.inference_mode(False), torch.no_grad():  # state outlives the mode
            assignments = planner.assign(members, ordinals, grads, transaction)
        # Growing one plan piece by piece would take quadratic time.
        self.plan = (
            self.plan.including(assignments) if self.plan and not is_piece else Plan(assignments)
        )
        run = planner.new_run(self.plan, ordinals, members.settings, is_piece)
        drafts = transaction.entries  # the placeholders' too
        operands = run.gather(members, grads, drafts, drafts)
        if not run.holds(operands):
            run.refuse_unbacked(operands, members)
            raise RuntimeError("a parameter, gradient or state was changed while the step began")
        return run, operands, [partial(transaction.commit)]

    def _load(
        self,
        run: Run,
        operands: list[Operands],
        members: Members,
        scaling: Scaling,
        piecewise: Piecewise | None,
    ) -> None:
        """The last checks, and the kernels' inputs. Changes nothing of the user's."""
        for uses in run.sharing.values():
            refusals.check_agreement(uses, members.settings)
        skips = run.load(operands, members)
        skips += [] if scaling.found_inf is None else [scaling.found_inf]
        for inputs in run.inputs.values():
            if not piecewise or inputs not in piecewise.written or inputs.skip is not None:
                inputs.write(members.settings, scaling.grad_scale, skips)
        if piecewise:
            piecewise.written.update(run.inputs.values())


def _is_nested(engine: Engine) -> bool:
    """Whether the caller, an `update`, was reached from another of the same engine."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(2)))
    return any(x.f_code is Engine.update.__code__ and x.f_locals["self"] is engine for x in frames)
