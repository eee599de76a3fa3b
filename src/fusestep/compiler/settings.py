"""One group's checked values, divided into structure, which compiles, and floats, which do not."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from itertools import compress, count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusestep.compiler.options import UNSAVED, Options, check_options
from fusestep.language.fields import Field

# Inputs of the whole step come first, and then the group's fields.
GRAD_SCALE, SKIP, *SEED, FIRST_FIELD = range(5)  # the seed in two words of 32 bits

_UNSEEN = object()


def host_can_read(tensor: Tensor) -> bool:
    return tensor.is_cpu


def slot_of(field: Field) -> int:
    return FIRST_FIELD + field.slot


@dataclass
class Part:
    """One rule of an optimizer, with the clean value that its constructor has for each field."""

    rule: type[Options]
    defaults: dict[str, Any]

    def __post_init__(self) -> None:
        self.fields = self.rule._fields
        self.options = {
            x for x, its in self.fields.items() if x in Options._fields or its.is_option
        }
        # A distributed checkpoint must have every key of its reader's groups, so these have few.
        # Other classes' steps read `maximize`, and the options that they take by position.
        read = {"maximize", *(x for x in Options._fields if not self.fields[x].keyword_only)}
        read -= {x for x in read if self.fields[x].is_option}  # unless the rule marks them
        spare = self.options - self.options_set_in(self.defaults) - read | UNSAVED
        self.unset = {name: self.defaults[name] for name in spare}

    def options_set_in(self, values: Mapping[str, Any]) -> set[str]:
        """Those whose clean values are not the class's."""
        found = ((name, values[name]) for name in self.options & values.keys())
        return {x for x, its in found if isinstance(its, Tensor) or its != self.fields[x].default}


class Live(NamedTuple):
    """A float given as a tensor, whose value may change without anything being assigned."""

    tensor: Tensor
    bounds: tuple[float, float]


