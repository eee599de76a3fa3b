"""A learning-rate scheduler that drives any float of any parameter group."""

import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeAlias

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fusestep.language.quoting import quoted
from fusestep.language.states import signature_of
from fusestep.schedules.values import (
    Group,
    Value,
    check_key,
    check_tensors,
    checked_value,
    filled,
    plain,
)

__all__ = ["Scheduler"]

_Function: TypeAlias = Callable[[int], Any]


class Scheduler(LRScheduler):
    """Sets keys of an optimizer's parameter groups from functions of the step.

        Scheduler(optimizer, lr=schedules.cosine(0.1, 1000), momentum=[rising, None])

    Each keyword names a key. Its value is one function for all groups, or a list with a function
    or `None` (leave alone) for each group. A function returns a number, or a tuple for a key such
    as `betas`. Construction applies step 0 and each `step()` the next one. Tensors in the groups
    are filled in place.

    Values are absolute, not multipliers. So one function for groups whose values differ is
    refused: give a list, or express the ratio between rates with the `lr_factor` option.
    """

    def __init__(
        self, optimizer: Optimizer, **schedules: _Function | Sequence[_Function | None]
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"Scheduler: expected an optimizer, got {type(optimizer).__name__}")
        if not schedules:
            raise TypeError("Scheduler: nothing to drive; name a key, as in lr=schedules.fixed(1)")
        groups = optimizer.param_groups
        self.optimizer = optimizer
        self._schedules = {
            key: _checked_schedule(key, schedule, groups) for key, schedule in schedules.items()
        }
        for index, group in enumerate(groups):
            for key in self._functions(index):
                check_key(key, group, index)
        self._common_start = {
            key: _common_start(key, groups)
            for key, schedule in self._schedules.items()
            if callable(schedule)
        }
        self._groups_seen = len(groups)
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        """Each group's rate at the current step."""
        rates = self._rates()
        for index, scheduled in enumerate(self._values_at(max(self.last_epoch, 0))):
            if isinstance(rate := scheduled.get("lr"), float):
                rates[index] = filled(rates[index], rate)
        return rates

    def state_dict(self) -> dict[str, Any]:
        """The step and the driven values, as plain numbers. The functions are not saved."""
        # The groups' values, not the functions': in a SequentialLR another scheduler may be in
        # charge, and loading this one must not undo its work.
        values = [
            {key: plain(group[key]) for key in self._functions(index) if key in group}
            for index, group in enumerate(self.optimizer.param_groups)
        ]
        return {"last_epoch": self.last_epoch, "_step_count": self._step_count, "values": values}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume at the saved step, and put the saved values back into the groups."""
        if missing := {"last_epoch", "_step_count", "values"} - state_dict.keys():
            raise ValueError(f"Scheduler: not a Scheduler's state; it lacks {sorted(missing)}")
        groups, saved_values = self.optimizer.param_groups, state_dict["values"]
        if len(saved_values) != len(groups):
            raise ValueError(
                f"Scheduler: the state was saved with {len(saved_values)} parameter groups, "
                f"but the optimizer has {len(groups)}"
            )
        # A scheduler that waits for its turn in a SequentialLR is at step -1.
        values = self._values_at(max(state_dict["last_epoch"], 0))
        for scheduled, saved in zip(values, saved_values, strict=True):
            scheduled.update((key, saved[key]) for key in scheduled.keys() & saved.keys())
        self._apply(values)
        self.last_epoch = state_dict["last_epoch"]
        self._step_count = state_dict["_step_count"]

    def _update_lr(self, epoch: int | None = None) -> None:
        # The base class's `step` comes here, and SequentialLR does so directly at a milestone.
        step = self.last_epoch + 1 if epoch is None else epoch
        values = self._values_at(step)
        self._adopt_new_groups()
        self._apply(values)
        self.last_epoch = step

    def _functions(self, index: int) -> dict[str, _Function]:
        """The function for each key that is driven in one group."""
        functions = {}
        for key, schedule in self._schedules.items():
            if callable(schedule):
                functions[key] = schedule
            elif index < len(schedule) and (function := schedule[index]) is not None:
                functions[key] = function
        return functions

    def _values_at(self, step: int) -> list[dict[str, Value]]:
        values: list[dict[str, Value]] = []
        for index, group in enumerate(self.optimizer.param_groups):
            values.append({})
            for key, function in self._functions(index).items():
                check_key(key, group, index)
                source = f"the {key} schedule of group {index}, at step {step},"
                values[index][key] = checked_value(
                    function(step), group[key], source, optional=self._is_optional(key)
                )
        return values

    def _is_optional(self, key: str) -> bool:
        given_none = key in self.optimizer.defaults and self.optimizer.defaults[key] is None
        return given_none or key in self._none_by_default

    @cached_property
    def _none_by_default(self) -> set[str]:
        arguments = signature_of(type(self.optimizer)).parameters
        return {name for name, argument in arguments.items() if argument.default is None}

    def _apply(self, values: list[dict[str, Value]]) -> None:
        groups = self.optimizer.param_groups
        check_tensors(groups, values)
        for group, scheduled in zip(groups, values, strict=True):
            for key, value in scheduled.items():
                group[key] = filled(group[key], value)
        self._last_lr = self._rates()

    def _rates(self) -> list[float | Tensor]:
        rates = (group["lr"] for group in self.optimizer.param_groups)
        return [rate.clone() if isinstance(rate, Tensor) else rate for rate in rates]

    def _adopt_new_groups(self) -> None:
        """Warn of surprises for groups added since the last step; an error would end the run."""
        groups = self.optimizer.param_groups
        for index in range(self._groups_seen, len(groups)):
            group = groups[index]
            self.base_lrs.append(group.setdefault("initial_lr", self._rates()[index]))
            for key in self._schedules:
                if surprise := self._surprise(key, index):
                    warnings.warn(f"Scheduler: new group {index} {surprise}", stacklevel=4)
        self._groups_seen = len(groups)

    def _surprise(self, key: str, index: int) -> str | None:
        if key not in self._common_start:
            return f"is not in the list of {key} schedules, so its {key} is left alone"
        groups = self.optimizer.param_groups
        unremarkable = (self._common_start[key], self.optimizer.defaults.get(key), groups[0][key])
        own = plain(groups[index][key])
        if own in map(plain, unremarkable):
            return None
        return f"came with {key}={own}, which the schedule replaces. {_advice(key)}"


def _checked_schedule(
    key: str, schedule: object, groups: list[Group]
) -> _Function | list[_Function | None]:
    if callable(schedule):
        return schedule
    # For a key that may hold a tuple, `(f, g)` could also mean a function for each member.
    if isinstance(schedule, tuple) and all(
        isinstance(plain(group.get(key)), int | float) for group in groups
    ):
        schedule = list(schedule)
    if not isinstance(schedule, list) or not all(f is None or callable(f) for f in schedule):
        raise TypeError(
            f"Scheduler: {key:.80} must be a function of the step, or a list with a function or "
            f"None for each group, got {quoted(schedule)}"
        )
    if len(schedule) != len(groups):
        raise ValueError(
            f"Scheduler: {key:.80} must have one entry for each of the {len(groups)} parameter "
            f"groups, got {len(schedule)}"
        )
    return list(schedule)


def _common_start(key: str, groups: list[Group]) -> Value:
    """The value that all groups start from. One function would erase any difference."""
    # After a resume, or behind another scheduler, `lr` is no longer what the user chose.
    starts: list[Value] = [
        plain(group.get("initial_lr", group[key]) if key == "lr" else group[key])
        for group in groups
    ]
    if any(start != starts[0] for start in starts):
        raise ValueError(
            f"Scheduler: the groups differ in {key} ({quoted(starts)}), and one schedule would "
            f"give them all the same value. {_advice(key)}"
        )
    return starts[0]


def _advice(key: str) -> str:
    advice = f"Pass {key} as a list with a function or None for each group"
    if key == "lr":
        return f"{advice}, or keep the ratio in the groups' lr_factor (fusestep optimizers)."
    return f"{advice}."
