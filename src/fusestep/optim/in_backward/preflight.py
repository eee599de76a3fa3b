"""All that can be checked before the gradients exist, for a step that is taken in pieces."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusestep.backends.cpu.overlap import Ranges
from fusestep.compiler.compiled import CompiledRule
from fusestep.host import torch_private
from fusestep.optim import refusals
from fusestep.optim.engine import Engine
from fusestep.optim.in_backward.stand_ins import TakenGradient
from fusestep.parameters import ranks
from fusestep.parameters.members import Member, Members, is_trained
from fusestep.parameters.memory import Form, address_of, check_backed, share_elements
from fusestep.parameters.shards import is_sharded, local, local_shards
from fusestep.parameters.state import States, Transaction
from fusestep.runtime.batches import cut
from fusestep.runtime.guard import Expectations
from fusestep.runtime.plan import Task
from fusestep.runtime.runner import overlap

_SEPARATELY = "call step() after backward()"
PIECE_BYTES = 2 << 20  # of small gradients, which go together to share the cost of a launch


class Preflight:
    """Building one plans the step, and so makes its checks. It stands for as long as it `holds`."""

    def __init__(self, engine: Engine, members: Members, states: States) -> None:
        self._planner = planner = engine.planner_for(members)
        params = members.params[: members.count]
        trained = [i for i, x in enumerate(params) if is_trained(x) and x.is_leaf]
        draft = engine.transaction(members, states)
        with engine.on_state():
            tasks = planner.tasks(members, trained, [None] * len(trained), draft)
        self._writers: dict[int, set[tuple[int, CompiledRule]]] = defaultdict(set)
        self.sharing_groups: set[int] = set()
        for task in set(tasks.values()):
            self._check(task, planner.compiled[task], members)
        for ordinal in trained:
            _check_backed(members[ordinal], draft)
        _refuse_overlap([members[i] for i in trained])
        self._plain = next((members.title(i) for i in trained if not is_sharded(params[i])), None)

        # Backward goes from the last layer to the first. Of a DTensor this is the whole size, so
        # all ranks cut the same pieces.
        sizes = {i: params[i].numel() * params[i].itemsize or 1 for i in trained}
        order = sorted(trained, key=lambda i: (sizes[i] > PIECE_BYTES // 2, -i))
        small = sum(size <= PIECE_BYTES // 2 for size in sizes.values())
        # The last of the small ones come at the end of backward, and so wait for that of the block.
        early = cut(order[:small], sizes, PIECE_BYTES)[:-1] + cut(order[small:], sizes, PIECE_BYTES)
        self.pieces = {i: piece for piece in map(tuple, early) for i in piece}
        self.stand_ins = {i: TakenGradient.of(params[i], members.title(i)) for i in trained}
        known = torch_private.fsdp2_params()
        self.in_fsdp2 = {i: known[id(params[i])] for i in trained if id(params[i]) in known}
        storages = {i: _storage_of(params[i]) for i in trained if i not in self.in_fsdp2}
        counts = Counter(storages.values())
        self._known_users = {i: counts[x] for i, x in storages.items() if x}

        tensors = _tensors(members, states)
        self._addresses = np.zeros(len(tensors), np.int64)
        forms, rows = [(Form.of(x),) for x in tensors], np.arange(len(tensors))
        self._guard = forms and Expectations(forms, rows).guard(rows, self._addresses)
        self._seen = self._look(tensors)

    def holds(self, engine: Engine, members: Members, states: States) -> bool:
        """Quickly, since the checks take longer than a small step."""
        seen = self._look(_tensors(members, states))
        return engine.planner_for(members) is self._planner and seen == self._seen is not None

    def _look(self, tensors: list[Any]) -> bytes | None:
        return self._addresses.tobytes() if self._guard and self._guard(tensors) else None

    def has_aliases(self, ordinal: int, param: Tensor) -> bool:
        """Whether any tensor but the trained parameters has this one's memory."""
        known = self._known_users.get(ordinal)
        return known is not None and torch_private.users_of(local(param).untyped_storage()) > known

    def check_surroundings(self, members: Members, is_local: bool) -> None:
        for uses in self._writers.values():
            refusals.check_agreement(uses, members.settings)
        if self._plain and ranks.are_several() and not is_local:
            raise ValueError(
                f"{self._plain} is no DTensor, and under DDP it would be updated before its "
                f"gradient is averaged. Use FSDP2 (fully_shard), or {_SEPARATELY}, or pass "
                "local=True if no rank shares its gradient"
            )

    def _check(self, task: Task, compiled: CompiledRule, members: Members) -> None:
        if compiled.has_totals:
            raise ValueError(
                f"{members.settings[task.group].rule.__name__} cannot step inside backward, since "
                f"its fusestep.total needs every gradient first: {_SEPARATELY}"
            )
        if compiled.stores_for_all:
            self._writers[task.key.part].add((task.group, compiled))
            self.sharing_groups.add(task.group)


def _check_backed(member: Member, draft: Transaction) -> None:
    check_backed(local(member.param), member.title)
    for name, x in draft.found(member).items():
        if isinstance(x, Tensor):
            check_backed(local(x), f"{member.title}: state {name!r}")


def _storage_of(param: Tensor) -> int:
    shard = local(param)
    return shard.untyped_storage().data_ptr() if Form.of(shard).is_plain else 0


def refuse_options(members: Members) -> None:
    for settings in members.settings:
        name, limit = settings.rule.__name__, settings["max_grad_norm"]
        if settings["skip_nonfinite"] or settings.watches_spikes:
            option = "skip_spikes" if settings.watches_spikes else "skip_nonfinite"
            raise ValueError(
                f"{name}: {option} needs every gradient before the first update. Leave it "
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
    starts = np.array([address_of(tensor) for _, tensor in plain], np.int64)
    spans = np.array([Form.of(tensor).span for _, tensor in plain], np.int64)
    ranges = Ranges(starts, spans, np.ones(len(plain), bool))
    for i, j in [] if ranges.are_apart() else ranges.meeting():
        if share_elements(plain[i][1], plain[j][1]):
            raise overlap(plain[i][0].title, plain[j][0].title)


def _tensors(members: Members, states: States) -> list[Any]:
    params = list(filter(is_trained, members.params))
    values = (x for entry in map(states.get, params) if entry for x in entry.values())
    return local_shards([*params, *(x for x in values if isinstance(x, torch.Tensor))])
