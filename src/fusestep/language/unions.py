"""Fields that take values of several forms, such as a name or a tuple of any length.

Such a value is structure as a whole, its floats included.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin


@dataclass(frozen=True)
class Alternatives:
    """Each is a `Literal`, or a tuple of floats or of such tuples."""

    forms: tuple[Any, ...]

    @classmethod
    def of(cls, annotation: Any) -> Alternatives | None:
        forms = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else ()
        return cls(forms) if forms and all(map(_is_form, forms)) else None

    def clean(self, value: Any) -> Any:
        """None if the value has none of the forms."""
        cleaned = (_as(form, value) for form in self.forms)
        return next((x for x in cleaned if x is not None), None)

    def __str__(self) -> str:
        return " or ".join(map(_text, self.forms))


def _is_form(form: Any) -> bool:
    if get_origin(form) is tuple:
        return all(x in (float, ...) or _is_form(x) for x in get_args(form))
    return get_origin(form) is Literal


def _as(form: Any, value: Any) -> Any:
    members = get_args(form)
    if form is float:
        return float(value) if isinstance(value, numbers.Real) and math.isfinite(value) else None
    if get_origin(form) is Literal:
        return next((x for x in members if type(x) is type(value) and x == value), None)
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, Sequence):
        return None
    members = members[:1] * len(value) if ... in members else members
    cleaned = tuple(map(_as, members, value))
    return cleaned if len(value) == len(members) and None not in cleaned else None


def _text(form: Any) -> str:
    if get_origin(form) is Literal:
        return " or ".join(map(repr, get_args(form)))
    if get_origin(form) is tuple:
        return f"({', '.join(map(_text, get_args(form)))})"
    return "..." if form is ... else "a finite number"
