"""Moves parameters whose rule a recipe has chosen to the groups that a checkpoint has them in."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import product, takewhile
from typing import Any, NamedTuple

from torch import Tensor

from fusestep.checkpoint.format import check_structure
from fusestep.compiler.options import Options
from fusestep.compiler.settings import Part
from fusestep.parameters.groups import PART, Group, as_group

Groups = Sequence[dict[str, Any]]
Place = tuple[float, float]  # a saved group, and a position in it

_NOWHERE = (math.inf, math.inf)
_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module"}


class Chosen(NamedTuple):
    """Among which parts a recipe has chosen, and which fields it has set."""

    parts: Sequence[int]
    fields: Sequence[str]
    by_user: set[Tensor]  # these stay where they are, unless the loading is strict

    def after(self, count: int) -> Chosen:
        return self._replace(parts=[count + x for x in self.parts])


def regrouped(
    groups: Groups,
    parts: Sequence[Part],
    chosen: Sequence[Chosen],
    checkpoint: Mapping[str, Any],
    strict: bool,
) -> tuple[Groups, list[int], set[Tensor]] | None:
    """New groups, the given one that each has its values from, and what has moved, if any has."""
    if not chosen or not _is_checkpoint(checkpoint):
        return None
    saved = checkpoint["param_groups"]
    places = _places(groups, saved)
    moves: dict[Tensor, tuple[int, dict[str, Any]]] = {}  # from which group, to which choice
    homes: dict[int, int] = {}  # for a saved group, the one that takes its parameters
    for recipe, (index, group) in product(chosen, enumerate(groups)):
        for param in (x for x in group["params"] if x in places and group[PART] in recipe.parts):
            choice = _choice(saved[places[param][0]], group[PART], parts, recipe)
            if all(group[key] == value for key, value in choice.items()):
                homes.setdefault(places[param][0], index)
            elif strict or param not in recipe.by_user:
                moves[param] = index, choice
    if not moves:
        return None

    members = [[x for x in group["params"] if x not in moves] for group in groups]
    values, sources = list(groups), list(range(len(groups)))
    for param, (source, choice) in moves.items():
        if (home := homes.setdefault(places[param][0], len(members))) == len(members):
            members.append([])
            values.append(_with_choice(groups[source], parts, choice))
            sources.append(source)
        members[home].append(param)

    def place(param: Tensor) -> Place:
        return places.get(param, _NOWHERE)

    names = {x: name for group in groups for x, name in _named(group)}
    for index, params in enumerate(members):
        if index >= len(groups) or set(params) != set(groups[index]["params"]):
            params.sort(key=place)
            listed = {"params": params, "param_names": [names[x] for x in params]}
            unset = parts[values[index][PART]].unset
            values[index] = as_group(Group({**values[index], **listed}), unset)
    kept = [i for i, its in enumerate(members) if its or not groups[i]["params"]]
    kept.sort(key=lambda i: min(map(place, members[i]), default=_NOWHERE))
    return [values[i] for i in kept], [sources[i] for i in kept], set(moves)


def _is_checkpoint(checkpoint: Mapping[str, Any]) -> bool:
    """If it is none, the loading says why."""
    try:
        check_structure(checkpoint)
    except ValueError:
        return False
    return True


def _choice(
    saved: Mapping[str, Any], present: int, parts: Sequence[Part], recipe: Chosen
) -> dict[str, Any]:
    """A distributed checkpoint names no rules, so its groups are known by their keys."""

    def likeness(index: int) -> tuple[float, bool]:
        keys = parts[index].fields.keys() - parts[index].options
        return len(keys & saved.keys()) / len(keys), index == present

    fields = parts[index := max(recipe.parts, key=likeness)].fields
    return {PART: index} | {
        x: saved.get(x, fields[x].default) for x in recipe.fields if x in fields
    }


def _with_choice(
    group: Mapping[str, Any], parts: Sequence[Part], choice: dict[str, Any]
) -> dict[str, Any]:
    """A group keeps its options, its rate, which may be a tensor, and its keys of the user's."""
    old, new = parts[group[PART]], parts[choice[PART]]
    dropped = set() if old is new else old.fields.keys() - Options._fields.keys() - {"lr"}
    defaults = {key: x for key, x in new.defaults.items() if key not in new.unset}
    return defaults | {key: x for key, x in group.items() if key not in dropped} | choice


def _named(group: Mapping[str, Any]) -> list[tuple[Any, str]]:
    params, names = group["params"], group.get("param_names", ())
    return list(
        zip(params, names if len(names) == len(params) else [""] * len(params), strict=True)
    )


def _places(groups: Groups, saved: Groups) -> dict[Tensor, tuple[int, int]]:
    """By the keys of the saved state or by the saved names, whichever finds more."""
    params, names = zip(*(x for group in groups for x in _named(group)), strict=True)
    entries = {(i, j): x for i, group in enumerate(saved) for j, x in enumerate(_named(group))}
    found = []
    for column in (0, 1):
        theirs = [x[column] if isinstance(x[column], str) else "" for x in entries.values()]
        for has_prefix in (False, True):
            known = dict(zip(_identities(theirs, has_prefix), entries, strict=True))
            ours = zip(params, _identities(names, has_prefix), strict=True)
            found.append({param: known[x] for param, x in ours if x in known})
    return max(found, key=len)


def _identities(names: Sequence[str], has_prefix: bool) -> list[tuple[str, int]]:
    """Wrappers do not count, and equal names are told apart by their order."""
    paths = [[x for x in name.split(".") if x not in _WRAPPERS] for name in names]
    levels = zip(*(x[:-1] for x in paths), strict=False)
    start = len(list(takewhile(lambda x: len(set(x)) == 1, levels))) if has_prefix else 0
    seen: Counter[str] = Counter()
    identities = []
    for name in (".".join(x[start:]) for x in paths):
        seen[name] += 1
        identities.append((name, seen[name]))
    return identities
