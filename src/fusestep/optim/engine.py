"""Steps parameter groups, each with its own rule, keeping plans for as long as they hold."""

from __future__ import annotations

import copy
import operator
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import compress, repeat
from types import NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep.backends.choice import requested
from fusestep.backends.launcher import Call
from fusestep.backends.transfer import is_capturing, keep_for_replays
from fusestep.compiler.settings import Part, Settings
from fusestep.host import wrappers
from fusestep.host.modes import recording
from fusestep.language.graph import Extent
from fusestep.optim import placeholders, refusals
from fusestep.optim.counts import Counts
from fusestep.optim.kept import KeptRunner
from fusestep.optim.outcome import Outcome
from fusestep.optim.peers import Peers, Waiting
from fusestep.optim.planner import Conditions, Planner
from fusestep.parameters import allocation, sparse
from fusestep.parameters.groups import PART
from fusestep.parameters.layout import layout_of
from fusestep.parameters.members import Groups, Members
from fusestep.parameters.state import StateOwner, States, Transaction, entries_for
from fusestep.runtime.atomic import run_atomically
from fusestep.runtime.plan import Ordinals, Plan
from fusestep.runtime.runner import Runner
from fusestep.runtime.schedule import Schedule

_part, _structure = operator.attrgetter("part"), operator.attrgetter("structure")
_part_named = operator.methodcaller("get", PART, 0)
_has_folds, _watches_spikes = map(operator.attrgetter, ("has_folds", "watches_spikes"))


class Scaling(NamedTuple):
    """What `GradScaler` leaves to the step. `found_inf` also carries the caller's `skip`."""

    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None


UNSCALED = Scaling()


class _Work(NamedTuple):
    method: str
    is_piece: bool
    ordinals: Ordinals
    branches: tuple[tuple[bool, ...], ...]  # of those whose rules branch on the count


