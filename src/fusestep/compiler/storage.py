"""Storage formats: each turns loads into a wide value, and a wide value into stores."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum
from typing import ClassVar

import torch

from fusestep.compiler import rounding
from fusestep.compiler.program import Store
from fusestep.compiler.rounding import Noise
from fusestep.language.graph import (
    F32,
    I32,
    Buffer,
    Extent,
    Node,
    Role,
    load,
    reduce,
    seldom,
    select,
)

# A colon keeps these keys apart from any state that a rule can name.
LOW_BITS = "param:low"
SCALE_SUFFIX, ROOT_SCALE_SUFFIX = ":scale", ":root_scale"


@dataclass(frozen=True)
class Plain:
    """Floating-point numbers of one dtype."""

    buffer: Buffer
    flushes: bool = True  # a state's subnormal numbers

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return (self.buffer,)

    @property
    def is_narrow(self) -> bool:
        return self.buffer.dtype.itemsize <= 2

    def load(self, slot: int = 0) -> Node:
        value = load(self.buffer, slot)
        return rounding.from_bfloat16(value) if self.buffer.dtype == torch.bfloat16 else value

    def decoded(self, stored: Node) -> Node:
        """What a load will give after a store of this."""
        if self.buffer.dtype == torch.float16:
            return rounding.to_nearest_half(stored)
        return rounding.from_bfloat16(stored) if self.buffer.dtype == torch.bfloat16 else stored

    def store(self, value: Node, noise: Noise | None, slot: int = 0) -> list[Store]:
        value = rounding.rounded(value, self.buffer.dtype, noise)
        if self.buffer.role == Role.STATE and self.flushes:
            value = rounding.flushed(value)
        return [Store(self.buffer, value, slot)]


class Coding(Enum):
    """What the levels of an int8 block stand for. Each value is the level of the lowest root."""

    LEVELS = 0  # the state itself
    NONNEGATIVE = 36  # its square root, with the codes of both signs: -125 is the floor, -126 zero
    ROOTS = 18  # the square root of its size, with its sign: 1 and -1 are the floor


@dataclass(frozen=True)
class Blocks:
    """int8 codes with one bfloat16 scale for each block: |x| = (level * scale)**2.

    The square spends the levels where most values are, near zero. A state that rules divide by is
    coded in this way through its square root, and its levels start at a floor, 1/64 of the block's
    largest root. If it is never negative, it uses the sign's codes for more levels.
    """

    buffer: Buffer
    coding: Coding

    is_narrow: ClassVar[bool] = True
    LAST_CODE: ClassVar[int] = 126  # 127 is inf, and -128 NaN

    @property
    def scales(self) -> Buffer:
        """A marker says which of the first two codings a state has, and this key the third."""
        suffix = ROOT_SCALE_SUFFIX if self.coding == Coding.ROOTS else SCALE_SUFFIX
        return Buffer(Role.STATE, self.buffer.name + suffix, Extent.BLOCK, torch.bfloat16)

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return self.buffer, self.scales

    @property
    def _has_roots(self) -> bool:
        return self.coding != Coding.LEVELS

    @property
    def _level_of_code_zero(self) -> int:
        below_zero = self.LAST_CODE if self.coding == Coding.NONNEGATIVE else 0
        return self.coding.value + below_zero - 1 if self._has_roots else 0

    def _power(self, x: Node) -> Node:
        return (x * x) * (x * x) if self._has_roots else x * abs(x)

    def _root(self, x: Node) -> Node:
        """It only finds the scale, so its last bits may err."""
        root = x.apply("rough_sqrt")
        return root.apply("rough_sqrt") if self._has_roots else root

    def _level(self, x: Node, chance: Node) -> Node:
        """Choosing between two levels by their values, not their roots, keeps it unbiased.

        The answer is about `root - chance`, rounded up. So a rough root finds two levels that
        have it among them, and any root within a quarter of a level gives the same answer.
        """
        root = x.apply("rough_fourth_root" if self._has_roots else "rough_sqrt")
        level = (root - chance + 0.25).cast(I32).cast(F32)
        if self._has_roots:
            below = self._power(level)
            gap = self._power(level + 1) - below
        else:
            below, gap = level * level, level + (level + 1)
        return select(x - below > gap * chance, level + 1, level)

    def load(self, slot: int = 0) -> Node:
        code = level = load(self.buffer).cast(F32)
        if self.coding == Coding.NONNEGATIVE:
            level = select(code > -self.LAST_CODE, code + self._level_of_code_zero, 0)
        elif self.coding == Coding.ROOTS:
            level = select(code.ne(0), abs(code) + self._level_of_code_zero, 0)
        value = self._power(level * rounding.from_bfloat16(load(self.scales)))
        value = value.copysign(code) if self.coding == Coding.ROOTS else value
        special = select(code.eq(-128), math.nan, code * math.inf)
        return seldom(abs(code) > self.LAST_CODE, special, value)

    def store(self, value: Node, noise: Noise | None, slot: int = 0) -> list[Store]:
        value = value.cast(F32)
        finite, top = value.is_finite(), self.LAST_CODE + self._level_of_code_zero
        size = value if self.coding == Coding.NONNEGATIVE else abs(value)
        size = select(finite & (size >= torch.finfo(F32).tiny), size, 0)
        # Upwards, so that no level overflows. A new scale rounds the whole block again, and a slow
        # average would gather that noise: coarse scales change seldom.
        spare = 0x7FFFF if self._has_roots else 0xFFFF
        exact = self._root(reduce("block_max", size, Extent.BLOCK)) * (1 / top)
        scale = ((exact.bits() + spare) & ~spare).bitcast(F32)
        inverse = select(scale > 0, scale.like(1) / scale, 0)
        inverse_square = inverse * inverse if self._has_roots else inverse
        scaled = size * inverse_square * inverse_square
        level = self._level(scaled, noise.fraction() if noise else value.like(0.5)).minimum(top)
        floored = level.maximum(self.coding.value) - self._level_of_code_zero
        if self.coding == Coding.NONNEGATIVE:
            code = select(size > 0, floored, -self.LAST_CODE)
        elif self.coding == Coding.ROOTS:
            code = select(size > 0, floored, 0).copysign(value)
        else:
            code = level.copysign(value)
        special = select(value.is_nan(), -128, value.like(self.LAST_CODE + 1).copysign(value))
        codes = seldom(~finite, special, code).cast(I32)
        return [Store(self.buffer, codes), Store(self.scales, rounding.top_half(scale.bits()))]


@dataclass(frozen=True)
class Split:
    """A 16-bit weight, rounded to nearest, and what the rounding took away in a state.

    The remainder is a signed fraction of the weight's spacing. It stays under half of that, so
    the sum rounds back to the weight, also to one that the user has overwritten.
    """

    buffer: Buffer
    extra_bits: int

    @property
    def low(self) -> Buffer:
        dtype = torch.int16 if self.extra_bits == 16 else torch.int8
        return self.buffer._replace(role=Role.STATE, name=LOW_BITS, dtype=dtype)

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return self.buffer, self.low

    @property
    def is_narrow(self) -> bool:
        return self.extra_bits == 8

    def load(self, slot: int = 0) -> Node:
        weight, low = Plain(self.buffer).load(), load(self.low).cast(I32)
        if self.buffer.dtype == torch.float16:
            # Below a power of two the spacing is half as wide.
            side = select(low < 0, weight * (1 - 2.0**-20), weight)
            rest = low.cast(F32) * 2.0**-self.extra_bits * rounding.half_spacing(side)
            joined = (abs(weight) + rest).maximum(0).copysign(weight)
            return select(weight.is_finite(), joined, weight)
        low = low << 8 if self.extra_bits == 8 else low
        joined = (weight.bits() + low).bitcast(F32)
        # A stale remainder must not spoil a zero or an inf that the user wrote. Both give NaN here.
        return select(joined.plus_product(weight, weight.like(0)).is_nan(), weight, joined)

    def store(self, value: Node, noise: Noise | None, slot: int = 0) -> list[Store]:
        noise = noise if self.is_narrow else None
        split = self._split_half if self.buffer.dtype == torch.float16 else self._split_bfloat16
        weight, low = split(value, noise)
        return [Store(self.buffer, weight), Store(self.low, low.cast(self.low.loaded_dtype))]

    def _split_bfloat16(self, value: Node, noise: Noise | None) -> tuple[Node, Node]:
        bits = select(value.is_nan(), 0x7FC00000, value.bits())
        if self.is_narrow:
            bits += noise.draw() >> 8 if noise else 0x80
        # Ties round away from zero: ties to even would need one remainder more than 16 bits hold.
        return rounding.top_half(bits + 0x8000), bits >> 8 if self.is_narrow else bits

    def _split_half(self, value: Node, noise: Noise | None) -> tuple[Node, Node]:
        weight = rounding.to_half_grid(value, 0x1000)
        half = 2 ** (self.extra_bits - 1)
        rest = (abs(value) - abs(weight)) / rounding.half_spacing(value) * (2 * half)
        chance = noise.fraction() if noise else 0.5
        above = (select(rest.is_finite(), rest, 0) + half + chance).maximum(0).minimum(2 * half - 1)
        return weight, above.cast(I32) - half


Format = Plain | Blocks | Split


def param_format(dtype: torch.dtype, master_bits: int | None) -> Format:
    buffer = Buffer(Role.PARAM, "", Extent.ELEMENT, dtype)
    return Split(buffer, master_bits - 16) if master_bits and dtype.itemsize == 2 else Plain(buffer)


def state_format(name: str, extent: Extent, dtype: torch.dtype, coding: Coding) -> Format:
    buffer = Buffer(Role.STATE, name, extent, dtype)
    return Blocks(buffer, coding) if dtype == torch.int8 else Plain(buffer)
