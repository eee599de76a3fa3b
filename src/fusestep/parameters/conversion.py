"""Makes a state, or brings one that exists into the form that a layout needs."""

from __future__ import annotations

import math
import numbers
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fusestep.backends.eager import EagerLauncher
from fusestep.compiler.compiled import StoredState
from fusestep.compiler.program import Program, Stage, Walk
from fusestep.compiler.storage import LOW_BITS, Blocks, Coding, StorageFormat, state_format
from fusestep.language.graph import F32, Buffer, Extent
from fusestep.language.trace import stack_shape
from fusestep.parameters.allocation import Allocator
from fusestep.parameters.layout import Layout, Spec, as_matrix
from fusestep.parameters.members import Member
from fusestep.parameters.memory import Form, check_backed, is_in_shared_memory
from fusestep.parameters.shards import Sharding, is_sharded, local

_PIECE = 1 << 22  # elements that are compared at a time


def transcode(
    source: StorageFormat, old: Sequence[Tensor], target: StorageFormat, new: Sequence[Tensor]
) -> None:
    """Rewrites contiguous tensors in another format, rounding to nearest."""
    first = old[0].squeeze(-1) if old[0].dtype == torch.int8 else old[0]
    ranges = old[-1] if isinstance(source, Blocks) else new[-1]  # with the dimensions of the rows
    shape = as_matrix(first.shape, False, row_dims=ranges.dim() - 1)
    stage = Stage(Extent.ELEMENT, tuple(target.store(source.load().cast(F32), None)))
    launcher = EagerLauncher(Program((stage,), Walk.ROWS), first.device, [shape])
    for buffer, tensor in zip((*source.buffers, *target.buffers), (*old, *new), strict=True):
        launcher.attach(buffer, [tensor])
    launcher.run(0)


def format_found(state: StoredState, found: Mapping[str, Any]) -> StorageFormat:
    """That of a state as it lies in an entry, where any numbers count as float32."""
    is_coded = getattr(found[state.name], "dtype", None) == torch.int8
    usual = Coding.NONNEGATIVE if state.marker.nonnegative else Coding.SIGNED
    coding = next((x for x in Coding if state.name + x.value in found), usual)
    dtype = torch.int8 if is_coded and state.marker.extent == Extent.ELEMENT else F32
    return state_format(state.name, state.marker.extent, dtype, coding)


