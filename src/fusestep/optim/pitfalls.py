"""Uses that are legal, and probably not what was meant. Each gets one warning for an optimizer."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from fusestep.compiler.settings import Settings, slot_of
from fusestep.host.wrappers import warn_caller
from fusestep.language.fields import Field
from fusestep.parameters.members import Members
from fusestep.parameters.sparse import Deferred


class Pitfalls:
    def __init__(self) -> None:
        self._given: set[str] = set()
        self._planner: object = None
        self._constant: list[tuple[int, Field]] = []  # with the group's index
        self._first_values: dict[tuple[int, str], float] = {}

    def forget(self) -> None:
        self._first_values = {}

    def warn(self, members: Members, planner: object) -> None:
        """Before a step. What only a new plan can bring is looked for only then."""
        if planner is None or planner is not self._planner:
            self._planner = planner
            self._look_over(members)
        for index, field in self._constant:
            self._check_constant(members.settings[index], field, index)

    def _look_over(self, members: Members) -> None:
        self._constant = []
        for index, settings in enumerate(members.settings):
            self._constant += [(index, x) for x in settings.fields.values() if x.change_warning]
            self._check_lazy(settings, members.groups[index])

    def _check_constant(self, settings: Settings, field: Field, index: int) -> None:
        value = settings.floats[slot_of(field)]
        if not value or math.isnan(value):  # paused, or on a device that the host does not read
            return
        if self._first_values.setdefault((index, field.name), value) != value:
            self._say(settings, f"{field.name} has changed. {field.change_warning}")

    def _check_lazy(self, settings: Settings, group: Mapping[str, Any]) -> None:
        grads = [param.grad for param in group["params"]] if settings["lazy"] is True else []
        if any(not (x is None or isinstance(x, Deferred) or x.is_sparse) for x in grads):
            self._say(
                settings,
                "lazy=True does nothing where a gradient is dense. Build the embedding with "
                "sparse=True, and set lazy in its group alone",
            )

    def _say(self, settings: Settings, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            warn_caller(f"{settings.rule.__name__}: {message}")
