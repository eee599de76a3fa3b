"""One group's checked values, divided into structure, which compiles, and floats, which do not."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from itertools import compress, count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusestep.compiler.options import Options, check_options
from fusestep.language.fields import Field, Range

# Inputs of the whole step come first, and then the group's fields.
GRAD_SCALE, SKIP, *SEED, FIRST_FIELD = range(5)  # the seed in two words of 32 bits

_UNSEEN = object()


def host_can_read(tensor: Tensor) -> bool:
    return tensor.is_cpu


def slot_of(field: Field) -> int:
    return FIRST_FIELD + field.slot


class Live(NamedTuple):
    """A float given as a tensor, whose value may change without anything being assigned."""

    tensor: Tensor
    range: Range


class Settings:
    def __init__(self, rule: type[Options], group: Mapping[str, Any]) -> None:
        self.rule = rule
        self.values: dict[str, Any] = {}
        self.floats = [0.0] * (FIRST_FIELD + sum(len(x.parts) for x in rule._fields.values()))
        self.live: dict[int, Live] = {}
        self.remote: dict[int, Live] = {}  # those that only their device may read
        self.version = 0  # rises with every change
        self._fields = list(rule._fields.values())
        self._find = operator.itemgetter(*rule._fields)
        self._readable: dict[str, Any] = {}  # the values, with NaN for what is remote
        self._shapes: dict[str, Any] = {}
        self._given = [_UNSEEN] * len(rule._fields)
        self.refresh(group)

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    def refresh(self, group: Mapping[str, Any]) -> None:
        """Checks and takes over the values that have changed. After an error, they still have."""
        try:
            found = self._find(group)
        except KeyError as lost:
            raise ValueError(f"{self.rule.__name__}: a group has lost its {lost}") from None
        if all(map(operator.is_, found, self._given)):
            return
        changed = list(compress(count(), map(operator.is_not, found, self._given)))
        self.version += 1
        for i in changed:
            field, self._given[i] = self._fields[i], _UNSEEN
            self._take(field, field.clean(self.rule.__name__, found[i]))
        if any(self._fields[i].name in Options._fields for i in changed):
            self.check(check_options)
        self.structure = tuple(self._shapes.values())
        for i in changed:
            self._given[i] = _UNSEEN if _is_mutable(found[i]) else found[i]

    def _take(self, field: Field, value: Any) -> None:
        members = field.members(value)
        readable = list(members)
        for i, (part, member) in enumerate(zip(field.parts, members, strict=True)):
            slot = slot_of(field) + i
            self.live.pop(slot, None)
            self.remote.pop(slot, None)
            if isinstance(member, Tensor):
                self.live[slot] = Live(member, part.range)
                if host_can_read(member):
                    readable[i] = float(member.item())
                else:
                    readable[i], self.remote[slot] = math.nan, self.live[slot]
            self.floats[slot] = readable[i] if isinstance(readable[i], float) else 0.0
        if any(isinstance(x, Tensor) for x in members):
            pairs = zip(members, readable, strict=True)
            read = [x if isinstance(x, Tensor) and not host_can_read(x) else y for x, y in pairs]
            field.clean(self.rule.__name__, field.joined(read))
        self.values[field.name], self._readable[field.name] = value, field.joined(readable)
        self._shapes[field.name] = tuple(float if type(x) is float else x for x in readable)
        if field.name == "seed" and isinstance(value, int):
            self.floats[SEED[0]], self.floats[SEED[1]] = (
                float(value >> x & 0xFFFFFFFF) for x in (0, 32)
            )
            self._shapes["seed"] = int

    @property
    def has_seed_input(self) -> bool:
        return self._shapes["seed"] is int

    def resolve(self, reference: Any) -> Any:
        """A marker's value, which may be the name of a field."""
        return self.values[reference] if isinstance(reference, str) else reference

    def known(self, slot: int) -> float | None:
        """The value that a rule may branch on. A tensor has none, so it never counts as zero."""
        return None if slot in self.live else self.floats[slot]

    def agrees_with(self, other: Settings, slot: int) -> bool:
        if slot in self.remote and slot in other.remote:
            return self.remote[slot].tensor is other.remote[slot].tensor
        return self.floats[slot] == other.floats[slot]

    def satisfies(self, guards: Mapping[tuple[int, float], bool]) -> bool:
        return all((self.known(slot) == x) == equal for (slot, x), equal in guards.items())

    def check(self, check: Callable[[Any], None]) -> None:
        """Runs a check of several fields together."""
        try:
            check(self.rule._bind(self._readable))
        except ValueError as error:
            raise ValueError(f"{self.rule.__name__}: {error}") from None


def _is_mutable(given: Any) -> bool:
    if isinstance(given, tuple):
        return any(map(_is_mutable, given))
    return not (given is None or isinstance(given, float | int | str | np.generic | torch.dtype))
