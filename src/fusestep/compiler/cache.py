"""Compiles a rule once for each key, structure and set of answers that it asks for.

The results are kept on the class, so they go with it, or when something that it reads changes.
"""

from __future__ import annotations

import threading
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, NamedTuple

from fusestep.compiler.compilation import Compilation
from fusestep.compiler.compiled import CPU, CacheKey, CompiledRule
from fusestep.compiler.sensitivity import Sensitivity
from fusestep.compiler.settings import Settings
from fusestep.language import advice
from fusestep.language.screening import screened
from fusestep.language.trace import RuleError

_MOST_KEPT = 256  # structures of a class, and answers for each; optimizers hold their own


class _Traced(NamedTuple):
    asked: Mapping[str, Any]  # fields of the key, and the values that the rule has seen
    compiled: CompiledRule


_lock = threading.RLock()


def compile_rule(settings: Settings, key: CacheKey) -> CompiledRule:
    general = settings.structure, replace(key, ndim=2, device=CPU, unit_matrices=False)
    with _lock:
        for asked, compiled in _known(settings, general):
            has_answers = all(getattr(key, name) == x for name, x in asked.items())
            if has_answers and settings.satisfies(compiled.guards):
                return compiled
        asked, compiled = _traced_without_effects(settings, key)
        known = _known(settings, general)
        # Ranks that take the same branches share their kernels and launches.
        compiled = next((x for _, x in known if _meaning(x) == _meaning(compiled)), compiled)
        known[:] = *known[1 - _MOST_KEPT :], _Traced(asked, compiled)
        return compiled


def _known(settings: Settings, general: Any) -> list[_Traced]:
    kept: dict[Any, list[_Traced]] = settings.rule._reads.compiled
    known = kept[general] = kept.pop(general, [])
    if len(kept) > _MOST_KEPT:
        del kept[next(iter(kept))]
    return known


def _traced_without_effects(settings: Settings, key: CacheKey) -> _Traced:
    """The rule may fill a cache of its own, which then makes no difference to a second run."""
    rule = settings.rule
    rule._search_reads()
    before, first = rule._revisions, _traced(settings, key)
    if (after := rule._revision()) == before:
        return first
    second = _traced(settings, key)
    if rule._revision() != after or _meaning(second.compiled) != _meaning(first.compiled):
        raise RuleError(
            f"{rule.__name__}: {advice.RUNS_ONCE} change a global, an attribute or a container "
            f"that it also reads: {advice.USE_A_FIELD}"
        )
    return second


def _traced(settings: Settings, key: CacheKey) -> _Traced:
    with screened(settings.rule._reads):
        compilation = Compilation(settings, key, Sensitivity())
        compiled = compilation.compiled()
        if found := compilation.endangered():
            compilation = Compilation(settings, key, found)
            compiled = compilation.compiled()
        if key.method != "update":
            compiled = compilation.compiled_method(compiled)
    return _Traced(compilation.trace.asked, compiled)


def _meaning(compiled: CompiledRule) -> list[Any]:
    """Its parts, all of which compare by value."""
    parts = (compiled.program, compiled)
    return [getattr(x, y.name) for x in parts for y in fields(x) if y.name != "program"]
