"""Finds rules by name."""

from __future__ import annotations

import difflib
import dis
import importlib
import sys
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import ParamsT

from fusestep.language.rule import descendants
from fusestep.optim.base import BaseOptimizer
from fusestep.optim.combined import Combined
from fusestep.optim.optimizer import Optimizer

_ONLY_IN_TORCH = ("LBFGS",)
_found: dict[str, type[Optimizer]] = {}  # the shipped ones, since `functional` asks at every step


def optimizers() -> dict[str, type[Optimizer]]:
    """The rules that fusestep ships, by name."""
    shipped = (x for x in descendants(Optimizer) if x.__module__.startswith("fusestep.rules."))
    named = {x.__name__: x for x in shipped if not x.__name__.startswith("_")}
    return dict(sorted(named.items(), key=lambda item: item[0].lower()))


def recipes() -> dict[str, type[Combined]]:
    """The shipped optimizers that take a model, by name in lower case."""
    shipped = (x for x in Combined.__subclasses__() if x.__module__.startswith("fusestep.recipes."))
    return {x.__name__.lower(): x for x in shipped}


def only_in_torch(name: str) -> str | None:
    """The refusal for an optimizer of `torch.optim` that cannot be written as a rule."""
    for known in _ONLY_IN_TORCH:
        if name.lower() == known.lower():
            return f"{known} is not in fusestep: use torch.optim.{known}"
    return None


def missing_attribute(name: str, caller: FrameType) -> Exception:
    """The error for a name that the package lacks."""
    refusal = only_in_torch(name)
    # An import statement drops an AttributeError's message, and hasattr needs that type.
    if refusal and dis.opname[caller.f_code.co_code[caller.f_lasti]] == "IMPORT_FROM":
        return ImportError(refusal, name="fusestep")
    return AttributeError(refusal or f"module 'fusestep' has no attribute {name!r}")


def find(name: str) -> type[Optimizer]:
    """A shipped rule, or else the user's last class of that name, as in a notebook."""
    if rule := _found.get(name.lower()):
        return rule
    shipped = optimizers()
    _found.update((x.lower(), its) for x, its in shipped.items())
    known = {x.__name__.lower(): x for x in (*descendants(Optimizer), *shipped.values())}
    if name.lower() in known:
        return known[name.lower()]
    if recipe := recipes().get(name.lower()):
        raise ValueError(f"{recipe.__name__} takes a model, and a single rule is needed here")
    names = {key: x.__name__ for key, x in (*recipes().items(), *known.items())}
    near = difflib.get_close_matches(name.lower(), names, n=1)
    hint = f"did you mean {names[near[0]]}? " if near else ""
    listed = sorted([*shipped, *map(names.__getitem__, recipes())], key=str.lower)
    unknown = f"no optimizer is called {name!r:.80}; {hint}fusestep has {', '.join(listed)}"
    raise ValueError(only_in_torch(name) or unknown)


def create(name: str, params: ParamsT | nn.Module, **options: Any) -> BaseOptimizer:
    """Build a shipped optimizer, or a rule of your own, by its name in any letter case.

    `params` may be the model, and for `MuonAdamW` it must be.
    """
    if recipe := recipes().get(name.lower()):
        return recipe(params, **options)  # type: ignore[arg-type]
    return find(name)(params.parameters() if isinstance(params, nn.Module) else params, **options)


def find_or_import(name: str) -> type[torch.optim.Optimizer]:
    """A shipped rule in any letter case, or any class as `module:Class` or `file.py:Class`."""
    source, colon, class_name = name.rpartition(":")
    if not colon:
        return find(name)
    is_file = source.endswith(".py")
    # An installed command does not look in the working directory by itself.
    folder = str(Path(source).parent.resolve() if is_file else Path.cwd())
    sys.path.insert(0, folder)
    try:
        module = importlib.import_module(Path(source).stem if is_file else source)
    except Exception as error:
        raise ValueError(f"cannot import {source!r}: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(folder)
    found = getattr(module, class_name, None)
    if not (isinstance(found, type) and issubclass(found, torch.optim.Optimizer)):
        raise ValueError(
            f"{source!r} has no subclass of torch.optim.Optimizer called {class_name!r}"
        )
    return found
