"""What an optimizer says about itself: its state, and the program that it runs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, overload

import torch

from fusestep.backends.choice import launcher_for
from fusestep.backends.composite import code_of
from fusestep.backends.launcher import Launcher
from fusestep.compiler.cache import compile_rule
from fusestep.compiler.compiled import CompiledRule
from fusestep.compiler.program import MatrixStage, Program, Stage
from fusestep.compiler.storage import Split
from fusestep.language.graph import Buffer, Extent, Role
from fusestep.parameters.layout import Layout, layout_of
from fusestep.parameters.members import Member, Members
from fusestep.parameters.memory import Form
from fusestep.parameters.shards import local
from fusestep.parameters.state import States
from fusestep.runtime import matrices, waves

_STAGE_WORDS = {
    Extent.TENSOR: "scalars",
    Extent.MATRIX: "matrices",
    Extent.ROW: "rows",
    Extent.COLUMN: "columns",
    Extent.ELEMENT: "pass",
}


@dataclass(frozen=True)
class StateInfo:
    """One state. `extent` is "element", "row", "column", "tensor", "window" or "shared"."""

    name: str
    extent: str
    dtype: torch.dtype
    start: Any
    bytes: int  # for all parameters, with the scales of int8 blocks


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
    shared: set[tuple[int, str]] = set()
    for member, layout in _layouts(members, states):
        for info in _states_of(member, layout):
            if (key := (member.settings.part, info.name)) not in shared:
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
        start, total = (
            member.settings.resolve(state.marker.start),
            sum(map(size, state.format.buffers)),
        )
        yield StateInfo(state.name, extent, layout.specs[buffer].form.dtype, start, total)
    if isinstance(layout.compiled.param, Split):
        low = layout.compiled.param.low
        yield StateInfo(low.name, "element", low.dtype, 0.0, size(low))


def explain(name: str, members: Members, states: States, code: bool, sparse: bool) -> str:
    checks_finite = any(settings["skip_nonfinite"] for settings in members.settings)
    buckets: dict[tuple[CompiledRule, type[Launcher]], list[tuple[Member, Layout]]] = {}
    for member, layout in _layouts(members, states):
        key, form = layout.key, Form.of(local(member.param))
        key = replace(key, checks_finite=checks_finite, sparse=sparse)
        key = replace(key, grad_dtype=key.compute_dtype) if sparse else key
        device = torch.device("cpu") if form.device.type == "meta" else form.device
        launcher = launcher_for(device, None if form.is_plain else form.type)
        matrices.check(member, compiled := compile_rule(member.settings, key))
        buckets.setdefault((compiled, launcher), []).append((member, layout))
    sections = [_section(x.program, launcher, its, code) for (x, launcher), its in buckets.items()]
    return "\n\n".join(sections) or f"{name}: no trainable parameters"


def _section(
    program: Program, launcher: type[Launcher], tensors: list[tuple[Member, Layout]], code: bool
) -> str:
    members, layouts = zip(*tensors, strict=True)
    first: Any = members[0]
    elements = sum(member.param.numel() for member in members)
    lines = [
        f"{first.settings.rule.display_name}: {_count(len(members), 'tensor')} of "
        f"{first.param.dtype}, {_count(elements, 'element')}",
        f"back end: {launcher.name}",
        f"passes: {sum(stage.is_pass for stage in program.stages)} ({program.walk.value})",
        f"bytes moved per element: {program.bytes_per_element:g}",
    ]
    if program.matrix_stages:
        sizes = waves.bytes_of_each(layouts, program)
        lines.append(f"scratch: {_count(max(sizes), 'byte')}, in {_count(len(sizes), 'wave')}")
    for index, stage in enumerate(program.stages):
        text = _function(stage, tensors) if isinstance(stage, MatrixStage) else _summary(stage)
        lines.append(f"stage {index}: {text}")
    for index, stage in enumerate(program.stages) if code else ():
        if not isinstance(stage, MatrixStage):
            lines += ["", f"code of stage {index}:", code_of(launcher, program, index)]
    return "\n".join(lines)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _function(stage: MatrixStage, tensors: list[tuple[Member, Layout]]) -> str:
    flops = sum(matrices.flops(stage, member, x.compiled.stacked) for member, x in tensors)
    return f"matrix function {stage.call.name}; {flops:,} FLOPs in products"


def _summary(stage: Stage) -> str:
    def names(buffers: Sequence[Buffer]) -> str:
        kept = (x for x in buffers if x.role in (Role.PARAM, Role.GRAD, Role.STATE))
        return ", ".join(x.name or x.role.value for x in kept)

    folds = sum(store.fold is not None for store in stage.stores)
    parts = [
        _STAGE_WORDS[stage.extent],
        f"reads {names(stage.reads)}" if names(stage.reads) else "",
        f"writes {names(stage.writes)}" if names(stage.writes) else "",
        _count(folds, "reduction") if folds else "",
    ]
    return "; ".join(filter(None, parts))
