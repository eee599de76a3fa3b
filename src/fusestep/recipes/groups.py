"""Parameter groups chosen by name and by rank."""

import operator
import re
from collections.abc import Iterable, Mapping
from difflib import SequenceMatcher
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

from torch import Tensor, nn

from fusestep.host import wrappers
from fusestep.parameters.groups import Group

__all__ = ["param_groups"]

_Model: TypeAlias = nn.Module | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]

_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}
_WITH_RANK = re.compile(rf"(?:(.*\S) +)?ndim *({'|'.join(_COMPARISONS)}) *(\d+)")


def param_groups(model: _Model, patterns: Mapping[str, Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Split a model's parameters into optimizer groups by name and by rank.

        param_groups(model, {"ndim<2": {"weight_decay": 0}, "head.*": {"lr_factor": 10}})

    `model` is a module or its `named_parameters()`. A pattern is a parameter's exact name, or else
    a case-sensitive glob whose `*` also crosses dots; one that matches nothing is an error.
    A test of the rank, such as `ndim<2`, may stand alone or follow it: `"head.* ndim==2"`.
    A parameter gets the options of every pattern that matches any of its names, and where those
    disagree the later pattern wins.

    Parameters that match the same patterns share a group, in the model's order. The group of
    unmatched parameters comes first, if there are any; the others follow the patterns' order.
    """
    _check_patterns(patterns)
    names_of = _names_by_parameter(model)
    by_name = {name: parameter for parameter, names in names_of.items() for name in names}
    matches = [_matching_names(pattern, by_name) for pattern in patterns]
    options = list(patterns.values())

    # Keyed by patterns and not by option values, so that tuning a value keeps checkpoints loadable.
    members: dict[tuple[int, ...], list[Tensor]] = {}
    for parameter, names in names_of.items():
        matched = tuple(i for i, match in enumerate(matches) if not match.isdisjoint(names))
        members.setdefault(matched, []).append(parameter)

    return [
        Group(
            params=members[matched],
            param_names=[names_of[parameter][0] for parameter in members[matched]],
            **{key: value for i in matched for key, value in options[i].items()},
        )
        for matched in sorted(members)
    ]


def _check_patterns(patterns: object) -> None:
    example = "as in {'*.bias': {'weight_decay': 0}}"
    if not isinstance(patterns, Mapping):
        raise TypeError(f"param_groups: patterns must be a dict, {example}, got {patterns!r:.80}")
    for pattern, options in patterns.items():
        if not isinstance(pattern, str) or not isinstance(options, Mapping):
            raise TypeError(
                f"param_groups: each pattern must be a string with a dict of options, {example}, "
                f"got {pattern!r:.200}: {options!r:.80}"
            )
        if reserved := sorted(options.keys() & {"params", "param_names"}):
            raise ValueError(
                f"param_groups: the options of {pattern!r:.200} cannot set {reserved[0]!r}; "
                "the pattern decides it"
            )


def _names_by_parameter(model: _Model) -> dict[Tensor, list[str]]:
    """Each parameter once, with all of its names: a tied one has several."""
    expected = "param_groups: model must be a module or its named_parameters()"
    entries: Iterable[object]
    if isinstance(model, nn.Module):
        entries = model.named_parameters(remove_duplicate=False)
    elif isinstance(model, Mapping):
        entries = model.items()
    elif isinstance(model, Iterable):
        entries = model
    else:
        raise TypeError(f"{expected}, got {type(model).__name__}")

    names_of: dict[Tensor, list[str]] = {}
    for entry in entries:
        match entry:
            case (str(name), Tensor() as parameter):
                names_of.setdefault(parameter, []).append(name)
            case _:
                raise TypeError(f"{expected}, got a {type(entry).__name__} for a (name, tensor)")
    if not names_of:
        raise ValueError("param_groups: there are no parameters; was an iterator already used up?")
    return names_of


def _matching_names(pattern: str, parameters: Mapping[str, Tensor]) -> set[str]:
    if pattern in parameters:
        return {pattern}
    if matching := {name for name in parameters if fnmatchcase(name, pattern)}:
        return matching
    if with_rank := _WITH_RANK.fullmatch(pattern):
        # A rank that no parameter has is no typo: one recipe serves models with and without biases.
        glob, sign, rank = with_rank.groups()
        names = _matching_names(glob or "*", parameters)
        return {x for x in names if _COMPARISONS[sign](_rank(x, parameters[x]), int(rank))}
    nearest = sorted(parameters, key=lambda name: -_likeness(pattern, name))[:5]
    hint = ". A rank is written as in 'ndim<2' or 'head.* ndim==2'"
    raise ValueError(
        f"param_groups: {pattern!r:.200} matches no parameter. Near names: {', '.join(nearest)}"
        + hint * bool(re.search("[<=>]", pattern))
    )


def _rank(name: str, parameter: Tensor) -> int:
    if isinstance(parameter, nn.UninitializedParameter):
        raise ValueError(f"param_groups: {name} is lazy and has no rank yet; run the model once")
    return wrappers.ndim(parameter)


def _likeness(pattern: str, name: str) -> float:
    """How well the pattern's text fits the best stretch of the name, however long the name is."""
    text = pattern.strip("*.").lower()
    parts = name.lower().split(".")
    width = text.count(".") + 1
    stretches = (".".join(parts[start : start + width]) for start in range(len(parts)))
    return max(SequenceMatcher(None, text, stretch).ratio() for stretch in stretches)
