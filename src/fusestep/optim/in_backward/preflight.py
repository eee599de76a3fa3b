"""All that can be checked before the gradients exist, for a step that is taken in pieces."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from fusestep.backends.cpu.overlap import Ranges
from fusestep.compiler.compiled import CompiledRule
from fusestep.compiler.options import SQUARED_NORMS
from fusestep.parameters.layout import layout_of
from fusestep.parameters.members import Member, Members, is_trained
from fusestep.parameters.memory import Form, check_backed, share_elements
from fusestep.parameters.shards import is_sharded, local, local_shards
from fusestep.parameters.state import States, Transaction
from fusestep.runtime import matrices, refusals
from fusestep.runtime.engine import Engine
from fusestep.runtime.guard import Expectations, Guard

_SEPARATELY = "call step() after backward()"


class Preflight:
    """Building one makes the checks. They stand for as long as it `holds`."""

    def __init__(
        self, members: Members, states: States, draft: Transaction, planner: object
    ) -> None:
        self._planner = planner
        self._sharing: dict[int, set[tuple[int, CompiledRule]]] = defaultdict(set)
        trained = [x for x in members if is_trained(x.param)]
        checked: set[Any] = set()
        for member in trained:
            found = draft.found(member)
            kind = member.group, Form.of(local(member.param)), member.param.shape
            if found or kind not in checked:
                self._check(member, draft)
                checked.add(kind)
            check_backed(local(member.param), member.title)
            for name, x in found.items():
                if isinstance(x, torch.Tensor):
                    check_backed(local(x), f"{member.title}: state {name!r}")
        self._plain = next((x.title for x in trained if not is_sharded(x.param)), None)
        _refuse_overlap(trained)
        tensors = _tensors(members, states)
        self._addresses = np.zeros(len(tensors), np.int64)
        forms, rows = [(Form.of(x),) for x in tensors], np.arange(len(tensors))
        self._guard = forms and Guard(Expectations(forms, rows), rows, self._addresses)
        self._seen = self._look(tensors)

    def holds(self, members: Members, states: States, planner: object) -> bool:
        seen = self._look(_tensors(members, states))
        return planner is self._planner and seen is not None and seen == self._seen

    def _look(self, tensors: list[Any]) -> bytes | None:
        return self._addresses.tobytes() if self._guard and self._guard.holds(tensors) else None

    def check_surroundings(self, members: Members, is_local: bool) -> None:
        for uses in self._sharing.values():
            refusals.check_agreement(uses, members.settings)
        if self._plain and not is_local and dist.is_initialized() and dist.get_world_size() > 1:
            raise ValueError(
                f"{self._plain} is no DTensor, and under DDP it would be updated before its "
                f"gradient is averaged. Use FSDP2 (fully_shard), or {_SEPARATELY}, or pass "
                "local=True if no rank shares its gradient"
            )

    def _check(self, member: Member, draft: Transaction) -> None:
        with member.named_in_errors():
            member.check()
        layout = layout_of(member.param, member.settings, draft.found(member))
        matrices.check(member, layout.compiled)
        if any(total.name not in SQUARED_NORMS for total in layout.compiled.program.terms):
            raise ValueError(
                f"{member.settings.rule.__name__} cannot step inside backward, since its "
                f"fusestep.total needs every gradient first: {_SEPARATELY}"
            )
        if layout.compiled.shared_stores:
            self._sharing[member.settings.part].add((member.group, layout.compiled))
        if draft.found(member):
            draft.conform(member, layout)
            del draft.entries[member.param]


def preflight(
    last: Preflight | None, engine: Engine, members: Members, states: States, planner: object
) -> Preflight:
    """The last one if it still holds, since the checks take longer than a small step."""
    if last and last.holds(members, states, planner):
        return last
    with torch.inference_mode(False), torch.no_grad():
        return Preflight(members, states, engine.transaction(members, states), planner)


def refuse_options(members: Members) -> None:
    for settings in members.settings:
        name, limit = settings.rule.__name__, settings["max_grad_norm"]
        if settings["skip_nonfinite"]:
            raise ValueError(
                f"{name}: skip_nonfinite needs every gradient before the first update. Leave it "
                f"out, or {_SEPARATELY}"
            )
        clips = isinstance(limit, torch.Tensor) or limit not in (None, 0, torch.inf)
        if clips and settings["norm_scope"] == "global":
            raise ValueError(
                f"{name}: a global max_grad_norm needs every gradient before the first update. "
                f'Use norm_scope="tensor", or {_SEPARATELY}'
            )


def _refuse_overlap(members: list[Member]) -> None:
    plain = [(x, local(x.param)) for x in members if Form.of(local(x.param)).is_plain]
    starts = np.array([tensor.data_ptr() for _, tensor in plain], np.int64)
    spans = np.array([Form.of(tensor).span for _, tensor in plain], np.int64)
    ranges = Ranges(starts, spans, np.ones(len(plain), bool))
    for i, j in [] if ranges.are_apart() else ranges.meeting():
        if share_elements(plain[i][1], plain[j][1]):
            raise refusals.overlap(plain[i][0].title, plain[j][0].label)


def _tensors(members: Members, states: States) -> list[Any]:
    params = list(filter(is_trained, members.params))
    values = (x for entry in map(states.get, params) if entry for x in entry.values())
    return local_shards([*params, *(x for x in values if isinstance(x, torch.Tensor))])
