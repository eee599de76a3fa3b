# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Triton code that is the same for every program. Its arguments have no Python types."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
# Of one program of a scalar stage. Triton takes quadratic time to compile loads through vectors of
# pointers, while its interpreter takes as long for a vector as for one number.
TENSORS = tl.constexpr(128 if INTERPRETED else 1)


@triton.jit
def own_tensors():
    if TENSORS == 1:
        return tl.program_id(0)
    else:  # noqa: RET505
        return tl.program_id(0) * TENSORS + tl.arange(0, TENSORS)[:, None]


@triton.jit
def fmod(x, y):
    if INTERPRETED:
        return x % y
    else:  # compiled, `%` rounds its quotient  # noqa: RET505
        x, y = tl.broadcast(x, y)
        return libdevice.fmod(x, y)


@triton.jit
def fma(a, b, c):
    if INTERPRETED:  # where `tl.fma` rounds twice
        return (a.to(tl.float64) * b.to(tl.float64) + c.to(tl.float64)).to(tl.float32)
    else:  # noqa: RET505
        return tl.fma(a, b, c)


@triton.jit
def block_max(x):
    return tl.max(x.to(tl.int32), 1)[:, None].to(tl.int16)


@triton.jit
def block_min(x):
    """Less one, a zero is the greatest."""
    return ((tl.min((x.to(tl.int32) - 1) & 0x7FFF, 1)[:, None] + 1) & 0x7FFF).to(tl.int16)


@triton.jit
def line_squares(x):
    """Each line's sum of squares, in float64 but by float32 arithmetic, which every card has fast.

    A power of two brings the line's largest near 1, so no square overflows or vanishes. Neighbours
    are added in pairs, so the result does not depend on which threads hold them.
    """
    exponent = tl.max(x.to(tl.int32, bitcast=True) & 0x7F800000, 1)[:, None] >> 23
    exponent = tl.minimum(exponent, 253)
    x *= ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    x *= x
    for _ in tl.static_range(5):
        x = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2)
    unit = (2 * (exponent - 127) + 1023).to(tl.int64) << 52
    return x.to(tl.float64) * unit.to(tl.float64, bitcast=True)


@triton.jit
def neutral(KIND: tl.constexpr, LINES: tl.constexpr, LANES: tl.constexpr):
    return tl.full((LINES, LANES), 0.0 if KIND == "sum" else float("-inf"), tl.float64)


@triton.jit
def combine(KIND: tl.constexpr, a, b):
    return a + b if KIND == "sum" else tl.where((a > b) | (a != a), a, b)


@triton.jit
def fold(KIND: tl.constexpr, x, AXIS: tl.constexpr):
    if KIND == "sum":
        result = tl.sum(x, AXIS)
    else:  # tl.max drops NaN
        result = tl.max(tl.where(x != x, float("-inf"), x), AXIS)
        result += tl.sum(tl.where(x != x, x, 0.0), AXIS)
    return result


@triton.jit
def fold_vector(KIND: tl.constexpr, x):
    """In a scalar stage, where each of `own_tensors` has a line."""
    if TENSORS == 1:
        return fold(KIND, x, None)
    else:  # noqa: RET505
        return fold(KIND, x, 1)[:, None]


@triton.jit(do_not_specialize=["folds", "which", "slot", "slots"])
def fold_partials(partials, folds, which, spans, scratch, slot, slots, KIND: tl.constexpr):
    """One program for each tensor combines its chunks' results, always in the same order."""
    tensor = tl.program_id(0).to(tl.int64)
    start, end = tl.load(spans + tensor), tl.load(spans + tensor + 1)
    nothing = neutral(KIND, 1, 1024)
    running = nothing
    while start < end:
        chunk = start + tl.arange(0, 1024)[None, :]
        terms = tl.load(partials + chunk * folds + which, chunk < end, other=0.0)
        running = combine(KIND, running, tl.where(chunk < end, terms, nothing))
        start += 1024
    tl.store(scratch + tensor * slots + slot, fold(KIND, running, None))


@triton.jit
def widened(x):
    """A sparse gradient's values, of which bfloat16 comes as bits."""
    if x.dtype == tl.int16:
        result = (x.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif x.dtype == tl.float16:
        result = x.to(tl.float32)
    else:
        result = x
    return result


@triton.jit
def id_at(ids, length, position, mask):
    return tl.load(ids + position, mask & (position >= 0) & (position < length), other=-1)


@triton.jit
def search(ids, length, wanted):
    """For each wanted id, how many of the sorted ones are smaller."""
    position, step = wanted * 0, tl.minimum(length, 1)
    while (step > 0) & (2 * step <= length):
        step *= 2
    while step > 0:
        inside = position + step <= length
        is_before = inside & (tl.load(ids + position + step - 1, inside, other=0) < wanted)
        position = tl.where(is_before, position + step, position)
        step //= 2
    return position
