"""Makes a `state_dict`, and changes nothing."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep.checkpoint.format import (
    FORMAT,
    FROZEN,
    HEADER,
    INT8,
    INT8_AND_BFLOAT16,
    number_in,
    plain,
)
from fusestep.compiler.modes import TRAIN_MODE, has_modes
from fusestep.compiler.options import UNSAVED
from fusestep.compiler.settings import Part, Settings
from fusestep.compiler.storage import LOW_BITS
from fusestep.host import torch_private
from fusestep.parameters.allocation import Allocator
from fusestep.parameters.layout import Layout, layout_of
from fusestep.parameters.members import Member, Members
from fusestep.parameters.memory import Form, dense_strides, is_backed
from fusestep.parameters.shards import Sharding, is_sharded, local
from fusestep.parameters.state import StateEntry, States, Transaction


def save(
    members: Members,
    draft: Transaction,
    states: States,
    parts: Sequence[Part],
    header: dict[str, Any],
    mode_of: Callable[[int, dict[str, Any]], Tensor],
) -> dict[str, Any]:
    draft.is_temporary = True
    groups = [
        _saved_group(settings, group) | {"params": list(members.of_group(index))}
        for index, (group, settings) in enumerate(
            zip(members.groups, members.settings, strict=True)
        )
    ]
    for index, group in enumerate(groups):
        if has_modes(members.settings[index].rule, group):
            frozen = (x for x in members.groups[index]["params"] if not x.requires_grad)
            group |= {
                TRAIN_MODE: mode_of(index, group),
                FROZEN: sum(bool(states.get(x)) for x in frozen),
            }
    state: dict[Any, Any] = {
        member.ordinal: _sliced(member, _saved_entry(member, draft))
        for member in members
        if member.param in states or member.param.requires_grad
    }
    for entry in state.values():
        if is_sharded(low := entry.get(LOW_BITS)) and low.dtype == torch.int16:
            from fusestep.checkpoint.gathering import gatherable  # imports DTensor

            entry[LOW_BITS] = gatherable(low)
    for index, group in enumerate(groups):
        if group.get("state_dtype") == INT8 and _has_bfloat16(members, index, draft):
            group["state_dtype"] = INT8_AND_BFLOAT16
    state |= {key: value for key, value in states.items() if not isinstance(key, Tensor)}
    header = {"format": FORMAT, **header}
    if (rules := [part.rule.__name__ for part in parts]) != [header["optimizer"]]:
        header["parts"] = rules
    return {"state": state, "param_groups": groups, HEADER: header}


def state_keys(member: Member) -> list[str]:
    if not member.can_have_state:
        return []
    return [buffer.name for buffer in layout_of(member.param, member.settings, {}).specs]


def _saved_group(settings: Settings, group: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: _detached(plain(settings.values.get(key, x))) for key, x in group.items()}
    # A flat distributed checkpoint needs every key of the live group.
    if kept.keys() & UNSAVED and not torch_private.is_in_distributed_checkpoint():
        kept = {key: x for key, x in kept.items() if key not in UNSAVED}
    # Neither JSON nor a distributed checkpoint takes a dtype.
    return kept | {x: str(kept[x]) for x in settings.fields if isinstance(kept.get(x), torch.dtype)}


def _detached(value: Any) -> Any:
    """Loading fills a tensor rate in place, which must not reach a checkpoint that is held."""
    if type(value) is tuple:
        return tuple(map(_detached, value))
    return value.detach().clone() if isinstance(value, Tensor) else value


def _saved_entry(member: Member, draft: Transaction) -> StateEntry:
    """With temporaries for what has not started, since distributed checkpoints load into them."""
    found = draft.found(member)
    if not member.is_ready:
        return dict(found)
    layout = layout_of(member.param, member.settings, found)
    if all(found.get(buffer.name) is not None for buffer in layout.specs):
        return _with_weights(member, layout, dict(found))
    if layout.key.compact_dtype == torch.bfloat16 and not found:
        # Wide enough for either: what int8 cannot code, the first release saved in float32.
        as_wide = dict.fromkeys(member.settings.rule._states, torch.empty(0, dtype=torch.float32))
        layout = layout_of(member.param, member.settings, as_wide)
    draft.conform(member, layout)
    return _with_weights(member, layout, draft.entries[member.param])


def _with_weights(member: Member, layout: Layout, entry: StateEntry) -> StateEntry:
    """Our kernels copy the weights at a tensor's first step. A package takes that for done."""
    names, param = layout.compiled.copies, member.param
    if not names or number_in(entry["step"]) or not is_backed(local(param)):
        return entry
    fitting = (name for name in names if getattr(entry[name], "shape", None) == param.shape)
    return entry | {name: _copy_of(member, entry[name].dtype) for name in fitting}


def _copy_of(member: Member, dtype: torch.dtype) -> Tensor:
    shard, sharding = local(member.param).detach(), Sharding.of(member.param)
    form = Form.of(shard)
    if not form.is_plain:
        return member.param.detach().to(dtype, copy=True)
    form = form._replace(dtype=dtype, strides=dense_strides(form.shape, like=form.strides))
    copy = Allocator(member).empty(form).copy_(shard)
    return sharding.wrap(copy, member.param.shape) if sharding else copy


def _sliced(member: Member, entry: StateEntry) -> StateEntry:
    """Shards, and int8 codes, keep their shape."""
    for name, marker in member.settings.rule._states.items():
        state = None if marker.saved_every is None else entry.get(name)
        is_whole = type(state) is Tensor and state.shape == member.param.shape
        if is_whole and not torch_private.is_in_distributed_checkpoint():
            every = member.settings.resolve(marker.saved_every)
            entry = entry | {name: entry[name].flatten()[::every]}
    return entry


def _has_bfloat16(members: Members, index: int, draft: Transaction) -> bool:
    started = (x for x in map(members.__getitem__, members.of_group(index)) if draft.found(x))
    layouts = (layout_of(x.param, x.settings, draft.found(x)) for x in started if x.can_have_state)
    return {x.key.compact_dtype for x in layouts} - {torch.int8} == {torch.bfloat16}
