"""Reads format 1's int8 state, for `upgrade`: each block had a scale, and |x| = (level·scale)².

A state that rules divide by was coded in this way through its root, with levels from a floor up.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fusestep.compiler.storage import Coding
from fusestep.language.graph import BLOCK, F32
from fusestep.language.states import State
from fusestep.parameters.memory import check_backed
from fusestep.parameters.shards import Sharding, local

SCALE, ROOT_SCALE = ":scale", ":root_scale"
_PIECE = 1 << 13  # blocks at a time, which bounds the temporaries


def found_in(
    entry: Mapping[str, Any], markers: Mapping[str, State]
) -> Iterator[tuple[str, str, Coding]]:
    """The keys of each such state's codes and scales, and today's coding of its kind."""
    for name, marker in markers.items():
        if getattr(entry.get(name), "dtype", None) != torch.int8:
            continue
        if name + ROOT_SCALE in entry:
            yield name, name + ROOT_SCALE, Coding.DIVISOR
        elif name + SCALE in entry:
            yield name, name + SCALE, Coding.NONNEGATIVE if marker.nonnegative else Coding.SIGNED


def decoded(entry: Mapping[str, Any], name: str, key: str, coding: Coding) -> Tensor:
    """This rank's part, in float32."""
    codes, scales = entry[name], entry[key]
    if not isinstance(scales, Tensor) or not scales.dim() or codes.shape[-1:] != (1,):
        raise ValueError(f"state {name!r} and {key!r} are not int8 codes and their scales")
    row_dims = scales.dim() - 1
    width = math.prod(codes.shape[row_dims:])
    if scales.shape != (shape := (*codes.shape[:row_dims], -(-width // BLOCK))):
        raise ValueError(f"state {key!r} has shape {tuple(scales.shape)}, not {shape}")
    sharding = Sharding.of(codes)
    codes, scales = local(codes), sharding.shard_of(scales) if sharding else local(scales)
    if codes.shape[:row_dims] != scales.shape[:-1] or math.prod(codes.shape[row_dims:]) != width:
        raise ValueError(f"state {name!r} and {key!r} are not sharded alike, by rows")
    for tensor in (codes, scales):
        check_backed(tensor, f"state {name!r}")
    wide = codes.to(F32, memory_format=torch.contiguous_format).squeeze(-1)
    rows, scales = wide.view(-1, width), scales.to(wide.device, F32).reshape(-1, shape[-1])
    height = max(_PIECE // shape[-1], 1)
    for band, its in zip(rows.split(height), scales.split(height), strict=True):
        for piece, own in zip(band.split(_PIECE * BLOCK, 1), its.split(_PIECE, 1), strict=True):
            piece.copy_(_values(piece, own.repeat_interleave(BLOCK, 1)[:, : piece.size(1)], coding))
    return wide


def _values(code: Tensor, scale: Tensor, coding: Coding) -> Tensor:
    if coding == Coding.NONNEGATIVE:
        value = (torch.where(code > -126, code + 161, 0) * scale).square().square()
    elif coding == Coding.DIVISOR:
        value = (torch.where(code != 0, code.abs() + 17, 0) * scale).square().square() * code.sign()
    else:
        value = (code * scale).square() * code.sign()
    special = torch.where(code == -128, math.nan, code * math.inf)
    return torch.where(code.abs() > 126, special, value)
