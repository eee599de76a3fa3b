"""Compiles a rule once for each key, structure and set of answers that it asks for."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from fusestep.compiler.compilation import Compilation
from fusestep.compiler.compiled import CPU, CacheKey, CompiledRule
from fusestep.compiler.sensitivity import Sensitivity
from fusestep.compiler.settings import Settings


class _Traced(NamedTuple):
    asked: Mapping[str, Any]  # fields of the key, and the values that the rule has seen
    compiled: CompiledRule


_cache: WeakKeyDictionary[type, dict[Any, list[_Traced]]] = WeakKeyDictionary()
_lock = threading.RLock()


def compile_rule(settings: Settings, key: CacheKey) -> CompiledRule:
    with _lock:
        general = settings.structure, replace(key, ndim=2, device=CPU, unit_matrices=False)
        known = _cache.setdefault(settings.rule, {}).setdefault(general, [])
        for asked, compiled in known:
            has_answers = all(getattr(key, name) == x for name, x in asked.items())
            if has_answers and settings.satisfies(compiled.guards):
                break
        else:
            compilation = Compilation(settings, key, Sensitivity())
            compiled = compilation.compiled()
            if found := compilation.endangered():
                compilation = Compilation(settings, key, found)
                compiled = compilation.compiled()
            if key.method != "update":
                compiled = compilation.compiled_method(compiled)
            # Ranks that take the same branches share their kernels and launches.
            compiled = next((x for _, x in known if _meaning(x) == _meaning(compiled)), compiled)
            known.append(_Traced(compilation.trace.asked, compiled))
        return compiled


def _meaning(compiled: CompiledRule) -> list[Any]:
    """Its parts, all of which compare by value."""
    parts = (compiled.program, compiled)
    return [getattr(x, y.name) for x in parts for y in fields(x) if y.name != "program"]
