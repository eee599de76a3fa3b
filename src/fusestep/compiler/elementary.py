"""The elementary functions and a few shortcuts in plain arithmetic, for back ends without them.

LLVM would call the C library lane by lane, and Triton's interpreter has no `pow` or `tanh`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from fusestep.compiler.program import Stage
from fusestep.language.graph import F32, F64, I32, Node, of_blocks, select, with_args


class _Format(NamedTuple):
    mantissa: int
    bias: int
    exp_terms: int
    log_terms: int
    ln2_high: float  # short enough that its product with any exponent is exact
    ln2_low: float
    sine_terms: int
    arctangent_terms: int
    pi_digits: int  # of 2/π, that the reduction of an angle needs at a time


_FORMATS = {
    F32: _Format(23, 127, 7, 5, 0.693359375, math.log(2) - 0.693359375, 6, 9, 5),
    F64: _Format(52, 1023, 13, 11, 0.6931471803691238, 1.9082149292705877e-10, 9, 21, 9),
}
_DIGIT = 24  # bits: a digit's product with a float32, or with half a float64, is exact in float64


def _polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    *lower, highest = coefficients
    return functools.reduce(
        lambda sum_, c: x.like(c).plus_product(sum_, x), reversed(lower), x.like(highest)
    )


def _nearest_integer(x: Node) -> Node:
    # Adding this pushes the fraction out of the mantissa.
    shift = 1.5 * 2.0 ** _FORMATS[x.dtype].mantissa
    return x + shift - shift


def _power_of_two(exponent: Node) -> Node:
    form = _FORMATS[exponent.dtype]
    biased = exponent + (2.0**form.mantissa + form.bias)  # now an integer in the lowest bits
    return (biased.bits() << form.mantissa).bitcast(exponent.dtype)


def _reduced_exp(x: Node, tail: Node | None = None) -> tuple[Node, Node]:
    """n and q for which exp(x + tail) = 2**n * (1 + q)."""
    form = _FORMATS[x.dtype]
    n = _nearest_integer(x * (1 / math.log(2)))
    rest = x - n * form.ln2_high - n * form.ln2_low
    rest = rest + tail if tail else rest
    series = [1 / math.factorial(k + 1) for k in range(form.exp_terms)]
    return n, rest * _polynomial(rest, series)


def _exp_factors(x: Node, tail: Node | None = None) -> tuple[Node, Node, Node]:
    """q, a and b for which exp(x + tail) = (1 + q) * a * b: two reach the ends of the range."""
    form = _FORMATS[x.dtype]
    limit = (form.bias + form.mantissa + 2) * math.log(2)
    n, q = _reduced_exp(x.maximum(-limit).minimum(limit), tail)
    half = _nearest_integer(n * 0.5)
    return q, _power_of_two(half), _power_of_two(n - half)


def _exp(x: Node, tail: Node | None = None) -> Node:
    q, a, b = _exp_factors(x, tail)
    return (q + 1) * a * b


def _expm1(x: Node) -> Node:
    q, a, b = _exp_factors(x)
    return select(x > 40, _exp(x), a * b * q + (a * b - 1)).copysign(x)


def _tanh(x: Node) -> Node:
    n, q = _reduced_exp(abs(x).minimum(20) * -2)
    scale = _power_of_two(n)
    expm1 = scale * q + (scale - 1)
    return (expm1 / (expm1 + 2)).copysign(x)


def _exponent_and_mantissa(x: Node) -> tuple[Node, Node]:
    """e and m for which x = 2**e * m, with m between the roots of a half and of two."""
    form = _FORMATS[x.dtype]
    subnormal = x < 2.0 ** (1 - form.bias)
    normal = x * select(subnormal, x.like(2.0**form.mantissa), 1)
    one = form.bias << form.mantissa
    root_half = one - round((2 - math.sqrt(2)) * 2**form.mantissa)
    moved = normal.bits() + (one - root_half)
    m = ((moved & (2**form.mantissa - 1)) + root_half).bitcast(x.dtype)
    exponent = (moved >> form.mantissa).cast(I32).cast(x.dtype)
    return exponent - select(subnormal, x.like(form.bias + form.mantissa), form.bias), m


def _log_series(s: Node, first_term: int) -> Node:
    """The terms of log((1 + s) / (1 - s)) from one on, divided by that one's power of s."""
    terms = range(first_term, _FORMATS[s.dtype].log_terms)
    return _polynomial(s * s, [2 / (2 * k + 1) for k in terms])


