"""What an optimizer says about itself: its state, and the program that it runs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, overload

import torch

from fusestep.backends import stacks
from fusestep.backends.choice import requested
from fusestep.compiler.program import MatrixStage
from fusestep.compiler.settings import Settings
from fusestep.compiler.storage import Split
from fusestep.language.graph import Buffer, Extent
from fusestep.language.states import IDENTITY, State
from fusestep.language.trace import stack_shape
from fusestep.optim import matrices
from fusestep.optim.planner import Conditions, Planner, like
from fusestep.parameters.layout import Layout, layout_of
from fusestep.parameters.members import Member, Members
from fusestep.parameters.memory import Form
from fusestep.parameters.shards import local
from fusestep.parameters.state import Scope, States
from fusestep.runtime.plan import Bucket, Plan, Task
from fusestep.runtime.printing import code_of, describe, summary
from fusestep.runtime.schedule import Schedule


@dataclass(frozen=True)
class StateInfo:
    """`extent` is "element", "matrix", "row", "column", "tensor", "window" or "shared"."""

    name: str
    extent: str
    dtype: torch.dtype
    start: Any
    bytes: int  # for all parameters, with the ranges of int8 blocks


@dataclass(frozen=True)
class StateSpec(Sequence[StateInfo]):
    """A rule's states, in order. One that is kept in several dtypes appears once for each."""

    display_name: str
    states: tuple[StateInfo, ...]

    @property
    def bytes(self) -> int:
        return sum(state.bytes for state in self.states)

    def __len__(self) -> int:
        return len(self.states)

    @overload
    def __getitem__(self, index: int) -> StateInfo: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[StateInfo]: ...
    def __getitem__(self, index: int | slice) -> StateInfo | Sequence[StateInfo]:
        return self.states[index]


def _layouts(members: Members, states: States) -> list[tuple[Member, Layout]]:
    """Of the parameters that train, or of all if none does."""
    usable = [x for x in members if x.can_have_state]
    chosen = [x for x in usable if x.param.requires_grad or states.get(x.param)] or usable
    return [(x, layout_of(x.param, x.settings, states.get(x.param, {}))) for x in chosen]


def state_spec(display_name: str, members: Members, states: States) -> StateSpec:
    sizes: Counter[StateInfo] = Counter()
    shared: set[tuple[Scope, str]] = set()
    for member, layout in _layouts(members, states):
        for info in _states_of(member, layout):
            marker = member.settings.rule._states.get(info.name, State())
            key = Scope.of(marker, member.settings.part, member.group), info.name
            if key not in shared:
                sizes[replace(info, bytes=0)] += info.bytes
            shared.update([key] if info.extent == "shared" else [])
    return StateSpec(display_name, tuple(replace(x, bytes=size) for x, size in sizes.items()))


def _states_of(member: Member, layout: Layout) -> Iterator[StateInfo]:
    def size(buffer: Buffer) -> int:
        spec = layout.specs[buffer]
        return math.prod(spec.shape) * spec.form.dtype.itemsize

    for state in layout.compiled.states:
        buffer = state.format.buffer
        is_window = state.window is not None and buffer.extent == Extent.TENSOR
        extent = "window" if is_window else state.marker.extent.name.lower()
        extent = "matrix" if state.marker.shape else extent
        start = (
            IDENTITY if state.marker.is_identity else member.settings.resolve(state.marker.start)
        )
        total = sum(map(size, state.format.buffers))
        yield StateInfo(state.name, extent, layout.specs[buffer].form.dtype, start, total)
    if isinstance(layout.compiled.param, Split):
        low = layout.compiled.param.low
        yield StateInfo(low.name, "element", low.dtype, 0.0, size(low))


