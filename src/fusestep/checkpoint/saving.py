"""Makes a `state_dict`, and changes nothing."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fusestep.checkpoint.format import FORMAT, HEADER, INT8, INT8_AND_BFLOAT16, plain
from fusestep.compiler.options import Options
from fusestep.compiler.settings import Part
from fusestep.parameters.layout import layout_of
from fusestep.parameters.members import Member, Members
from fusestep.parameters.state import Entry, States, Transaction
from fusestep.runtime.engine import Engine

_ALWAYS_SAVED = ("maximize",)  # torch.optim's steps read it


def save(engine: Engine, members: Members, states: States, name: str) -> dict[str, Any]:
    groups = [
        _saved_group(engine.parts[settings.part], {**group, **settings.values})
        | {"params": list(members.of_group(index))}
        for index, (group, settings) in enumerate(
            zip(members.groups, members.settings, strict=True)
        )
    ]
    draft = engine.transaction(members, states)
    state: dict[Any, Any] = {
        member.ordinal: _saved_entry(member, draft)
        for member in members
        if member.param in states or member.param.requires_grad
    }
    for index, group in enumerate(groups):
        if group.get("state_dtype") == INT8 and _has_bfloat16(members, index, draft):
            group["state_dtype"] = INT8_AND_BFLOAT16
    state |= {key: value for key, value in states.items() if not isinstance(key, Tensor)}
    header: dict[str, Any] = {"format": FORMAT, "optimizer": name}
    header["skipped_steps"] = engine.outcome.skipped_steps.clone()
    if (rules := [part.rule.__name__ for part in engine.parts]) != [name]:
        header["parts"] = rules
    pairs = zip(groups, members.settings, strict=True)
    added = [sorted(engine.parts[x.part].added & group.keys()) for group, x in pairs]
    if any(added):
        header["added"] = added  # which tells them from a user's own keys
    return {"state": state, "param_groups": groups, HEADER: header}


def options_set_in(part: Part, group: Mapping[str, Any]) -> set[str]:
    """The options and later fields whose clean values in this group are not the defaults."""
    return {
        key
        for key, field in part.fields.items()
        if (key in Options._fields or field.is_added) and key in group
        if isinstance(group[key], Tensor) or group[key] != field.default
    }


def state_keys(member: Member) -> list[str]:
    if not member.can_have_state:
        return []
    return [buffer.name for buffer in layout_of(member.param, member.settings, {}).specs]


def _saved_group(part: Part, values: Mapping[str, Any]) -> dict[str, Any]:
    """Distributed checkpoints refuse to load a key that was not saved, so this saves few.

    An option that was given is saved even at its default, lest the same constructor revive it.
    """
    wanted = {*part.options_given, *options_set_in(part, values), *_ALWAYS_SAVED}
    left_out = {*Options._fields, *part.added} - wanted
    kept = {key: _detached(plain(value)) for key, value in values.items() if key not in left_out}
    # Neither JSON nor a distributed checkpoint takes a dtype.
    return kept | {x: str(kept[x]) for x in part.fields if isinstance(kept.get(x), torch.dtype)}


def _detached(value: Any) -> Any:
    """Loading fills a tensor rate in place, which must not reach a checkpoint that is held."""
    if type(value) is tuple:
        return tuple(map(_detached, value))
    return value.detach().clone() if isinstance(value, Tensor) else value


def _saved_entry(member: Member, draft: Transaction) -> Entry:
    """With temporaries for what has not started, since distributed checkpoints load into them."""
    found = draft.found(member)
    if not member.can_have_state or member.param.is_meta:
        return dict(found)
    layout = layout_of(member.param, member.settings, found)
    if all(found.get(buffer.name) is not None for buffer in layout.specs):
        return dict(found)
    if layout.key.compact_dtype == torch.bfloat16 and not found:
        # Wide enough for either: what int8 cannot code, the first release saved in float32.
        as_wide = dict.fromkeys(member.settings.rule._states, torch.empty(0, dtype=torch.float32))
        layout = layout_of(member.param, member.settings, as_wide)
    draft.conform(member, layout)
    return draft.entries[member.param]


def _has_bfloat16(members: Members, index: int, draft: Transaction) -> bool:
    started = (x for x in map(members.__getitem__, members.of_group(index)) if draft.found(x))
    layouts = (layout_of(x.param, x.settings, draft.found(x)) for x in started if x.can_have_state)
    return {x.key.compact_dtype for x in layouts} - {torch.int8} == {torch.bfloat16}
