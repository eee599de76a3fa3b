"""Reads a rule's fields from its class and its ancestors, as a dataclass would."""

from __future__ import annotations

import dataclasses
import inspect
import sys
from collections.abc import Mapping
from typing import Any, ClassVar, get_origin

from fusestep.language.fields import Field, declare
from fusestep.language.states import evaluated, with_annotations

Fields = Mapping[str, Field]


def inherited_fields(cls: type) -> dict[str, Field]:
    """A mixin that is no rule declares no field, but may give one another default."""
    fields: dict[str, Field] = {}
    for ancestor in reversed(cls.__mro__[1:]):
        own = vars(ancestor).get("_own_fields")
        fields = overridden(fields, _with_new_defaults(ancestor, fields) if own is None else own)
    return fields


def overridden(inherited: Fields, own: Fields) -> dict[str, Field]:
    """A field keeps its place, unless it has just become positional and so needs a new one."""
    moved = {name for name, field in own.items() if not field.keyword_only}
    kept = {name: x for name, x in inherited.items() if not (x.keyword_only and name in moved)}
    return kept | dict(own)


def declared_fields(cls: type) -> dict[str, Field]:
    """Those that the body of this class declares, or gives another default."""
    module = sys.modules.get(cls.__module__)
    scope = vars(module) if module else {}
    annotations = with_annotations(inspect.get_annotations, cls, "format")
    inherited = inherited_fields(cls)
    own = {x: its for x, its in _with_new_defaults(cls, inherited).items() if x not in annotations}
    keyword_only = False
    for name, written in annotations.items():
        value = vars(cls).get(name, inspect.Parameter.empty)
        if name == "params" or (name[0] == "_" and name != "_"):
            continue
        try:
            annotation = evaluated(written, scope, f"{cls.__name__}: field {name!r}")
            keyword_only |= annotation is dataclasses.KW_ONLY
            if name != "_" and ClassVar not in (annotation, get_origin(annotation)):
                own[name] = _field(name, annotation, value, keyword_only, inherited.get(name))
        except TypeError:
            # A subclass in torch.optim's style may annotate any attribute of its own.
            if "__init__" not in vars(cls) or "update" in vars(cls) or name in inherited:
                raise
    return own


def is_method(value: Any) -> bool:
    """Or a property. Such a value in a class is no default."""
    return hasattr(value, "__get__")


def _field(name: str, annotation: Any, value: Any, keyword_only: bool, old: Field | None) -> Field:
    """`value` is a default, or a `dataclasses.field`."""
    default, fixed = value, False
    keyword_only |= old is not None and old.keyword_only
    if isinstance(value, dataclasses.Field):
        keyword_only = value.kw_only if isinstance(value.kw_only, bool) else keyword_only
        default = inspect.Parameter.empty if value.default is dataclasses.MISSING else value.default
        fixed = not value.init
    field = declare(name, annotation, default)
    if old is not None and annotation is old.parts[0].kind:
        field = dataclasses.replace(old, default=default)  # keeps its range
    return dataclasses.replace(field, keyword_only=keyword_only, fixed=fixed)


def _with_new_defaults(cls: type, inherited: Fields) -> dict[str, Field]:
    """An assignment without an annotation gives an inherited field another default."""
    return {
        name: dataclasses.replace(field, default=vars(cls)[name])
        for name, field in inherited.items()
        if name in vars(cls) and not is_method(vars(cls)[name])
    }
