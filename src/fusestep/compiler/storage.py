"""Storage formats: each turns loads into a wide value, and a wide value into stores."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import ClassVar, NamedTuple

import torch

from fusestep.compiler import rounding
from fusestep.compiler.program import Store
from fusestep.compiler.rounding import Noise
from fusestep.language.graph import (
    F32,
    I16,
    I32,
    Buffer,
    Extent,
    Node,
    Role,
    const,
    load,
    of_blocks,
    seldom,
    select,
)

# A colon keeps these keys apart from any state that a rule can name.
LOW_BITS = "param:low"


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
    """How a block of int8 codes spends them. Each value ends the key of the blocks' ranges."""

    SIGNED = ":signed_range"  # what lies below the range becomes zero
    NONNEGATIVE = ":positive_range"  # twice the levels, and what lies below is raised into it
    DIVISOR = ":range"  # likewise, but a block that has a negative number needs its signs
    TAPERED = ":tapered_range"  # like the first, but large numbers get more levels than small ones


# In the bits of a bfloat16.
_OCTAVE = _TINY = 0x80
_INF, _SIGN = 0x7F80, 0x8000
_LEAP = 16 * _OCTAVE
_COARSE, _COARSEST = 5, 7  # shifts that leave four levels in an octave, and one


class _Range(NamedTuple):
    """A block's levels: level n has the bits `lowest + (n - 1 << shift)`, and level 0 is zero."""

    lowest: Node  # a multiple of 16 and of the step
    shift: Node
    has_specials: Node  # inf and NaN, which are the two levels after the last
    sign: Node  # `_SIGN` where a code's top bit is its sign, and zero where that doubles the levels

    @property
    def word(self) -> Node:
        """As it is stored. These are the bits of a finite number."""
        return self.sign | self.lowest | self.has_specials.cast(I32) << 3 | self.shift

    @property
    def step(self) -> Node:
        return self.shift.like(1) << self.shift

    @property
    def base(self) -> Node:
        return self.lowest - self.step


def _level_bits(sign: Node) -> Node:
    return sign.like(sign.attr >> 8 ^ 0xFF) if sign.op == "const" else sign >> 8 ^ 0xFF


def _last_level(sign: Node) -> Node:
    return _level_bits(sign) - 2


@dataclass(frozen=True)
class Blocks:
    """int8 codes for floats with 0 to 7 bits of mantissa: as many as each block's range leaves.

    Levels are spaced evenly in a float's bits, so a small value beside an outlier is as precise as
    any other. Within an octave they are also spaced evenly in value, so noise that is added to the
    bits rounds without a bias. A new range has the same levels, or more, or every other, so it
    seldom rounds the block again, and a slow average gathers little noise.
    """

    buffer: Buffer
    coding: Coding

    is_narrow: ClassVar[bool] = True

    @property
    def ranges(self) -> Buffer:
        name = self.buffer.name + self.coding.value
        return Buffer(Role.STATE, name, Extent.BLOCK, torch.bfloat16)

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return self.buffer, self.ranges

    def _sign(self, found: Node) -> Node:
        known = _SIGN if self.coding == Coding.SIGNED else 0
        return found & _SIGN if self.coding == Coding.DIVISOR else found.like(known)

    def _stored_range(self) -> _Range:
        word = load(self.ranges).cast(I32)
        return _Range(word & 0x7FF0, word & 7, (word & 8).ne(0), self._sign(word))

    def load(self, slot: int = 0) -> Node:
        code, range = load(self.buffer).cast(I16), self._stored_range()
        level = code & _level_bits(range.sign).cast(I16)
        size = (level * range.step.cast(I16) + range.base.cast(I16)).apply("gate", level)
        beyond = level - (_last_level(range.sign) + 1).cast(I16)
        size = seldom(range.has_specials, select(beyond < 0, size, beyond << 6 | _INF), size)
        return rounding.from_bfloat16(size | code & range.sign.cast(I16))

    def store(self, value: Node, noise: Noise | None, slot: int = 0) -> list[Store]:
        """Rounds to bfloat16 first, since a register holds twice as many of those."""
        bits = rounding.bfloat16_bits(value.cast(F32), noise)
        size = bits & _SIGN - 1
        range = self._range_for(bits, size)
        floor = range.base if self.coding == Coding.SIGNED else range.lowest
        above = size.maximum(floor.cast(I16)) - range.base.cast(I16)
        level = above * (const(256, I32) >> range.shift).cast(I16)  # with 8 bits of fraction
        if self.coding != Coding.SIGNED:
            level = select(size < _TINY, 0, level)
        special = (_last_level(range.sign) + 1).cast(I16) + (size > _INF).cast(I16) << 8
        level = seldom(range.has_specials, select(size < _INF, level, special), level)
        level += noise.short_draw() >> 8 if noise else (level >> 8 & 1) + 0x7F
        code = (level | bits & range.sign.cast(I16)) >> 8
        return [Store(self.buffer, code), Store(self.ranges, range.word.cast(I16))]

    def _range_for(self, bits: Node, size: Node) -> _Range:
        sign = self._sign(of_blocks("block_max", bits >> 1).cast(I32) << 1)
        has_specials = of_blocks("block_max", size) >= _INF
        largest = of_blocks("block_max_below", size, _INF).cast(I32)
        # Rounding the lowest level up to its multiple costs at most 15 and one gap.
        span = largest - of_blocks("block_min", size).cast(I32) + 15
        gaps = _last_level(sign) - 1
        twice_the_gap = span.cast(F32) * (const(2, F32) / (gaps - 1).cast(F32))
        shift = ((twice_the_gap.maximum(1).bits() >> 23) - 127).minimum(self._coarsest(largest))
        spare = (shift.like(1) << shift) - 1 | 15
        lowest = (largest - (gaps << shift) + spare).maximum(_TINY) & (spare ^ -1)
        return _Range(lowest, shift, has_specials, sign)

    def _coarsest(self, largest: Node) -> Node:
        """Limits the range, or a value that dies away would take its block's precision with it.

        A divisor goes past the limit after a leap, since its floor would stop the others for long.
        """
        if self.coding == Coding.SIGNED:
            return largest.like(_COARSE)
        old = self._stored_range()
        has_leapt = largest > old.base + (_last_level(old.sign) << old.shift) + _LEAP
        return select(has_leapt, _COARSEST, old.shift.maximum(_COARSE))


