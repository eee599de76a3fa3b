"""Uses that are legal, and probably not what was meant. Each gets one warning for an optimizer."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from fusestep.compiler.settings import Settings, slot_of
from fusestep.language.fields import Field
from fusestep.parameters.members import Members


class Pitfalls:
    def __init__(self) -> None:
        self._given: set[str] = set()
        self._plan: object = None
        self._constant: list[tuple[int, Field]] = []  # with the group's index
        self._not_read: list[tuple[int, Field]] = []  # later fields that the constructor lacked
        self._first_values: dict[tuple[int, str], float] = {}

    def forget_values(self) -> None:
        self._first_values = {}

    def warn(self, members: Members, plan: object) -> None:
        """Before a step. What only a new plan can bring is looked for only then."""
        if plan is None or plan is not self._plan:
            self._plan = plan
            self._look_over(members)
        for index, field in self._not_read:
            if members.groups[index].get(field.name, field.default) is not field.default:
                self._check_key(members.settings[index], field, members.groups[index][field.name])
        for index, field in self._constant:
            self._check_constant(members.settings[index], field, index)
        if len(members.settings) > 1:
            self._check_factors(members.settings)

    def _look_over(self, members: Members) -> None:
        self._constant, self._not_read = [], []
        for index, settings in enumerate(members.settings):
            later = settings.rule._added_fields.values()
            self._not_read += [(index, x) for x in later if x.name not in settings.fields]
            self._constant += [(index, x) for x in settings.fields.values() if x.change_warning]
            self._check_lazy(settings, members.groups[index])

    def _check_key(self, settings: Settings, field: Field, value: Any) -> None:
        if not (isinstance(value, int | float | str) and value == field.default):
            self._say(
                settings,
                f"a group's {field.name!r} is taken for a key of your own, and ignored. If you "
                f"mean fusestep's, give the constructor {field.name}= too",
            )

    def _check_constant(self, settings: Settings, field: Field, index: int) -> None:
        value = settings.floats[slot_of(field)]
        if not value or math.isnan(value):  # paused, or on a device that the host does not read
            return
        if self._first_values.setdefault((index, field.name), value) != value:
            self._say(settings, f"{field.name} has changed. {field.change_warning}")

    def _check_lazy(self, settings: Settings, group: Mapping[str, Any]) -> None:
        grads = [param.grad for param in group["params"]] if settings["lazy"] else []
        if any(grad is not None and not grad.is_sparse for grad in grads):
            self._say(
                settings,
                "lazy=True does nothing where a gradient is dense. Build the embedding with "
                "sparse=True, and set lazy in its group alone",
            )

    def _check_factors(self, settings: Sequence[Settings]) -> None:
        pairs = [(x.values.get("lr"), x["lr_factor"]) for x in settings]
        if len({factor for _, factor in pairs}) > 1 and _are_in_proportion(pairs):
            self._say(
                settings[0],
                "the groups' rates stand in the ratio of their lr_factor, which is an option here "
                "and multiplies lr again, so it is applied twice. Stop multiplying it into lr, or "
                "give your own key another name",
            )

    def _say(self, settings: Settings, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            warnings.warn(f"{settings.rule.__name__}: {message}", stacklevel=2)


def _are_in_proportion(pairs: Sequence[tuple[Any, Any]]) -> bool:
    if not all(isinstance(x, float) for pair in pairs for x in pair):
        return False
    rate, factor = max(pairs)
    return rate > 0 and all(math.isclose(x * factor, y * rate, rel_tol=1e-6) for x, y in pairs)
