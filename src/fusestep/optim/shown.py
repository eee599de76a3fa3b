"""Keeps the shared states that a rule shows in its groups, and the values there, the same."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from fusestep.compiler.settings import Part
from fusestep.language.states import State
from fusestep.parameters.members import Members
from fusestep.parameters.state import Scope, StateOwner, States


class Shown:
    def __init__(self, parts: Sequence[Part]) -> None:
        each = (part.rule._states.items() for part in parts)
        self._markers = [{name: x for name, x in its if x.shown_as} for its in each]
        self.is_used = any(self._markers)
        self._last: dict[tuple[int, str], Any] = {}  # by the group's index

    def _each(self, members: Members) -> Iterator[tuple[int, Any, str, State, Scope]]:
        for index, (group, settings) in enumerate(
            zip(members.groups, members.settings, strict=True)
        ):
            for name, marker in self._markers[settings.part].items():
                yield index, group, name, marker, Scope.of(marker, settings.part, index)

    def note(self, index: int, values: dict[str, Any]) -> None:
        """A new group's start values, which the user has not written."""
        self._last |= {(index, name): x for name, x in values.items() if self.is_used}

    def show(self, members: Members, states: States, owner: StateOwner) -> None:
        """Until a state exists, the groups keep its value."""
        for index, group, name, marker, scope in self._each(members):
            if (state := owner.find(name, scope, members, states)) is not None:
                group[name] = marker.shown(state)
            self._last[index, name] = group.get(name)

    def take(self, members: Members, states: States, owner: StateOwner) -> None:
        """Puts what the user has written into the state."""
        for index, group, name, marker, scope in self._each(members):
            if (value := group.get(name)) is None or value is self._last.get((index, name)):
                continue
            if not isinstance(value, Tensor):
                rule = members.settings[index].rule.__name__
                marker.check(f"{rule}: {name} of group {index}", value)
            if isinstance(state := owner.find(name, scope, members, states), Tensor):
                state.fill_(value)
            for other in members.of_part(scope.part) if scope.group is None else [index]:
                members.groups[other][name] = self._last[other, name] = value  # type: ignore[index]
