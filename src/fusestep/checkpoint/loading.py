"""Takes over a `state_dict` of this rule or of its `torch.optim` namesake."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep.checkpoint.in_place import assign_groups, assign_states
from fusestep.checkpoint.layout import (
    HEADER,
    Groups,
    check_header,
    check_layout,
    checked_count,
    has_stayed_wide,
    parameter_keys,
)
from fusestep.compiler.options import STORAGE_OPTIONS, SWITCHES, Options
from fusestep.compiler.settings import Settings
from fusestep.compiler.storage import LOW_BITS
from fusestep.runtime.engine import Engine
from fusestep.runtime.members import Member, members_of
from fusestep.runtime.plan import States
from fusestep.runtime.state import Conformer, Entry

_NOT_LOADED = (*STORAGE_OPTIONS, *SWITCHES, "params", "param_names")
_NEWER_THAN_SOME_CHECKPOINTS = ("decoupled_weight_decay",)


def load(engine: Engine, groups: Groups, states: States, saved: Mapping[str, Any]) -> None:
    """Checks and converts everything first, so that a refusal changes nothing."""
    rule = engine.rule
    try:
        check_layout(saved)
        header = saved.get(HEADER, {})
        check_header(rule, header)
        skipped_steps = checked_count("skipped_steps", header.get("skipped_steps", 0))
        merged = _merged_groups(rule, groups, saved["param_groups"], is_own=bool(header))
        settings = [Settings(rule, group) for group in merged]
        conformer = Conformer(saved["state"].values())
        entries = _loaded_entries(groups, states, saved, settings, conformer)
    except ValueError as error:
        cause = str(error).removeprefix(f"{rule.__name__}: ")
        raise ValueError(f"{rule.__name__} cannot load this checkpoint: {cause}") from None

    assign_groups(groups, merged, settings)
    assign_states(states, entries, conformer.shared)
    known = set(parameter_keys(saved))
    states.update({k: copy.deepcopy(v) for k, v in saved["state"].items() if k not in known})
    engine.skipped_steps.fill_(skipped_steps)
    engine.plan = None


@functools.cache
def _torch_arguments() -> set[str]:
    classes = [x for x in vars(torch.optim).values() if inspect.isclass(x)]
    optimizers = [x for x in classes if issubclass(x, torch.optim.Optimizer)]
    return {name for x in optimizers for name in inspect.signature(x).parameters} - {"params"}


def _merged_groups(
    rule: type[Options], groups: Groups, saved: Sequence[Mapping[str, Any]], is_own: bool
) -> Groups:
    sizes, saved_sizes = ([len(group["params"]) for group in x] for x in (groups, saved))
    if sizes != saved_sizes:
        raise ValueError(f"its groups hold {saved_sizes} parameters, and these hold {sizes}")
    for group, theirs in zip(groups, saved, strict=True):
        if not is_own:
            own = rule._fields.keys() - Options._fields.keys() - set(_NEWER_THAN_SOME_CHECKPOINTS)
            if lacks := sorted(own - theirs.keys()):
                raise ValueError(f"another optimizer wrote it: its groups have no {lacks}")
            if foreign := sorted(_torch_arguments() & theirs.keys() - group.keys()):
                raise ValueError(f"another optimizer wrote it: its groups have {foreign}")
        for key, field in rule._fields.items():
            if field.fixed and theirs.get(key, field.default) != field.default:
                raise ValueError(f"another optimizer wrote it: it has {key}={theirs[key]!r}")
        names, their_names = group.get("param_names", []), list(theirs.get("param_names", []))
        for name, their_name in zip(names, their_names, strict=False):
            if name != their_name and their_name in names:
                raise ValueError(f"it has parameter {their_name!r} in the place of {name!r}")
    return [
        group | {key: copy.deepcopy(x) for key, x in theirs.items() if key not in _NOT_LOADED}
        for group, theirs in zip(groups, saved, strict=True)
    ]


def _loaded_entries(
    groups: Groups,
    states: States,
    saved: Mapping[str, Any],
    settings: Sequence[Settings],
    conformer: Conformer,
) -> dict[Tensor, Entry]:
    # A flattened distributed checkpoint brings, by name, only the states that exist already.
    is_emptied = HEADER not in saved and all(
        isinstance(key, str) and entry == {} for key, entry in saved["state"].items()
    )
    entries = {}
    for member, key in zip(members_of(groups), parameter_keys(saved), strict=True):
        its, found = settings[member.group], saved["state"].get(key, {})
        with member.named_in_errors(its):
            if not isinstance(found, Mapping):
                raise ValueError(f"its state must be a dict, got {type(found).__name__}")
            if is_emptied and key in saved["state"] and member.variant(its).state_buffers:
                raise ValueError("its state is empty: call get_optimizer_state_dict first")
            if found or states.get(member.param):
                was_int8 = saved["param_groups"][member.group].get("state_dtype") == "torch.int8"
                narrows = not (was_int8 and has_stayed_wide(member.param, found))
                entries[member.param] = _loaded_entry(found, member, its, conformer, narrows)
    return entries


def _loaded_entry(
    found: Mapping[str, Any],
    member: Member,
    settings: Settings,
    conformer: Conformer,
    narrows: bool,
) -> Entry:
    if torch.nn.parameter.is_lazy(member.param):
        raise ValueError("it has no shape yet: load the model's weights first")
    variant = member.variant(settings, member.param.grad, fits_blocks=narrows)
    found = {key: value for key, value in found.items() if value is not None}
    if found.keys() == {"momentum_buffer"} and "step" in settings.rule._states:
        found["step"] = 1  # torch.optim.SGD keeps no count; its momentum has begun
    if "step" in found:
        checked_count("its step", found["step"])
    # A count that only the rounding needs may start afresh.
    needed = [state.name for state in variant.states if state.name in settings.rule._states]
    lacks = [name for name in needed if name not in found]
    if lacks and found.keys() - {LOW_BITS}:
        raise ValueError(f"the checkpoint has {sorted(found)} for it, but not {lacks}")
    return conformer.conform(found, member, variant, settings)
