"""Writes and reads `state_dict`s. docs/checkpoints.md describes the format."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusestep.compiler.options import STORAGE_OPTIONS, SWITCHES, Options
from fusestep.compiler.settings import Settings
from fusestep.compiler.storage import LOW_BITS, SCALE_SUFFIX
from fusestep.runtime.engine import Engine
from fusestep.runtime.members import Member, members_of
from fusestep.runtime.plan import States
from fusestep.runtime.shards import Sharding, local
from fusestep.runtime.state import Conformer, Entry

FORMAT = 1
HEADER = "fusestep"  # a top-level key, which torch.optim ignores

Groups = list[dict[str, Any]]

_ALWAYS_SAVED = ("maximize",)  # torch.optim's steps read it
_NOT_LOADED = (*STORAGE_OPTIONS, *SWITCHES, "params", "param_names")
_NEWER_THAN_SOME_CHECKPOINTS = ("decoupled_weight_decay",)


def fill_in(engine: Engine, groups: Groups, states: States) -> None:
    """Gives every trainable parameter its state, as distributed checkpoints expect."""
    settings, conformer, entries = engine.settings(groups), Conformer(states.values()), {}
    for member in members_of(groups):
        param, its = member.param, settings[member.group]
        if torch.nn.parameter.is_lazy(param) or not (param.requires_grad or param in states):
            continue
        found = states.get(param, {})
        variant = member.variant(
            its, param.grad, fits_blocks=not _has_stayed_wide(member.param, found)
        )
        if any(found.get(buffer.name) is None for buffer in variant.state_buffers):
            with member.named_in_errors(its):
                entries[param] = conformer.conform(found, member, variant, its)
    conformer.install(entries, states)


def _has_stayed_wide(param: Tensor, entry: Mapping[str, Any]) -> bool:
    """Under int8, a vector with sparse gradients does. Saving and loading must not narrow it."""
    may_be_sparse = param.dim() == 1 and param.grad is None
    return may_be_sparse and bool(entry) and not any(str(x).endswith(SCALE_SUFFIX) for x in entry)


def options_set_in(rule: type[Options], group: Mapping[str, Any]) -> set[str]:
    """The options whose clean values in this group are not the rule's defaults."""
    return {
        key
        for key in Options._fields
        if isinstance(group[key], Tensor) or group[key] != rule._fields[key].default
    }


def save(engine: Engine, groups: Groups, states: States, options_given: Set[str]) -> Entry:
    """`options_given` are saved even at their defaults, lest the same constructor revive them."""
    fill_in(engine, groups, states)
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


def _without_numpy(value: Any) -> Any:
    """`weights_only=True` refuses NumPy's numbers, which schedulers and searches leave behind."""
    if type(value) in (list, tuple):
        return type(value)(map(_without_numpy, value))
    return value.item() if isinstance(value, np.generic | np.ndarray) and not value.ndim else value


def load(engine: Engine, groups: Groups, states: States, saved: Mapping[str, Any]) -> None:
    """Checks and converts everything first, so that a refusal changes nothing."""
    rule = engine.rule
    try:
        _check_layout(saved)
        header = saved.get(HEADER, {})
        _check_header(rule, header)
        skipped_steps = _count("skipped_steps", header.get("skipped_steps", 0))
        merged = _merged_groups(rule, groups, saved["param_groups"], is_own=bool(header))
        settings = [Settings(rule, group) for group in merged]
        conformer = Conformer(saved["state"].values())
        entries = _loaded_entries(groups, states, saved, settings, conformer)
    except ValueError as error:
        cause = str(error).removeprefix(f"{rule.__name__}: ")
        raise ValueError(f"{rule.__name__} cannot load this checkpoint: {cause}") from None

    _assign_groups(groups, merged, settings)
    _assign_states(states, entries, conformer.shared)
    known = set(_parameter_keys(saved))
    states.update({k: copy.deepcopy(v) for k, v in saved["state"].items() if k not in known})
    engine.skipped_steps.fill_(skipped_steps)
    engine.plan = None


def _check_layout(saved: Mapping[str, Any]) -> None:
    if not {"state", "param_groups"} <= saved.keys():
        raise ValueError("an optimizer's state_dict has the keys 'state' and 'param_groups'")
    for key in ("state", HEADER):
        if not isinstance(saved.get(key, {}), Mapping):
            raise ValueError(f"{key!r} must be a dict, got {type(saved[key]).__name__}")
    groups = saved["param_groups"]
    if not isinstance(groups, Sequence) or not all(
        isinstance(group, Mapping) and isinstance(group.get("params"), Sequence) for group in groups
    ):
        raise ValueError("'param_groups' must be a list of dicts, each with a list of 'params'")


