# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Triton code that is the same for every program. Its arguments have no Python types."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
TAKES_PTX = tl.constexpr(not INTERPRETED and torch.version.hip is None)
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
def rough_sqrt(x):
    """One instruction, where the exact root takes ten."""
    if TAKES_PTX:
        return tl.inline_asm_elementwise(
            "sqrt.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1
        )
    else:  # noqa: RET505
        return tl.sqrt(x)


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


@triton.jit(do_not_specialize=["count", "width", "stride"])
def sum_level(ids, sources, sums, count, width, stride, FAN_IN: tl.constexpr, LINES: tl.constexpr):
    """One level of `TableLauncher.gather`'s tree, with one position on each line."""
    position = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)[:, None]
    span = stride.to(tl.int64) * FAN_IN
    inside = position < count
    id = tl.load(ids + position, inside, other=0)
    may_follow = inside & (position % span != 0)
    follows = may_follow & (tl.load(ids + position - 1, may_follow, other=0) == id)
    members = (position // stride + 1 + tl.arange(0, FAN_IN)[None, :]) * stride
    possible = inside & (follows == 0) & (members < count) & (members // span == position // span)
    found = possible & (tl.load(ids + members, possible, other=0) == id)
    many = tl.sum(found.to(tl.int32), 1)[:, None]
    most = tl.max(many)
    if most > 0:
        own = tl.load(sources + position, many > 0, other=0).to(sums.dtype)
        target = sums + position * width
        start = 0
        while start < width:
            column = start + tl.arange(0, 64)[None, :]
            sum = tl.load(own + column, (many > 0) & (column < width), other=0.0)
            i = 0
            while i < most:
                member = (position // stride + 1 + i) * stride
                row = tl.load(sources + member, i < many, other=0).to(sums.dtype)
                sum += tl.load(row + column, (i < many) & (column < width), other=0.0)
                i += 1
            tl.store(target + column, sum, (many > 0) & (column < width))
            start += 64
        tl.debug_barrier()  # every thread has read the old source
        tl.store(sources + position, target.to(tl.int64), many > 0)
