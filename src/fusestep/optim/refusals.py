"""Steps that would run, and give a wrong result."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from fusestep.compiler.compiled import CompiledRule
from fusestep.compiler.program import Program
from fusestep.compiler.settings import Settings, slot_of
from fusestep.host import torch_private
from fusestep.language.graph import INPUTS, Buffer, Role, in_order
from fusestep.language.positions import MAX_ELEMENTS
from fusestep.optim import matrices
from fusestep.parameters import shards
from fusestep.parameters.layout import Layout
from fusestep.parameters.members import Member, Members
from fusestep.runtime.plan import BucketKey


def check_new(members: Members, first: int) -> None:
    """A new group's, numbered from `first`. Any other fault may be mended before a step."""
    seen: dict[int, Member] = {}
    for member in (x._replace(ordinal=first + x.ordinal) for x in members):
        if not member.param.requires_grad:
            continue
        if (other := seen.setdefault(id(member.param), member)) is not member:
            raise ValueError(f"{member.title}: it is listed twice, also as {other.label}")
        if getattr(member.settings.rule, "_matrices_only", False):
            matrices.check_is_matrix(member)
        if sharding := shards.Sharding.of(member.param):
            with member.named_in_errors():
                sharding.check()


def _check_positions(member: Member, layout: Layout) -> None:
    """Kernels count real numbers in int32, from the first element of this rank's part."""
    if not layout.compiled.reads_positions:
        return
    placements = layout.sharding.placements if layout.sharding else ()
    is_scattered = any(getattr(x, "dim", 0) or hasattr(x, "split_factor") for x in placements)
    if is_scattered or layout.key.is_complex or math.prod(layout.form.shape) > MAX_ELEMENTS:
        raise ValueError(
            f"{member.title}: the rule picks elements by their positions, which needs a real "
            "tensor, whole or under a plain Shard(0), with at most 2**31 elements on a rank"
        )


def check_reach(
    member: Member, key: BucketKey, layout: Layout, compiled: CompiledRule, group: Any | None
) -> None:
    """Refuses reductions that would miss some elements, or count some twice."""
    program, rule = key.program, member.settings.rule.__name__
    matrices.check(member, compiled)
    _check_positions(member, layout)
    sums_over_group = group is not None and program.terms
    if sums_over_group and any(shards.shares_ranks(group, x) for _, x in key.process_groups):
        raise ValueError(
            f"{member.title} is a DTensor sharded over ranks of process_group, so a global "
            "norm would count it twice: name only ranks that hold other parameters"
        )
    if not torch_private.is_fsdp1_shard(member.param):
        return
    if program.terms and group is None:
        raise ValueError(
            f"{rule}: FSDP1 hides the other ranks' shards, so a global norm would "
            "be local: pass process_group=, the group over which the model is sharded"
        )
    if _needs_whole_tensors(program):
        raise ValueError(
            f"{rule}: FSDP1 has flattened and cut {member.label}, so a reduction over the tensor "
            "or its rows would cover one piece: use FSDP2 (fully_shard)"
        )


def _needs_whole_tensors(program: Program) -> bool:
    """Whether a reduction reaches a parameter or state by another way than through a total."""
    reduced: set[tuple[Buffer, int]] = set()
    for store in (store for stage in program.stages for store in stage.stores):
        loads = {node.attr for node in in_order([store.value]) if node.op == "load"}
        if loads & reduced and (store.fold or store.buffer.role != Role.SCRATCH):
            return True
        if loads & reduced or store.fold:
            reduced.add((store.buffer, store.slot))
    return False


def check_agreement(uses: Iterable[tuple[int, CompiledRule]], settings: Sequence[Settings]) -> None:
    """One state for all tensors of a part can follow only one set of hyper-parameters."""
    (first, compiled), *others = sorted(uses, key=lambda use: use[0])
    stores, rule = compiled.shared_stores, settings[first].rule
    if all(group == first for group, _ in others):
        return
    loads = [node.attr for node in in_order(store.value for store in stores) if node.op == "load"]
    feeding = {
        slot: name
        for name, field in settings[first].fields.items()
        for slot in range(slot_of(field), slot_of(field) + len(field.parts))
        if (INPUTS, slot) in loads
    }
    for group, compiled in others:
        names = [
            x for i, x in feeding.items() if not settings[first].agrees_with(settings[group], i)
        ]
        if names or compiled.shared_stores != stores:
            raise ValueError(
                f"{rule.__name__} keeps one state for all tensors, so groups {first} and {group} "
                f"must agree on {', '.join(names) or 'the fields that shape it'}"
            )
