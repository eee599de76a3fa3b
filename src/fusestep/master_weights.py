"""Takes full-precision weights out of `master_bits` storage, and puts them in."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fusestep.compiler.settings import Settings
from fusestep.compiler.storage import LOW_BITS, Split, param_format
from fusestep.language.graph import F32
from fusestep.runtime.members import Member
from fusestep.runtime.plan import States
from fusestep.runtime.shards import local
from fusestep.runtime.state import Conformer, transcode

_WIDE = param_format(F32, None)


def read(member: Member, states: States) -> Tensor:
    param, low = member.param.detach(), states.get(member.param, {}).get(LOW_BITS)
    wide = param.to(
        torch.promote_types(param.dtype, F32), memory_format=torch.contiguous_format, copy=True
    )
    if low is not None and param.dtype.itemsize == 2:
        parts = [local(x).to(local(param).device).contiguous() for x in (param, low)]
        transcode(param_format(param.dtype, 16 + 8 * low.itemsize), parts, _WIDE, [local(wide)])
    return wide


def write(
    members: Sequence[Member],
    weights: Sequence[Tensor],
    settings: Sequence[Settings],
    states: States,
) -> None:
    name = settings[0].rule.__name__
    if len(weights) != len(members):
        raise ValueError(f"{name} has {len(members)} parameters, got {len(weights)} weights")
    conformer, entries, pending = Conformer(states.values()), {}, []
    for member, weight in zip(members, weights, strict=True):
        its, param = settings[member.group], member.param
        variant = member.variant(its, param.grad)
        with member.named_in_errors(its):
            if weight.shape != param.shape or weight.is_complex() != param.is_complex():
                raise ValueError(
                    f"it is {param.dtype} of shape {tuple(param.shape)}, "
                    f"got {weight.dtype} of shape {tuple(weight.shape)}"
                )
            shard = member.sharding.shard_of(weight) if member.sharding else weight
            if isinstance(variant.param, Split):
                entries[param] = conformer.conform(states.get(param, {}), member, variant, its)
        pending.append((param, shard, variant.param))
    conformer.install(entries, states)
    for param, shard, format in pending:
        if not isinstance(format, Split):
            local(param).copy_(shard)
            continue
        targets = local(param), local(states[param][LOW_BITS])
        parts = [x.new_empty(x.shape) for x in targets]
        transcode(_WIDE, [shard.to(parts[0].device, F32).contiguous()], format, parts)
        for target, part in zip(targets, parts, strict=True):
            target.copy_(part)
