"""Puts loaded values into the tensors that an optimizer has, so that CUDA graphs stay valid."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from fusestep.checkpoint.layout import (
    Groups,
)
from fusestep.compiler.settings import Settings
from fusestep.runtime.plan import States
from fusestep.runtime.shards import Sharding, local
from fusestep.runtime.state import Entry


def assign_groups(groups: Groups, merged: Groups, settings: Sequence[Settings]) -> None:
    filled: dict[int, float] = {}

    def assigned(old: Any, new: Any) -> Any:
        if isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new):
            return tuple(map(assigned, old, new))
        if new is old or not isinstance(new, Tensor | float):
            return new
        value = float(new)
        if not isinstance(old, Tensor):
            return value
        # Groups that shared one tensor may have different values now.
        target = old if filled.setdefault(id(old), value) == value else old.clone()
        return target.fill_(value)

    for group, values, checked in zip(groups, merged, settings, strict=True):
        group |= values | {key: assigned(group[key], x) for key, x in checked.values.items()}


def assign_states(states: States, entries: Mapping[Tensor, Entry], shared: Entry) -> None:
    ours = {id(x) for param in entries for x in states.get(param, {}).values()}
    copies: list[tuple[Tensor, Tensor]] = []

    def home(old: Any, new: Any) -> Any:
        if not isinstance(new, Tensor):
            return copy.deepcopy(new)
        if not (isinstance(old, Tensor) and _form(old) == _form(new)):
            return new.detach().clone()
        if old is not new:  # a state_dict of this optimizer may have been reordered
            copies.append((local(old), local(new).clone() if id(new) in ours else local(new)))
        return old

    holders = [states[param] for param in entries if param in states]
    shared = {
        key: home(next((x[key] for x in holders if key in x), None), new)
        for key, new in shared.items()
    }
    for param, entry in entries.items():
        current = states.get(param, {})
        own = {key: home(current.get(key), new) for key, new in entry.items() if key not in shared}
        states[param] = {key: (own | shared)[key] for key in entry}
    for old, new in copies:
        old.copy_(new)


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device, Sharding.of(tensor)
