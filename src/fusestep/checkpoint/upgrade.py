"""Brings what earlier releases saved into today's form. Nothing else knows how they saved it."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Collection, Mapping, Sequence
from types import ModuleType
from typing import Any

from fusestep.checkpoint.format import HEADER
from fusestep.compiler.options import Options
from fusestep.compiler.settings import Part
from fusestep.parameters.groups import PART, Group

# Format 1 took these for a user's own keys, unless it listed them as "added".
_LATER_OPTIONS = ("caution", "cautious_decay", "ema_decay")

# The modules that released pickles name: where each is now, and the names that it had.
_MOVED = {
    "combined": ("optim.combined", "Combined"),
    "constructor": ("optim.constructor", "GivenKeys"),
    "lookups": ("tables.lookups", "unpickled"),
    "newton_schulz": ("rules.newton_schulz", "orthogonalize newton_schulz"),
    "optimizer": ("optim.optimizer", "Optimizer _States"),
    "optimizer_state": ("optim.optimizer_state", "OptimizerState"),
    "rules.muon_adamw": ("recipes.muon_adamw", "MuonAdamW Choice"),
    "scheduler": ("schedules.scheduler", "Scheduler"),
    "sharded_tables": ("tables.sharded", "_ShardedEmbedding _ShardedBag"),
}
_RENAMED = {"_States": "OptimizerState"}


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        place, names = _MOVED[self.__name__.removeprefix("fusestep.")]
        if name not in names.split():
            raise AttributeError(name)
        return getattr(importlib.import_module(f"fusestep.{place}"), _RENAMED.get(name, name))


sys.modules.update({f"fusestep.{name}": _MovedModule(f"fusestep.{name}") for name in _MOVED})


def upgraded(saved: Mapping[str, Any], rules: Sequence[type[Options]]) -> Mapping[str, Any]:
    """A `state_dict` for an optimizer of these rules. The given one stays as it is."""
    header = saved.get(HEADER, {})
    groups = [dict(group) for group in saved["param_groups"]]
    if header.get("format") == 1:
        for group, added in zip(groups, header.get("added") or [()] * len(groups), strict=True):
            _set_aside_own_keys(group, rules[min(group.get(PART, 0), len(rules) - 1)], added)
    return {**saved, "param_groups": groups}


def unpickled(kind: type, attributes: dict[str, Any]) -> None:
    """Changes the attributes of an optimizer that has just been unpickled."""
    if "_rules" in attributes:
        return
    first_release = [(kind, attributes["defaults"], (), attributes.pop("_options_given", ()))]
    parts = attributes.pop("_parts", first_release)
    for rule, defaults, *_ in parts:
        defaults |= {name: x.default for name, x in rule._fields.items() if name not in defaults}
    groups = attributes["param_groups"]
    for index, group in enumerate(groups):
        rule, defaults, added, given = parts[group.get(PART, 0)]
        _set_aside_own_keys(group, rule, added)
        part = Part(rule, defaults)
        spare = part.unset.keys() - part.options_set_in(group) - set(given)
        groups[index] = Group({key: x for key, x in group.items() if key not in spare})
    attributes["_rules"] = [fields[:2] for fields in parts]
    given_keys = sys.modules["fusestep.constructor"].GivenKeys
    attributes.setdefault("_given_keys", given_keys())


def _set_aside_own_keys(group: dict[str, Any], rule: type[Options], added: Collection[str]) -> None:
    """They had no effect on the saved run, so they get none on the rest of it."""
    for name in group.keys() & set(_LATER_OPTIONS) - set(added):
        if name == "ema_decay" or (name in rule._fields and rule._fields[name].is_option):
            group[f"own_{name}"] = group.pop(name)
