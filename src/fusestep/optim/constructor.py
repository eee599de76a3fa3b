"""The constructor that a rule's fields give it."""

from __future__ import annotations

import dataclasses
import difflib
import inspect
from collections.abc import Iterable, Mapping, Sequence
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusestep.compiler.options import Options
from fusestep.compiler.settings import Part, Settings
from fusestep.language.fields import Field
from fusestep.language.quoting import quoted
from fusestep.language.rule import REQUIRED, Rule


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
            raise TypeError(unknown_key(name, key, value, allowed))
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


def unknown_key(name: str, key: str, value: Any, allowed: Iterable[str]) -> str:
    near = difflib.get_close_matches(key, list(allowed), n=1)
    near = ["decoupled_decay"] if key == "weight_decay" else near
    hint = f"did you mean {near[0]}? " if near else ""
    given = f"{quoted(key)} (got {key:.80}={quoted(value)})"
    return f"{name} has no argument {given}; {hint}it takes {', '.join(allowed)}"