def _log(x: Node) -> Node:
    form = _FORMATS[x.dtype]
    exponent, m = _exponent_and_mantissa(x)
    s = (m - 1) / (m + 1)
    log_m = s * _log_series(s, 0)
    return _or_log_of_special(x, exponent * form.ln2_high + (log_m + exponent * form.ln2_low))


def _log1p(x: Node) -> Node:
    rounded = x + 1
    lost = select((rounded > 0) & (rounded < math.inf), (x - (rounded - 1)) / rounded, 0)
    return select(rounded.eq(1), x, _log(rounded) + lost)


def _or_log_of_special(x: Node, ordinary: Node) -> Node:
    special = select(x.eq(0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), ordinary, special)


def _is_integer(x: Node) -> Node:
    size, no_fraction = abs(x), 2.0 ** _FORMATS[x.dtype].mantissa
    return (size >= no_fraction) | (size + no_fraction - no_fraction).eq(size)


def _halves(x: Node) -> tuple[Node, Node]:
    """A float64 as a sum, whose first part is short enough for exact products."""
    high = (x.bits() & -(1 << 27)).bitcast(F64)
    return high, x - high


def _long_log(x: Node) -> tuple[Node, Node]:
    """The logarithm of a positive float64, as a short number and a correction."""
    form = _FORMATS[F64]
    exponent, m = _exponent_and_mantissa(x)
    f = m - 1
    s = f / (m + 1)
    (s_high, _), (f_high, f_low) = _halves(s), _halves(f)
    s_low = (f - s_high * 2 - s_high * f_high - s_high * f_low) / (m + 1)
    whole = exponent * form.ln2_high
    small = s * s * s * _log_series(s, 1) + s_low * 2 + exponent * form.ln2_low
    high, _ = _halves(whole + s_high * 2 + small)
    return high, whole - high + s_high * 2 + small


def _double_power(x: Node, y: Node) -> Node:
    (log_high, log_low), (y_high, y_low) = _long_log(x), _halves(y)
    rough = y * _log(x)
    in_range = abs(rough) < 750
    tail = y_low * log_high + y * log_low
    return _exp(select(in_range, y_high * log_high, rough), select(in_range, tail, 0))


def _single_power(x: Node, y: Node) -> Node:
    """Only the logarithm's series, and its product with y, need float64."""
    exponent, m = _exponent_and_mantissa(x)
    f = (m - 1).cast(F64)
    s = f / (f + 2)
    log_m = s * _polynomial(s * s, [2 / (2 * k + 1) for k in range(6)])
    log = _or_log_of_special(x, exponent).cast(F64) * math.log(2) + log_m
    product = (y.cast(F64) * log).maximum(-200).minimum(200)
    high = product.cast(F32)
    return _exp(high, (product - high.cast(F64)).cast(F32))


def _pow(x: Node, y: Node) -> Node:
    # exp magnifies the rounding of its argument, so that needs more bits than the result.
    size = (_double_power if x.dtype == F64 else _single_power)(abs(x), y)
    size = select(y.eq(0) | (abs(x).eq(1) & ~y.is_nan()) | x.eq(1), 1, size)
    whole = _is_integer(y)
    signed = select(whole & ~_is_integer(y * 0.5), size.copysign(x), size)
    return select((x < 0) & x.is_finite() & ~whole, math.nan, signed)


