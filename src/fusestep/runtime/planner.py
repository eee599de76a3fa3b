"""Checks parameters, drafts their state, gives them kernels, and keeps the runs that result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep.backends.choice import BackendName, launcher_for
from fusestep.backends.transfer import is_capturing
from fusestep.compiler.cache import compile_rule
from fusestep.compiler.compiled import CompiledRule
from fusestep.compiler.settings import Settings
from fusestep.parameters import sparse
from fusestep.parameters.layout import Layout, layout_of
from fusestep.parameters.members import Member, Members
from fusestep.parameters.memory import Form
from fusestep.parameters.shards import Sharding, local
from fusestep.parameters.state import Transaction
from fusestep.runtime import refusals
from fusestep.runtime.inputs import Inputs
from fusestep.runtime.plan import Assignment, BucketKey, Ordinals, Plan
from fusestep.runtime.run import Run


class Conditions(NamedTuple):
    """What plans depend on, beside their tensors."""

    backend: BackendName
    group_ends: list[int]
    structures: list[Any]  # of each group's settings
    scaled: bool
    has_skip_flags: bool  # from GradScaler, or from ids that the host cannot check
    method: str


class Planner:
    """Works each answer out once for all equal parameters, for as long as the conditions hold."""

    def __init__(
        self, conditions: Conditions, settings: Sequence[Settings], process_group: Any | None
    ) -> None:
        self.conditions = conditions
        # A CUDA graph takes over the tables that are on the device, so later steps need others.
        self.is_captured = False
        self.skippable = conditions.has_skip_flags or any(one.remote for one in settings)
        self._flags: dict[str, Any] = {
            "scaled": conditions.scaled,
            "skippable": self.skippable,
            "checks_finite": any(one["skip_nonfinite"] for one in settings),
        }
        self._process_group = process_group
        self._layouts: dict[Any, Layout] = {}
        self._forms: dict[Layout, tuple[Form, Form]] = {}  # of its parameters and their gradients
        self._assignments: dict[Any, Assignment] = {}
        # For each group, what each `if` has asked, and the answer.
        self._branches: list[dict[tuple[int, float], bool]] = [{} for _ in settings]
        self._inputs: dict[torch.device, Inputs] = {}
        self._runs: dict[tuple[bool, Ordinals], Run] = {}
        self._members_in_runs = 0

    def holds(self, conditions: Conditions, settings: Sequence[Settings]) -> bool:
        is_free = conditions == self.conditions and not self.is_captured
        return is_free and all(map(Settings.satisfies, settings, self._branches))

    def run(
        self, plan: Plan, ordinals: Ordinals, settings: Sequence[Settings], is_piece: bool
    ) -> Run | None:
        """One for these parameters, unless the plan lacks some."""
        if run := self._runs.get((is_piece, ordinals)):
            return run
        return self.new_run(plan, ordinals, settings, is_piece) if plan.covers(ordinals) else None

    def new_run(
        self, plan: Plan, ordinals: Ordinals, settings: Sequence[Settings], is_piece: bool
    ) -> Run:
        def inputs_on(device: torch.device) -> Inputs:
            if device not in self._inputs:
                self._inputs[device] = Inputs(settings, device, self.skippable)
            return self._inputs[device]

        with torch.inference_mode(False):
            run = Run(plan, ordinals, inputs_on, None if is_piece else self._process_group)
        # Enough for the pieces of one step, or for two sets of gradients that take turns.
        if self._members_in_runs > 2 * self.conditions.group_ends[-1]:
            self._runs, self._members_in_runs = {}, 0
        self._runs[is_piece, ordinals] = run
        self._members_in_runs += len(ordinals)
        return run

    def assign(
        self,
        members: Members,
        ordinals: Sequence[int],
        grads: Sequence[Any],
        transaction: Transaction,
    ) -> dict[int, Assignment]:
        # One loop for each job keeps its code in the cache, which counts over many tensors.
        chosen = list(map(members.__getitem__, ordinals))
        layouts = list(map(self._layout, chosen, grads, repeat(transaction)))
        states = list(map(transaction.conform, chosen, layouts))  # which drafts any that it lacks
        assignments = {}
        for member, layout, state_forms in zip(chosen, layouts, states, strict=True):
            key = layout, state_forms, member.is_placeholder
            if (assignment := self._assignments.get(key)) is None:
                param, grad = self._forms[layout]
                assignment = self._assign(member, layout, (param, *state_forms), grad)
                self._assignments[key] = assignment
            refusals.check_reach(member, assignment.key, self._process_group)
            assignments[member.ordinal] = assignment
        if transaction.changed and is_capturing():
            raise ValueError(
                f"{transaction.changed[0].title}: a CUDA graph would reset its state at each "
                "replay: step once first"
            )
        return assignments

    def _layout(self, member: Member, grad: Tensor | None, transaction: Transaction) -> Layout:
        param, settings = member.param, member.settings
        forms = Form.of(local(param)), sparse.form_of(grad)
        found = transaction.found(member) if settings["state_dtype"] == torch.int8 else {}
        key = member.group, forms, param.shape, Sharding.of(param), sparse.sharding_of(grad)
        key += (*(getattr(x, "dtype", None) for x in found.values()),)
        if (layout := self._layouts.get(key)) is None:
            with member.named_in_errors():
                member.check()
                if grad is not None:
                    member.check_gradient(grad)
            layout = layout_of(param, settings, found, None if grad is None else grad.is_sparse)
            self._forms[layout], self._layouts[key] = forms, layout
            self._branches[member.group] |= layout.compiled.guards
        return layout

    def _assign(
        self, member: Member, layout: Layout, forms: tuple[Form, ...], grad: Form
    ) -> Assignment:
        """`forms` are those of the parameter and its states."""
        names = ["", *(f"state {buffer.name!r} of " for buffer in layout.specs)]
        for name, form in zip(names, forms, strict=True):
            if form.repeats_elements:
                raise ValueError(
                    f"{member.settings.rule.__name__}: {name}{member.label}: several of its "
                    "elements share memory; clone() it"
                )
        compiled, sharding = self._compiled(member, layout, grad), layout.sharding
        self._branches[member.group] |= compiled.guards
        wanted = [layout.form, *layout.state_forms]
        if compiled.takes_gradient and grad.sparse_dims is None:
            forms, wanted = (*forms, grad), [*wanted, layout.form._replace(dtype=grad.dtype)]
        wanted = [form._replace(device=layout.device) for form in wanted]
        operands = (*forms, grad) if compiled.takes_gradient else forms
        subclass = next((form.type for form in operands if not form.is_plain), None)
        key = BucketKey(
            compiled,
            member.settings.part,
            layout.device,
            launcher_class=launcher_for(layout.form.device, subclass),
            is_sharded=sharding is not None,
            process_groups=layout.groups,
            is_placeholder=member.is_placeholder,
        )
        matrix = layout.matrix(sparse.row_dims(grad, compiled) if grad.sparse_dims else None)
        copies = tuple((i, form) for i, form in enumerate(wanted) if not forms[i].lies_like(form))
        return Assignment(key, member.group, layout, matrix, forms, grad, copies)

    def _compiled(self, member: Member, layout: Layout, grad: Form) -> CompiledRule:
        if self.conditions.method != "update":
            return compile_rule(member.settings, replace(layout.key, method=self.conditions.method))
        is_sparse = grad.sparse_dims is not None
        # Sparse rows are widened before they are summed.
        grad_dtype = layout.key.compute_dtype if is_sparse else grad.dtype.to_real()
        key = replace(layout.key, grad_dtype=grad_dtype, sparse=is_sparse, **self._flags)
        return compile_rule(member.settings, replace(key, masked=grad.is_masked))
