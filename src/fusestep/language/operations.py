"""The table of element-wise operations, each with PyTorch's meaning and keywords."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fusestep.language import advice, noise, products, views  # noqa: F401 (their operations)
from fusestep.language.broadcasting import common_rank, lined_up
from fusestep.language.graph import BOOL, F32, F64, I64, Extent, Node, broadcast, const, select
from fusestep.language.states import MAX_WINDOW
from fusestep.language.symbolic import (
    WHOLE,
    Symbolic,
    Temporary,
    Window,
    call,
    dtype_at,
    lift,
    operation,
)
from fusestep.language.trace import current_trace, is_tracing, refuse


def _apply(build: Callable[..., Node], *values: Any, dtype: torch.dtype | None = None) -> Any:
    """Broadcast the values to their greatest extent, and compute in that extent's dtype."""
    operands = lined_up([lift(value) for value in values])
    extent = broadcast(*(x.extent for x in operands))
    result = build(*(x.node.cast(dtype or dtype_at(extent)) for x in operands))
    is_number, dtype = all(x.is_number for x in operands), _promoted(operands, result)
    sides, rank = next((x.sides for x in operands if x.sides), None), common_rank(operands)
    return Temporary(result, extent, dtype, is_number=is_number, sides=sides, rank=rank)


def _promoted(operands: Sequence[Symbolic], result: Node) -> torch.dtype:
    """PyTorch's dtype for a result: tensors with dimensions decide, then scalars, then numbers."""
    floats = [x for x in operands if x.dtype.is_floating_point]
    tensors = [x for x in floats if not x.is_number]
    if deciding := [x for x in tensors if x.extent > Extent.TENSOR] or tensors or floats:
        return functools.reduce(torch.promote_types, (x.dtype for x in deciding))
    return I64 if result.op in ("add", "sub", "mul", "fma", "abs", "select") else F32


def _are_masks(*values: Any) -> bool:
    operands = [lift(value) for value in values]
    return all(x.is_mask for x in operands) and not all(x.is_number for x in operands)


def _unary(names: str, build: Callable[[Node], Node]) -> None:
    operation(names)(lambda x: _apply(build, x))


def _primitive(*names: str) -> None:
    for name in names:
        _unary(name, operator.methodcaller("apply", name))


def _binary(names: str, build: Callable[[Node, Node], Node], on_masks: str | None = None) -> None:
    @operation(names)
    def apply(x: Any, other: Any) -> Any:
        if on_masks and _are_masks(x, other):
            return call(on_masks, x, other)
        return _apply(build, x, other)


def _remainder(x: Node, y: Node) -> Node:
    rest = x.apply("fmod", y)
    return select(rest.ne(0) & ((rest < 0) ^ (y < 0)), rest + y, rest)


def _nearest_integer(x: Node) -> Node:
    """Adding a number without a fraction rounds as the processor does, which is to even."""
    whole = 1 / torch.finfo(x.dtype).eps
    return select(abs(x) < whole, (abs(x) + whole - whole).copysign(x), x)


def _floor(x: Node) -> Node:
    nearest = _nearest_integer(x)
    return select(nearest > x, nearest - 1, nearest)


def _floor_divide(x: Node, y: Node) -> Node:
    rest = x.apply("fmod", y)
    whole = _nearest_integer((x - rest) / y)
    whole = select(rest.ne(0) & ((rest < 0) ^ (y < 0)), whole - 1, whole)
    overflows = y.eq(0) | (x.is_finite() & ~(x / y).is_finite())
    return select(overflows, x / y, select(whole.eq(0), whole.copysign(x / y), whole))


_unary("neg negative", Node.__neg__)
_unary("abs absolute", Node.__abs__)
_unary("sqrt", Node.sqrt)
_unary("rsqrt", lambda x: x.like(1) / x.sqrt())
_unary("reciprocal", lambda x: x.like(1) / x)
_unary("square", lambda x: x * x)
_primitive("exp", "expm1", "log", "log1p", "sin", "cos", "tanh")
_unary("sigmoid", lambda x: x.like(1) / ((-x).apply("exp") + 1))
_unary("tan", lambda x: x.apply("sin") / x.apply("cos"))
_unary("atan arctan", lambda x: x.apply("atan2", 1))
_unary("log2", lambda x: x.apply("log") * (1 / math.log(2)))
_unary("log10", lambda x: x.apply("log") * (1 / math.log(10)))
_unary("round", _nearest_integer)
_unary("floor", _floor)
_unary("ceil", lambda x: -_floor(-x))
_unary("trunc fix", lambda x: _floor(abs(x)).copysign(x))
_unary("isinf", lambda x: abs(x).eq(math.inf))
_unary("isnan", Node.is_nan)
_unary("isfinite", Node.is_finite)
_binary("mul multiply", Node.__mul__, on_masks="logical_and")
_binary("remainder", _remainder)
_binary("floor_divide", _floor_divide)
_binary("atan2 arctan2", lambda y, x: y.apply("atan2", x))
_binary("copysign", Node.copysign)
_binary("maximum", Node.maximum, on_masks="logical_or")
_binary("minimum", Node.minimum, on_masks="logical_and")
_binary("fmax", lambda x, y: select(y.is_nan() | (x > y), x, y), on_masks="logical_or")
_binary("fmin", lambda x, y: select(y.is_nan() | (x < y), x, y), on_masks="logical_and")
_binary("lt less", Node.__lt__)
_binary("le less_equal", Node.__le__)
_binary("gt greater", Node.__gt__)
_binary("ge greater_equal", Node.__ge__)
_binary("eq", Node.eq)
_binary("ne not_equal", Node.ne)


