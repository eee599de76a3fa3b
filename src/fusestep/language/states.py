"""The marker that describes a state, and the states that an `update` declares."""

from __future__ import annotations

import inspect
import math
import numbers
import reprlib
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar, get_args

import torch

from fusestep.language.graph import Extent

T = TypeVar("T")

MAX_WINDOW = 256
IDENTITY = "identity"

Side = int | str

_EXTENTS = {
    "element": Extent.ELEMENT,
    "row": Extent.ROW,
    "column": Extent.COLUMN,
    "tensor": Extent.TENSOR,
    "group": Extent.SHARED,
    "all": Extent.SHARED,
}


@dataclass(frozen=True, kw_only=True)
class State:
    """Describes an argument of `update`: `v: Annotated[Tensor, State(start="initial_v")]`.

    Args:
        start: The first value, as a number or the name of a field. A matrix takes `"identity"`.
        shape: Makes it a matrix or a vector for each of the tensor's matrices. A side is `"rows"`,
            `"columns"`, a number or the name of a field. A function `(self, rows, columns)` may
            give the sides instead; a parameter that is no matrix then gets a state like itself.
        per: One value for each element, row, column, tensor or group, or one for all tensors.
        window: Makes the state a vector of this length (a number or the name of a field),
            for each tensor or, with `per="all"`, for all together.
        nonnegative: A promise that the state is never negative, which 8-bit storage uses.
        wide: Never store it in less than float32. The name of a field makes that conditional.
            By default, only a state with a `shape` is wide.
        coded: False keeps it in bfloat16 where other states are int8.
        weights: It holds weights. It starts as a copy of `p`, and is stored at least as precisely.
        keepdim: False stores a state for rows or columns without its dimension of size 1.
            Inside `update` it has that dimension either way.
        shown_as: Shows a number for a group, or for all tensors, in the groups under the state's
            name, as an `int` or a `float`. A value that is written there is used.
        shown_under: Another key for it in the groups.
        saved_every: With this n (a number or the name of a field), checkpoints hold only
            `state.flatten()[::n]`. The rule must not rely on the other elements.
    """

    start: float | str = 0.0
    shape: tuple[Side, ...] | Callable[[Any, int, int], tuple[int, ...]] | None = None
    per: Literal["element", "row", "column", "tensor", "group", "all"] = "element"
    window: int | str | None = None
    nonnegative: bool | None = None
    wide: bool | str | None = None
    coded: bool = True
    weights: bool = False
    keepdim: bool = True
    shown_as: type[int] | type[float] | None = None
    shown_under: str | None = None
    saved_every: int | str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.shape, Side | list):
            sides = self.shape if isinstance(self.shape, list) else [self.shape]
            object.__setattr__(self, "shape", tuple(sides))
        if self.wide is None:
            object.__setattr__(self, "wide", self.shape is not None)
        if not (self.shape is None or callable(self.shape)):
            check_sides(self.shape)
        if self.shape and (self.extent != Extent.ELEMENT or self.weights or self.saved_every):
            raise ValueError("State: a shape cannot go with per, window, weights or saved_every")
        if self.per not in _EXTENTS:
            raise ValueError(f"State: per must be one of {list(_EXTENTS)}, got {self.per!r}")
        if not isinstance(self.start, numbers.Real | str):
            raise ValueError(f"State: start must be a number or a field's name, got {self.start!r}")
        if not isinstance(self.window, str | None) and self.window not in range(1, MAX_WINDOW + 1):
            raise ValueError(
                f"State: window must be 1 to {MAX_WINDOW} or a field's name, got {self.window!r}"
            )
        if self.window is not None and self.per in ("row", "column"):
            raise ValueError(
                f"State: a window is kept for each tensor or for all, not for each {self.per}"
            )
        if self.weights and (self.extent != Extent.ELEMENT or self.start):
            raise ValueError("State: weights start as a copy of p, so take no start, per or window")
        is_one_number = self.extent == Extent.SHARED and self.window is None
        if self.shown_as is not None and not (is_one_number and self.shown_as in (int, float)):
            raise ValueError('State: shown_as is int or float, and needs per="group" or per="all"')
        if self.shown_under is not None and not self.shown_as:
            raise ValueError("State: shown_under needs shown_as")
        is_stride = isinstance(every := self.saved_every, str) or (type(every) is int and every > 0)
        if every is not None and not (is_stride and self.extent == Extent.ELEMENT):
            raise ValueError(
                "State: saved_every is a positive integer or a field's name, for a state that is "
                "shaped like p"
            )
        if not self.keepdim and self.per not in ("row", "column"):
            raise ValueError('State: keepdim=False needs per="row" or per="column"')

    @property
    def is_identity(self) -> bool:
        return self.shape is not None and self.start == IDENTITY

    @property
    def fields(self) -> list[str]:
        """Those that it names."""
        sides = self.shape if isinstance(self.shape, tuple) else ()
        named = [x for x in sides if x not in ("rows", "columns")]
        named += [] if self.is_identity else [self.start]  # type: ignore[list-item]
        return [x for x in (*named, self.window, self.wide, self.saved_every) if isinstance(x, str)]

    def shown(self, value: Any) -> Any:
        """As the groups have it. The host reads no GPU, so there it is a copy of the tensor."""
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            return value.clone()
        assert self.shown_as
        return self.shown_as(number) if math.isfinite(number := float(value)) else number

    def check(self, name: str, value: Any) -> None:
        """A number that is shown, and so may come from anywhere."""
        lowest = 0 if self.nonnegative else -sys.float_info.max
        if not (isinstance(value, numbers.Real) and lowest <= float(value) <= sys.float_info.max):
            wanted = "a finite number" + " >= 0" * bool(self.nonnegative)
            raise ValueError(f"{name} must be {wanted}, got {reprlib.repr(value)}")

    @property
    def extent(self) -> Extent:
        extent = _EXTENTS[self.per]
        return extent if self.window is None else min(extent, Extent.TENSOR)