class Settings:
    def __init__(self, part: Part, group: Mapping[str, Any], index: int = 0) -> None:
        """`index` is the part's place in its optimizer."""
        self.rule, self.fields, self.part = part.rule, part.fields, index
        self.values: dict[str, Any] = {}
        self.floats = [0.0] * max(slot_of(x) + len(x.parts) for x in self.fields.values())
        self.live: dict[int, Live] = {}
        self.remote: dict[int, Live] = {}  # those that only their device may read
        self._defaults, self._fields = part.defaults, list(self.fields.values())
        self._unset = part.unset
        self._find = operator.itemgetter(*self.fields)
        self._readable: dict[str, Any] = {}  # the values, with NaN for what is remote
        self._shapes: dict[str, Any] = {}
        self._given = [_UNSEEN] * len(self.fields)
        self._revision = -1
        self.refresh(group)

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    def refresh(self, group: Mapping[str, Any]) -> None:
        """Checks and takes over the values that have changed. After an error, they still have."""
        group = getattr(group, "data", group)  # the dict itself is quicker than a view of it
        try:
            found = self._find({**self._unset, **group})
        except KeyError:
            found = self._find(self._completed(group))
        revision = self.rule._revision()
        if constants := group.keys() & self.rule._constants:
            self._refuse_constants(constants, group)
        others = compress(count(), map(operator.is_not, found, self._given))
        changed = [i for i in others if not self._took_plain_float(i, found[i])]
        if not changed and revision == self._revision:
            return
        for i in changed:
            field, self._given[i] = self._fields[i], _UNSEEN
            self._take(field, field.clean(self.rule.__name__, found[i], midway=True))
        if any(self._fields[i].name in Options._fields for i in changed):
            self.check(check_options)
        self.watches_spikes = self.values["skip_spikes"] is not None
        self.structure = (*self._shapes.items(), *sorted(self.remote), revision)
        self._revision = revision
        for i in changed:
            self._given[i] = _UNSEEN if _is_mutable(found[i]) else found[i]

    def _completed(self, group: Mapping[str, Any]) -> Mapping[str, Any]:
        """A group that was written for torch.optim, and put in by hand, lacks the options."""
        lacked = self.fields.keys() - group.keys() - self._unset.keys()
        if lost := lacked - self._defaults.keys():
            raise ValueError(f"{self.rule.__name__}: a group has lost its {min(lost)!r}")
        lacks = {name: self._defaults[name] for name in lacked}
        if isinstance(group, MutableMapping):
            group.update(lacks)
        return {**self._unset, **group, **lacks}

    def _refuse_constants(self, names: set[str], group: Mapping[str, Any]) -> None:
        for name in names:
            if group[name] != getattr(self.rule, name):
                raise ValueError(
                    f"{self.rule.__name__}: a group sets {name!r}, but the rule reads the constant "
                    f"of its class. To make that a field, annotate it: `{name}: float = ...`"
                )

    def _took_plain_float(self, i: int, value: Any) -> bool:
        """What a scheduler does at every step, at a tenth of the cost of the general case."""
        field, old = self._fields[i], self._given[i]
        if not (type(value) is type(old) is float and type(self.values[field.name]) is float):
            return False
        low, high = field.parts[0].range.bounds
        if not (low <= value <= high and value >= 0 <= old) or field.name in Options._fields:
            return False
        self._given[i] = _UNSEEN
        self.floats[slot_of(field)] = self.values[field.name] = self._readable[field.name] = value
        self._given[i] = value
        return True

    def _take(self, field: Field, value: Any) -> None:
        members = field.members(value)
        readable = list(members)
        for i, (part, member) in enumerate(zip(field.parts, members, strict=True)):
            slot = slot_of(field) + i
            self.live.pop(slot, None)
            self.remote.pop(slot, None)
            if isinstance(member, Tensor):
                self.live[slot] = Live(member, part.range.bounds_midway)
                if host_can_read(member):
                    readable[i] = float(member.item())
                else:
                    readable[i], self.remote[slot] = math.nan, self.live[slot]
            self.floats[slot] = readable[i] if isinstance(readable[i], float) else 0.0
        if any(isinstance(x, Tensor) for x in members):
            pairs = zip(members, readable, strict=True)
            read = [x if isinstance(x, Tensor) and not host_can_read(x) else y for x, y in pairs]
            field.clean(self.rule.__name__, field.joined(read), midway=True)
        self.values[field.name], self._readable[field.name] = value, field.joined(readable)
        # A rule may take `> 0` for `!= 0`, so an overshoot below zero has to be traced again.
        self._shapes[field.name] = tuple(
            (float, x < 0 <= part.range.lowest) if type(x) is float else x
            for x, part in zip(readable, field.parts, strict=True)
        )
        if field.name == "seed" and isinstance(value, int):
            for slot, shift in zip(SEED, (0, 32), strict=True):
                self.floats[slot] = float(value >> shift & 0xFFFFFFFF)
            self._shapes["seed"] = int

    @property
    def has_seed_input(self) -> bool:
        return self._shapes["seed"] is int

    def resolve(self, reference: Any) -> Any:
        """A marker's value, which may be the name of a field."""
        return self.values[reference] if isinstance(reference, str) else reference

    def known(self, slot: int) -> float | None:
        """The value that a rule may branch on. A GPU's tensor has none, so it is never zero."""
        return None if slot in self.remote else self.floats[slot]

    def agrees_with(self, other: Settings, slot: int) -> bool:
        if slot in self.remote and slot in other.remote:
            return self.remote[slot].tensor is other.remote[slot].tensor
        return self.floats[slot] == other.floats[slot]

    def satisfies(self, assumptions: Mapping[tuple[int, float], bool]) -> bool:
        floats, remote = self.floats, self.remote
        for (slot, constant), is_equal in assumptions.items():
            found = floats[slot] == constant and slot not in remote
            if (slot in self.live if constant is None else found) != is_equal:
                return False
        return True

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
