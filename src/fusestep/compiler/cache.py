"""Compiles a rule once for each key, structure and set of answers that it asks for.

The results are kept on the class, so they go with it, or when something that it reads changes.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from typing import Any, NamedTuple

from fusestep.compiler.compilation import Compilation, Findings
from fusestep.compiler.compiled import CacheKey, CompiledRule
from fusestep.compiler.influence import reduction_reaches_weights
from fusestep.compiler.sensitivity import Sensitivity
from fusestep.compiler.settings import Settings
from fusestep.language import advice
from fusestep.language.branches import MAX_BRANCHES, first_count_outside
from fusestep.language.graph import Extent
from fusestep.language.screening import screened
from fusestep.language.trace import RuleError

_MOST_KEPT = 256  # structures of a class, and answers for each; optimizers hold their own


class _Known(NamedTuple):
    asked: Mapping[str, Any]  # fields of the key, and the values that the rule has seen
    compiled: CompiledRule


class _Traced(NamedTuple):
    asked: Mapping[str, Any]
    branches: list[CompiledRule]


_lock = threading.RLock()


def compile_rule(settings: Settings, key: CacheKey) -> CompiledRule:
    """The branch that the key's count takes. All branches are compiled together."""
    general = settings.structure, key.unasked
    with _lock:
        for asked, compiled in _known(settings, general):
            has_answers = all(getattr(key, name) == x for name, x in asked.items())
            is_taken = has_answers and compiled.is_taken_at(key.count)
            if is_taken and settings.satisfies(compiled.assumptions):
                return compiled
        asked, branches = _traced_without_effects(settings, key)
        known = _known(settings, general)
        # Ranks and shapes that take the same branches share their kernels and launches.
        alike = ((x for _, x in known if _meaning(x) == _meaning(its)) for its in branches)
        branches = list(map(next, alike, branches))
        known[:] = *known[-_MOST_KEPT:], *(_Known(asked, x) for x in branches)
        return next(x for x in branches if x.is_taken_at(key.count))


def _known(settings: Settings, general: Any) -> list[_Known]:
    kept: dict[Any, list[_Known]] = settings.rule._reads.compiled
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
    meanings = [list(map(_meaning, x.branches)) for x in (first, second)]
    if rule._revision() != after or meanings[0] != meanings[1]:
        raise RuleError(
            f"{rule.__name__}: {advice.RUNS_ONCE} change a global, an attribute or a container "
            f"that it also reads: {advice.USE_A_FIELD}"
        )
    return second


def _traced(settings: Settings, key: CacheKey) -> _Traced:
    with screened(settings.rule._reads):
        try:
            compilations, branches = _branches(settings, key, found := Findings())
        except RuleError:
            # An empty tensor has nothing to update, and its sizes may mean nothing to the rule.
            shares = any(x.extent == Extent.SHARED for x in settings.rule._states.values())
            if math.prod(key.shape) or shares:
                raise
            compilations, branches = _branches(settings, key, found := Findings(is_idle=True))
        sensitive = Sensitivity(
            *map(_union, zip(*(x.sensitive() for x in compilations), strict=True))
        )
        found = found._replace(sensitive=sensitive, weights=_union(x.copies for x in branches[1:]))
        if found.weights or Compilation(settings, key, found).states != compilations[0].states:
            compilations, branches = _branches(settings, key, found)
        branches = _agreed(compilations, branches)
        if key.method != "update":
            branches = [compilations[0].compiled_method(branches[0])]
    return _Traced({k: x for its in compilations for k, x in its.trace.asked.items()}, branches)


def _union(sets: Iterable[Iterable[Any]]) -> frozenset[Any]:
    return frozenset().union(*sets)


def _branches(
    settings: Settings, key: CacheKey, found: Findings
) -> tuple[list[Compilation], list[CompiledRule]]:
    """A checkpoint needs every state from the start, and an error should not wait for its step."""
    compilations, branches = list[Compilation](), list[CompiledRule]()
    count: int | None = 1
    while count:
        if len(branches) == MAX_BRANCHES:
            raise RuleError(
                f"{settings.rule.__name__}: too many branches on step; the limit is {MAX_BRANCHES}"
            )
        compilations.append(Compilation(settings, replace(key, count=count), found))
        branches.append(compilations[-1].compiled())
        count = first_count_outside([x.answers for x in branches]) if branches[0].answers else None
        count = count or (None if any(x.is_taken_at(key.count) for x in branches) else key.count)
    return compilations, branches


def _agreed(compilations: list[Compilation], branches: list[CompiledRule]) -> list[CompiledRule]:
    first = compilations[0]
    if len({(x.stores_for_all, x.stores_for_group) for x in branches}) > 1:
        raise RuleError(
            f"{first.name}: each tensor has a count of its own, so a state that tensors share "
            "cannot follow a branch on step: write torch.where"
        )
    used = _union(x.states for x in branches)
    flags = (x.name for x in fields(CompiledRule) if x.default is False)
    common: dict[str, Any] = {name: any(getattr(x, name) for x in branches) for name in flags}
    states = tuple(x for x in dict.fromkeys([*first.states, first.step]) if x in used)
    needs_all_rows = reduction_reaches_weights([x.graph for x in compilations])
    common |= {
        "states": states,
        "lazy": min(x.is_lazy(states, needs_all_rows) for x in compilations),
        "assumptions": {
            question: answer for x in branches for question, answer in x.assumptions.items()
        },
        "limits": _union(x.limits for x in branches),
        "branches": tuple(x.key.count for x in compilations),
    }
    return [replace(x, **common) for x in branches]


def _meaning(compiled: CompiledRule) -> list[Any]:
    """Its parts, all of which compare by value."""
    parts = (compiled.program, compiled)
    return [getattr(x, y.name) for x in parts for y in fields(x) if y.name != "program"]
