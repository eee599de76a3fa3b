"""What an optimizer says about itself: its state, and the program that it runs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, overload

import torch

from fusestep.backends.launcher import Launcher
from fusestep.compiler.compilation import CompiledRule
from fusestep.compiler.program import Stage
from fusestep.compiler.settings import Settings
from fusestep.compiler.storage import Split
from fusestep.language.graph import Buffer, Extent, Role
from fusestep.runtime.members import Member
from fusestep.runtime.state import dtype_of, shape_of


@dataclass(frozen=True)
class StateInfo:
    """One state. `extent` is "element", "row", "tensor", "window" or "shared"."""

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


def state_spec(
    display_name: str, members: Sequence[Member], settings: Sequence[Settings]
) -> StateSpec:
    sizes: Counter[StateInfo] = Counter()
    for member in members:
        for info in _states_of(member, settings[member.group]):
            key = replace(info, bytes=0)
            sizes[key] = info.bytes + (0 if info.extent == "shared" else sizes[key])
    return StateSpec(display_name, tuple(replace(x, bytes=size) for x, size in sizes.items()))


def _states_of(member: Member, settings: Settings) -> Iterator[StateInfo]:
    param, variant = member.param, member.variant(settings, member.param.grad)

    def size(buffer: Buffer, window: int | None = None) -> int:
        return math.prod(shape_of(buffer, param.shape, window)) * dtype_of(buffer, param).itemsize

    for state in variant.states:
        buffer = state.format.buffer
        is_window = state.window is not None and buffer.extent == Extent.TENSOR
        extent = "window" if is_window else buffer.extent.name.lower()
        total = sum(size(part, state.window) for part in state.format.buffers)
        start = settings.resolve(state.marker.start)
        yield StateInfo(state.name, extent, dtype_of(buffer, param), start, total)
    if isinstance(variant.param, Split):
        low = variant.param.low
        yield StateInfo(low.name, "element", low.dtype, 0.0, size(low))


def explain(
    name: str, uses: Sequence[tuple[CompiledRule, type[Launcher], Member]], code: bool = True
) -> str:
    kinds: dict[tuple[CompiledRule, type[Launcher]], list[Member]] = {}
    for variant, launcher, member in uses:
        kinds.setdefault((variant, launcher), []).append(member)
    sections = []
    for (variant, launcher), members in kinds.items():
        program = variant.program
        elements = sum(member.param.numel() for member in members)
        passes = sum(stage.is_pass for stage in program.stages)
        lines = [
            f"{name}: {_count(len(members), 'tensor')} of {members[0].param.dtype}, "
            f"{_count(elements, 'element')}",
            f"back end: {launcher.name}",
            f"passes: {passes} ({program.walk.value})",
            f"bytes moved per element: {program.bytes_per_element:g}",
            *(f"stage {i}: {_summary(stage)}" for i, stage in enumerate(program.stages)),
        ]
        for index in range(len(program.stages)) if code else ():
            lines += ["", f"code of stage {index}:", launcher.code(program, index)]
        sections.append("\n".join(lines))
    return "\n\n".join(sections) or f"{name}: no trainable parameters"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _summary(stage: Stage) -> str:
    def names(buffers: Sequence[Buffer]) -> str:
        kept = (x for x in buffers if x.role in (Role.PARAM, Role.GRAD, Role.STATE))
        return ", ".join(x.name or x.role.value for x in kept)

    folds = sum(store.fold is not None for store in stage.stores)
    parts = [
        "pass" if stage.is_pass else "scalars",
        f"reads {names(stage.reads)}" if names(stage.reads) else "",
        f"writes {names(stage.writes)}" if names(stage.writes) else "",
        _count(folds, "reduction") if folds else "",
    ]
    return "; ".join(filter(None, parts))