class Engine:
    """`run` takes a step from the calls that `step_calls` or `calls` has prepared."""

    def __init__(
        self, parts: Sequence[Part], process_group: Any | None = None, has_same_params: bool = True
    ) -> None:
        """Without `has_same_params`, each step brings its own, as an operator's does."""
        self._has_same_params = has_same_params
        self.parts, self.process_group = parts, process_group
        self.lock = threading.RLock()  # so steps, saving and loading take turns
        self.outcome, self.peers = Outcome(), Peers(process_group)
        self.was_captured = False  # a CUDA graph holds the addresses of the state
        self.wrapper: wrappers.Wrapper | None = None  # that has called the optimizer
        self.last_runner: Runner | None = None
        self._loaded: list[Runner] = []  # those of the step that is being prepared
        self._step: Any = None
        self._placeholders: list[Tensor] = []
        extents = {x.extent for part in parts for x in part.rule._states.values()}
        self._shares = process_group is not None or Extent.SHARED in extents
        self._takes_flags = False  # once it has, so that steps with and without share their plans
        self.forget()

    def forget(self) -> None:
        """After a checkpoint has replaced the groups' values and the state."""
        self._settings: list[Settings] = []
        self.state_owner, self._counts = StateOwner(), Counts()
        self.planner: Planner | None = None
        self._of_pieces: dict[tuple[int, ...], Engine] = {}  # by their parameters' ids

    def look_for_wrapper(self) -> None:
        self.wrapper = self.wrapper or wrappers.calling_deepspeed()

    def for_call(self, groups: Groups) -> Engine:
        """Where a wrapper shows each `step()` another piece, each has a twin with its own plans."""
        self.look_for_wrapper()
        if self.wrapper is None or not self._is_piecewise:
            return self
        key = tuple(id(param) for group in groups for param in group["params"])
        if key not in self._of_pieces:
            twin = self._of_pieces[key] = copy.copy(self)
            twin.forget()
            twin._of_pieces = self._of_pieces
        return self._of_pieces[key]

    @property
    def _is_piecewise(self) -> bool:
        return self.wrapper is not None and self.wrapper.pieces > 1

    @property
    def plan(self) -> Plan | None:
        """That of the steps. It covers the parameters that have had a gradient."""
        return self._plans.get("update") if self.planner else None

    def members(self, groups: Groups) -> Members:
        """Reads the groups again."""
        parts = list(map(_part_named, groups))
        if parts != list(map(_part, self._settings)):
            if len(self.parts) > 1 and any(PART not in group for group in groups):
                raise ValueError(
                    f"Combined: a group lacks {PART!r}, which names its rule: use "
                    "add_param_group(group, part=...)"
                )
            self.planner, self._settings = None, []
            pairs = zip(parts, groups, strict=True)
            self._settings = [Settings(self.parts[i], group, i) for i, group in pairs]
        list(map(Settings.refresh, self._settings, groups))
        shares = self._shares or any(map(_watches_spikes, self._settings))
        if len(self._placeholders) != len(groups) * shares:
            new = placeholders.for_groups(groups, self._placeholders, self.process_group)
            self.planner, self._placeholders = None, new * shares
        return Members(groups, self._settings, self._placeholders)

    @contextmanager
    def on_state(self) -> Iterator[None]:
        """Between steps, and outside of inference mode, since state outlives that."""
        with self.lock, torch.inference_mode(False), torch.no_grad():
            yield

    def transaction(self, members: Members, states: States) -> Transaction:
        return Transaction(self.state_owner, members, states)

    def planner_for(self, members: Members, scaling: Scaling = UNSCALED) -> Planner:
        """Starts afresh if the groups have changed in anything but their floats."""
        settings, planner = members.settings, self.planner
        self._takes_flags |= scaling.found_inf is not None
        structures, is_scaled = list(map(_structure, settings)), scaling.grad_scale is not None
        conditions = requested.get(), members.ends, structures, is_scaled, self._takes_flags
        is_alike = planner is not None and conditions == planner.conditions
        if planner and is_alike and all(map(Settings.satisfies, settings, planner.assumptions)):
            return planner
        self.planner = None
        planner = Planner(Conditions(*conditions), settings, self.process_group)
        self.peers.find(members, planner)
        self._plans: dict[str, Plan] = {}  # for each method
        self._kept: dict[_Work, KeptRunner] = {}
        self._kept_parameters = 0
        self._averaged = [i for i, one in enumerate(settings) if one["ema_decay"] is not None]
        self.counting_groups = [
            index
            for index, one in enumerate(settings)
            if any(marker.per == "group" for marker in one.rule._states.values())
        ]
        self.planner = planner
        return planner

    def run(
        self, groups: Groups, prepare: Callable[[], list[Call]], waiting: Waiting = Waiting.ALL
    ) -> None:
        """Nothing is written until `prepare` has given all calls, on every rank that waits."""
        if pause := recording.get():  # of a wrapper that is fused
            with pause():
                self.run(groups, prepare, waiting)
            return
        with self.lock:
            # Unlike a flag, a generator knows that it has stopped, wherever an interrupt has come.
            if self._step is not None and self._step.gi_running:
                raise RuntimeError("a step cannot begin in the middle of another of its optimizer")
            self._step = self._stepping(groups, prepare, waiting)
            next(self._step, None)  # runs the whole step

    def _stepping(
        self, groups: Groups, prepare: Callable[[], list[Call]], waiting: Waiting
    ) -> Iterator[None]:
        loaded: list[Runner] = []
        self._loaded = loaded
        try:
            try:
                calls = prepare()
            except Exception as error:
                self.peers.fail(error, self.parts, groups, waiting)
                raise
            if self.peers.groups:
                self.peers.agree(loaded, waiting)
            if loaded and is_capturing():
                # The graph takes over the tables that are on the device: later steps need others.
                self.was_captured, self.planner = True, None
                keep_for_replays(loaded, self)
            run_atomically(calls, any(map(_has_folds, loaded)))
        finally:
            for runner in loaded:
                runner.release()
        yield from ()

    def step_calls(
        self, members: Members, grads: list[Any], states: States, scaling: Scaling
    ) -> list[Call]:
        """Those that update the parameters whose gradient is not None."""
        self.planner_for(members, scaling)
        ordinals: Ordinals = range(len(grads))
        if NoneType in (kinds := set(map(type, grads))):
            is_active = list(map(operator.is_not, grads, repeat(None)))
            ordinals, grads = tuple(compress(ordinals, is_active)), list(compress(grads, is_active))
        if any(map(issubclass, kinds, repeat(sparse.Deferred))):
            grads = list(map(sparse.resolved, grads))
        if members.placeholders and not self._is_piecewise:  # where other groups are not its own
            needed = placeholders.needed(
                members, ordinals, self.counting_groups, self.process_group
            )
            ordinals, grads = (*ordinals, *needed), grads + [members.params[i] for i in needed]
        calls, runner = self.calls("update", members, ordinals, grads, states, scaling)
        calls += self.outcome.calls([runner] if runner else [])
        if self._averaged:
            calls += self.average_calls(members, ordinals, states, runner.skips if runner else [])
        return calls

    def state_calls(self, members: Members, states: States) -> list[Call]:
        """Those that give the parameters with a gradient their state, as before a first step."""
        draft = self.transaction(members, states)
        with self.on_state():
            for member in (x for x in members if x.param.grad is not None):
                draft.conform(member, layout_of(member.param, member.settings, draft.found(member)))
        return [partial(draft.commit)]

    def average_calls(
        self, members: Members, stepped: Sequence[int], states: States, skips: Sequence[Tensor]
    ) -> list[Call]:
        """The average of a parameter without a gradient goes on too, unless the step is skipped."""
        if bisect_left(stepped, members.count) == members.count:
            return []
        others = {i for index in self._averaged for i in members.of_group(index)} - set(stepped)
        idle = tuple(i for i in sorted(others) if members[i].has_average(states))
        calls, runner = self.calls("average", members, idle, [None] * len(idle), states)
        inputs = runner.inputs.values() if runner else ()
        return [call for x in inputs for call in x.skipping_calls(skips)] + calls

    def calls(
        self,
        method: str,
        members: Members,
        ordinals: Ordinals,
        grads: Sequence[Any],
        states: States,
        scaling: Scaling = UNSCALED,
        is_piece: bool = False,
    ) -> tuple[list[Call], Runner | None]:
        """After `planner_for`, for parameters with these gradients.

        A piece of a step sums over no `process_group`, and leaves shared state to a placeholder.
        """
        if not ordinals:
            return [], None
        assert self.planner
        allocation.refuse_inherited_files(members, ordinals, states)
        work, calls = _Work(method, is_piece, ordinals, ()), []
        if self.planner.questions:
            work = self._with_branches(work, members, states)
        kept, plan = self._kept.get(work), self._plans.get(method)
        if not (kept or work.branches) and plan and plan.covers(ordinals):
            kept = self._build_runner(work, plan, members)
        if kept:
            self._loaded.append(kept.runner)
        if not (kept and kept.take(members, grads, states, self.state_owner)):
            if kept:
                self._loaded.pop().release()
            kept, draft = self._replan(work, members, grads, states, scaling)
            calls.append(partial(draft.commit))
        for uses in kept.writers:
            refusals.check_agreement(uses, members.settings)
        self.last_runner = kept.runner if method == "update" else self.last_runner
        skips = () if scaling.found_inf is None else [scaling.found_inf]
        calls += kept.runner.load(members.settings, members, scaling.grad_scale, skips)
        if self.planner.questions and method == "update":
            calls += self._counts.following_calls(bool(kept.runner.skips), members, states)
        return calls, kept.runner

    def _with_branches(self, work: _Work, members: Members, states: States) -> _Work:
        assert self.planner
        if work.method != "update":
            return work
        if is_capturing():
            raise ValueError("a CUDA graph cannot replay a rule that branches on its step")
        asking = list(filter(self.planner.asking.__contains__, work.ordinals))
        params = list(map(members.params.__getitem__, asking))
        entries = entries_for(params, states)
        if members.placeholders:
            own = self.state_owner.of_placeholders
            entries = [x or own.get(param, x) for x, param in zip(entries, params, strict=True)]
        counts = self._counts.upcoming(asking, [entry.get("step") for entry in entries])
        answers = {count: self.planner.answers_at(count) for count in set(counts)}
        return work._replace(branches=tuple(map(answers.__getitem__, counts)))

    def _replan(
        self,
        work: _Work,
        members: Members,
        grads: Sequence[Any],
        states: States,
        scaling: Scaling,
    ) -> tuple[KeptRunner, Transaction]:
        """The slow path, which checks each parameter and drafts the state that it needs."""
        method, is_piece, ordinals, _ = work
        if not self._takes_flags and any(map(sparse.has_remote_ids, grads)):
            self._takes_flags = True
            self.planner_for(members, scaling)
        assert self.planner
        draft = self.transaction(members, states)
        if not self._has_same_params:
            self.state_owner.shapes = {}
        with self.on_state():
            tasks = self.planner.tasks(members, ordinals, grads, draft, method, self._counts)
        if draft.changed and is_capturing():
            raise ValueError(
                f"{draft.changed[0].title}: a CUDA graph would reset its state at each replay: "
                "step once first"
            )
        # Growing one plan piece by piece would take quadratic time.
        plan = self._plans.get(method)
        self._plans[method] = plan = plan.including(tasks) if plan and not is_piece else Plan(tasks)
        work = self._with_branches(work, members, draft.entries) if self.planner.questions else work
        kept = self._build_runner(work, plan, members)
        params = kept.pick(members.params)
        self._loaded.append(kept.runner)
        if not kept.runner.take(params, grads, entries_for(params, draft.entries)):
            kept.runner.refuse_unbacked(members)
            raise RuntimeError("a parameter, gradient or state was changed while the step began")
        return kept, draft

    def _build_runner(self, work: _Work, plan: Plan, members: Members) -> KeptRunner:
        method, is_piece, ordinals, _ = work
        assert self.planner
        schedule = Schedule(plan, ordinals, not is_piece or ordinals[-1] >= members.count)
        group = None if is_piece else self.process_group
        with torch.inference_mode(False):
            can_skip, is_most = self.planner.can_skip(method), 2 * len(ordinals) > members.count
            runner = Runner(schedule, members.settings, can_skip, group, keeps_scratch=is_most)
        # Enough for the pieces of one step, or for two sets of gradients that take turns.
        if self._kept_parameters > 4 * len(members.params) * (1 + len(self.planner.questions)):
            self._kept, self._kept_parameters = {}, 0
        self._kept_parameters += len(ordinals)
        kept = KeptRunner(runner, members, ordinals, self.planner.compiled, self._has_same_params)
        self._kept[work] = kept
        return kept
