"""What stands for a tensor, or for any value that is not known, while source is being read."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from types import MethodType
from typing import Any

from torch import Tensor, nn


class Origin:
    """Of a tensor's values."""


class Routine:
    """A function that a flow may hold, beside modules and their methods."""


_DATA = (Origin, Tensor)


class Flow:
    """All that a value may come from or be: origins, weights, and things to call."""

    def __init__(self, members: Iterable[Hashable] = ()) -> None:
        self.members = list(dict.fromkeys(members))  # in order, so that all ranks agree

    @property
    def data(self) -> Flow:
        return Flow(x for x in self.members if isinstance(x, _DATA))

    @property
    def callables(self) -> list[Any]:
        return [x for x in self.members if not isinstance(x, _DATA)]

    @property
    def modules(self) -> list[nn.Module]:
        return [x for x in self.members if isinstance(x, nn.Module)]


UNKNOWN = Flow()


def flow_of(*values: Any) -> Flow:
    members: list[Hashable] = []
    _collect(values, members, depth=6)
    return Flow(members)


def _collect(values: Iterable[Any], members: list[Hashable], depth: int) -> None:
    for value in values:
        if isinstance(value, Flow):
            members += value.members
        elif isinstance(value, (list, tuple, dict)) and depth:
            _collect(value.values() if isinstance(value, dict) else value, members, depth - 1)
        else:
            owner = value.__self__ if isinstance(value, MethodType) else value
            members += [value] * isinstance(owner, (nn.Module, Routine, nn.Parameter))


def either(first: Any, second: Any) -> Any:
    """A value after two branches. Lists and dicts keep their members apart where they can."""
    if first is None or second is None or first is second:
        return second if first is None else first
    if isinstance(first, dict) and isinstance(second, dict):
        return {key: either(first.get(key), second.get(key)) for key in first | second}
    if isinstance(first, list) and isinstance(second, list):
        short, long = sorted((first, second), key=len)
        return [*map(either, short, long), *long[len(short) :]]
    return flow_of(first, second)
