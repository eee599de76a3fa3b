"""The class is the rule: its annotations are the fields, and its `update` names the state."""

from __future__ import annotations

import dataclasses
import inspect
import operator
import sys
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, Self, dataclass_transform, get_origin

from fusestep.language.attributes import attributes_read
from fusestep.language.fields import Field, declare
from fusestep.language.states import State, declared_states, evaluated

REQUIRED: Any = inspect.Parameter.empty


def added(*, default: Any, alias: str, kw_only: Literal[True] = True) -> Any:
    """A field that came after the first release, whose name may already be a user's own.

    `_caution: bool = added(default=False, alias="caution")` is the argument `caution`, which the
    rule reads as `self._caution`. It keeps its default in a subclass that has a `caution`, and in
    an optimizer whose constructor was not given it.
    """
    return dataclasses.field(default=default, kw_only=kw_only, metadata={"alias": alias})


class _FieldAccess:
    """Gives a field's value inside `update`, and outside it says where the values live."""

    def __init__(self, field: Field) -> None:
        self.name, self.default = field.name, field.default

    def __get__(self, rule: Rule | None, owner: type[Rule]) -> Any:
        if rule is None:
            return self.default
        values = vars(rule).get("_values")
        if values is None and self.name not in vars(rule):
            raise self._misuse(rule)
        return (vars(rule) if values is None else values)[self.name]

    def __set__(self, rule: Rule, value: Any) -> None:
        if "_values" in vars(rule) or not rule._has_own_attributes:
            raise self._misuse(rule)
        vars(rule)[self.name] = value

    def _misuse(self, rule: Rule) -> AttributeError:
        return AttributeError(
            f"{type(rule).__name__}.{self.name} can only be read, and only inside update(). Each "
            f"group has its own value: use optimizer.param_groups[i][{self.name!r}]"
        )


class _AddedAccess:
    def __init__(self, field: Field) -> None:
        self.name, self.default = field.name, field.default

    def __get__(self, rule: Rule | None, owner: type[Rule]) -> Any:
        values = vars(rule).get("_values", {}) if rule else {}
        is_given = self.name in owner._added_fields and self.name in values
        return values[self.name] if is_given else self.default


@dataclass_transform(eq_default=False, field_specifiers=(dataclasses.field, added))
class Rule:
    _fields: ClassVar[dict[str, Field]] = {}
    _added_fields: ClassVar[dict[str, Field]] = {}
    _own_fields: ClassVar[dict[str, Field]] = {}
    _states: ClassVar[dict[str, State]] = {}
    _read: ClassVar[frozenset[str]] = frozenset()  # the methods and constants that a trace reads
    _constants: ClassVar[set[str]] = set()  # the numbers among them
    _has_own_attributes: ClassVar[bool] = False  # so `self.lr = x` means what it does in torch
    _as_declared: ClassVar[list[Any]] = []
    _look_up: ClassVar[tuple[Callable[[Any], Any], ...]]
    _revisions: ClassVar[int] = 0

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._own_fields = _declared_fields(cls, _inherited_fields(cls))
        cls._declare()

    @classmethod
    def _declare(cls) -> None:
        fields = _overridden(_inherited_fields(cls), cls._own_fields)
        slot, cls._fields, cls._added_fields = 0, {}, {}
        for name, field in sorted(fields.items(), key=lambda item: item[1].is_added):
            field, slot = dataclasses.replace(field, slot=slot), slot + len(field.parts)
            if not field.is_added:
                cls._fields[name] = field
                setattr(cls, name, _FieldAccess(field))
            elif not hasattr(cls, name):
                cls._added_fields[name] = field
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
        cls._read = frozenset(attributes_read(cls) - cls._fields.keys() - {"_fields", "_states"})
        stable = [x for x in cls._read if getattr(cls, x) is getattr(cls, x)]  # no class method
        cls._constants = {x for x in stable if isinstance(getattr(cls, x), int | float | tuple)}
        # Padded, so that each getter gives a tuple.
        cls._look_up = (
            operator.itemgetter("__module__", "__module__", *cls._fields),
            operator.attrgetter("__mro__", "__mro__", *stable),
        )
        cls._as_declared, cls._revisions = cls._as_found(), cls._revisions + 1

    @classmethod
    def _as_found(cls) -> list[Any]:
        try:
            return [*cls._look_up[0](vars(cls)), *cls._look_up[1](cls)]
        except (KeyError, AttributeError):  # deleted
            return [None]

    @classmethod
    def _revision(cls) -> int:
        """Rises when something that the rule reads has been assigned on its class."""
        if not all(map(operator.is_, cls._as_found(), cls._as_declared)):
            cls._take_assignments()
        return cls._revisions

    @classmethod
    def _take_assignments(cls) -> None:
        """`AdamW.lr = 0.1` is a new default, for its subclasses too."""
        changed = False
        for rule in reversed([x for x in cls.__mro__ if issubclass(x, Rule) and x is not Rule]):
            for name, field in rule._fields.items():
                value = vars(rule).get(name, field.default)
                default = value.default if isinstance(value, _FieldAccess) else value
                if default is not field.default:
                    rule._own_fields[name] = dataclasses.replace(field, default=default)
            inherited = _overridden(_inherited_fields(rule), rule._own_fields)
            changed |= any(
                x.default is not inherited[x.name].default for x in rule._fields.values()
            )
            if changed or not all(map(operator.is_, rule._as_found(), rule._as_declared)):
                rule._declare()

    @classmethod
    def _bind(cls, values: Mapping[str, Any]) -> Self:
        """The `self` that `update` sees: one group's values, and no optimizer behind them."""
        rule = object.__new__(cls)
        vars(rule)["_values"] = values
        return rule

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._read and "_values" not in vars(self):
            raise AttributeError(
                f"{type(self).__name__}: the rule reads {name} from its class, so setting it on "
                "one optimizer would change nothing. Make it a field, or set it in a subclass"
            )
        super().__setattr__(name, value)

    def check(self) -> None:
        """Raise `ValueError` for fields that cannot go together. Runs when a group is added.

        A value that lives on a GPU is not read; it appears here as NaN.
        """

    def lazy_by_default(self) -> bool:
        """Whether to leave alone the rows that a sparse gradient lacks, unless `lazy` says."""
        return True