class Converter:
    """Changes nothing that it is handed."""

    def __init__(self, member: Member, layout: Layout, is_temporary: bool = False) -> None:
        self._member, self._allocator = member, Allocator(member, is_temporary)
        self._settings, self._param, self._layout = member.settings, member.param, layout

    def state(self, state: StoredState, found: Mapping[str, Any]) -> dict[str, Tensor]:
        if state.marker.saved_every is not None:
            found = self._unsliced(state, found)
        buffers = state.format.buffers
        specs = [self._layout.specs[buffer] for buffer in buffers]
        given = [found.get(buffer.name) for buffer in buffers]
        if given[0] is None and state.marker.weights and _differs(found.get("step"), 0):
            # The kernels copy the weights at a tensor's first step only, and that is past.
            copies = self._converted(state, specs, {state.name: self._param})
            given = list(map(_wrapped, copies, specs))
        elif given[0] is None:
            given = list(map(_wrapped, self._fresh(state, specs), specs))
        elif not all(map(_will_do, given, specs)) or self._allocator.would_move(given[0]):
            given = list(map(_wrapped, self._converted(state, specs, found), specs))
        return {buffer.name: x for buffer, x in zip(buffers, given, strict=True)}  # type: ignore[misc]

    def _unsliced(self, state: StoredState, found: Mapping[str, Any]) -> Mapping[str, Any]:
        """Spreads out a flat state, or a single number, that stands for every nth element."""
        given, shape = found.get(state.name), self._layout.shape
        if not isinstance(given, Tensor) or given.shape == shape or given.dtype == torch.int8:
            return found
        every = self._settings.resolve(state.marker.saved_every)
        if is_sharded(given) or given.shape not in ((), (-(-math.prod(shape) // every),)):
            return found
        whole = self._allocator.empty_like(given, shape=shape).zero_()
        if state.marker.weights and every > 1 and not self._layout.sharding:
            whole.copy_(self._param.detach())  # `select_rows` may yet move others into the slice
        whole.view(-1)[::every] = given
        return {**found, state.name: whole}

    def low_bits(self, buffer: Buffer, given: Any) -> Any:
        spec = self._layout.spec(buffer)
        if _will_do(given, spec) and not self._allocator.would_move(given):
            return given
        low = self._allocator.filled(spec.form)
        if given is not None:
            old = self._shard(given, buffer)
            if old.dtype not in (torch.int8, torch.int16, torch.int32):  # the last, if gathered
                raise ValueError(f"state {LOW_BITS!r} must be int8 or int16, got {old.dtype}")
            for new, its in _in_pieces(low, old.reshape(low.shape)):
                its = its.short() if its.dtype == torch.int32 else its
                new.copy_(its.int() << 8 * low.itemsize >> 8 * its.itemsize)
        return _wrapped(low, spec)

    def is_outgrown(self, found: Mapping[str, Any]) -> bool:
        """Whether the parameter has changed its shape under state that was never stepped."""

        def bare(shape: Sequence[int], dtype: torch.dtype) -> tuple[int, ...]:
            return tuple(shape[: -1 if dtype == torch.int8 else None])  # codes have one dim more

        fits = all(
            bare(x.shape, x.dtype) == bare(spec.shape, buffer.dtype)
            for buffer, spec in self._layout.specs.items()
            if spec.shape and isinstance(x := found.get(buffer.name), Tensor)
        )
        return not fits and self.is_unstarted(found)

    def is_unstarted(self, found: Mapping[str, Any], shared: bool = False) -> bool:
        """Whether fresh state would do as well. It reads the device."""
        if any(_differs(found.get(key), 0) for key in ("step", LOW_BITS)):
            return False
        for state in self._layout.compiled.states:
            is_left_out = state.marker.extent == Extent.SHARED and not shared
            if is_left_out or found.get(state.name) is None:
                continue
            if state.name in self._layout.compiled.copies and "step" in found:
                continue  # the first step writes it
            format = format_found(state, found)
            pairs = zip(format.buffers, self.start_in(format, state), strict=True)
            if any(_differs(found.get(buffer.name, torch.nan), x) for buffer, x in pairs):
                return False
        return True

    def _fresh(self, state: StoredState, specs: Sequence[Spec]) -> list[Tensor]:
        pairs = zip(specs, self.start_in(state.format, state), strict=True)
        return [self._allocator.filled(spec.form, value) for spec, value in pairs]

    def start_in(self, format: StorageFormat, state: StoredState) -> list[Any]:
        """The number that each of the format's tensors starts with."""
        if state.marker.start == 0:
            return [0] * len(format.buffers)
        if state.marker.is_identity:
            return [self._identity(state)]
        start = self._number(state.marker.start)
        if state.marker.start == "lr":
            start = start * self._number("lr_factor")
        if not isinstance(format, Blocks):
            return [start]
        device = self._layout.form.device
        wide, *codes = (
            torch.zeros(1, dtype=dtype, device=device)
            for dtype in (F32, torch.int8, torch.bfloat16)
        )
        transcode(_wide(format), [wide.fill_(start)], format, codes)
        return [code[0] for code in codes]

    def _identity(self, state: StoredState) -> Tensor:
        """This rank's part."""
        buffer = state.format.buffer
        own, spec = self._layout.with_sides(buffer.sides), self._layout.specs[buffer]
        matrices, *sides = stack_shape(own.shape, own.compiled.stacked)
        eye = torch.eye(*sides, dtype=torch.bool, device=spec.form.device)
        whole = eye.expand(matrices, *sides).reshape(spec.shape)
        return spec.sharding.shard_of(whole) if spec.sharding else whole

    def _number(self, reference: float | str) -> Any:
        value = self._settings.resolve(reference)
        if not isinstance(value, Tensor):
            return value
        return value.item() if value.is_cpu else value.reshape(()).to(self._layout.form.device)

    def _converted(
        self, state: StoredState, specs: Sequence[Spec], found: Mapping[str, Any]
    ) -> list[Tensor]:
        target, new = state.format, [self._allocator.empty(spec.form) for spec in specs]
        source = format_found(state, found)
        if isinstance(source, Blocks) and self._layout.cuts_blocks:
            whole = Converter(self._member, replace(self._layout, sharding=None))
            found = {state.name: whole._decoded(source, found)}
            source = format_found(state, found)
        old = [self._shard(found[state.name], target.buffer, state.window)]
        is_numbers = old[0].is_floating_point() or old[0].is_complex() or state.name == "step"
        is_coded = isinstance(source, Blocks)
        if not (is_coded or is_numbers) or old[0].is_complex() != new[0].is_complex():
            raise ValueError(f"state {state.name!r} is {old[0].dtype}, not like {new[0].dtype}")
        if isinstance(source, Blocks) and source == target:
            old.append(self._shard(found.get(source.ranges.name), source.ranges))
            return [tensor.copy_(x) for tensor, x in zip(new, old, strict=True)]
        old = [self._decoded(source, found)] if isinstance(source, Blocks) else old
        if not isinstance(target, Blocks):
            return [new[0].copy_(old[0])]
        if (old[0].dtype, old[0].device) != (F32, new[0].device) or not old[0].is_contiguous():
            wide = self._allocator.empty_like(old[0], dtype=F32, device=new[0].device)
            old = [wide.copy_(old[0])]
        transcode(_wide(target), old, target, new)
        return new

    def _decoded(self, source: Blocks, found: Mapping[str, Any]) -> Tensor:
        codes, ranges = (self._shard(found.get(x.name), x).contiguous() for x in source.buffers)
        wide = self._allocator.empty_like(codes, shape=codes.shape[:-1], dtype=F32)
        transcode(source, [codes, ranges.to(codes.device, torch.bfloat16)], _wide(source), [wide])
        return wide

    def _shard(self, given: Any, buffer: Buffer, window: int | None = None) -> Tensor:
        """This rank's part of a state, in whatever dtype and on whatever device it came."""
        name = f"state {buffer.name!r}"
        if isinstance(given, numbers.Real):
            given = torch.tensor(float(given), dtype=torch.float64)
        if not isinstance(given, Tensor) or given.is_meta or given.layout != torch.strided:
            raise ValueError(f"{name} must be a dense tensor, got {reprlib.repr(given)}")
        check_backed(local(given), name)
        shape, sharding, _ = self._layout.spec(buffer._replace(dtype=given.dtype), window)
        if given.shape != shape and not (shape == () and given.numel() == 1):
            raise ValueError(f"{name} has shape {tuple(given.shape)}, not {shape}")
        if sharding:
            return sharding.shard_of(given.detach()).detach()
        if is_sharded(given) and local(given).shape != given.shape:
            raise ValueError(f"{name} is sharded, and needs to be whole")
        return local(given).detach().reshape(shape)


def _will_do(given: Any, spec: Spec) -> bool:
    """Memory that others may be using is kept, even where each step then needs a copy of it."""
    if not isinstance(given, Tensor) or Sharding.of(given) != spec.sharding:
        return False
    tensor, wanted = local(given), spec.form
    form = Form.of(tensor)
    if form.sparse_dims is not None or form.is_lazy:
        return False
    if form.lies_like(wanted):
        return True
    if is_in_shared_memory(tensor):
        is_numbers = form.dtype.is_floating_point and wanted.dtype.is_floating_point
        return (form.shape == wanted.shape and is_numbers) or (
            not wanted.shape and given.numel() == 1
        )
    is_view = not form.is_plain or tensor.untyped_storage().nbytes() != form.nbytes
    return is_view and form._replace(strides=wanted.strides).lies_like(wanted)


def _differs(given: Any, value: Any) -> bool:
    if not isinstance(given, Tensor):
        return given is not None and not (isinstance(given, numbers.Real) and given == value)
    given = local(given).detach()
    if given.is_meta or given.layout != torch.strided:
        return True
    check_backed(given, "its state")
    given = torch.view_as_real(given.resolve_conj()) if given.is_complex() else given
    value = torch.as_tensor(value, dtype=given.dtype, device=given.device)
    if value.shape not in ((), given.shape):
        return True
    return any((x != y).any() for x, y in _in_pieces(given, value.expand_as(given)))


def _in_pieces(a: Tensor, b: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
    """Of two tensors of one shape, for work that would otherwise make a temporary of that size."""
    if (count := a.numel() // _PIECE) < 2:
        return [(a, b)]
    dim = a.shape.index(max(a.shape))
    return zip(a.chunk(count, dim), b.chunk(count, dim), strict=True)


def _wide(format: StorageFormat) -> StorageFormat:
    return state_format(format.buffer.name, Extent.ELEMENT, F32, Coding.SIGNED)


def _wrapped(shard: Tensor, spec: Spec) -> Tensor:
    return spec.sharding.wrap(shard, spec.shape) if spec.sharding else shard
