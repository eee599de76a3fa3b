"""Makes a `state_dict`."""

from __future__ import annotations

from collections.abc import Mapping, Set
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusestep.checkpoint.layout import (
    FORMAT,
    HEADER,
    Groups,
    has_stayed_wide,
)
from fusestep.compiler.options import Options
from fusestep.runtime.engine import Engine
from fusestep.runtime.members import members_of
from fusestep.runtime.plan import States
from fusestep.runtime.state import Conformer, Entry

_ALWAYS_SAVED = ("maximize",)  # torch.optim's steps read it


def save(engine: Engine, groups: Groups, states: States, options_given: Set[str]) -> Entry:
    """`options_given` are saved even at their defaults, lest the same constructor revive them."""
    _fill_in(engine, groups, states)
    members = members_of(groups)
    saved_groups = []
    for index, (group, settings) in enumerate(zip(groups, engine.settings(groups), strict=True)):
        # Distributed checkpoints refuse to load a key that was not saved, so save few.
        wanted = {*options_given, *options_set_in(engine.rule, settings.values), *_ALWAYS_SAVED}
        kept = {
            key: _without_numpy(value)
            for key, value in (group | settings.values).items()
            if key in wanted or key not in Options._fields
        }
        if kept.get("state_dtype"):  # never loaded, and a distributed checkpoint takes no dtype
            kept["state_dtype"] = str(kept["state_dtype"])
        saved_groups.append(kept | {"params": [m.ordinal for m in members if m.group == index]})
    state: dict[Any, Any] = {
        member.ordinal: dict(states.get(member.param, {}))
        for member in members
        if member.param in states or member.param.requires_grad
    }
    state |= {key: value for key, value in states.items() if not isinstance(key, Tensor)}
    header = {"format": FORMAT, "optimizer": engine.rule.__name__}
    header["skipped_steps"] = engine.skipped_steps.clone()
    return {"state": state, "param_groups": saved_groups, HEADER: header}


def options_set_in(rule: type[Options], group: Mapping[str, Any]) -> set[str]:
    """The options whose clean values in this group are not the rule's defaults."""
    return {
        key
        for key in Options._fields
        if isinstance(group[key], Tensor) or group[key] != rule._fields[key].default
    }


def _fill_in(engine: Engine, groups: Groups, states: States) -> None:
    """Gives every trainable parameter its state, as distributed checkpoints expect."""
    settings, conformer, entries = engine.settings(groups), Conformer(states.values()), {}
    for member in members_of(groups):
        param, its = member.param, settings[member.group]
        if torch.nn.parameter.is_lazy(param) or not (param.requires_grad or param in states):
            continue
        found = states.get(param, {})
        variant = member.variant(
            its, param.grad, fits_blocks=not has_stayed_wide(member.param, found)
        )
        if any(found.get(buffer.name) is None for buffer in variant.state_buffers):
            with member.named_in_errors(its):
                entries[param] = conformer.conform(found, member, variant, its)
    conformer.install(entries, states)


def _without_numpy(value: Any) -> Any:
    """`weights_only=True` refuses NumPy's numbers, which schedulers and searches leave behind."""
    if type(value) in (list, tuple):
        return type(value)(map(_without_numpy, value))
    return value.item() if isinstance(value, np.generic | np.ndarray) and not value.ndim else value