def _inherited_fields(cls: type[Rule]) -> dict[str, Field]:
    fields: dict[str, Field] = {}
    for ancestor in reversed(cls.__mro__[1:]):
        is_rule = issubclass(ancestor, Rule)
        own = vars(ancestor)["_own_fields"] if is_rule else _with_new_defaults(ancestor, fields)
        fields = _overridden(fields, own)
    return fields


def _overridden(inherited: Mapping[str, Field], own: Mapping[str, Field]) -> dict[str, Field]:
    """A field keeps its place, unless it has just become positional and so needs a new one."""
    moved = {name for name, field in own.items() if not field.keyword_only}
    kept = {name: x for name, x in inherited.items() if not (x.keyword_only and name in moved)}
    taken = {name for name, x in kept.items() if not x.is_added}
    return kept | {name: x for name, x in own.items() if not (x.is_added and name in taken)}


def _with_new_defaults(cls: type, inherited: Mapping[str, Field]) -> dict[str, Field]:
    """An assignment without an annotation gives an inherited field another default."""
    return {
        name: dataclasses.replace(field, default=vars(cls)[name])
        for name, field in inherited.items()
        if name in vars(cls) and not field.is_added
    }


def _annotations(cls: type) -> dict[str, Any]:
    """From Python 3.14 on, they are evaluated only now, and a name may still be undefined."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.get_annotations(cls, format=Format.FORWARDREF)
    return inspect.get_annotations(cls)


def _declared_fields(cls: type[Rule], inherited: Mapping[str, Field]) -> dict[str, Field]:
    module = sys.modules.get(cls.__module__)
    scope, annotations = vars(module) if module else {}, _annotations(cls)
    inherited = {name: field for name, field in inherited.items() if not field.is_added}
    own = {x: its for x, its in _with_new_defaults(cls, inherited).items() if x not in annotations}
    keyword_only = False
    for name, written in annotations.items():
        default, fixed = vars(cls).get(name, REQUIRED), False
        alias = default.metadata.get("alias") if isinstance(default, dataclasses.Field) else None
        if name == "params" or (name[0] == "_" and name != "_" and not alias):
            continue
        annotation = evaluated(written, scope, f"{cls.__name__}: field {name!r}")
        keyword_only |= annotation is dataclasses.KW_ONLY
        if name == "_" or ClassVar in (annotation, get_origin(annotation)):
            continue
        by_keyword = keyword_only or (name in inherited and inherited[name].keyword_only)
        if isinstance(default, dataclasses.Field):
            by_keyword = default.kw_only if isinstance(default.kw_only, bool) else by_keyword
            fixed = not default.init
            default = REQUIRED if default.default is dataclasses.MISSING else default.default
        field = declare(alias or name, annotation, default)
        if name in inherited and annotation is inherited[name].parts[0].kind:
            field = dataclasses.replace(inherited[name], default=default)  # keeps its range
        if alias:
            setattr(cls, name, _AddedAccess(field))
        own[field.name] = dataclasses.replace(
            field, keyword_only=by_keyword, fixed=fixed, is_added=bool(alias)
        )
    return own
