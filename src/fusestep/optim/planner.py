"""Checks parameters, finds their layouts and gives each a task. It needs no gradients."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any, NamedTuple

import torch

from fusestep.backends.choice import BackendName, launcher_for
from fusestep.compiler.cache import compile_rule
from fusestep.compiler.compiled import CompiledRule
from fusestep.compiler.missed_decay import ROW_SUMS
from fusestep.compiler.modes import AVERAGE
from fusestep.compiler.program import Program
from fusestep.compiler.settings import Settings
from fusestep.language.branches import Question
from fusestep.language.graph import Fact
from fusestep.language.trace import RuleError
from fusestep.optim import refusals
from fusestep.optim.counts import Counts
from fusestep.parameters import sparse
from fusestep.parameters.layout import Layout, layout_of
from fusestep.parameters.members import Member, Members
from fusestep.parameters.memory import Form
from fusestep.parameters.shards import Sharding, local
from fusestep.parameters.state import Transaction
from fusestep.runtime.plan import BucketKey, Task


class Conditions(NamedTuple):
    """What plans depend on, beside their tensors."""

    backend: BackendName
    group_ends: list[int]
    structures: list[Any]  # of each group's settings
    scaled: bool = False
    has_skip_flags: bool = False  # from the caller, or from ids that the host cannot check


class Planner:
    """Works each answer out once for all equal parameters, for as long as the conditions hold."""

    def __init__(
        self, conditions: Conditions, settings: Sequence[Settings], process_group: Any | None
    ) -> None:
        self.conditions, self._process_group = conditions, process_group
        self._checks_finite = any(one["skip_nonfinite"] for one in settings)
        self._checks_spikes = any(one.watches_spikes for one in settings)
        self._is_skippable = conditions.has_skip_flags or any(one.remote for one in settings)
        self._layouts: dict[Any, Layout] = {}
        self._forms: dict[Layout, tuple[Form, Form]] = {}  # of its parameters and their gradients
        self._tasks: dict[Any, Task] = {}
        self.compiled: dict[Task, CompiledRule] = {}
        self._of_groups: list[set[CompiledRule]] = [set() for _ in settings]
        # For each group, what each `if` has asked, and the answer.
        self.assumptions: list[dict[tuple[int, float], bool]] = [{} for _ in settings]
        self.questions: dict[Question, None] = {}  # that any branch asks about the count
        self.asking: set[int] = set()  # the parameters whose rules have any

    def can_skip(self, method: str) -> bool:
        """Whether its programs read the flag among their inputs."""
        if method == "average":  # it is told what the update before it has found
            return self._is_skippable or self._checks_finite or self._checks_spikes
        return self._is_skippable and method == "update"

    def tasks(
        self,
        members: Members,
        ordinals: Sequence[int],
        grads: Sequence[Any],
        draft: Transaction,
        method: str = "update",
        counts: Counts | None = None,
    ) -> dict[int, Task]:
        """A gradient that is None is taken to be dense, and like its parameter.

        Without `counts`, these are the tasks of a first step, and no state is made.
        """
        # One loop for each job keeps its code in the cache, which counts over many tensors.
        chosen = list(map(members.__getitem__, ordinals))
        layouts = list(map(self._layout, chosen, grads, repeat(draft), repeat(method)))
        states = [
            draft.conform(x, its) if counts or draft.found(x) else its.state_forms
            for x, its in zip(chosen, layouts, strict=True)
        ]
        asking = [x for x, its in zip(chosen, layouts, strict=True) if its.compiled.answers]
        self.asking.update(ordinals := [x.ordinal for x in asking])
        so_far = [draft.entries[x.param]["step"] for x in asking if counts]
        upcoming = (
            dict(zip(ordinals, counts.upcoming(ordinals, so_far), strict=True)) if counts else {}
        )
        tasks = {}
        for member, layout, forms in zip(chosen, layouts, states, strict=True):
            count = upcoming.get(member.ordinal, 1)
            key = layout, forms, member.is_placeholder, self.answers_at(count)
            if key not in self._tasks:
                self._tasks[key] = self.task(member, layout, forms, *self._forms[layout], count)
            task = tasks[member.ordinal] = self._tasks[key]
            refusals.check_reach(member, task.key, layout, self.compiled[task], self._process_group)
        return tasks

    def programs(self, member: Member, layout: Layout) -> list[Program]:
        """Of every branch, for a dense gradient."""
        counts = layout.compiled.branches
        return [self.compiled_for(member, layout, layout.form, x).program for x in counts]

    def answers_at(self, count: int) -> tuple[bool, ...]:
        return tuple([question.at(count) for question in self.questions])

    def _layout(self, member: Member, grad: Any, draft: Transaction, method: str) -> Layout:
        param, settings, found = member.param, member.settings, draft.found(member)
        form = Form.of(local(param))
        forms = form, like(form) if grad is None else sparse.form_of(grad)
        key: Any = (
            member.group,
            method,
            forms,
            param.shape,
            Sharding.of(param),
            sparse.sharding_of(grad),
        )
        key += (AVERAGE in found, ROW_SUMS in found, grad is None)
        if settings["state_dtype"] == torch.int8:
            key += (*(getattr(x, "dtype", None) for x in found.values()),)
        if (layout := self._layouts.get(key)) is None:
            with member.named_in_errors():
                member.check()
                if grad is not None:
                    member.check_gradient(grad)
            is_sparse = None if grad is None else grad.is_sparse
            try:
                layout = layout_of(param, settings, found, is_sparse, method=method)
            except RuleError as error:
                error.add_note(f"It was compiled for {member.label}, of shape {tuple(param.shape)}")
                raise
            self._forms[layout], self._layouts[key] = forms, layout
            self.assumptions[member.group] |= layout.compiled.assumptions
            for count in layout.compiled.branches if layout.compiled.answers else ():
                branch = compile_rule(settings, replace(layout.key, count=count))
                self.questions |= dict.fromkeys(branch.answers)
        return layout

    def task(
        self,
        member: Member,
        layout: Layout,
        states: tuple[Form, ...],
        param: Form,
        grad: Form,
        count: int = 1,
    ) -> Task:
        forms, wanted = [param, *states], [layout.form, *layout.state_forms]
        names = ["", *(f"state {buffer.name!r} of " for buffer in layout.specs)]
        for name, form in zip(names, forms, strict=True):
            if form.repeats_elements:
                raise ValueError(
                    f"{member.settings.rule.__name__}: {name}{member.label}: several of its "
                    "elements share memory; clone() it"
                )
        compiled = self.compiled_for(member, layout, grad, count)
        self.assumptions[member.group] |= compiled.assumptions
        self.questions |= dict.fromkeys(compiled.answers)
        if layout.key.method == "update":
            refusals.check_same_sharing(member, compiled, self._of_groups[member.group])
            self._of_groups[member.group].add(compiled)
        if compiled.answers and compiled.states != layout.compiled.states:
            raise RuleError(
                f"{member.title}: the branch of step {count} needs a state that no earlier one "
                "does: compare step with integers, or take it modulo one"
            )
        subclass = next((form.type for form in (*forms, grad) if not form.is_plain), None)
        operands = [compiled.param.buffer, *compiled.state_buffers]
        if layout.key.method == "update" and grad.sparse_dims is None:
            operands.append(compiled.grad)
            forms.append(grad)
            wanted.append(layout.form._replace(dtype=grad.dtype))
        key = BucketKey(
            compiled.program,
            tuple(operands),
            launcher_for(layout.device, subclass),
            layout.device,
            member.settings.part,
            is_sharded=layout.sharding is not None,
            process_groups=layout.groups,
            is_placeholder=member.is_placeholder,
            is_lazy=compiled.lazy,
        )
        wanted = [form._replace(device=layout.device) for form in wanted]
        copies = tuple((i, form) for i, form in enumerate(wanted) if not forms[i].lies_like(form))
        row_dims = sparse.row_dims(grad, compiled) if grad.sparse_dims else None
        listed = None if row_dims is None else (grad, row_dims)
        matrix = layout.matrix(row_dims)
        rank = 0 if self._process_group is None else self._process_group.rank()
        facts = *layout.facts[: Fact.RANK], rank
        task = Task(key, member.group, matrix, facts, (*forms,), copies, listed, layout)
        self.compiled[task] = compiled
        return task

    def compiled_for(self, member: Member, layout: Layout, grad: Form, count: int) -> CompiledRule:
        key = replace(layout.key, skippable=self.can_skip(layout.key.method), count=count)
        if key.method == "update":
            is_sparse = grad.sparse_dims is not None
            key = replace(
                key,
                # Sparse rows are widened before they are summed.
                grad_dtype=key.compute_dtype if is_sparse else grad.dtype.to_real(),
                sparse=is_sparse,
                masked=grad.is_masked,
                scaled=self.conditions.scaled,
                checks_finite=self._checks_finite,
                checks_spikes=self._checks_spikes,
            )
        return compile_rule(member.settings, key)


def like(param: Form) -> Form:
    """The form of the gradient that autograd would give."""
    return param._replace(type=torch.Tensor) if param.is_plain else param
