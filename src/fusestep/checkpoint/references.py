"""What the packages that our rules follow keep in their groups."""

import math
from collections.abc import Container, Mapping
from reprlib import repr as brief
from typing import Any

import torch

from fusestep.checkpoint.format import number_in
from fusestep.language.states import State, shown_keys
from fusestep.parameters.state import StateEntry

_NARROW = (torch.float32, torch.bfloat16, torch.float16)
_RADAM_MARK = "silent_sgd_phase"
_TIMM_MARK = "max_lr_snapshot"
_TIMM_SWITCHES = ("corrected_weight_decay", "clipping_threshold")


def with_shown(
    entry: StateEntry, group: Mapping[str, Any], states: Mapping[str, State]
) -> StateEntry:
    """A saved entry with the states that its group shows.

    A package keeps them only in the group, and lets our copies in the entries go stale. In a
    `state_dict` of ours that was held through more steps, the group is stale. The counts tell.
    """
    if not entry.keys() & states.keys():
        return entry
    shown = {name: number_in(group[key]) for name, key in shown_keys(states) if key in group}
    own = {name: entry[name] for name in shown if name in entry}
    # A package casts our copies to the parameter's dtype, which may round them up, or overflow.
    rounded = {name for name, x in own.items() if getattr(x, "dtype", None) in _NARROW}
    own = {name: number_in(x) for name, x in own.items()}
    for name, value in (*shown.items(), *own.items()):
        if not (name in rounded and value in (math.inf, -math.inf)):
            states[name].check(f"its {name}", value)
    counts = {name for name in shown if states[name].shown_as is int}
    if not counts or any(own.get(name, 0) > shown[name] for name in counts - rounded):
        return shown | entry
    has_moved_on = any(own.get(name) != shown[name] for name in counts)
    if has_moved_on and "step" in states and not number_in(entry.get("step")):
        shown["step"] = 1  # the package has begun this tensor, and counts only for the group
    return entry | shown


def check_switches(group: Mapping[str, Any], fields: Container[str]) -> None:
    """timm's `AdamW` and `Lion` have ours, and two more that would be taken for the user's keys."""
    if _RADAM_MARK in group and _RADAM_MARK not in fields:
        raise ValueError("another optimizer wrote it: schedulefree's RAdamScheduleFree")
    for key in _TIMM_SWITCHES if _TIMM_MARK in group else ():
        if key not in fields and number_in(group.get(key)):
            raise ValueError(
                f"timm wrote it with {key}={brief(group[key])}, which this rule lacks. To go on "
                "without that, delete the key from its groups"
            )
