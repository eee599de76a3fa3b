"""Rounding float32 to fewer bits, with integer operations so that every back end agrees."""

from __future__ import annotations

import torch

from fusestep.language.graph import F32, FACTS, I32, I64, Fact, Node, index, load, select

_SMALLEST_HALF = 2.0**-14  # below it, float16 has a fixed spacing


def _mix(x: Node) -> Node:
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


def _low_bits(count: Node) -> Node:
    return count.cast(I64).cast(I32)


class Noise:
    """Hands out 16 random bits at a time: a hash of seed, parameter, step, element and store."""

    def __init__(self, seed: int, step: Node) -> None:
        key = _low_bits(load(FACTS, Fact.ORDINAL)) * 0x9E3779B1 + 0x7F4A7C15
        for word in (seed, seed >> 32):
            key = _mix(key ^ word)
        key = _mix(key + _low_bits(step))
        self._word = _mix(index() + (key + _low_bits(load(FACTS, Fact.OFFSET))))
        self._draws = 0

    def draw(self) -> Node:
        self._draws += 1
        if self._draws <= 2:
            return self._word & 0xFFFF if self._draws == 1 else self._word >> 16
        # The top half of a product depends on every bit, and costs less than another hash.
        return (self._word * pow(0x2C1B3C6D, self._draws - 2, 2**32)) >> 16


def bfloat16_bits(x: Node, noise: Noise | None) -> Node:
    bits = x.apply("short_nan").bits()  # or the nudge could carry into the sign
    nudge = noise.draw() if noise else ((bits >> 16) & 1) + 0x7FFF
    return (bits + nudge) >> 16


def from_bfloat16(bits: Node) -> Node:
    return (bits << 16).bitcast(F32)


def to_half_grid(x: Node, nudge: Node | int) -> Node:
    """Adds `nudge` 8192ths of float16's spacing to the magnitude, then rounds towards zero."""
    lift = select(abs(x) < _SMALLEST_HALF, x.like(_SMALLEST_HALF), 0)
    size = (((abs(x) + lift).bits() + nudge) & -0x2000).bitcast(F32) - lift
    return select(x.is_nan(), x, size.copysign(x))


def half_spacing(x: Node) -> Node:
    return (abs(x).maximum(_SMALLEST_HALF).bits() & 0x7F800000).bitcast(F32) * 2.0**-10


def rounded(x: Node, dtype: torch.dtype, noise: Noise | None) -> Node:
    """What to store in a buffer of this dtype."""
    if dtype == torch.bfloat16:
        return bfloat16_bits(x.cast(F32), noise)
    if dtype == torch.float16:
        return to_half_grid(x, noise.draw() >> 3) if noise else x  # the store rounds to nearest
    return x.cast(dtype)


def flushed(x: Node, dtype: torch.dtype) -> Node:
    """Zero in place of a subnormal, which would halve the speed of every later step."""
    return select(abs(x) < torch.finfo(dtype).tiny, 0, x)