def explain(name: str, members: Members, states: States, code: bool, sparse: bool) -> str:
    """It plans a step as if every parameter had a gradient, a dense or a sparse one."""
    planner = Planner(Conditions(requested.get(), members.ends, []), members.settings, None)
    if not (layouts := _layouts(members, states)):
        return f"{name}: no trainable parameters"
    counts = sorted({count for _, layout in layouts for count in layout.compiled.branches})
    sections, buckets = list[str](), dict[Any, Bucket]()
    for count in counts:
        plan = Plan(tasks := _tasks(planner, layouts, sparse, count))
        schedule = Schedule(plan, tuple(tasks))
        sections += [f"At step {count}, and others that take its branch:"] if counts[1:] else []
        sections += [_section(i, x, schedule, members) for i, x in enumerate(plan.buckets)]
        sections.append(f"schedule:\n{describe(schedule, plan.buckets)}")
        buckets |= {bucket.key: bucket for bucket in plan.buckets if code}
    return "\n\n".join(sections + [x for bucket in buckets.values() for x in code_of(bucket)])


def _tasks(
    planner: Planner, layouts: list[tuple[Member, Layout]], sparse: bool, count: int
) -> dict[int, Task]:
    tasks, known = {}, {}
    for member, layout in layouts:
        param = Form.of(local(member.param))
        if member.param.is_meta:  # which stands for a tensor that is not there yet
            param = param._replace(device=layout.device)
            layout = replace(layout, form=layout.form._replace(device=layout.device))
        if (kind := (member.group, layout.key, param, layout.sharding)) not in known:
            grad = like(param)._replace(sparse_dims=1 if sparse else None)
            known[kind] = planner.task(member, layout, layout.state_forms, param, grad, count)
        matrices.check(member, planner.compiled[known[kind]])
        tasks[member.ordinal] = known[kind]
    return tasks


def _section(index: int, bucket: Bucket, schedule: Schedule, members: Members) -> str:
    program, own = bucket.program, [members[i] for i in bucket.ordinals.tolist()]
    rule: Any = own[0].settings.rule
    elements = sum(member.param.numel() for member in own)
    lines = [
        f"{rule.display_name}: {_count(len(own), 'tensor')} of "
        f"{own[0].param.dtype}, {_count(elements, 'element')} (bucket {index})",
        f"back end: {bucket.key.launcher_class.name}",
        f"passes: {sum(x.is_pass and not x.sides for x in program.stages)} ({program.walk.value})",
        f"bytes moved per element: {program.bytes_per_element:g}",
    ]
    if program.matrix_stages:
        sizes = [x.stack_bytes for x in schedule.batches if x.bucket is bucket]
        lines.append(
            f"scratch: {_count(max(sizes), 'byte')}, in {_count(len(sizes), 'batch', 'es')}"
        )
    for number, stage in enumerate(program.stages):
        is_function = isinstance(stage, MatrixStage)
        lines.append(
            f"stage {number}: {_function(stage, own, bucket) if is_function else summary(stage)}"
        )
    return "\n".join(lines)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _count(number: int, noun: str, plural: str = "s") -> str:
    return f"{number:,} {noun}{'' if number == 1 else plural}"


def _function(stage: Any, members: list[Member], bucket: Bucket) -> str:
    kinds = Counter(zip(bucket.tasks, (x.settings for x in members), strict=True))
    flops = sum(_flops(stage, *kind) * count for kind, count in kinds.items())
    return f"matrix function {stage.name}; {flops:,} FLOPs in products"


def _flops(stage: MatrixStage, task: Task, settings: Settings) -> int:
    from torch.utils.flop_counter import FlopCounterMode  # which imports Triton

    assert task.layout
    if not math.prod(task.layout.shape):
        return 0
    shapes = {x: task.layout.with_sides(x.sides).shape for x in stage.buffers}
    empty = {
        x: torch.empty(
            stack_shape(shape, task.layout.compiled.stacked), dtype=x.dtype, device="meta"
        )
        for x, shape in shapes.items()
    }
    with FlopCounterMode(display=False) as counter, suppress(NotImplementedError):
        stacks.evaluate(stage, stacks.calls_of(stage, settings.floats), empty)
    return int(counter.get_total_flops())