@functools.cache
def _digits_of_two_over_pi(count: int = 80) -> list[float]:
    one = 1 << (_DIGIT * count + 64)

    def arctangent_of_inverse(n: int) -> int:
        return sum((-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(6 * count))

    pi = 16 * arctangent_of_inverse(5) - 4 * arctangent_of_inverse(239)  # Machin's formula
    bits = (2 * one << _DIGIT * count) // pi
    return [bits >> _DIGIT * k & (1 << _DIGIT) - 1 for k in reversed(range(count))]


def _modulo_four(x: Node) -> Node:
    """From -2 to 2, for a float64 that is not negative."""
    return select(x < 2.0**54, x - (x + 2.0**54 - 2.0**54), 0)


def _quarter_turns(angle: Node) -> tuple[Node, Node]:
    """n and r for which |angle| = n * π/2 + r, up to whole turns (Payne and Hanek's reduction)."""
    form, size = _FORMATS[angle.dtype], abs(angle).cast(F64)
    # The leading digits of 2/π only add whole turns to a large angle, so they are shifted out.
    steps = ((form.bias - form.mantissa - 2) // _DIGIT).bit_length()
    digits = [size.like(x) for x in _digits_of_two_over_pi()[: form.pi_digits + 2**steps - 1]]
    for shift in (2**k for k in reversed(range(steps))):
        large = size >= 2.0 ** (form.mantissa + 2 + _DIGIT * shift)
        size = select(large, size * 2.0 ** (-_DIGIT * shift), size)
        digits = [select(large, x, y) for x, y in zip(digits[shift:], digits, strict=False)]
    turns = high = low = size.like(0)
    for k, digit in enumerate(digits):
        for part in _halves(size) if angle.dtype == F64 else [size]:
            term = part * digit * 2.0 ** (-_DIGIT * (k + 1))
            term = _modulo_four(term) if _DIGIT * (k - 1) < form.mantissa else term
            sum_ = high + term
            if angle.dtype == F64:  # keeps what the addition has rounded away
                low += (high - (sum_ - (sum_ - high))) + (term - (sum_ - high))
            whole = _nearest_integer(sum_)
            turns, high = turns + whole, sum_ - whole
    remainder = ((high + low) * (math.pi / 2)).cast(angle.dtype)
    turns = select(angle.is_finite(), turns.cast(angle.dtype), 0)
    return turns.cast(I32), select(abs(angle) < 0.78, abs(angle), remainder)


def _sine_of_size(angle: Node, quarter_turns_more: int) -> Node:
    turns, r = _quarter_turns(angle)
    turns += quarter_turns_more
    terms = range(1, _FORMATS[angle.dtype].sine_terms)
    sine, cosine = (
        _polynomial(r * r, [(-1) ** k / math.factorial(2 * k + odd) for k in terms]) * (r * r)
        for odd in (1, 0)
    )
    size = select((turns & 1).eq(0), r.plus_product(r, sine), cosine + 1)
    return select(angle.is_finite(), select((turns & 2).eq(0), size, -size), math.nan)


def _atan2(y: Node, x: Node) -> Node:
    steep = abs(y) > abs(x)
    small, large = select(steep, abs(x), abs(y)), select(steep, abs(y), abs(x))
    ratio = select(small.eq(large), (small > 0).cast(x.dtype), small / large)
    is_far = ratio > math.tan(math.pi / 8)  # from zero, so the series starts from π/4
    t = select(is_far, (ratio - 1) / (ratio + 1), ratio)
    terms = range(1, _FORMATS[x.dtype].arctangent_terms)
    series = _polynomial(t * t, [(-1) ** k / (2 * k + 1) for k in terms]) * (t * t)
    angle = t.plus_product(t, series) + select(is_far, x.like(math.pi / 4), 0)
    angle = select(steep, x.like(math.pi / 2) - angle, angle)
    return select(x.bits() < 0, x.like(math.pi) - angle, angle).copysign(y)


def _short_nan(x: Node) -> Node:
    if x.dtype == I32:
        return select(x.bitcast(F32).is_nan(), 0x7FC00000, x)
    return select(x.is_nan(), math.nan, x)


FUNCTIONS: dict[str, Callable[..., Node]] = {
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "pow": _pow,
    "sin": lambda x: _sine_of_size(x, 0) * x.like(1).copysign(x),
    "cos": lambda x: _sine_of_size(x, 1),
    "tanh": _tanh,
    "atan2": _atan2,
}
_EXPANSIONS: dict[str, Callable[..., Node]] = {
    **FUNCTIONS,
    "block_max_below": lambda x, limit: of_blocks("block_max", select(x < limit, x, 0)),
    "gate": lambda x, guide: select(guide.eq(0), 0, x),
    "low_product": lambda a, b: (a * b) & 0xFFFF,
    "short_nan": _short_nan,
}


def function_calls(stage: Stage) -> int:
    return sum(node.op in FUNCTIONS for node in stage.nodes)


def expanded(stage: Stage, native: Container[str] = ()) -> Stage:
    new: dict[Node, Node] = {}
    for node in stage.nodes:
        args = [new[arg] for arg in node.args]
        expands = node.op in _EXPANSIONS and node.op not in native
        new[node] = _EXPANSIONS[node.op](*args) if expands else with_args(node, args)
    return stage.mapped(new.__getitem__)
