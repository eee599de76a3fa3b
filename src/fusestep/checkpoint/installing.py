"""Puts loaded values into an optimizer.

State is rebound, so a `state_dict` that the user holds stays as it is. Only memory that a CUDA
graph or another process relies on is filled in place.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from fusestep.compiler.settings import Settings
from fusestep.parameters.memory import is_backed, is_in_shared_memory
from fusestep.parameters.shards import Sharding, local
from fusestep.parameters.state import StateEntry, States


def stays(entry: Mapping[str, Any], was_captured: bool) -> bool:
    return any(_must_stay(x, was_captured) for x in entry.values())


def home_states(
    states: States, entries: Mapping[Tensor, StateEntry], was_captured: bool
) -> list[tuple[Tensor, Tensor]]:
    """Puts the tensors that must stay into the new entries, and returns the copies to make."""
    copies = []
    homes: dict[int, Tensor] = {}
    for param, entry in entries.items():
        for key, new in entry.items():
            old: Any = states.get(param, {}).get(key)
            if old is not new and _must_stay(old, was_captured) and _can_hold(old, new):
                homes.setdefault(id(new), old)
                copies.append((local(old), local(new).reshape(local(old).shape)))
    for entry in entries.values():
        entry |= {key: homes[id(x)] for key, x in entry.items() if id(x) in homes}
    return copies


def _must_stay(old: Any, was_captured: bool) -> bool:
    return isinstance(old, Tensor) and (was_captured or is_in_shared_memory(local(old)))


def _can_hold(old: Any, new: Any) -> bool:
    if not (isinstance(new, Tensor) and is_backed(local(old))) or old.is_inference():
        return False
    is_count = old.numel() == new.numel() == 1 and not new.dim()
    is_alike = (old.shape, old.dtype, Sharding.of(old)) == (new.shape, new.dtype, Sharding.of(new))
    return bool(is_count or is_alike) and old.device == new.device


def assign_states(
    states: States, entries: Mapping[Tensor, StateEntry], others: Mapping[Any, Any]
) -> None:
    states.clear()
    states.update(entries)
    states.update(others)


def assign_groups(
    groups: Sequence[dict[str, Any]],
    merged: Sequence[dict[str, Any]],
    settings: Sequence[Settings],
) -> None:
    """A tensor rate stays the same tensor, since a scheduler or a CUDA graph may hold it."""
    filled: dict[int, float] = {}

    def assigned(old: Any, new: Any) -> Any:
        if isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new):
            return tuple(map(assigned, old, new))
        if new is old or not isinstance(new, Tensor | float):
            return new
        value = float(new)
        if not isinstance(old, Tensor) or not old.is_floating_point():
            return value
        # Groups that shared one tensor may have different values now.
        is_free = filled.setdefault(id(old), value) == value and not old.is_inference()
        return (old if is_free else old.clone()).fill_(value)

    for group, values, checked in zip(groups, merged, settings, strict=True):
        for key in group.keys() - values.keys():
            del group[key]
        held = values.keys() & checked.values.keys()
        group |= values | {key: assigned(group.get(key), checked[key]) for key in held}
