"""The attributes of its class that a rule reads, and that its compiled form therefore holds."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import torch

TRACED_METHODS = ("update", "lazy_by_default", "to_eval", "to_train")
_OF_INSTANCES = {"param_groups", "state", "defaults"}


def attributes_read(rule: type) -> set[str]:
    """The traced methods, and every attribute that their code names, helpers' code included."""
    found: set[str] = set()
    pending, seen = [(name, {}) for name in TRACED_METHODS], set[Any]()  # type: ignore[var-annotated]
    while pending:
        name, scope = pending.pop()
        if hasattr(torch.optim.Optimizer, name) or name.startswith("__"):
            continue
        definitions = [vars(ancestor)[name] for ancestor in rule.__mro__ if name in vars(ancestor)]
        found.update([name] if definitions else [])
        for function in map(_function_in, [*definitions, scope.get(name)]):
            if function and function not in seen:
                seen.add(function)
                probed = set(_names_probed(function.__code__))
                names = [*_names_in(function.__code__), *probed]
                pending += [(x, function.__globals__) for x in names]
                found |= {
                    x for x in probed if not hasattr(torch.optim.Optimizer, x)
                } - _OF_INSTANCES
    return found


def _function_in(attribute: Any) -> FunctionType | None:
    if isinstance(attribute, property):
        attribute = attribute.fget
    if isinstance(attribute, staticmethod | classmethod | FunctionType):
        attribute = inspect.unwrap(attribute)  # type: ignore[arg-type]
    return attribute if isinstance(attribute, FunctionType) else None


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _names_in(code: CodeType) -> Iterator[str]:
    return (name for each in _with_inner(code) for name in each.co_names)


def _names_probed(code: CodeType) -> Iterator[str]:
    """These count even if the class lacks them, since a probe would miss one on an instance."""
    probing = (x for x in _with_inner(code) if {"getattr", "hasattr"} & set(x.co_names))
    return (x for each in probing for x in each.co_consts if isinstance(x, str) and x[:1] != "_")