def check_sides(sides: Any) -> None:
    is_short = isinstance(sides, tuple) and len(sides) in (1, 2)
    if not (is_short and all(isinstance(x, str) or (type(x) is int and x >= 0) for x in sides)):
        raise ValueError(
            'State: a shape has one or two sides, each "rows", "columns", a number or the name of '
            f"an integer field, got {reprlib.repr(sides)}"
        )


STEP = State(per="tensor")

# Names that postponed annotations may use although their module imports them only for typing.
TYPING_NAMES = {"Annotated": Annotated, "Tensor": torch.Tensor, "torch": torch}


def shown_keys(states: Mapping[str, State]) -> list[tuple[str, str]]:
    """The name of each shown state, and its key in the groups."""
    return [(name, x.shown_under or name) for name, x in states.items() if x.shown_as]


def start_values(states: Mapping[str, State], group: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the shown states that a group lacks."""
    lacked = ((key, states[name]) for name, key in shown_keys(states) if key not in group)
    return {
        key: x.shown(group[x.start] if isinstance(x.start, str) else x.start) for key, x in lacked
    }


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    return with_annotations(inspect.signature, function, "annotation_format")


def with_annotations(read: Callable[..., T], owner: Any, keyword: str) -> T:
    """From Python 3.14 on, reading evaluates them. Where that fails, they are taken as text."""
    try:
        return read(owner)
    except NameError:
        if sys.version_info >= (3, 14):
            from annotationlib import Format

            return read(owner, **{keyword: Format.STRING})
        raise


def declared_states(update: Callable[..., Any], inherited: Mapping[str, State]) -> dict[str, State]:
    """The arguments after `p` and `g`. `*args` or `**kwargs` stands for the parent's."""
    update = inspect.unwrap(update)
    states: dict[str, State] = {}
    for position, argument in enumerate(signature_of(update).parameters.values()):
        name = argument.name
        if argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
            states |= {key: state for key, state in inherited.items() if key not in states}
        elif position >= len(("self", "p", "g")):
            label = f"{update.__qualname__}: state {name!r}"
            if argument.default is not argument.empty and argument.default is not None:
                raise TypeError(
                    f"{label} cannot have a default: write Annotated[Tensor, State(start=...)], "
                    "or make it a field"
                )
            marks = _marks(argument.annotation, update.__globals__, label)
            if name == "step" and marks not in ([], [STEP]):
                raise TypeError(f"{label} is the tensor's count, and takes no marker")
            usual = STEP if name == "step" else inherited.get(name, State())
            states[name] = marks[-1] if marks else usual
    return states


def evaluated(annotation: Any, scope: Mapping[str, Any], label: str) -> Any:
    """An annotation that may have been postponed, or named by a `type` statement."""
    try:
        while isinstance(annotation, str):
            annotation = eval(annotation, {**TYPING_NAMES, **scope})
    except NameError as error:
        raise TypeError(
            f"{label}: {error}. A postponed annotation sees only its module's names: define or "
            "import that one at the top of the module"
        ) from None
    return getattr(annotation, "__value__", annotation)


def _marks(annotation: Any, scope: Mapping[str, Any], label: str) -> list[State]:
    """The markers in an annotation, also those within `| None`."""
    annotation = evaluated(annotation, scope, label)
    if isinstance(annotation, State):
        return [annotation]
    parts = [part for part in get_args(annotation) if not isinstance(part, str)]
    return [mark for part in parts for mark in _marks(part, scope, label)]
