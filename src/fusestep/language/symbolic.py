"""The values that a rule computes with while it is traced. They look like tensors."""

from __future__ import annotations

import functools
import numbers
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch

from fusestep.language import advice, introspection
from fusestep.language.graph import BOOL, F32, F64, I64, Extent, Node, Sides, broadcast, const
from fusestep.language.quoting import quoted
from fusestep.language.trace import current_trace, is_in_rule, is_tracing, refuse

F = TypeVar("F", bound=Callable[..., Any])

# Filled through `operation`. Each name also works as a method and in place.
ELEMENTWISE: dict[str, Callable[..., Symbolic]] = {}
WHOLE: dict[str, Callable[..., Any]] = {}

_EXTENT_WORDS = {
    Extent.SHARED: "one value for all tensors",
    Extent.TENSOR: "one value per tensor",
    Extent.MATRIX: "one value per matrix",
    Extent.ROW: "one value per row",
    Extent.COLUMN: "one value per column",
    Extent.ELEMENT: "one value per element",
}
_NUMPY_NAMES = {"power": "pow", "equal": "eq"}


def operation(names: str, table: dict[str, Any] = ELEMENTWISE) -> Callable[[F], F]:
    def register(function: F) -> F:
        table.update(dict.fromkeys(names.split(), function))
        return function

    return register


