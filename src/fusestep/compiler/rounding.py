"""Rounding float32 to fewer bits, with integer operations so that every back end agrees."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch

from fusestep.language.graph import F32, I16, I32, Fact, Node, fact, ramp, select
from fusestep.language.noise import key_of, low_bits, mix

_SMALLEST_HALF = 2.0**-14  # below it, float16 has a fixed spacing
_SHUFFLE = 0x5855  # of 16 bits: a number and its products with this one's powers are unrelated


class Noise:
    """Hands out 16 random bits at a time: a hash of seed, parameter, step, element and store.

    The thorough mixing is done once for each tensor and step. It picks a line through the odd
    numbers, and an element's bits are the top half of the square of its point on that line. Odd
    squares are evenly spread, so no rounding has a bias.
    """

    def __init__(self, seed: Sequence[Node], step: Node) -> None:
        key = key_of(seed, step)
        slope = mix(key + 1) << 2 | 2
        point = ramp((key | 1) + slope * low_bits(fact(Fact.OFFSET)), slope)
        self._first = (point * point) >> 16
        self._draws = itertools.count()

    def draw(self) -> Node:
        factor = pow(_SHUFFLE, next(self._draws), 2**16)
        return self._first if factor == 1 else self._first.apply("low_product", factor)

    def short_draw(self) -> Node:
        """A draw as an int16."""
        return self._first.cast(I16) * pow(_SHUFFLE, next(self._draws), 2**16)

    def fraction(self) -> Node:
        """A draw as a float32 strictly between 0 and 1. At 128, the last bit is worth 2**-16."""
        return (self.draw() | 0x43000000).bitcast(F32) - (128 - 2.0**-17)


def bfloat16_bits(x: Node, noise: Noise | None) -> Node:
    bits = x.apply("short_nan").bits()  # or the nudge could carry into the sign
    nudge = noise.draw() if noise else ((bits >> 16) & 1) + 0x7FFF
    return top_half(bits + nudge)


def top_half(bits: Node) -> Node:
    return (bits >> 16).cast(I16)


def from_bfloat16(bits: Node) -> Node:
    return (bits.cast(I32) << 16).bitcast(F32)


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


def flushed(stored: Node) -> Node:
    """Zero in place of a subnormal, which would halve the speed of every later step."""
    if stored.dtype == I16:  # bfloat16
        return stored.apply("gate", stored & 0x7F80)
    return select(abs(stored) < torch.finfo(stored.dtype).tiny, 0, stored)


def to_bfloat16_grid(x: Node) -> Node:
    """The nearest bfloat16, still as a float32."""
    bits = x.apply("short_nan").bits()
    return ((bits + ((bits >> 16) & 1) + 0x7FFF) & -0x10000).bitcast(F32)


def to_nearest_half(x: Node) -> Node:
    """Likewise for float16. Adding a number with the right spacing rounds as the processor does."""
    lift = half_spacing(x.minimum(2.0**16).maximum(-(2.0**16))) * 2.0**23
    size = abs(x) + lift - lift
    return select(size > 65504, torch.inf, size).copysign(x)
