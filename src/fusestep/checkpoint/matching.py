"""Pairs the optimizer's parameters and groups with those of a checkpoint."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from reprlib import repr as brief
from typing import Any, NamedTuple

from torch import Tensor

from fusestep.checkpoint.format import plain
from fusestep.parameters.members import Groups


class Place(NamedTuple):
    group: int
    position: int
    name: str | None
    key: Any  # of its entry, in a checkpoint


class Matching(NamedTuple):
    """What the checkpoint has for each parameter and group of the optimizer, and what else."""

    params: list[Place | None]
    groups: list[int | None]
    unused: list[Place]


def match(
    groups: Groups, saved: Groups, strict: bool, alike: Callable[[int, int], bool]
) -> Matching:
    """`alike` says whether a group and a saved group follow the same rule."""
    ours, theirs = list(_places(groups)), list(_places(saved))
    if strict:
        _check_sizes(groups, saved)
        _check_order(ours, theirs)
        return Matching(list(theirs), list(range(len(groups))), [])

    by_name = all(any(x.name for x in places) for places in (ours, theirs))
    known = dict(zip(_identities(theirs, by_name), theirs, strict=True))
    params = [
        its if its and alike(mine.group, its.group) else None
        for mine, its in zip(ours, map(known.get, _identities(ours, by_name)), strict=True)
    ]
    # Each saved group goes to the one group that has most of its parameters.
    shared = Counter((x.group, its.group) for x, its in zip(ours, params, strict=True) if its)
    paired: list[int | None] = [None] * len(groups)
    taken = set()
    for (group, saved_group), _ in shared.most_common():
        if paired[group] is None and saved_group not in taken:
            paired[group] = saved_group
            taken.add(saved_group)
    used = set(params)
    return Matching(params, paired, [x for x in theirs if x not in used])


def _identities(places: Sequence[Place], by_name: bool) -> Iterator[tuple[Any, int]]:
    """Two modules may each have a "weight", so equal names are told apart by their order."""
    seen: Counter[str] = Counter()
    for place in places:
        if by_name and place.name is not None:
            seen[place.name] += 1
            yield place.name, seen[place.name]
        else:
            yield place.group, place.position


def _check_sizes(groups: Groups, saved: Groups) -> None:
    sizes, saved_sizes = ([len(group["params"]) for group in x] for x in (groups, saved))
    if sizes != saved_sizes:
        raise ValueError(
            f"its groups hold {brief(saved_sizes)} parameters, and these hold {brief(sizes)}"
        )


def _check_order(ours: Sequence[Place], theirs: Sequence[Place]) -> None:
    """A name may change, as under a wrapper's prefix, but not its place."""
    names, their_names = ({x.name for x in places} for places in (ours, theirs))
    for mine, its in zip(ours, theirs, strict=True):
        is_moved = its.name in names or mine.name in their_names
        if mine.name != its.name and None not in (mine.name, its.name) and is_moved:
            raise ValueError(
                f"it has parameter {its.name!r} in the place of {mine.name!r}; "
                "strict=False loads by name"
            )


def _places(groups: Groups) -> Iterator[Place]:
    for index, group in enumerate(groups):
        names = dict(enumerate(map(str, group.get("param_names", ()))))
        for i, key in enumerate(group["params"]):
            yield Place(index, i, names.get(i), None if isinstance(key, Tensor) else plain(key))
