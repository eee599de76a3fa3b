"""What schedules may take and return, and how a value gets into a parameter group."""

import math
from collections.abc import Iterator
from difflib import get_close_matches
from functools import lru_cache
from numbers import Real
from typing import Annotated, Any, TypeAlias, cast

import numpy as np
import torch
from torch import Tensor

from fusestep.language.fields import Field, Range, declare
from fusestep.language.quoting import quoted

# `None` is a switched-off option, or the open end of a pair of bounds.
Value: TypeAlias = float | tuple[float | None, ...] | None
Group: TypeAlias = dict[str, Any]


def checked_number(value: object, number_type: type, demand: str, **limits: Any) -> Any:
    """`value` as a field of this type and `Range` would take it. An error begins with `demand`."""
    number = plain(value)
    try:
        return _field(number_type, Range(**limits)).clean("", number)
    except ValueError:
        error = ValueError if _is_number(number) else TypeError
        raise error(f"{demand}, got {quoted(value)}") from None


@lru_cache
def _field(number_type: type, limits: Range) -> Field:
    return declare("value", Annotated[number_type, limits], 0)


def check_key(key: str, group: Group, index: int) -> None:
    group = {**getattr(group, "unset", {}), **group}
    if key not in group:
        drivable = [name for name in group if name != "params" and _is_drivable(group[name])]
        near = get_close_matches(key, drivable)
        hint = f"Near names: {', '.join(near)}" if near else f"It has: {', '.join(drivable)}"
        raise ValueError(f"Scheduler: parameter group {index} has no key {quoted(key)}. {hint}")
    if key == "params" or not _is_drivable(group[key]):
        raise TypeError(
            f"Scheduler: {key} of group {index} cannot be driven: it must hold a float, a "
            f"one-element floating-point tensor or a tuple of them, got {type(group[key]).__name__}"
        )


def _is_drivable(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_drivable, value))
    if isinstance(value, Tensor):
        return value.numel() == 1 and value.is_floating_point()
    return value is None or _is_number(value)


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def plain(value: Any) -> Any:
    """`value` with tensors and NumPy values turned into Python's, and sequences into tuples."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        value = value.item() if math.prod(value.shape) == 1 else value.tolist()
    if isinstance(value, tuple | list):
        return tuple(map(plain, value))
    return value


def checked_value(result: object, current: object, source: str, *, optional: bool) -> Value:
    """What a schedule returned, as finite floats in the shape of the value that it replaces.

    An `optional` key can also be switched off, with `None` or an infinite limit.
    """
    value, demand = plain(result), f"Scheduler: {source} must return"

    def number(item: Any, replaced: object) -> float | None:
        can_be_off = replaced is None or (optional and not _holds_tensor(replaced))
        if can_be_off and item in (None, math.inf, -math.inf):
            return cast(float | None, item)
        return cast(float, checked_number(item, float, f"{demand} a finite number"))

    if isinstance(current, tuple | list) and not (optional and value is None):
        if not isinstance(value, tuple) or len(value) != len(current):
            raise TypeError(f"{demand} a tuple of {len(current)} numbers, got {quoted(result)}")
        return tuple(map(number, value, current))
    if isinstance(value, tuple) and current is None:
        return tuple(number(item, None) for item in value)
    return number(value, current)


def _holds_tensor(value: object) -> bool:
    items = value if isinstance(value, tuple | list) else (value,)
    return any(isinstance(item, Tensor) for item in items)


def check_tensors(groups: list[Group], values: list[dict[str, Value]]) -> None:
    """Refuse a fill that does not fit its tensor, or would change another user of that tensor."""
    first_use: dict[tuple[torch.device, int], tuple[str, float | None]] = {}
    for place, tensor, value in _tensor_fills(groups, values):
        if value is not None and abs(value) > torch.finfo(tensor.dtype).max:
            raise ValueError(f"Scheduler: {place} is {tensor.dtype}, which cannot hold {value}")
        address = (tensor.device, tensor.data_ptr())
        other_place, other_value = first_use.setdefault(address, (place, value))
        if value != other_value:
            wanted = ["no change" if v is None else v for v in (other_value, value)]
            raise ValueError(
                f"Scheduler: {other_place} and {place} are one tensor, but need {wanted[0]} and "
                f"{wanted[1]}. Give each its own tensor."
            )


def _tensor_fills(
    groups: list[Group], values: list[dict[str, Value]]
) -> Iterator[tuple[str, Tensor, float | None]]:
    """Every hyper-parameter tensor with its next value, which is `None` if it is not driven."""
    for index, (group, scheduled) in enumerate(zip(groups, values, strict=True)):
        for key, current in group.items():
            if key in ("params", "param_names"):
                continue
            items = current if isinstance(current, tuple | list) else (current,)
            value = scheduled.get(key)
            for position, item in enumerate(items):
                if isinstance(item, Tensor):
                    fill = value[position] if isinstance(value, tuple) else value
                    yield f"{key} of group {index}", item, fill


def filled(current: Any, value: Value) -> Any:
    """`value` in the place of `current`. Tensors stay, since a CUDA graph may read them."""
    if isinstance(current, tuple | list) and isinstance(value, tuple):
        return tuple(map(filled, current, value))
    if isinstance(current, Tensor) and isinstance(value, int | float):
        current.detach().fill_(value)
        return current
    return value
