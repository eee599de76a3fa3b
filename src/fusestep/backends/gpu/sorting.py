# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Sorts the entries of many sparse gradients by id, in one go and without a sync.

Each tensor has its own range of keys, the last of which stands for ids that are not rows. So its
entries take the same positions after the sort as before it.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from fusestep.backends.gpu.launching import launch
from fusestep.backends.gpu.library import search
from fusestep.backends.launcher import SparseEntries
from fusestep.backends.table import Sorted
from fusestep.backends.tiling import Sizes
from fusestep.backends.transfer import on_device
from fusestep.language.graph import I32, I64

_AT_A_TIME = tl.constexpr(256)  # entries
# The rows of the kernels' table, which has a column for each tensor.
_STOP, _START, _ROWS, _FIRST_KEY, _IDS, _PLACES, _WEIGHTS = map(tl.constexpr, range(7))


def sort(gradients: Sequence[SparseEntries], rows: Sizes) -> Sorted:
    """Every entry stays, since the host cannot count those whose ids are not rows."""
    lengths = np.array([x.ids.shape[0] for x in gradients])
    addresses = np.zeros((3, len(gradients)), np.int64)  # of ids, places and weights
    memory: list[Sequence[Tensor | None]] = []
    named: dict[int, Tensor] = {}  # many tensors may share one mask
    unsorted = []
    for i, entries in enumerate(gradients):
        if entries.is_mask:
            if (key := id(entries.ids)) not in named:
                named[key] = torch.where(entries.ids, _numbers(entries), -1)
            memory.append((named[key], named[key], None))
        elif entries.is_coalesced:
            places = _numbers(entries) if entries.places is None else entries.places
            memory.append((entries.ids, places, entries.weights))
        else:
            unsorted.append(i)
            continue
        addresses[:, i] = _addresses(memory[-1])
    if (own := lengths[unsorted]).any():
        memory.append(found := _sorted_together([gradients[i] for i in unsorted], rows[unsorted]))
        sizes = [0 if x is None else x.itemsize for x in found]
        addresses[:, unsorted] = np.outer(sizes, own.cumsum() - own) + np.c_[_addresses(found)]
    return Sorted(lengths, addresses[0], addresses[1], addresses[2], memory)


def _addresses(tensors: Sequence[Tensor | None]) -> list[int]:
    return [0 if x is None else x.data_ptr() for x in tensors]


def _numbers(entries: SparseEntries) -> Tensor:
    return torch.arange(len(entries.ids), device=entries.ids.device)


def _sorted_together(
    gradients: Sequence[SparseEntries], rows: Sizes
) -> tuple[Tensor, Tensor, Tensor | None]:
    lengths, device = np.array([x.ids.shape[0] for x in gradients]), gradients[0].ids.device
    stops, key_stops = lengths.cumsum(), (rows + 1).cumsum()
    addresses = zip(*(_addresses((x.ids, x.places, x.weights)) for x in gradients), strict=True)
    words = np.array([stops, stops - lengths, rows, key_stops - rows - 1, *addresses], np.int64)
    table, count = on_device(words, device), int(stops[-1])
    programs = -(-count // _AT_A_TIME.value)
    keys = torch.empty(count, dtype=I32 if key_stops[-1] < 2**31 else I64, device=device)
    launch(_make_keys, device, programs, table, len(gradients), keys)
    keys, order = keys.sort(stable=True)
    ids, weights = torch.empty_like(order), None
    if any(x.weights is not None for x in gradients):
        weights = torch.empty(count, dtype=gradients[0].sum_dtype, device=device)
    launch(_unpack, device, programs, table, len(gradients), keys, order, ids, weights)
    return ids, order, weights


@triton.jit
def _own_entries(table, tensors):
    """Their positions, which of those exist, and their tensors' columns of the table."""
    position = tl.program_id(0).to(tl.int64) * _AT_A_TIME + tl.arange(0, _AT_A_TIME)
    column = table + search(table + _STOP * tensors, tensors - 1, position + 1)
    return position, position < tl.load(table + _STOP * tensors + tensors - 1), column


@triton.jit(do_not_specialize=["tensors"])
def _make_keys(table, tensors, keys):
    position, inside, column = _own_entries(table, tensors)
    ids = tl.load(column + _IDS * tensors).to(tl.pointer_type(tl.int64))
    own = tl.load(ids + position - tl.load(column + _START * tensors), inside, other=0)
    rows = tl.load(column + _ROWS * tensors)
    key = tl.load(column + _FIRST_KEY * tensors) + tl.where(own < 0, rows, tl.minimum(own, rows))
    tl.store(keys + position, key.to(keys.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["tensors"])
def _unpack(table, tensors, keys, order, ids, weights):
    """Fills in the sorted ids and weights, and turns the order into places."""
    position, inside, column = _own_entries(table, tensors)
    key = tl.load(keys + position, inside, other=0)
    tl.store(ids + position, key - tl.load(column + _FIRST_KEY * tensors), inside)
    number = tl.load(order + position, inside, other=0) - tl.load(column + _START * tensors)
    places = tl.load(column + _PLACES * tensors)
    place = tl.load(places.to(tl.pointer_type(tl.int64)) + number, inside & (places != 0), other=0)
    if weights is not None:
        given = tl.load(column + _WEIGHTS * tensors)
        weight = tl.load(given.to(weights.dtype) + number, inside & (given != 0), other=1)
        tl.store(weights + position, weight, inside)
    tl.debug_barrier()  # another thread may have to read what this overwrites
    tl.store(order + position, tl.where(places != 0, place, number), inside)
