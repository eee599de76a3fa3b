"""Reads the checkpoints of packages that keep a part of their state in the groups."""

from collections.abc import Callable, Container, Mapping
from typing import Any

from torch import Tensor

from fusestep.checkpoint.format import HEADER, check_structure
from fusestep.parameters.members import Groups
from fusestep.parameters.state import Entry


def translated(
    saved: dict[str, Any],
    groups: Groups,
    moved: Mapping[str, str | None],
    shown: Container[str],
    reshaped: Callable[[Entry, Tensor], Entry],
) -> dict[str, Any]:
    """`moved` has the keys of their groups, each with the states that it becomes, if any."""
    if HEADER in saved or not moved:
        return saved
    check_structure(saved)
    their_groups, entries = [], dict(saved["state"])
    params = (param for group in groups for param in group["params"])
    for group in saved["param_groups"]:
        values = {x: group.get(key) for key, names in moved.items() for x in (names or "").split()}
        is_theirs = None not in values.values()
        their_groups.append(
            {
                key: x
                for key, x in group.items()
                if not (is_theirs and key in moved and key not in shown)
            }
        )
        for key, param in zip(group["params"], params, strict=False):
            if is_theirs and entries.get(key) and not values.keys() <= entries[key].keys():
                entries[key] = reshaped({**entries[key], **values}, param)
    return saved | {"state": entries, "param_groups": their_groups}
