"""The class is the rule: its annotations are the fields, and its `update` names the state."""

from __future__ import annotations

import dataclasses
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

from fusestep.language.declarations import (
    declared_fields,
    inherited_fields,
    is_method,
    overridden,
)
from fusestep.language.fields import Field
from fusestep.language.reads import Reads, reads_of
from fusestep.language.states import State, declared_states

R = TypeVar("R", bound="Rule")

REQUIRED: Any = inspect.Parameter.empty


class _FieldAccess:
    """Gives a field's value inside `update`.

    Outside, the name is the user's own if their class has a use for it, as one that was written
    for `torch.optim` may. Otherwise an error says where the values live.
    """

    def __init__(self, field: Field, method: Any) -> None:
        self.name, self.default, self.method = field.name, field.default, method

    def __get__(self, rule: Rule | None, owner: type[Rule]) -> Any:
        if rule is None:
            return self.default
        if (values := vars(rule).get("_values")) is not None:
            return values[self.name]
        if self.name in vars(rule):
            return vars(rule)[self.name]
        if self.method is None:
            raise self._misuse(rule)
        return self.method.__get__(rule, owner)

    def __set__(self, rule: Rule, value: Any) -> None:
        if "_values" in vars(rule) or not (self.method or rule._has_own_attributes):
            raise self._misuse(rule)
        if hasattr(self.method, "__set__"):
            self.method.__set__(rule, value)
        else:
            vars(rule)[self.name] = value

    def _misuse(self, rule: Rule) -> AttributeError:
        return AttributeError(
            f"{type(rule).__name__}.{self.name} can only be read, and only inside update(). Each "
            f"group has its own value: use optimizer.param_groups[i][{self.name!r}]"
        )


@dataclass_transform(eq_default=False, field_specifiers=(dataclasses.field,))
class Rule:
    _fields: ClassVar[dict[str, Field]] = {}
    _own_fields: ClassVar[dict[str, Field]] = {}  # those of this class's body
    _states: ClassVar[dict[str, State]] = {}
    _has_own_attributes: ClassVar[bool] = False  # so `self.lr = x` means what it does in torch

    # A compiled rule holds what its trace read, so each step looks for changes.
    _reads: ClassVar[Reads] = Reads()
    _read: ClassVar[frozenset[str]] = frozenset()  # the methods and constants of the class
    _constants: ClassVar[set[str]] = set()  # the numbers among them
    _find_fields: ClassVar[Callable[[Any], Any]]  # in the class's namespace
    _as_declared: ClassVar[Any] = None  # what that gave, and the ancestors
    _revisions: ClassVar[int] = 0

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._own_fields = declared_fields(cls)
        cls._declare()

    @classmethod
    def _declare(cls) -> None:
        cls._declare_fields()
        cls._find_fields = operator.itemgetter("__module__", *cls._fields)
        cls._as_declared = cls._find_fields(vars(cls)), cls.__mro__
        cls._reads = Reads()
        cls._search_reads()

    @classmethod
    def _declare_fields(cls) -> None:
        fields = overridden(inherited_fields(cls), cls._own_fields)
        slot, cls._fields = 0, {}
        for name, field in fields.items():
            cls._fields[name], slot = dataclasses.replace(field, slot=slot), slot + len(field.parts)
            setattr(cls, name, _FieldAccess(field, _method_called(cls, name)))

    @classmethod
    def _declare_states(cls) -> None:
        cls._states = {}
        for ancestor in reversed(cls.__mro__):
            if "update" in vars(ancestor):
                cls._states = declared_states(vars(ancestor)["update"], cls._states)
        for name, state in cls._states.items():
            for reference in state.fields:
                if reference not in cls._fields:
                    raise TypeError(
                        f"{cls.__name__}: state {name!r} refers to {reference!r}, which is no field"
                    )

    @classmethod
    def _search_reads(cls) -> None:
        reads = reads_of(cls, own={*cls._fields, *_BOOKKEEPING})
        if reads.description == cls._reads.description:
            reads.compiled = cls._reads.compiled
        else:
            cls._declare_states()
            cls._read = frozenset(reads.attributes - cls._fields.keys() - _BOOKKEEPING)
            values = {name: getattr(cls, name, None) for name in cls._read}
            cls._constants = {x for x in values if isinstance(values[x], int | float | tuple)}
            cls._revisions += 1
        cls._reads = reads

    @classmethod
    def _was_assigned(cls) -> bool:
        try:
            return bool(cls._as_declared != (cls._find_fields(cls.__dict__), cls.__mro__))
        except (KeyError, ValueError):  # deleted, or an array
            return True

    @classmethod
    def _revision(cls) -> int:
        """Rises when a default, or something that the rule reads, has changed."""
        if cls._was_assigned() or not cls._reads.are_unchanged():
            cls._take_assignments()
        return cls._revisions

    @classmethod
    def _take_assignments(cls) -> None:
        """`AdamW.lr = 0.1` is a new default, for its subclasses too."""
        has_new_default = False
        for rule in reversed([x for x in cls.__mro__ if issubclass(x, Rule) and x is not Rule]):
            for name, field in rule._fields.items():
                value = vars(rule).get(name, field.default)
                default = value.default if isinstance(value, _FieldAccess) else value
                if default is not field.default and not is_method(default):
                    rule._own_fields[name] = dataclasses.replace(field, default=default)
            now = overridden(inherited_fields(rule), rule._own_fields)
            has_new_default |= any(
                x.default is not now[x.name].default for x in rule._fields.values()
            )
            if has_new_default or rule._was_assigned():
                rule._declare()
        if not cls._reads.are_unchanged():
            cls._search_reads()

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

    def _check_arguments(self) -> None:
        """As `check`, for a mistake in the constructor that one of its groups may well mean."""

    def lazy_by_default(self) -> bool:
        """Whether to leave alone the rows that a sparse gradient lacks, unless `lazy` says."""
        return True


_BOOKKEEPING = {*vars(Rule), "_find_fields"} - {"lazy_by_default"}


def descendants(rule: type[R]) -> Iterator[type[R]]:
    for child in rule.__subclasses__():
        yield child
        yield from descendants(child)


def _method_called(rule: type[Rule], name: str) -> Any:
    """The method or property that has a field's name, if there is one."""
    for ancestor in rule.__mro__:
        found = vars(ancestor).get(name)
        found = found.method if isinstance(found, _FieldAccess) else found
        if is_method(found) and not ancestor.__module__.startswith("torch."):
            return found
    return None