class Traced:
    """Sends methods, operators and `torch.` functions to the table of operations.

    Any other question gets the answer that a real tensor would give, or is refused.
    """

    __slots__ = ()
    is_number = False

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        """Reached when a NumPy scalar is to the left of an operator."""
        name = _NUMPY_NAMES.get(ufunc.__name__, ufunc.__name__)
        return call(name if method == "__call__" else f"{name}.{method}", *args, **kwargs)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return call(function.__name__, *args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Any:
        asker = sys._getframe(1)
        if name.startswith("__") or not is_tracing() or (name[0] == "_" and not is_in_rule(asker)):
            raise AttributeError(name)
        is_known = name.removesuffix("_") in ELEMENTWISE | WHOLE
        if introspection.probes_attribute(asker) and (self.is_number or not is_known):
            refuse(f"a rule cannot look for an attribute such as {name!r}: {advice.NO_IDENTITY}")
        if not is_known:
            refuse(_unknown(name))
        if not hasattr(torch.Tensor, name) and introspection.probes_attribute(asker):
            refuse(f"{name} is a function, and no method of a tensor")
        if name == "where":
            return lambda condition, other: call("where", condition, self, other)
        return functools.partial(call, name, self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` falls back on. PyTorch's native code must get the truth."""
        return self._real_type() if introspection.tests_type(sys._getframe(1)) else type(self)

    def _real_type(self) -> type:
        return torch.Tensor

    @property
    def data(self) -> Traced:
        return self

    @data.setter
    def data(self, value: Any) -> None:
        if value is not self:  # as it is after `p.data -= x`
            refuse("a rule cannot swap a tensor's memory: write x.copy_(new)")

    @property
    def device(self) -> Any:
        return current_trace().ask("device")

    @property
    def ndim(self) -> Any:
        return call("dim", self)

    @property
    def shape(self) -> Any:
        return call("size", self)

    @property
    def mT(self) -> Any:
        return call("adjoint", self)

    @property
    def T(self) -> Any:
        return call("t", self)

    @property
    def is_mask(self) -> bool:
        raise NotImplementedError

    def assign(self, value: Any) -> None:
        raise NotImplementedError

    def __bool__(self) -> bool:
        refuse(advice.NO_BRANCHES)

    def __float__(self) -> float:
        refuse(f"this value is only known when the step runs, so {advice.NO_READS}")

    def __int__(self) -> int:
        return int(float(self))

    def __index__(self) -> int:
        if self.dtype.is_floating_point and float(self) is not None:
            refuse("expected an integer, and got a float: write int(x), or divide with //")
        return int(self)

    def __round__(self, digits: int | None = None) -> float:
        return round(float(self), digits)

    def __repr__(self) -> str:
        if is_in_rule(sys._getframe(1)):
            refuse("this value is only known when the step runs, so it has no text")
        return "<a traced value>"

    def __format__(self, spec: str) -> str:
        if is_in_rule(sys._getframe(1)):
            refuse("this value is only known when the step runs, so it has no text")
        return repr(self)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: object) -> Any:
        return call("clone", self)


class Symbolic(Traced):
    """A mutable cell, so that in-place operations reach every name of a value."""

    __slots__ = ("dtype", "extent", "is_number", "node", "rank", "sides")

    def __init__(
        self,
        node: Node,
        extent: Extent,
        dtype: torch.dtype | None = None,
        *,
        is_number: bool = False,
        sides: Sides = None,
        rank: int | None = None,
    ) -> None:
        self.node = node
        self.extent, self.sides = extent, sides if extent > Extent.TENSOR else None
        # 2 for a matrix and 1 for a vector, or for stacks of them. None: it has p's dimensions.
        self.rank = rank if extent > Extent.TENSOR else None
        # What it would be in PyTorch. The node's is the precision that it is computed in.
        self.dtype: torch.dtype = BOOL if node.dtype == BOOL else dtype or node.dtype
        self.is_number = is_number  # a Python number in the rule's eyes: `x += 1` rebinds

    @property
    def is_mask(self) -> bool:
        return self.node.dtype == BOOL

    @property
    def own_rank(self) -> int:
        """Of a number, a vector or a matrix, without the dimensions of a stack."""
        return self.rank or (min(current_trace().ndim, 2) if self.extent > Extent.TENSOR else 0)

    def lines_up_with(self, other: Symbolic) -> bool:
        """Whether one kernel can walk both."""
        extents = {self.extent, other.extent}
        if min(extents) <= Extent.TENSOR or not (self.rank or other.rank):
            return True
        if (self.sides, self.own_rank) != (other.sides, other.own_rank):
            return False
        return self.own_rank == 2 or len(extents - {Extent.MATRIX}) < 2  # not a row and a column

    def fits_into(self, other: Symbolic) -> bool:
        return self.lines_up_with(other) and broadcast(self.extent, other.extent) == other.extent

    def _real_type(self) -> type:
        if not self.is_number or current_trace().is_tensor(self.node):
            return torch.Tensor
        return bool if self.is_mask else float if self.dtype.is_floating_point else int

    def __hash__(self) -> int:
        if self.is_number:
            refuse("a number that is only known when the step runs is no key: write x in (a, b)")
        return id(self)

    def assign(self, value: Any) -> None:
        value = lift(value)
        if self.is_number:
            refuse("a hyper-parameter cannot be changed in place")
        # Where shapes are known, a side of 1 needs no reduction.
        has_shapes = value.rank or self.rank or "shape" in current_trace().asked
        if has_shapes and value.extent > Extent.TENSOR and not value.fits_into(self):
            value = call("expand_as", value, self)
        if not value.fits_into(self):
            refuse(
                f"cannot store {_EXTENT_WORDS[value.extent]} in something that holds "
                f"{_EXTENT_WORDS[self.extent]}: reduce it first, with sum, mean, norm, amax, "
                "amin or fusestep.total"
            )
        self.node = value.node.cast(self.node.dtype)

    def __bool__(self) -> bool:
        trace, asker = current_trace(), sys._getframe(1).f_globals.get("__name__", "")
        known = trace.decide(self.node)
        is_remote = known is not None and any(x.value is None for x in trace.fields_in(self.node))
        if is_remote and not asker.startswith("fusestep."):  # whose branches only save work
            refuse(advice.NO_REMOTE_BRANCHES)
        return super().__bool__() if known is None else known

    def __float__(self) -> float:
        known = current_trace().number(self.node)
        return super().__float__() if known is None else known

    def __len__(self) -> int:
        return int(call("size", self, 0))

    def __iter__(self) -> NoReturn:
        refuse(advice.NO_INDICES)

    def __getitem__(self, key: Any) -> Any:
        return call("__getitem__", self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self[key].assign(value)


class Given(Symbolic):
    """The parameter or its gradient, which the user's program holds too."""

    __slots__ = ()

    def __hash__(self) -> int:
        refuse(advice.NO_IDENTITY)


class Temporary(Symbolic):
    """The result of an operation, as opposed to a state."""

    __slots__ = ()

    def assign(self, value: Any) -> None:
        # To PyTorch, one value for all tensors and one for each are both just scalars.
        self.extent = max(self.extent, min(lift(value).extent, Extent.TENSOR))
        super().assign(value)


class Window(Traced):
    """A short vector of per-tensor values, unrolled so that back ends see only scalars."""

    __slots__ = ("cells",)

    def __init__(self, cells: Sequence[Symbolic]) -> None:
        self.cells = list(cells)

    @property
    def dtype(self) -> torch.dtype:
        return self.cells[0].dtype if self.cells else F64

    @property
    def is_mask(self) -> bool:
        return self.dtype == BOOL

    def assign(self, value: Any) -> None:
        copies = call("clone", Window(_spread(value, len(self))))
        for cell, new in zip(self.cells, copies, strict=True):
            cell.assign(new)

    def __len__(self) -> int:
        return len(self.cells)

    def __iter__(self) -> Iterator[Symbolic]:
        return iter(self.cells)

    def __getitem__(self, key: int | slice) -> Traced:
        if isinstance(key, Traced):
            refuse(
                "a window's index must be a constant: write "
                "torch.where(torch.arange(len(window)) == position, new, window)"
            )
        return Window(self.cells[key]) if isinstance(key, slice) else self.cells[key]

    def __setitem__(self, key: int | slice, value: Any) -> None:
        self[key].assign(value)


def lift(value: Any) -> Symbolic:
    if isinstance(value, Symbolic):
        return value
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, torch.Tensor):
        refuse(advice.NO_TENSORS)
    if isinstance(value, Window):
        refuse("a window does not fit here: reduce it first, with sum, amax or amin")
    if not isinstance(value, numbers.Real):
        refuse(f"expected a tensor or a number, got {quoted(value)}")
    constant = const(float(value), BOOL if isinstance(value, bool) else F64)
    dtype = I64 if isinstance(value, numbers.Integral) else F32
    return Symbolic(constant, Extent.SHARED, dtype, is_number=True)


def dtype_at(extent: Extent) -> torch.dtype:
    return current_trace().dtype if extent > Extent.TENSOR else F64


def call(name: str, /, *args: Any, out: Traced | None = None, **kwargs: Any) -> Any:
    """Apply the operation that PyTorch knows by this name."""
    try:
        return _call(name, args, out, kwargs)
    except Exception as error:
        current_trace().refusal(error)
        raise


def _call(name: str, args: tuple[Any, ...], out: Traced | None, kwargs: dict[str, Any]) -> Any:
    if "input" in kwargs and name != "where":
        args = (kwargs.pop("input"), *args)
    if name.endswith("_") and not name.startswith("_"):
        name, out = name[:-1], args[0]
    operation = WHOLE.get(name) or ELEMENTWISE.get(name)
    if operation is None:
        raise TypeError(_unknown(name))
    advice.check_arguments(name, operation, args, kwargs)
    lengths = [len(x) for x in (*args, *kwargs.values()) if isinstance(x, Window)]
    current_trace().count(max([1, *lengths]))
    if lengths and name in ELEMENTWISE:
        result: Any = _for_each_cell(operation, lengths[0], args, kwargs)
    else:
        result = operation(*args, **kwargs)
    if out is None:
        return result
    out = out if isinstance(out, Traced) else lift(out)
    if out.is_mask and not result.is_mask:
        raise TypeError(f"a mask cannot hold the result of {name}: write mask.to(p.dtype) first")
    out.assign(result)
    return out


def _for_each_cell(
    operation: Callable[..., Symbolic], length: int, args: Sequence[Any], kwargs: dict[str, Any]
) -> Window:
    columns = [_spread(x, length) for x in args]
    named = {name: _spread(x, length) for name, x in kwargs.items()}
    return Window(
        [
            operation(*(x[i] for x in columns), **{name: x[i] for name, x in named.items()})
            for i in range(length)
        ]
    )


def _spread(value: Any, length: int) -> list[Any]:
    if isinstance(value, Window):
        if len(value) != length:
            refuse(f"windows of lengths {length} and {len(value)} do not match")
        return value.cells
    if isinstance(value, Symbolic) and value.extent > Extent.TENSOR:
        refuse("a window cannot be combined with a whole tensor: reduce one of them")
    return [value] * length


def _unknown(name: str) -> str:
    return advice.unknown_operation(name.removesuffix("_"), [*ELEMENTWISE, *WHOLE])


def _define_operators() -> None:
    def forward(name: str) -> Callable[..., Any]:
        return lambda *args: call(name, *args)

    def equality(name: str) -> Callable[..., Any]:
        # A field that may be None is sometimes tested with `==`.
        return lambda self, other: NotImplemented if other is None else call(name, self, other)

    def reflected(name: str) -> Callable[..., Any]:
        return lambda self, other: call(name, other, self)

    def in_place(name: str) -> Callable[..., Any]:
        def operator(self: Traced, other: Any) -> Any:
            rebinds = isinstance(self, Symbolic) and self.is_number
            return call(name, self, other, out=None if rebinds else self)

        return operator

    binary = {
        **{name: name for name in ("add", "sub", "mul", "pow", "matmul")},
        **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
        "truediv": "div",
        "floordiv": "floor_divide",
        "mod": "remainder",
    }
    for dunder, name in binary.items():
        setattr(Traced, f"__{dunder}__", forward(name))
        setattr(Traced, f"__r{dunder}__", reflected(name))
        setattr(Traced, f"__i{dunder}__", in_place(name))
    others = {name: name for name in ("lt", "le", "gt", "ge", "neg", "abs")}
    for dunder, name in (others | {"invert": "bitwise_not", "pos": "detach"}).items():
        setattr(Traced, f"__{dunder}__", forward(name))
    for name in ("eq", "ne"):
        setattr(Traced, f"__{name}__", equality(name))


_define_operators()
