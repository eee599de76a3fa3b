"""Tells the user's code from libraries, and knows which of their functions a rule cannot call."""

from __future__ import annotations

import datetime
import inspect
import os
import random
import sys
import time
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from fusestep.language import advice

_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "fusestep"}
_RANDOM = ("random.", "secrets.", "uuid.", "numpy.random.")
_REASONS: dict[Any, str | None] = {
    **dict.fromkeys((datetime.datetime.now, datetime.datetime.utcnow), advice.NO_CLOCK),
    **dict.fromkeys((datetime.datetime.today, datetime.date.today, os.times), advice.NO_CLOCK),
    os.urandom: advice.NO_RANDOM,
    open: advice.NO_FILES,
    time.sleep: None,
}


def module_of(value: Any) -> str:
    """Where a module, function or class was written, or else the value's class."""
    if isinstance(value, ModuleType):
        return str(vars(value).get("__name__"))
    if isinstance(value, FunctionType):  # a decorator copies `__module__`
        return str(value.__globals__.get("__name__"))
    return str((value if isinstance(value, type) else type(value)).__module__)


def is_library(value: Any) -> bool:
    """The globals of these are taken to be constant."""
    return module_of(value).partition(".")[0] in _LIBRARIES


def is_installed(value: Any) -> bool:
    """A library, or any other package that is not the user's own."""
    file = str(getattr(sys.modules.get(module_of(value)), "__file__", ""))
    return is_library(value) or f"-packages{os.sep}" in file


def objection(value: Any) -> str | None:
    """Why a rule, which runs once, cannot use this: each call has a result of its own."""
    is_function = callable(value) and inspect.isroutine(value)
    owner = getattr(value, "__self__", None) if is_function else value
    homes = module_of(owner), is_function and getattr(value, "__module__", None)
    if issubclass(type(owner), random.Random) or any(f"{x}.".startswith(_RANDOM) for x in homes):
        return advice.NO_RANDOM
    if type(value) is not BuiltinFunctionType:
        return None
    return _REASONS.get(value, advice.NO_CLOCK if owner is time else None)
