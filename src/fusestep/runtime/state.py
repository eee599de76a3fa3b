"""Makes a parameter's state, and brings state that exists into the form that a variant needs."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep.backends.eager import EagerLauncher
from fusestep.backends.launcher import Matrix
from fusestep.compiler.compilation import CompiledRule, StoredState
from fusestep.compiler.program import Program, Stage, Walk
from fusestep.compiler.settings import Settings
from fusestep.compiler.storage import (
    LOW_BITS,
    SCALE_SUFFIX,
    Blocks,
    Coding,
    Format,
    Split,
    state_format,
)
from fusestep.language.graph import BLOCK, F32, Buffer, Extent
from fusestep.runtime.members import Member
from fusestep.runtime.memory import as_matrix, dense_strides
from fusestep.runtime.shards import Sharding, is_sharded, local

Entry = dict[str, Any]  # one parameter's state, by checkpoint key


def shape_of(buffer: Buffer, shape: Sequence[int], window: int | None = None) -> tuple[int, ...]:
    """A state's shape, beside a parameter of this shape."""
    if buffer.extent <= Extent.TENSOR:
        return () if window is None else (window,)
    if buffer.extent == Extent.ROW:
        return (math.prod(shape[:1]), 1)
    if buffer.extent == Extent.BLOCK:
        rows = tuple(shape[:1]) if len(shape) > 1 else ()
        return (*rows, -(-math.prod(shape[len(rows) :]) // BLOCK))
    # Loaders that compare shapes but not dtypes then refuse to take codes for numbers.
    return (*shape, 1) if buffer.dtype == torch.int8 else tuple(shape)


def dtype_of(buffer: Buffer, param: Tensor) -> torch.dtype:
    is_complex = param.is_complex() and buffer.extent == Extent.ELEMENT
    return buffer.dtype.to_complex() if is_complex else buffer.dtype


def transcode(source: Format, old: Sequence[Tensor], target: Format, new: Sequence[Tensor]) -> None:
    """Rewrites contiguous tensors in another format, rounding to nearest."""
    first = old[0].squeeze(-1) if old[0].dtype == torch.int8 else old[0]
    shape = as_matrix(first.shape, False) if first.dim() > 1 else Matrix(1, first.numel())
    stage = Stage(True, tuple(target.store(source.load().cast(F32), None)))
    launcher = EagerLauncher(Program((stage,), Walk.ROWS), first.device, [shape])
    for buffer, tensor in zip((*source.buffers, *target.buffers), (*old, *new), strict=True):
        launcher.attach(buffer, [tensor])
    launcher.run(0)


class Conformer:
    """Gives each parameter's complete state. It changes nothing that it is handed."""

    def __init__(self, entries: Iterable[Any]) -> None:
        """`entries` is all the state there is, where the first copy of shared state is found."""
        self._entries = [entry for entry in entries if isinstance(entry, dict)]
        self.shared: dict[str, Tensor] = {}

    @torch.inference_mode(False)  # state outlives the mode
    @torch.no_grad()
    def conform(
        self, found: Mapping[str, Any], member: Member, variant: CompiledRule, settings: Settings
    ) -> Entry:
        maker, entry = _Maker(member, variant, settings), dict(found)
        for state in variant.states:
            if not isinstance(state.format, Blocks):
                entry.pop(state.name + SCALE_SUFFIX, None)
            if state.marker.extent != Extent.SHARED:
                entry |= maker.state(state, found)
                continue
            if state.name not in self.shared:
                first = next((x for x in self._entries if state.name in x), {})
                self.shared |= maker.state(state, first)
            entry[state.name] = self.shared[state.name]
        entry.pop(LOW_BITS, None)
        if isinstance(variant.param, Split):
            entry[LOW_BITS] = maker.low_bits(variant.param.low, found.get(LOW_BITS))
        return entry

    def install(
        self, entries: Mapping[Tensor, Entry], states: MutableMapping[Tensor, Entry]
    ) -> None:
        """Puts conformed entries in place, in the dicts that are already there."""
        for param, entry in entries.items():
            if entry or param in states:
                current = states.setdefault(param, {})
                current.clear()
                current.update(entry)
        for entry in self._entries:
            entry.update({name: x for name, x in self.shared.items() if name in entry})
        self._entries = []


class _Maker:
    def __init__(self, member: Member, variant: CompiledRule, settings: Settings) -> None:
        self.member, self.variant, self.settings = member, variant, settings
        self.shard = local(member.param).detach()

    def state(self, state: StoredState, found: Mapping[str, Any]) -> Entry:
        buffers = state.format.buffers
        given = [found.get(buffer.name) for buffer in buffers]
        if given[0] is None:
            shards = self._fresh(state)
        elif all(self._fits(x, b, state.window) for x, b in zip(given, buffers, strict=True)):
            return {buffer.name: x for buffer, x in zip(buffers, given, strict=True)}
        else:
            shards = self._converted(state, found)
        return {b.name: self._wrapped(x, b) for b, x in zip(buffers, shards, strict=True)}

    def low_bits(self, buffer: Buffer, given: Any) -> Any:
        if self._fits(given, buffer):
            return given
        low = self._zeros(buffer)
        if given is not None:
            old = self._shard(given, buffer)
            if old.dtype not in (torch.int8, torch.int16):
                raise ValueError(f"state {LOW_BITS!r} must be int8 or int16, got {old.dtype}")
            low.copy_((old.int() << 8 * low.itemsize >> 8 * old.itemsize).reshape(low.shape))
        return self._wrapped(low, buffer)

    def _sharding(self, buffer: Buffer) -> Sharding | None:
        sharding = self.member.sharding
        if sharding is None or buffer.extent <= Extent.TENSOR:
            return None
        return sharding if buffer.extent == Extent.ELEMENT else sharding.by_rows()

    def _device(self, buffer: Buffer) -> torch.device:
        return self.member.device if buffer.extent <= Extent.TENSOR else self.shard.device

    def _fits(self, given: Any, buffer: Buffer, window: int | None = None) -> bool:
        return (
            isinstance(given, Tensor)
            and given.layout == torch.strided
            and given.dtype == dtype_of(buffer, self.shard)
            and Sharding.of(given) == self._sharding(buffer)
            and local(given).device == self._device(buffer)
            and local(given).shape == shape_of(buffer, self.shard.shape, window)
        )

    def _zeros(self, buffer: Buffer, window: int | None = None) -> Tensor:
        dtype, device = dtype_of(buffer, self.shard), self._device(buffer)
        shape = shape_of(buffer, self.shard.shape, window)
        if buffer.extent != Extent.ELEMENT or self.member.sharding:
            return torch.zeros(shape, dtype=dtype, device=device)
        strides = dense_strides(self.shard, self.variant.needs_logical_order)
        return torch.empty_strided(
            shape, (*strides, 1)[: len(shape)], dtype=dtype, device=device
        ).zero_()

    def _wrapped(self, shard: Tensor, buffer: Buffer) -> Tensor:
        sharding = self._sharding(buffer)
        return (
            sharding.wrap(shard, shape_of(buffer, self.member.param.shape)) if sharding else shard
        )

    def _fresh(self, state: StoredState) -> list[Tensor]:
        tensors = [self._zeros(buffer, state.window) for buffer in state.format.buffers]
        if state.marker.start == 0:
            return tensors
        start = self._number(state.marker.start)
        if state.marker.start == "lr":
            start = start * self._number("lr_factor")
        if not isinstance(state.format, Blocks):
            (torch.view_as_real(tensors[0]) if tensors[0].is_complex() else tensors[0]).fill_(start)
            return tensors
        one = [tensor.new_zeros(1) for tensor in tensors]
        wide = one[0].new_zeros(1, dtype=F32).fill_(start)
        transcode(self._format(state, F32), [wide], state.format, one)
        return [tensor.fill_(value[0]) for tensor, value in zip(tensors, one, strict=True)]

    def _number(self, reference: float | str) -> Any:
        value = self.settings.resolve(reference)
        if not isinstance(value, Tensor):
            return value
        return value.item() if value.is_cpu else value.reshape(()).to(self.shard.device)

    def _converted(self, state: StoredState, found: Mapping[str, Any]) -> list[Tensor]:
        buffer = state.format.buffer
        new = [self._zeros(buffer, state.window) for buffer in state.format.buffers]
        old = [self._shard(found[state.name], buffer, state.window)]
        is_coded = old[0].dtype == torch.int8 and buffer.extent == Extent.ELEMENT
        is_numbers = old[0].is_floating_point() or old[0].is_complex() or state.name == "step"
        if not (is_coded or is_numbers) or old[0].is_complex() != new[0].is_complex():
            raise ValueError(f"state {state.name!r} is {old[0].dtype}, not like {new[0].dtype}")
        source = self._format(state, old[0].dtype if is_coded else F32)
        if isinstance(source, Blocks):
            old.append(self._shard(found.get(source.scales.name), source.scales).bfloat16())
        if is_coded == isinstance(state.format, Blocks):
            return [tensor.copy_(x) for tensor, x in zip(new, old, strict=True)]
        old = [x.to(self.shard.device).contiguous() for x in old]
        if not is_coded:
            transcode(source, [old[0].float()], state.format, new)
            return new
        wide = self.shard.new_empty(self.shard.shape, dtype=F32)
        transcode(source, old, self._format(state, F32), [wide])
        return [new[0].copy_(wide)]

    def _format(self, state: StoredState, dtype: torch.dtype) -> Format:
        return state_format(
            state.name,
            Extent.ELEMENT,
            dtype,
            state.format.coding
            if isinstance(state.format, Blocks)
            else Coding.NONNEGATIVE
            if state.marker.nonnegative
            else Coding.LEVELS,
        )

    def _shard(self, given: Any, buffer: Buffer, window: int | None = None) -> Tensor:
        """This rank's part of a state, in whatever dtype and on whatever device it came."""
        if isinstance(given, numbers.Real):
            given = torch.tensor(float(given), dtype=torch.float64)
        if not isinstance(given, Tensor) or given.is_meta or given.layout != torch.strided:
            raise ValueError(f"state {buffer.name!r} must be a dense tensor, got {given!r}")
        shape = shape_of(buffer._replace(dtype=given.dtype), self.member.param.shape, window)
        if given.shape != shape and not (shape == () and given.numel() == 1):
            raise ValueError(f"state {buffer.name!r} has shape {tuple(given.shape)}, not {shape}")
        sharding = self._sharding(buffer)
        if sharding:
            return sharding.shard_of(given.detach()).detach()
        if is_sharded(given) and local(given).shape != given.shape:
            raise ValueError(f"state {buffer.name!r} is sharded, and needs to be whole")
        return local(given).detach().reshape(shape)
