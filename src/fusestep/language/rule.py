"""The class is the rule: its annotations are the fields, and its `update` names the state."""

from __future__ import annotations

import dataclasses
import inspect
import sys
from collections.abc import Mapping
from typing import Any, ClassVar, Self, dataclass_transform, get_origin

from fusestep.language.fields import Field, declare
from fusestep.language.states import State, declared_states, evaluated

REQUIRED: Any = inspect.Parameter.empty


class _FieldAccess:
    """Gives a field's value inside `update`, and outside it says where the values live."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, rule: Rule | None, owner: type[Rule]) -> Any:
        if rule is None:
            return owner._fields[self.name].default
        if "_values" not in vars(rule):
            raise self._misuse(rule)
        return vars(rule)["_values"][self.name]

    def __set__(self, rule: Rule, value: Any) -> None:
        raise self._misuse(rule)

    def _misuse(self, rule: Rule) -> AttributeError:
        return AttributeError(
            f"{type(rule).__name__}.{self.name} can only be read, and only inside update(). Each "
            f"group has its own value: use optimizer.param_groups[i][{self.name!r}]"
        )


@dataclass_transform(eq_default=False, field_specifiers=(dataclasses.field,))
class Rule:
    _fields: ClassVar[dict[str, Field]] = {}
    _states: ClassVar[dict[str, State]] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._fields = _collect_fields(cls)
        for name in cls._fields:
            setattr(cls, name, _FieldAccess(name))
        cls._states = {}
        for ancestor in reversed(cls.__mro__):
            if "update" in vars(ancestor):
                cls._states = declared_states(vars(ancestor)["update"], cls._states)
        for name, state in cls._states.items():
            for reference in (state.start, state.window, state.wide):
                if isinstance(reference, str) and reference not in cls._fields:
                    raise TypeError(
                        f"{cls.__name__}: state {name!r} refers to {reference!r}, which is no field"
                    )

    @classmethod
    def _bind(cls, values: Mapping[str, Any]) -> Self:
        """The `self` that `update` sees: one group's values, and no optimizer behind them."""
        rule = object.__new__(cls)
        vars(rule)["_values"] = values
        return rule

    def check(self) -> None:
        """Raise `ValueError` for fields that cannot go together. Runs when a group is added.

        A value that lives on a GPU is not read; it appears here as NaN.
        """

    def lazy_by_default(self) -> bool:
        """Whether rows that a sparse gradient does not name rest, where `lazy` is not given."""
        return True


def _collect_fields(cls: type[Rule]) -> dict[str, Field]:
    fields: dict[str, Field] = {}
    for ancestor in reversed(cls.__mro__[1:]):
        fields = _overridden(fields, vars(ancestor).get("_own_fields", {}))
    own = _own_fields(cls, fields)
    cls._own_fields = own  # type: ignore[attr-defined]
    slot, slotted = 0, {}
    for name, field in _overridden(fields, own).items():
        slotted[name] = dataclasses.replace(field, slot=slot)
        slot += len(field.parts)
    return slotted


def _overridden(inherited: Mapping[str, Field], own: Mapping[str, Field]) -> dict[str, Field]:
    """A field keeps its place, unless it has just become positional and so needs a new one."""
    moved = {name for name, field in own.items() if not field.keyword_only}
    kept = {name: x for name, x in inherited.items() if not (x.keyword_only and name in moved)}
    return kept | dict(own)


def _own_fields(cls: type[Rule], inherited: Mapping[str, Field]) -> dict[str, Field]:
    module = sys.modules.get(cls.__module__)
    scope, annotations = vars(module) if module else {}, inspect.get_annotations(cls)
    # An assignment without an annotation gives an inherited field another default.
    own = {
        name: dataclasses.replace(field, default=vars(cls)[name])
        for name, field in inherited.items()
        if name in vars(cls) and name not in annotations
    }
    keyword_only = False
    for name, written in annotations.items():
        annotation = evaluated(written, scope, f"{cls.__name__}: field {name!r}")
        keyword_only |= annotation is dataclasses.KW_ONLY
        if name == "params" or name[0] == "_" or ClassVar in (annotation, get_origin(annotation)):
            continue
        default, fixed = vars(cls).get(name, REQUIRED), False
        by_keyword = keyword_only or (name in inherited and inherited[name].keyword_only)
        if isinstance(default, dataclasses.Field):
            by_keyword = default.kw_only if isinstance(default.kw_only, bool) else by_keyword
            fixed = not default.init
            default = REQUIRED if default.default is dataclasses.MISSING else default.default
        field = declare(name, annotation, default)
        if name in inherited and annotation is inherited[name].parts[0].kind:
            field = dataclasses.replace(inherited[name], default=default)  # keeps its range
        own[name] = dataclasses.replace(field, keyword_only=by_keyword, fixed=fixed)
    return own
