"""Checks the arguments of a lookup in several tables. An error says what is being looked up."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep.tables.bags import BagInputs, Pooling

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def batch_of(
    ids: Any,
    offsets: Any,
    scales: Any,
    poolings: Sequence[Pooling],
    device: torch.device,
    has_last_offset: bool,
) -> BagInputs:
    count = len(poolings)
    _check_tensor("ids", ids, device, _INTEGERS)
    if scales is not None:
        _check_tensor("per_sample_weights", scales, device, None)
        if scales.shape != ids.shape:
            raise ValueError(
                f"ids of shape {tuple(ids.shape)} with per_sample_weights of shape "
                f"{tuple(scales.shape)}"
            )
        if any(x.mode != "sum" for x in poolings):
            raise ValueError('bags with per_sample_weights, which need mode="sum"')
        scales = scales.flatten()
    if offsets is None and ids.dim() == 3 and len(ids) == count:
        bounds = [i * ids.shape[1] * ids.shape[2] for i in range(count + 1)]
        return BagInputs(ids.flatten(), bounds, ids.shape[1], None, scales)
    if offsets is None or ids.dim() != 1:
        raise ValueError(
            f"ids of shape {tuple(ids.shape)} with{'out' * (offsets is None)} offsets. It takes "
            f"the shape ({count}, batch, bag), or flat ids with offsets, table by table"
        )
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        raise ValueError("bags with offsets, whose values torch.jit.trace would take for constants")
    _check_tensor("offsets", offsets, device, _INTEGERS)
    starts = _starts(offsets.to(torch.long, copy=True), len(ids), count, has_last_offset)
    samples = len(starts) // count
    firsts = starts[::samples].tolist() if samples else [0] * count
    return BagInputs(ids, [*firsts, len(ids)], samples, starts, scales)


def _check_tensor(
    name: str, given: Any, device: torch.device, dtypes: Sequence[torch.dtype] | None
) -> None:
    if not isinstance(given, Tensor) or given.is_nested or given.layout != torch.strided:
        raise TypeError(f"{name} that are not a dense tensor, but a {type(given).__name__}")
    if not (given.dtype in dtypes if dtypes else given.is_floating_point()):
        raise TypeError(f"{name} of {given.dtype}, and needs {'integers' if dtypes else 'floats'}")
    if given.device != device:
        raise ValueError(f"{name} on {given.device}, and its tables are on {device}")


def _starts(offsets: Tensor, length: int, tables: int, has_last: bool) -> Tensor:
    """With several tables, their number shows whether the last one is the end of the ids."""
    has_last = offsets.numel() % tables == 1 if tables > 1 else has_last
    if offsets.dim() != 1 or (len(offsets) - has_last) % tables or len(offsets) < has_last:
        raise ValueError(
            f"bags with offsets of shape {tuple(offsets.shape)}. It takes one for each sample of "
            f"each of its {tables} tables, and the number of ids may follow"
        )
    edges = offsets if has_last else torch.nn.functional.pad(offsets, (0, 1), value=length)
    if (edges[0] != 0) | (edges[-1] != length) | (edges[1:] < edges[:-1]).any():
        raise ValueError(f"bags whose offsets do not rise from 0 to the number of ids, {length}")
    return edges[:-1]


def check_ids(ids: Tensor, rows: int, table: str) -> None:
    for id in map(int, ids.aminmax() if ids.numel() else ()):
        if not 0 <= id < rows:
            raise IndexError(f"the id {id}, out of range for {table} of {rows} rows")