def _logic(name: str, build: Callable[..., Node]) -> None:
    @operation(f"bitwise_{name}")
    def bitwise(*values: Any) -> Any:
        if not all(lift(value).is_mask for value in values):
            raise TypeError("& | ^ ~ need comparisons on both sides: write (a > 0) & (b > 0)")
        return logical(*values)

    @operation(f"logical_{name}")
    def logical(*values: Any) -> Any:
        return _apply(build, *values, dtype=BOOL)


_logic("and", Node.__and__)
_logic("or", Node.__or__)
_logic("xor", Node.__xor__)
_logic("not", Node.__invert__)


@operation("relu")
def _relu(x: Any, inplace: bool = False) -> Any:
    return call("clamp_min_" if inplace else "clamp_min", x, 0)


@operation("sign sgn")
def _sign(x: Any) -> Any:
    if _are_masks(x):
        return _clone(x)
    return _apply(lambda a: select(a < 0, -1, (a > 0).cast(a.dtype)), x)


@operation("add")
def _add(x: Any, other: Any, *, alpha: Any = 1) -> Any:
    if _are_masks(x, other):
        return call("logical_or", x, call("logical_and", other, alpha))
    return _apply(Node.plus_product, x, other, alpha)


@operation("sub subtract")
def _sub(x: Any, other: Any, *, alpha: Any = 1) -> Any:
    if lift(alpha).node is const(1):
        return _apply(Node.__sub__, x, other)
    return _apply(Node.plus_product, x, other, call("neg", alpha))


@operation("div divide true_divide")
def _div(x: Any, other: Any, *, rounding_mode: None = None) -> Any:
    if rounding_mode is not None:
        raise TypeError("div takes no rounding_mode in a rule: write a // b, or (a / b).trunc()")
    return _apply(Node.__truediv__, x, other)


