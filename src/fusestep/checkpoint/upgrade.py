"""Brings what earlier releases saved into today's form. Nothing else knows how they saved it."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Collection, Mapping, Sequence
from itertools import product
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fusestep.checkpoint import scaled_codes
from fusestep.checkpoint.format import HEADER, checked_count, number_in
from fusestep.compiler.modes import AVERAGE, DECAY, FOLDS
from fusestep.compiler.options import Options
from fusestep.compiler.settings import Part
from fusestep.compiler.storage import Blocks, Coding, Plain
from fusestep.language.graph import F32, Buffer, Extent, Role
from fusestep.parameters.conversion import transcode
from fusestep.parameters.groups import PART, Group
from fusestep.parameters.memory import is_backed
from fusestep.parameters.shards import Sharding, local

# Format 1 took these for a user's own keys, unless it listed them as "added".
_LATER_OPTIONS = ("caution", "cautious_decay", "corrected_weight_decay", "ema_decay")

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
        lists = header.get("added", [[]] * len(groups))
        if not (isinstance(lists, list) and [type(x) for x in lists] == [list] * len(groups)):
            raise ValueError("its header's 'added' must have a list of names for each group")
        for group, added in zip(groups, lists, strict=True):
            _set_aside_own_keys(group, rules[min(group.get(PART, 0), len(rules) - 1)], added)
    entries = {key: dict(x) if isinstance(x, Mapping) else x for key, x in saved["state"].items()}
    by_name = {str(key): x for key, x in entries.items() if isinstance(x, dict)}
    for group in groups:
        own = [by_name[key] for key in map(str, group["params"]) if key in by_name]
        _upgrade_entries(own, group)
        _add_counts(own, group, rules)
    return {**saved, "state": entries, "param_groups": groups}


def _upgrade_entries(entries: Sequence[dict[str, Any]], group: dict[str, Any]) -> None:
    """One group's. Distributed checkpoints have no header, so their keys have to tell."""
    for entry in (x for x in entries if "param:ema" in x):
        # That average had already taken in the weights, so it owes them nothing.
        count = checked_count("a step", entry.get("step", 0))
        entry[AVERAGE] = entry.pop("param:ema")
        entry[DECAY], entry[FOLDS] = _scalar(count > 0), _scalar(count)
    # Schedule-Free counted for each tensor, and the oldest one's count is the group's.
    keys = {"z", "lr_max", "weight_sum"}
    if counting := [x for x in entries if keys <= x.keys() and "k" not in x]:
        oldest = max(counting, key=lambda x: checked_count("a step", x.get("step", 0)))
        found = {"k": oldest.get("step", 0), "lr_max": oldest["lr_max"], "scheduled_lr": 0}
        found["weight_sum"] = oldest["weight_sum"]
        shared = {name: _scalar(number_in(x)) for name, x in found.items()}
        for entry in counting if "weight_lr_power" in group else ():
            entry |= shared


def _add_counts(
    entries: Sequence[dict[str, Any]], group: dict[str, Any], rules: Sequence[type[Options]]
) -> None:
    """Adan had none for the group, and RMSpropTF none at all."""
    counts = {name for rule in rules for name in rule._states}
    if "no_prox" in group and "group_step" in counts:
        counted = [x for x in entries if "step" in x and "group_step" not in x]
        oldest = _scalar(max((checked_count("a step", x["step"]) for x in counted), default=0))
        for entry in counted:
            entry["group_step"] = oldest
    if "lr_in_momentum" in group and "step" in counts:
        for entry in (x for x in entries if "square_avg" in x):
            entry.setdefault("step", _scalar(0))


def with_old_codes_decoded(entry: Mapping[str, Any], rule: type[Options]) -> dict[str, Any]:
    """Apart from `upgraded`, so that only one parameter at a time has its state in float32."""
    result = dict(entry)
    for name, key, coding in scaled_codes.found_in(entry, rule._states):
        wide = scaled_codes.decoded(entry, name, key, coding)
        result[name] = _placed_like(entry[name], wide, entry[name].shape[:-1])
        for stale in (key, *(name + x.value for x in Coding)):
            result.pop(stale, None)
    for name, coding in product(rule._states, Coding):
        if _is_zero(result.get(name + coding.value)) and _is_zero(result.get(name)) is False:
            raise ValueError(
                f"state {name!r} has codes but no ranges, as after a partial load of an older "
                "checkpoint: use fusestep.load_distributed"
            )
    return result


def _is_zero(given: Any) -> bool | None:
    """None for what cannot be read, which loading refuses later."""
    is_dense = isinstance(given, Tensor) and given.layout == torch.strided and not given.is_meta
    return not local(given).any() if is_dense and is_backed(local(given)) else None


def _recode(entry: dict[str, Any], rule: type[Options]) -> None:
    for name, key, coding in list(scaled_codes.found_in(entry, rule._states)):
        wide, old = scaled_codes.decoded(entry, name, key, coding), (entry[name], entry.pop(key))
        source = Plain(Buffer(Role.STATE, name, Extent.ELEMENT, F32))
        target = Blocks(source.buffer._replace(dtype=torch.int8), coding)
        new = [local(x).new_zeros(local(x).shape) for x in old]
        transcode(source, [wide], target, new)
        for buffer, before, shard in zip(target.buffers, old, new, strict=True):
            entry[buffer.name] = _placed_like(before, shard, before.shape)


def _placed_like(other: Tensor, shard: Tensor, shape: Sequence[int]) -> Tensor:
    return sharding.wrap(shard, shape) if (sharding := Sharding.of(other)) else shard


def _scalar(value: Any) -> Tensor:
    return torch.tensor(float(value), dtype=torch.float64, device="cpu")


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
        entries = [x for x in map(attributes["state"].get, group["params"]) if x]
        _upgrade_entries(entries, group)
        _add_counts(entries, group, [rule])
        for entry in entries:
            _recode(entry, rule)
        groups[index] = Group({key: x for key, x in group.items() if key not in spare})
    attributes["_rules"] = [fields[:2] for fields in parts]
    given_keys = sys.modules["fusestep.constructor"].GivenKeys
    attributes.setdefault("_given_keys", given_keys())


def _set_aside_own_keys(group: dict[str, Any], rule: type[Options], added: Collection[str]) -> None:
    """They had no effect on the saved run, so they get none on the rest of it."""
    if issubclass(rule, torch.optim.Muon):  # which always had it
        added = [*added, "cautious_decay"]
    for name in group.keys() & set(_LATER_OPTIONS) - set(added):
        if name == "ema_decay" or (name in rule._fields and rule._fields[name].is_option):
            group[f"own_{name}"] = group.pop(name)
