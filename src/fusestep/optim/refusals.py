"""Steps that would run, and give a wrong result."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from fusestep.compiler.cache import compile_rule
from fusestep.compiler.compiled import CompiledRule
from fusestep.compiler.program import Program
from fusestep.compiler.settings import Settings, slot_of
from fusestep.host import wrappers
from fusestep.language.graph import FACTS, INPUTS, Buffer, Extent, Fact, Role, in_order
from fusestep.language.positions import MAX_ELEMENTS
from fusestep.language.trace import RuleError
from fusestep.optim import matrices
from fusestep.parameters import shards
from fusestep.parameters.layout import Layout
from fusestep.parameters.members import Member, Members
from fusestep.runtime.plan import BucketKey

_SIZES = frozenset((FACTS, x) for x in (Fact.NUMEL, Fact.WIDTH, Fact.HEIGHT, Fact.MATRICES))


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
    program = key.program
    matrices.check(member, compiled)
    _check_positions(member, layout)
    sums_over_group = group is not None and program.terms
    if sums_over_group and any(shards.shares_ranks(group, x) for _, x in key.process_groups):
        raise ValueError(
            f"{member.title} is a DTensor sharded over ranks of process_group, so a global "
            "norm would count it twice: name only ranks that hold other parameters"
        )
    if wrapper := wrappers.flattener(member.param):
        _check_flattened(wrapper, member, program, layout, group)


def _check_flattened(
    wrapper: wrappers.Wrapper, member: Member, program: Program, layout: Layout, group: Any | None
) -> None:
    rule, name = member.settings.rule.__name__, wrapper.name
    reads_shape = layout.compiled.reads_positions or layout.compiled.reads_shape
    reads_shape = reads_shape or _depends_on_rank(member.settings, layout)
    if reads_shape or program.reports or _needs_whole_tensors(program):
        raise ValueError(
            f"{rule}: {name} has flattened and cut {member.label}, so its shape is lost, and a "
            "reduction over the tensor or its rows would cover one piece: use FSDP2 (fully_shard)"
        )
    if layout.compiled.draws and (group is None or wrapper.pieces > 1):
        raise ValueError(
            f"{rule}: {name} has cut {member.label} into pieces, which would draw the same random "
            "numbers: use FSDP2 (fully_shard), or a single piece on each rank and process_group="
        )
    shared = {x.marker.per for x in layout.compiled.states if x.marker.extent == Extent.SHARED}
    clips = wrapper is not wrappers.FSDP1 and member.settings["max_grad_norm"]
    instead = ', or clip with "gradient_clipping" in its configuration' if clips else ""
    if (program.terms or "all" in shared) and wrapper.pieces > 1:
        raise ValueError(
            f"{rule}: {name} steps the model in {wrapper.pieces} pieces, so a global norm or total "
            'would cover one: use a single group, a "sub_group_size" that holds it, and '
            f"process_group={instead}"
        )
    if program.terms and group is None:
        raise ValueError(
            f"{rule}: {name} hides the other ranks' shards, so a global norm or total would be "
            f"local: pass process_group=, the group over which the model is sharded{instead}"
        )
    if shared and wrapper.cuts_groups:
        raise ValueError(
            f"{rule}: {name} steps a group in several pieces, and the state that its tensors "
            'share would move with each: raise "sub_group_size"'
        )


def _needs_whole_tensors(program: Program) -> bool:
    """Whether a reduction or a size reaches a parameter or state, except through a total."""
    reduced: set[tuple[Buffer, int]] = set(_SIZES)
    for store in (store for stage in program.stages for store in stage.stores):
        loads = {node.attr for node in in_order([store.value]) if node.op == "load"}
        if loads & reduced and (store.fold or store.buffer.role != Role.SCRATCH):
            return True
        if loads & reduced or store.fold:
            reduced.add((store.buffer, store.slot))
    return False


def _depends_on_rank(settings: Settings, layout: Layout) -> bool:
    try:
        keys = (replace(layout.key, ndim=ndim) for ndim in range(1, 6))
        return len({compile_rule(settings, key) for key in keys}) > 1
    except RuleError:  # it has no step at all for some rank
        return True


def check_same_sharing(member: Member, compiled: CompiledRule, others: set[CompiledRule]) -> None:
    """The tensors of a group cannot each write another value to a state that they share."""
    for other in others:
        both_write = compiled.stores_for_all and other.stores_for_all
        if compiled.stores_for_group != other.stores_for_group or (
            both_write and compiled.stores_for_all != other.stores_for_all
        ):
            raise RuleError(
                f"{member.title}: a state that tensors share cannot follow a branch on their "
                "sizes or dtypes, which differ: change it outside the branch"
            )


def check_agreement(uses: Iterable[tuple[int, CompiledRule]], settings: Sequence[Settings]) -> None:
    """One state for all tensors of a part can follow only one set of hyper-parameters."""
    (first, compiled), *others = sorted(uses, key=lambda use: use[0])
    stores, rule = compiled.stores_for_all, settings[first].rule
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
        if names or compiled.stores_for_all != stores:
            raise ValueError(
                f"{rule.__name__} keeps one state for all tensors, so groups {first} and {group} "
                f"must agree on {', '.join(names) or 'the fields that shape it'}"
            )