def _check_header(rule: type[Options], header: Mapping[str, Any]) -> None:
    version = header.get("format", FORMAT)
    if not isinstance(version, int):
        raise ValueError(f"its format must be an integer, got {version!r}")
    if version > FORMAT:
        raise ValueError(f"its format {version} is newer than format {FORMAT}: upgrade fusestep")
    writer = header.get("optimizer", rule.__name__)
    if writer not in (ancestor.__name__ for ancestor in rule.__mro__):
        raise ValueError(
            f"another optimizer, {writer}, wrote it. If that is this rule under an earlier name, "
            f"set checkpoint[{HEADER!r}]['optimizer'] = {rule.__name__!r}"
        )


def _count(what: str, given: Any) -> int:
    is_scalar = isinstance(given, Tensor) and given.numel() == 1 and not given.is_meta
    value = local(given).item() if is_scalar else given
    if not isinstance(value, int | float | np.integer | np.floating) or value < 0 or value % 1:
        raise ValueError(f"{what} must be a count, got {value!r}")
    return int(value)


def _parameter_keys(saved: Mapping[str, Any]) -> list[Any]:
    return [key for group in saved["param_groups"] for key in group["params"]]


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
    for member, key in zip(members_of(groups), _parameter_keys(saved), strict=True):
        its, found = settings[member.group], saved["state"].get(key, {})
        with member.named_in_errors(its):
            if not isinstance(found, Mapping):
                raise ValueError(f"its state must be a dict, got {type(found).__name__}")
            if is_emptied and key in saved["state"] and member.variant(its).state_buffers:
                raise ValueError("its state is empty: call get_optimizer_state_dict first")
            if found or states.get(member.param):
                was_int8 = saved["param_groups"][member.group].get("state_dtype") == "torch.int8"
                narrows = not (was_int8 and _has_stayed_wide(member.param, found))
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
        _count("its step", found["step"])
    # A count that only the rounding needs may start afresh.
    needed = [state.name for state in variant.states if state.name in settings.rule._states]
    lacks = [name for name in needed if name not in found]
    if lacks and found.keys() - {LOW_BITS}:
        raise ValueError(f"the checkpoint has {sorted(found)} for it, but not {lacks}")
    return conformer.conform(found, member, variant, settings)


def _assign_groups(groups: Groups, merged: Groups, settings: Sequence[Settings]) -> None:
    """A tensor that a group holds stays in place and is filled, so that CUDA graphs see it."""
    filled: dict[int, float] = {}

    def assigned(old: Any, new: Any) -> Any:
        if isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new):
            return tuple(map(assigned, old, new))
        if new is old or not isinstance(new, Tensor | float):
            return new
        value = float(new)
        if not isinstance(old, Tensor):
            return value
        # Groups that shared one tensor may have different values now.
        target = old if filled.setdefault(id(old), value) == value else old.clone()
        return target.fill_(value)

    for group, values, checked in zip(groups, merged, settings, strict=True):
        group |= values | {key: assigned(group[key], x) for key, x in checked.values.items()}


def _assign_states(states: States, entries: Mapping[Tensor, Entry], shared: Entry) -> None:
    """Copies into the tensors that are there, so that CUDA graphs stay valid."""
    ours = {id(x) for param in entries for x in states.get(param, {}).values()}
    copies: list[tuple[Tensor, Tensor]] = []

    def home(old: Any, new: Any) -> Any:
        if not isinstance(new, Tensor):
            return copy.deepcopy(new)
        if not (isinstance(old, Tensor) and _form(old) == _form(new)):
            return new.detach().clone()
        if old is not new:  # a state_dict of this optimizer may have been reordered
            copies.append((local(old), local(new).clone() if id(new) in ours else local(new)))
        return old

    holders = [states[param] for param in entries if param in states]
    shared = {
        key: home(next((x[key] for x in holders if key in x), None), new)
        for key, new in shared.items()
    }
    for param, entry in entries.items():
        current = states.get(param, {})
        own = {key: home(current.get(key), new) for key, new in entry.items() if key not in shared}
        states[param] = {key: (own | shared)[key] for key in entry}
    for old, new in copies:
        old.copy_(new)


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device, Sharding.of(tensor)