@operation("addcmul")
def _addcmul(x: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Any:
    scaled = lift(value) * tensor1
    if max(scaled.extent, lift(tensor2).extent) <= Extent.TENSOR:  # a product for float64
        return x + scaled * tensor2
    return _apply(Node.plus_product, x, scaled, tensor2)


@operation("addcdiv")
def _addcdiv(x: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Any:
    return x + lift(value) * tensor1 / tensor2


@operation("lerp")
def _lerp(x: Any, end: Any, weight: Any) -> Any:
    # Measuring from the nearer end makes weights of 0 and 1 exact.
    weight = _apply(lambda w: w, weight)
    near_start = abs(weight) < 0.5
    start, share = _where(near_start, x, end), _where(near_start, weight, weight - 1)
    return _apply(Node.plus_product, start, share, lift(end) - x)


_CHEAP_POWERS: dict[float, Callable[[Node], Node]] = {
    0: lambda x: x.like(1),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: Node.sqrt,
    -0.5: lambda x: x.like(1) / x.sqrt(),
    -1: lambda x: x.like(1) / x,
    -2: lambda x: x.like(1) / (x * x),
}


@operation("pow")
def _pow(x: Any, exponent: Any) -> Any:
    def build(base: Node, power: Node) -> Node:
        cheap = _CHEAP_POWERS.get(power.attr) if power.op == "const" else None
        return cheap(base) if cheap else base.apply("pow", power)

    return _apply(build, x, exponent)


@operation("softplus")
def _softplus(x: Any, beta: Any = 1, threshold: Any = 20) -> Any:
    scaled = lift(x) * beta
    return _where(scaled > threshold, x, scaled.exp().log1p() / beta)


@operation("nan_to_num")
def _nan_to_num(x: Any, nan: Any = 0, posinf: Any = None, neginf: Any = None) -> Any:
    x = lift(x)
    if not x.dtype.is_floating_point:
        return _clone(x)
    largest = min(torch.finfo(dtype).max for dtype in (x.dtype, x.node.dtype))
    result = _where(x == math.inf, largest if posinf is None else posinf, x)
    result = _where(x == -math.inf, -largest if neginf is None else neginf, result)
    return _where(x.isnan(), 0 if nan is None else nan, result)


@operation("clamp clip")
def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    if min is None and max is None:
        raise TypeError("clamp needs a min or a max")
    x = x if min is None else _apply(Node.maximum, x, min)
    return x if max is None else _apply(Node.minimum, x, max)


operation("clamp_min")(lambda x, min: _clamp(x, min=min))
operation("clamp_max")(lambda x, max: _clamp(x, max=max))


@operation("where")
def _where(condition: Any, input: Any, other: Any) -> Any:
    if not lift(condition).is_mask:
        raise TypeError("the condition of where must be a comparison, such as x != 0")
    condition, input, other = lined_up([lift(x) for x in (condition, input, other)])
    dtype = BOOL if lift(input).is_mask and lift(other).is_mask else None
    chosen = _apply(
        lambda _, a, b: select(condition.node, a, b), condition, input, other, dtype=dtype
    )
    return _clone(chosen)


operation("detach")(lambda x: lift(x))


@operation("clone")
def _clone(x: Any, *, memory_format: Any = None) -> Symbolic:
    return _holding(lift(x).node, lift(x))


def _holding(value: Node, like: Symbolic, extent: Extent | None = None) -> Symbolic:
    return Temporary(value, extent or like.extent, like.dtype, sides=like.sides, rank=like.rank)


@operation("to")
def _to(x: Any, dtype: Any = None, *, device: Any = None) -> Any:
    """Precision is the compiler's choice, so this only turns masks into numbers and back."""
    x = lift(x)
    dtype = dtype.dtype if isinstance(dtype, Symbolic | Window) else dtype
    if dtype in (None, x.dtype) or isinstance(dtype, torch.device):
        return x
    if dtype not in (BOOL, F32, F64, *current_trace().given_dtypes):
        raise TypeError(f"a rule cannot convert to {dtype}: set state_dtype to narrow its state")
    converted = _apply(lambda a: a, x, dtype=BOOL if dtype == BOOL else None)
    converted.dtype = dtype
    return converted


operation("type_as")(lambda x, other: _to(x, other))
operation("float")(lambda x: _to(x, F32))
operation("double")(lambda x: _to(x, F64))
operation("bool")(lambda x: _to(x, BOOL))


@operation("full_like")
def _full_like(
    x: Any, fill_value: Any, *, dtype: Any = None, device: Any = None, memory_format: Any = None
) -> Any:
    filled = _to(_clone(x), dtype)
    filled.assign(fill_value)
    return filled


operation("masked_fill")(lambda x, mask, value: _where(mask, _full_like(x, value), x))
operation("copy")(lambda x, src, non_blocking=False: _full_like(x, src))
operation("fill")(lambda x, value: _full_like(x, value))
operation("zero")(lambda x: _full_like(x, 0))
operation("zeros_like")(lambda x, **options: _full_like(x, 0, **options))
operation("ones_like")(lambda x, **options: _full_like(x, 1, **options))


def _random(name: str, draw: Callable[[Symbolic], Node]) -> None:
    @operation(name)
    def apply(x: Any, *, dtype: Any = None, device: Any = None, memory_format: Any = None) -> Any:
        x = _to(x, dtype)
        return _holding(draw(x), x, max(x.extent, Extent.TENSOR))


_random("rand_like", noise.uniform)
_random("randn_like", noise.normal)


@operation("tensor")
def _tensor(data: Any, dtype: Any = None, device: Any = None) -> Any:
    return _to(_clone(data), dtype)


@operation("as_tensor")
def _as_tensor(data: Any, dtype: Any = None, device: Any = None) -> Any:
    return _tensor(data, dtype) if lift(data).is_number else _to(data, dtype)


@operation("arange", WHOLE)
def _arange(*bounds: int, dtype: Any = None, device: Any = None) -> Window:
    positions = range(*bounds)
    if not 0 < len(positions) <= MAX_WINDOW:
        raise ValueError(f"arange makes a window, of 1 to {MAX_WINDOW} values")
    return Window([Temporary(const(i), Extent.SHARED, dtype or I64) for i in positions])


_FACTORIES = (
    *(torch.arange, torch.eye, torch.tensor, torch.as_tensor),
    *(torch.rand_like, torch.randn_like),
)
_READ_VALUES = {
    *("item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "data_ptr"),
    *("__bool__", "__int__", "__index__", "__float__", "__complex__", "__array__", "__contains__"),
}


class Factories(TorchFunctionMode):
    """Catches the `torch.` functions that make a tensor out of plain numbers, or the reverse."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name = getattr(function, "__name__", "")
        if not is_tracing():  # a matrix function is being tried
            return function(*args, **(kwargs or {}))
        if function in _FACTORIES:
            return call(name, *args, **(kwargs or {}))
        if name.startswith("rand"):
            refuse(advice.NO_RANDOM)
        if name in _READ_VALUES and any(isinstance(x, torch.Tensor) for x in args):
            refuse(advice.NO_TENSORS)
        return function(*args, **(kwargs or {}))
