"""Pairs the optimizer's parameters and groups with those of a checkpoint."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fusestep.checkpoint.format import plain
from fusestep.runtime.members import Groups


class Place(NamedTuple):
    group: int
    position: int
    name: str | None
    key: Any  # of its entry, in a checkpoint


class Matching(NamedTuple):
    params: list[
        Place | None
    ]  # for each of the optimizer's parameters, its place in the checkpoint
    groups: list[int | None]
    unused: list[Place]


def match(groups: Groups, saved: Sequence[Mapping[str, Any]], strict: bool) -> Matching:
    ours, theirs = _places(groups), _places(saved)
    names, their_names = ({x.name: x for x in places} for places in (ours, theirs))
    if strict:
        _check_alike(groups, saved)
        for mine, its in zip(ours, theirs, strict=True):
            is_moved = its.name in names or mine.name in their_names
            if mine.name != its.name and None not in (mine.name, its.name) and is_moved:
                raise ValueError(
                    f"it has parameter {its.name!r} in the place of {mine.name!r}; "
                    "strict=False loads by name"
                )
        return Matching(list(theirs), list(range(len(groups))), [])

    are_unique = len(names) == len(ours) and len(their_names) == len(theirs)
    if are_unique and None not in names.keys() | their_names.keys():
        params = [their_names.get(x.name) for x in ours]
    else:
        by_position = {x[:2]: x for x in theirs}
        params = [by_position.get(x[:2]) for x in ours]
    # Each saved group goes to the one group that has most of its parameters.
    shared = Counter((x.group, its.group) for x, its in zip(ours, params, strict=True) if its)
    paired: list[int | None] = [None] * len(groups)
    for (group, saved_group), _ in shared.most_common():
        if paired[group] is None and saved_group not in paired:
            paired[group] = saved_group
    used = set(params)
    return Matching(params, paired, [x for x in theirs if x not in used])


def _check_alike(groups: Groups, saved: Sequence[Mapping[str, Any]]) -> None:
    sizes, saved_sizes = ([len(group["params"]) for group in x] for x in (groups, saved))
    if sizes != saved_sizes:
        raise ValueError(f"its groups hold {saved_sizes} parameters, and these hold {sizes}")


def _places(groups: Groups) -> list[Place]:
    places = []
    for index, group in enumerate(groups):
        names = [str(name) for name in group.get("param_names", ())]
        for i, key in enumerate(group["params"]):
            places.append(
                Place(
                    index,
                    i,
                    names[i] if i < len(names) else None,
                    None if isinstance(key, Tensor) else plain(key),
                )
            )
    return places
