"""The constructor that a rule's fields give it, and the checks on the keys of a group."""

from __future__ import annotations

import dataclasses
import difflib
import inspect
import math
from collections.abc import Iterable, Mapping, Sequence
from inspect import Parameter
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusestep.compiler.options import SWITCHES, Options
from fusestep.compiler.settings import Part, Settings
from fusestep.language.fields import Field
from fusestep.language.quoting import quoted
from fusestep.language.rule import REQUIRED, Rule
from fusestep.parameters.groups import Group

_TWO_READINGS = (
    "If fusestep is to multiply lr by it, give the constructor lr_factor=1.0 too. If your own loop "
    "multiplies it into lr, it would be applied twice: give that key another name"
)


@dataclasses.dataclass
class GivenKeys:
    """The keys that an optimizer's parts and groups were given, which a `Combined` leaves alone."""

    parts: list[set[str]] = dataclasses.field(default_factory=list)
    groups: list[set[str]] = dataclasses.field(default_factory=list)

    def to_part(self, index: int) -> set[str]:
        return self.parts[index] if index < len(self.parts) else set()

    def to_group(self, index: int) -> set[str]:
        return self.groups[index] if index < len(self.groups) else set()


def signature(rule: type[Rule]) -> inspect.Signature:
    """The signature of `__init__`, `self` included."""
    by_position = Parameter.POSITIONAL_OR_KEYWORD
    arguments = [
        Parameter(
            name,
            Parameter.KEYWORD_ONLY if field.keyword_only else by_position,
            default=field.default,
            annotation=_as_written(field),
        )
        for name, field in rule._fields.items()
        if not field.fixed
    ]
    arguments.sort(key=lambda argument: argument.kind)
    first = [Parameter("self", by_position), Parameter("params", by_position, annotation=ParamsT)]
    last = Parameter("process_group", Parameter.KEYWORD_ONLY, default=None)
    # Unvalidated, since a field without a default may follow one that has a default.
    return inspect.Signature([*first, *arguments, last], __validate_parameters__=False)


def _as_written(field: Field) -> Any:
    """Parsers of configurations go by the annotation, and a dtype may be given by its name."""
    return field.annotation | str if field.parts[0].kind is torch.dtype else field.annotation


def named_arguments(
    rule: type[Rule], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """What a call has given, by name."""
    rule._take_assignments()
    name, fields = rule.__name__, rule._fields
    allowed = [key for key, field in fields.items() if not field.fixed]
    positional = [key for key in allowed if not fields[key].keyword_only]
    if len(args) > len(positional):
        positional = _with_switches(rule, positional)
    if len(args) > len(positional):
        raise TypeError(f"{name} takes {positional} by position, and the rest by keyword")
    given = dict(zip(positional, args, strict=False))
    for key, value in kwargs.items():
        if key in given:
            raise TypeError(f"{name} got {key} twice, by position and by keyword")
        if key not in allowed:
            raise TypeError(_unknown(name, key, value, allowed))
    return given | dict(kwargs)


def _with_switches(rule: type[Rule], positional: list[str]) -> list[str]:
    """Some classes of `torch.optim` take `foreach` and its kin by position, after the fields."""
    for namesake in rule.__mro__:
        if vars(torch.optim).get(namesake.__name__) is namesake:
            arguments = inspect.signature(namesake).parameters.values()
            theirs = [x.name for x in arguments if x.kind == x.POSITIONAL_OR_KEYWORD][1:]
            return theirs if theirs[: len(positional)] == positional else positional
    return positional


def part_of(rule: type[Options], given: Mapping[str, Any]) -> Part:
    """The rule with every field's clean value."""
    values = {key: given.get(key, field.default) for key, field in rule._fields.items()}
    if missing := [key for key, value in values.items() if value is REQUIRED]:
        raise TypeError(f"{rule.__name__} needs {', '.join(missing)}")
    part = Part(rule, cleaned(rule, values))
    if rule._check_arguments is not Rule._check_arguments:
        Settings(part, part.defaults).check(rule._check_arguments)
    return part


def cleaned(rule: type[Options], values: Mapping[str, Any]) -> dict[str, Any]:
    """The fields among these values, each held to its range, a tensor on the CPU included."""
    name, fields, result = rule.__name__, rule._fields, {}
    for key in (key for key in values if key in fields):
        field = fields[key]
        result[key] = field.clean(name, values[key])
        members = field.members(result[key])
        if any(isinstance(x, Tensor) and x.is_cpu for x in members):
            read = [x.item() if isinstance(x, Tensor) and x.is_cpu else x for x in members]
            field.clean(name, field.joined(read))
    return result


def check_group_keys(part: Part, group: Mapping[str, Any]) -> None:
    """A group may carry keys of the user's own, but not one that looks meant for the rule."""
    rule, fields = part.rule, part.rule._fields
    for key, value in group.items():
        if key in fields and fields[key].fixed and value != fields[key].default:
            always = f"{key} is always {fields[key].default}"
            raise ValueError(f"{rule.__name__}: {always}, got {quoted(value)}")
        if key in fields or not isinstance(key, str):
            continue
        if key == "decoupled_weight_decay" and "betas" in group:  # it was an Adam's group
            continue
        near = difflib.get_close_matches(key, fields.keys() - SWITCHES, n=1, cutoff=0.8)
        is_derived = near and (key.endswith(f"_{near[0]}") or key.startswith(f"{near[0]}_"))
        if (near and not is_derived) or (key == "weight_decay" and value):
            raise ValueError(_unknown(rule.__name__, key, value, fields))


def check_lr_factor(part: Part, group: Mapping[str, Any], given: set[str]) -> None:
    """Training loops have long used this key for themselves. `given` are the constructor's."""
    factor = group.get("lr_factor", 1)
    is_known = isinstance(group, Group) or "lr_factor" in given
    if not is_known and (isinstance(factor, Tensor) or factor != 1):
        raise ValueError(f"{part.rule.__name__}: a group has lr_factor={factor}. {_TWO_READINGS}")


def refuse_factors_in_rates(settings: Sequence[Settings], given: GivenKeys) -> None:
    """For keys that were written after the groups were added: the rates betray the loop."""
    pairs: list[tuple[Any, Any]] = [(x.values.get("lr"), x["lr_factor"]) for x in settings]
    if len({factor for _, factor in pairs}) < 2 or any("lr_factor" in x for x in given.parts):
        return
    if any("lr_factor" in x for x in given.groups) or {type(x) for x in chain(*pairs)} != {float}:
        return
    rate, factor = max(pairs)
    if rate > 0 and all(math.isclose(x * factor, y * rate, rel_tol=1e-6) for x, y in pairs):
        raise ValueError(
            f"{settings[0].rule.__name__}: the groups' rates stand in the ratio of their "
            f"lr_factor. {_TWO_READINGS}"
        )


def _unknown(name: str, key: str, value: Any, allowed: Iterable[str]) -> str:
    near = difflib.get_close_matches(key, list(allowed), n=1)
    near = ["decoupled_decay"] if key == "weight_decay" else near
    hint = f"did you mean {near[0]}? " if near else ""
    given = f"{quoted(key)} (got {key:.80}={quoted(value)})"
    return f"{name} has no argument {given}; {hint}it takes {', '.join(allowed)}"
