"""Moves an optimizer's groups between train mode and eval mode."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from fusestep.backends.launcher import Call
from fusestep.compiler.modes import AVERAGE, TRAIN_MODE, has_methods, has_modes
from fusestep.compiler.settings import Part
from fusestep.host import torch_private, wrappers
from fusestep.optim.engine import Engine
from fusestep.optim.peers import Waiting
from fusestep.parameters.groups import PART
from fusestep.parameters.members import Groups, Members
from fusestep.parameters.memory import Form
from fusestep.parameters.state import States

_Snapshot = tuple[list[Tensor], list[int], Tensor | None]  # weights, their versions and their sums


def check_group(part: Part, group: dict[str, Any]) -> None:
    if group["ema_decay"] is not None and has_methods(part.rule):
        raise ValueError(
            f"{part.rule.__name__}: ema_decay cannot go with a rule whose eval() already gives an "
            "average of its own"
        )


def refuse_eval_mode(parts: Sequence[Part], groups: Sequence[dict[str, Any]]) -> None:
    for group in groups:
        if group.get(TRAIN_MODE, True):
            continue
        if has_modes((part := parts[group.get(PART, 0)]).rule, group):
            raise RuntimeError(
                f"{part.rule.__name__} is in eval mode, where the weights are those to evaluate "
                "and not those to train: call optimizer.train() first"
            )


class Modes:
    def __init__(self) -> None:
        self._flags: dict[int, Tensor] = {}  # by the group's index
        self.left: _Snapshot | None = None  # as `train()` has left the weights, until a step
        self._watched: _Snapshot | None = None  # in eval mode
        self._edited: dict[Tensor, None] = {}

    def forget(self) -> None:
        """After loading, which leaves a `state_dict` that is held as it was."""
        self._flags, self.left, self._watched, self._edited = {}, None, None, {}

    def edited(self) -> list[Tensor]:
        """The weights that have changed in eval mode, while they were watched."""
        self._edited |= dict.fromkeys(_changed_since(self._watched))
        self._watched = None
        return list(self._edited)

    def watch(self, groups: Groups, states: States) -> None:
        """Until the next `edited` or `train()`."""
        in_eval_mode = (x for x in groups if not x.get(TRAIN_MODE, True))
        params = [x for group in in_eval_mode for x in group["params"] if states.get(x)]
        self._watched = params, torch_private.versions(params), _sums(params)

    def flag(self, index: int, group: dict[str, Any]) -> Tensor:
        """The mode for a `state_dict`. That holds the live tensors, so this one is live too."""
        flag = self._flags.setdefault(index, torch.ones((), dtype=torch.bool, device="cpu"))
        return flag.fill_(bool(group.get(TRAIN_MODE, True)))

    def switch(self, engine: Engine, groups: Groups, states: States, train: bool) -> None:
        pairs = ((engine.parts[x.get(PART, 0)].rule, x) for x in groups)
        if not (indices := [i for i, pair in enumerate(pairs) if has_modes(*pair)]):
            return
        # Trainers call `train()` before every step, so that has to be quick.
        changing = [i for i in indices if bool(groups[i].get(TRAIN_MODE, True)) != train]
        if changing:
            prepare = partial(self._calls, engine, groups, states, changing, train)
            engine.run(groups, prepare, Waiting.NOBODY)
        if not train:
            self.left = None
        elif changing or self.left is None:
            self._watched, self._edited = None, {}
            params = [x for i in indices for x in groups[i]["params"]]
            params = [x for x in params if states.get(x)] if changing else params
            self.left = params, torch_private.versions(params), _sums(params) if changing else None

    def _calls(
        self, engine: Engine, groups: Groups, states: States, indices: list[int], train: bool
    ) -> list[Call]:
        members = engine.members(groups)
        indices = [i for i in indices if _is_averaged(members, i, train)]
        ordinals = tuple(
            x for i in indices for x in members.of_group(i) if _has_begun(members, x, states)
        )
        if indices and (wrapper := engine.wrapper) and wrapper.has_copies:
            advice = "Use FSDP2 (fully_shard) or DDP"
            if wrapper is wrappers.TORCH_ZERO:
                advice = "Load a consolidated checkpoint into a plain optimizer, and call it there"
            raise RuntimeError(
                f"under {wrapper.name} the optimizer has only a part of the weights, or a copy, "
                f"so eval() cannot put the average into the model. {advice}"
            )
        self._refuse_changes(members, ordinals)
        engine.planner_for(members)
        method, grads = "to_train" if train else "to_eval", [None] * len(ordinals)
        torch_private.drop_gathered_weights(members.params[i] for i in ordinals)
        calls, _ = engine.calls(method, members, ordinals, grads, states)
        for i in indices:
            calls.append(partial(operator.setitem, groups[i], TRAIN_MODE, train))
            calls.append(partial(self.flag(i, dict(groups[i])).fill_, train))
        return calls

    def _refuse_changes(self, members: Members, ordinals: Sequence[int]) -> None:
        """Weights that were loaded after `train()` would be replaced by an average of others."""
        changed = set(map(id, _changed_since(self.left)))
        for ordinal in (i for i in ordinals if id(members.params[i]) in changed):
            raise RuntimeError(
                f"{members.title(ordinal)} has changed since train(), with no step, so eval() "
                "would replace it by the average of other weights. Load weights after eval(), or "
                "leave eval() out to use them as they are"
            )


def _is_averaged(members: Members, index: int, train: bool) -> bool:
    settings = members.settings[index]
    if has_methods(settings.rule) or settings["ema_decay"] is not None:
        return True
    if train:
        raise ValueError(
            f"{settings.rule.__name__}: group {index} lost its ema_decay in eval mode, so the "
            "average would stay in the weights: set it again, and call train() first"
        )
    return False


def _has_begun(members: Members, ordinal: int, states: States) -> bool:
    entry = states.get(members.params[ordinal], {})
    return bool(entry) if has_methods(members[ordinal].settings.rule) else AVERAGE in entry


def _changed_since(snapshot: _Snapshot | None) -> list[Tensor]:
    params, versions, sums = snapshot or ([], [], None)
    if sums is not None and (now := _sums(params)) is not None:
        return list(compress(params, (now.to(sums.device) != sums).tolist()))
    return list(compress(params, map(operator.ne, torch_private.versions(params), versions)))


def _sums(params: Sequence[Tensor]) -> Tensor | None:
    """Of their bits, since a write through `.data` raises no version. Shards have none."""
    if not params or not all(Form.of(x).is_plain for x in params):
        return None
    reals = (torch.view_as_real(x) if x.is_complex() else x for x in map(Tensor.detach, params))
    sums = [x.view(_INTEGERS[x.itemsize]).sum(dtype=_INTEGERS[x.itemsize]).long() for x in reals]
    return torch.stack([x.to(sums[0].device) for x in sums])


_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
