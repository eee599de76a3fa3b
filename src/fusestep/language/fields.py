"""Hyper-parameters: what an annotation allows, and the clean form of what a user gives."""

from __future__ import annotations

import math
import numbers
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import numpy as np
import torch
from torch import Tensor

from fusestep.language.quoting import quoted
from fusestep.language.unions import Alternatives

ORDERED = "low <= high"  # marks a pair of bounds in an `Annotated`
OPTION = "option"  # marks a field that groups and checkpoints hold only where it is set
OVERSHOOT = 0.5  # how far past a bound that it may reach a float may be set during a run


@dataclass(frozen=True)
class WarnOnChange:
    """Marks a float that should stay constant: the first step after a change gives the advice."""

    advice: str


@dataclass(frozen=True, kw_only=True)
class Range:
    """The values that a field allows: `Annotated[float, Range(ge=0, lt=1)]`.

    A float must be finite whatever its range, unless `finite=False`.
    """

    ge: float | None = None
    gt: float | None = None
    le: float | None = None
    lt: float | None = None
    finite: bool = True

    def __contains__(self, value: float) -> bool:
        return self.lowest <= value <= self.highest

    @property
    def lowest(self) -> float:
        return self.bounds[0]

    @property
    def highest(self) -> float:
        return self.bounds[1]

    @cached_property
    def bounds(self) -> tuple[float, float]:
        return self._bounds(overshoot=0)

    @cached_property
    def bounds_midway(self) -> tuple[float, float]:
        """A scheduler may end a little past zero or one, and `torch.optim` steps with that."""
        return self._bounds(OVERSHOOT)

    def _bounds(self, overshoot: float) -> tuple[float, float]:
        largest = sys.float_info.max if self.finite else math.inf
        lows = [-largest, *([] if self.gt is None else [math.nextafter(self.gt, math.inf)])]
        highs = [largest, *([] if self.lt is None else [math.nextafter(self.lt, -math.inf)])]
        lows += [] if self.ge is None else [self.ge - overshoot]
        highs += [] if self.le is None else [self.le + overshoot]
        return max(lows), min(highs)

    def __str__(self) -> str:
        limits = {">=": self.ge, ">": self.gt, "<=": self.le, "<": self.lt}
        return " and ".join(f"{sign} {x:g}" for sign, x in limits.items() if x is not None)


Float = float | Tensor
NonNegative = Annotated[Float, Range(ge=0)]
Positive = Annotated[Float, Range(gt=0)]
Decay = Annotated[Float, Range(ge=0, lt=1)]
Fraction = Annotated[Float, Range(ge=0, le=1)]

# Fields with these names have these ranges unless they state another.
_USUAL_RANGES = {
    **dict.fromkeys(("lr", "eps", "momentum", "weight_decay"), Range(ge=0)),
    **dict.fromkeys(("betas", "beta1", "beta2"), Range(ge=0, lt=1)),
}


class _Unfit(Exception):
    pass


@dataclass(frozen=True)
class FieldPart:
    """A field's single value, or one member of its tuple."""

    kind: type | Alternatives | tuple[Any, ...]  # a tuple lists the choices
    range: Range
    optional: bool
    takes_true: bool = False  # a float that may also be a switch

    def clean(self, value: Any, midway: bool = False) -> Any:
        if isinstance(value, np.generic | np.ndarray) and value.size == 1:
            value = value.item()
        if (value is None and self.optional) or (value is True and self.takes_true):
            return value
        if self.kind is float and isinstance(value, Tensor):
            is_number = value.numel() == 1 and not (value.is_complex() or value.dtype == torch.bool)
            if is_number and value.untyped_storage().nbytes():
                return value
        elif self.kind is float or self.kind is int:
            low, high = (
                self.range.bounds_midway if midway and self.kind is float else self.range.bounds
            )
            is_number = isinstance(value, numbers.Real) and value is not True
            if is_number and low <= value <= high and (self.kind is float or value % 1 == 0):
                return float(value) if self.kind is float else int(value)
        elif isinstance(self.kind, tuple):
            if not isinstance(value, Tensor | np.ndarray) and value in self.kind:
                return self.kind[self.kind.index(value)]
        elif isinstance(self.kind, Alternatives):
            if (clean := self.kind.clean(value)) is not None:
                return clean
        elif self.kind is bool:  # a string would be true whatever it says
            is_scalar = isinstance(value, Tensor) and value.numel() == 1
            if value is None or is_scalar or (isinstance(value, numbers.Real) and value == value):
                return bool(value)
        elif self.kind is torch.dtype and isinstance(value, str):
            if isinstance(dtype := vars(torch).get(value.removeprefix("torch.")), torch.dtype):
                return dtype
        elif self.kind is str and isinstance(value, os.PathLike):
            return os.fsdecode(value)
        elif isinstance(value, self.kind):
            return value
        raise _Unfit

    def __str__(self) -> str:
        if isinstance(self.kind, tuple):
            text = "one of " + ", ".join(map(repr, self.kind))
        elif isinstance(self.kind, Alternatives):
            text = str(self.kind)
        else:
            nouns = {
                float: "a finite number" if self.range.finite else "a number",
                int: "an integer",
                bool: "True or False",
            }
            text = f"{nouns.get(self.kind, f'a {self.kind.__name__}')} {self.range}".strip()
        return text + " or True" * self.takes_true + " or None" * self.optional


