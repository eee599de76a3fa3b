"""The marker that describes a state, and the states that an `update` declares."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch

from fusestep.language.graph import Extent

MAX_WINDOW = 256

_EXTENTS = {
    "element": Extent.ELEMENT,
    "row": Extent.ROW,
    "tensor": Extent.TENSOR,
    "all": Extent.SHARED,
}


@dataclass(frozen=True, kw_only=True)
class State:
    """Describes an argument of `update`: `v: Annotated[Tensor, State(start="initial_v")]`.

    Args:
        start: The first value, as a number or the name of a field.
        per: One value for each element, row or tensor, or one for all tensors together.
        window: Makes the state a vector of this length (a number or the name of a field),
            for each tensor or, with `per="all"`, for all together.
        nonnegative: A promise that the state is never negative, which 8-bit storage uses.
        wide: Never store it in less than float32. The name of a field makes that conditional.
    """

    start: float | str = 0.0
    per: Literal["element", "row", "tensor", "all"] = "element"
    window: int | str | None = None
    nonnegative: bool = False
    wide: bool | str = False

    def __post_init__(self) -> None:
        if self.per not in _EXTENTS:
            raise ValueError(f"State: per must be one of {list(_EXTENTS)}, got {self.per!r}")
        if self.window is not None and self.per == "row":
            raise ValueError("State: a window is kept for each tensor or for all, not for each row")

    @property
    def extent(self) -> Extent:
        extent = _EXTENTS[self.per]
        return extent if self.window is None else min(extent, Extent.TENSOR)


STEP = State(per="tensor")

# Names that postponed annotations may use although their module imports them only for typing.
TYPING_NAMES = {"Annotated": Annotated, "Tensor": torch.Tensor, "torch": torch}


def declared_states(update: Callable[..., Any], inherited: Mapping[str, State]) -> dict[str, State]:
    """The arguments after `p` and `g`. `*args` or `**kwargs` stands for the parent's."""
    update = inspect.unwrap(update)
    states: dict[str, State] = {}
    for argument in list(inspect.signature(update).parameters.values())[3:]:
        if argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
            states |= {name: state for name, state in inherited.items() if name not in states}
            continue
        annotation = argument.annotation
        if isinstance(annotation, str):
            annotation = eval(annotation, {**TYPING_NAMES, **update.__globals__})
        marks = [x for x in getattr(annotation, "__metadata__", ()) if isinstance(x, State)]
        marker = marks[-1] if marks else inherited.get(argument.name, State())
        states[argument.name] = STEP if argument.name == "step" else marker
    return states
