"""Keeps the shared states that a rule shows in its groups, and the values there, the same."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from fusestep.compiler.settings import Part
from fusestep.language.states import State, shown_keys
from fusestep.parameters.members import Members
from fusestep.parameters.state import Scope, StateOwner, States


class Shown:
    def __init__(self, parts: Sequence[Part]) -> None:
        self._keys = [shown_keys(part.rule._states) for part in parts]
        self.is_used = any(self._keys)
        self._last: dict[tuple[int, str], Any] = {}  # by the group's index

    def _each(self, members: Members) -> Iterator[tuple[int, Any, str, str, State, Scope]]:
        for index, (group, settings) in enumerate(
            zip(members.groups, members.settings, strict=True)
        ):
            for name, key in self._keys[settings.part]:
                marker = settings.rule._states[name]
                yield index, group, name, key, marker, Scope.of(marker, settings.part, index)

    def note(self, index: int, values: dict[str, Any]) -> None:
        """A new group's start values, which the user has not written."""
        self._last |= {(index, key): x for key, x in values.items() if self.is_used}

    def show(self, members: Members, states: States, owner: StateOwner) -> None:
        """Until a state exists, the groups keep its value."""
        for index, group, name, key, marker, scope in self._each(members):
            if (state := owner.find(name, scope, members, states)) is not None:
                group[key] = marker.shown(state)
            self._last[index, key] = group.get(key)

    def take(self, members: Members, states: States, owner: StateOwner) -> None:
        """Puts what the user has written into the state."""
        for index, group, name, key, marker, scope in self._each(members):
            if (value := group.get(key)) is None or value is self._last.get((index, key)):
                continue
            if not isinstance(value, Tensor):
                rule = members.settings[index].rule.__name__
                marker.check(f"{rule}: {key} of group {index}", value)
            if isinstance(state := owner.find(name, scope, members, states), Tensor):
                state.fill_(value)
            for other in members.of_part(scope.part) if scope.group is None else [index]:
                members.groups[other][key] = self._last[other, key] = value  # type: ignore[index]
