"""Takes full-precision weights out of `master_bits` storage, and puts them in."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fusestep.compiler.storage import LOW_BITS, Split, param_format
from fusestep.host import torch_private
from fusestep.language.graph import F32
from fusestep.parameters.conversion import transcode
from fusestep.parameters.layout import layout_of
from fusestep.parameters.members import Member, Members
from fusestep.parameters.memory import check_backed
from fusestep.parameters.shards import Sharding, local
from fusestep.parameters.state import States, Transaction

_WIDE = param_format(F32, None)


def read(member: Member, states: States) -> Tensor:
    param, low = member.param.detach(), states.get(member.param, {}).get(LOW_BITS)
    if not member.is_ready:
        return param.clone()
    check_backed(local(param), member.title)
    wide = param.to(
        torch.promote_types(param.dtype, F32), memory_format=torch.contiguous_format, copy=True
    )
    if low is not None and param.dtype.itemsize == 2:
        check_backed(local(low), f"{member.title}: state {LOW_BITS!r}")
        parts = [local(x).to(local(param).device).contiguous() for x in (param, low)]
        transcode(param_format(param.dtype, 16 + 8 * low.itemsize), parts, _WIDE, [local(wide)])
    return wide


def write(members: Members, weights: Sequence[Tensor], draft: Transaction) -> None:
    if len(weights) != members.count:
        name = members.settings[0].rule.__name__
        raise ValueError(f"{name} has {members.count} parameters, got {len(weights)} weights")
    pending = []
    for member, weight in zip(members, weights, strict=True):
        param, sharding = member.param, Sharding.of(member.param)
        with member.named_in_errors():
            if weight.shape != param.shape or weight.is_complex() != param.is_complex():
                raise ValueError(
                    f"it is {param.dtype} of shape {tuple(param.shape)}, "
                    f"got {weight.dtype} of shape {tuple(weight.shape)}"
                )
            check_backed(local(weight), "its new value")
            shard = sharding.shard_of(weight) if sharding else weight
        if param.is_meta:
            continue
        check_backed(local(param), member.title)
        format = _WIDE
        if member.can_have_state and member.settings["master_bits"]:
            layout = layout_of(param, member.settings, draft.found(member))
            if isinstance(format := layout.compiled.param, Split):
                draft.conform(member, layout)
                check_backed(local(draft.entries[param][LOW_BITS]), f"{member.title}: its low bits")
        pending.append((member, shard, format))
    torch_private.drop_gathered_weights(member.param for member, _, _ in pending)
    draft.commit()
    for member, shard, format in pending:
        param = member.param
        if not isinstance(format, Split):
            if (low := draft.found(member).get(LOW_BITS)) is not None:  # from earlier steps
                local(low).zero_()
            local(param).copy_(shard)
            continue
        targets = local(param), local(draft.entries[param][LOW_BITS])
        parts = [x.new_empty(x.shape) for x in targets]
        transcode(_WIDE, [shard.to(parts[0].device, F32).contiguous()], format, parts)
        for target, part in zip(targets, parts, strict=True):
            target.copy_(part)
