"""The attributes of its class that a rule reads, and that its compiled form therefore holds."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import torch

TRACED_METHODS = ("update", "lazy_by_default", "to_eval", "to_train")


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
                pending += [(x, function.__globals__) for x in _names_in(function.__code__)]
    return found


def _function_in(attribute: Any) -> FunctionType | None:
    if isinstance(attribute, property):
        attribute = attribute.fget
    if isinstance(attribute, staticmethod | classmethod | FunctionType):
        attribute = inspect.unwrap(attribute)  # type: ignore[arg-type]
    return attribute if isinstance(attribute, FunctionType) else None


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str) and "getattr" in code.co_names:
            yield constant