@dataclass(frozen=True)
class Field:
    name: str
    annotation: Any
    default: Any
    parts: tuple[FieldPart, ...]
    is_tuple: bool
    optional: bool
    ordered: bool
    change_warning: str | None = None
    is_option: bool = False
    keyword_only: bool = False
    fixed: bool = False  # in the groups, but not in the constructor
    slot: int = 0  # of its first part, among the group's floats

    def clean(self, owner: str, value: Any, midway: bool = False) -> Any:
        """The value with plain Python types, or an error that says what is allowed."""
        try:
            return self._clean(value, midway)
        except _Unfit:
            raise ValueError(f"{owner}: {self.name} must be {self}, got {_show(value)}") from None

    def _clean(self, value: Any, midway: bool) -> Any:
        if not self.is_tuple:
            return self.parts[0].clean(value, midway)
        if value is None and self.optional:
            return None
        is_vector = isinstance(value, np.ndarray | Tensor) and value.ndim == 1
        if not (is_vector or isinstance(value, Sequence)) or len(value) != len(self.parts):
            raise _Unfit
        members = tuple(part.clean(x, midway) for part, x in zip(self.parts, value, strict=True))
        known = [member for member in members if isinstance(member, float)]
        if self.ordered and known != sorted(known):
            raise _Unfit
        return members

    def members(self, value: Any) -> tuple[Any, ...]:
        """A clean value as a tuple, with one member for each part."""
        if self.is_tuple:
            return (None,) * len(self.parts) if value is None else tuple(value)
        return (value,)

    def joined(self, members: Sequence[Any]) -> Any:
        if not self.is_tuple:
            return members[0]
        return None if self.optional and all(x is None for x in members) else tuple(members)

    def __str__(self) -> str:
        if not self.is_tuple:
            return str(self.parts[0])
        text = f"({', '.join(map(str, self.parts))})"
        return text + f" with {ORDERED}" * self.ordered + " or None" * self.optional


def _show(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return f"the string {quoted(value)}" if isinstance(value, str) else quoted(value)


def declare(name: str, annotation: Any, default: Any) -> Field:
    kind, marks, optional = _unwrap(annotation)
    usual = _range_in(marks, _USUAL_RANGES.get(name, Range()))
    is_tuple = get_origin(kind) is tuple
    parts = tuple(_part(name, x, usual) for x in (get_args(kind) if is_tuple else [annotation]))
    if default is None and not is_tuple:
        parts = (replace(parts[0], optional=True),)
    advice = next((mark.advice for mark in marks if isinstance(mark, WarnOnChange)), None)
    marked = ORDERED in marks, advice, OPTION in marks
    return Field(name, annotation, default, parts, is_tuple, optional, *marked)


def _part(name: str, annotation: Any, usual: Range) -> FieldPart:
    kind, marks, optional = _unwrap(annotation)
    if get_origin(kind) is Literal:
        return FieldPart(get_args(kind), Range(), optional)
    if forms := Alternatives.of(kind):
        return FieldPart(forms, Range(), optional)
    if kind not in (float, int, bool, str, torch.dtype):
        raise TypeError(
            f"field {name!r} has the type {annotation!r}; a field is a float, int, bool, str or "
            "Literal, or a tuple of a fixed number of those, with or without None"
        )
    range = _range_in(marks, usual if kind is float else Range())
    return FieldPart(kind, range, optional, takes_true=bool in marks)


def _range_in(marks: Sequence[Any], otherwise: Range) -> Range:
    return next((mark for mark in reversed(marks) if isinstance(mark, Range)), otherwise)


def _unwrap(annotation: Any) -> tuple[Any, list[Any], bool]:
    """The bare type, its `Annotated` marks, and whether it allows None."""
    if get_origin(annotation) is Annotated:
        inner, *outer_marks = get_args(annotation)
        kind, marks, optional = _unwrap(inner)
        return kind, marks + outer_marks, optional
    if get_origin(annotation) in (Union, UnionType):
        choices = get_args(annotation)
        kinds = [x for x in choices if x not in (NoneType, Tensor, os.PathLike[str])] or [float]
        if len(kinds) == 1 or set(kinds) in ({int, float}, {bool, float}):
            kind, marks, optional = _unwrap(kinds[0] if len(kinds) == 1 else float)
            switch = [bool] if kind is float and bool in kinds else []
            return kind, marks + switch, optional or NoneType in choices
    return annotation, [], False