class TaperedBlocks(Blocks):
    """For rules that divide by no state, so that an error counts by its size, not by its share.

    A code is a root of its number: shifting a float's bits takes one, which is linear within each
    octave. So half of the levels go to a block's top `2**shift` octaves, a quarter to the next as
    many, and so on. The range is stored as its top octave.
    """

    LAST: ClassVar[int] = 125
    _BITS_OF_128: ClassVar[int] = 0x43000000

    def load(self, slot: int = 0) -> Node:
        code, (octave, shift, has_specials, _) = load(self.buffer), self._stored_range()
        level, top = code & 0x7F, octave + _OCTAVE << 16
        size = (level.cast(F32).bits() - self._BITS_OF_128 << shift) + top
        size = select(level.eq(0), 0, size)
        special = level - (self.LAST + 1) << 22 | _INF << 16
        size = seldom(has_specials, select(level > self.LAST, special, size), size)
        return (size | code & _SIGN << 16).bitcast(F32)

    def store(self, value: Node, noise: Noise | None, slot: int = 0) -> list[Store]:
        bits = value.cast(F32).bits().apply("short_nan")
        size = bits & 0x7FFFFFFF
        range = self._range_for(bits, rounding.top_half(size))
        top, shift = range.lowest + _OCTAVE, range.shift
        # Further down an octave would have no level of its own, and rounding would have a bias.
        floor = (top - (shift.like(7) - shift << shift) * _OCTAVE).maximum(_TINY)
        root = size.like(self._BITS_OF_128 + (16 << 23)) - ((top << 16) - size >> shift)
        level = root.bitcast(F32).cast(I32) + (noise.draw() if noise else 0x8000) >> 16
        level = select(size < floor << 16, 0, level.minimum(self.LAST))
        special = (size > _INF << 16).cast(I32) + (self.LAST + 1)
        level = seldom(range.has_specials, select(size < _INF << 16, level, special), level)
        code = level | bits >> 24 & 0x80
        return [Store(self.buffer, code), Store(self.ranges, range.word.cast(I16))]

    def _range_for(self, bits: Node, size: Node) -> _Range:
        """With the least shift, up to 4, that leaves the smallest number's octave two levels."""
        largest = of_blocks("block_max_below", size, _INF).cast(I32)
        span = largest - of_blocks("block_min", size).cast(I32)
        shift = sum(((span > x * _OCTAVE).cast(I32) for x in (9, 15, 23)), span.like(1))
        above_the_last = (shift.like(6) << shift) + 1
        octave = (largest + above_the_last & -_OCTAVE).maximum(_TINY).minimum(_INF - _OCTAVE)
        return _Range(octave, shift, of_blocks("block_max", size) >= _INF, span.like(_SIGN))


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
        if self.is_narrow:
            bits = value.bits().apply("short_nan") + (noise.draw() >> 8 if noise else 0x80)
        else:
            bits = select(value.is_nan(), 0x7FC00000, value.bits())
        # Ties round away from zero: ties to even would need one remainder more than 16 bits hold.
        return rounding.top_half(bits + 0x8000), bits >> 8 if self.is_narrow else bits

    def _split_half(self, value: Node, noise: Noise | None) -> tuple[Node, Node]:
        weight = rounding.to_half_grid(value, 0x1000)
        half = 2 ** (self.extra_bits - 1)
        rest = (abs(value) - abs(weight)) / rounding.half_spacing(value) * (2 * half)
        chance = noise.fraction() if noise else 0.5
        above = (select(rest.is_finite(), rest, 0) + half + chance).maximum(0).minimum(2 * half - 1)
        return weight, above.cast(I32) - half


StorageFormat = Plain | Blocks | Split


def param_format(dtype: torch.dtype, master_bits: int | None) -> StorageFormat:
    buffer = Buffer(Role.PARAM, "", Extent.ELEMENT, dtype)
    return Split(buffer, master_bits - 16) if master_bits and dtype.itemsize == 2 else Plain(buffer)


def state_format(name: str, extent: Extent, dtype: torch.dtype, coding: Coding) -> StorageFormat:
    buffer = Buffer(Role.STATE, name, extent, dtype)
    blocks = TaperedBlocks if coding == Coding.TAPERED else Blocks
    return blocks(buffer, coding) if dtype == torch.int8 else Plain(buffer)
