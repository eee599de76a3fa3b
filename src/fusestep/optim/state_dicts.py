"""What an optimizer does around a checkpoint: hooks, its lock, and forgetting what was planned."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from fusestep.checkpoint import loading, saving, upgrade
from fusestep.compiler.settings import Part
from fusestep.host import torch_private
from fusestep.parameters.groups import PART, as_group
from fusestep.runtime.atomic import run_atomically

if TYPE_CHECKING:
    from fusestep.optim.base import BaseOptimizer


def save(optimizer: BaseOptimizer) -> dict[str, Any]:
    for hook in torch_private.hooks(optimizer, "state_dict_pre"):
        hook(optimizer)
    with (engine := optimizer._engine).on_state():
        members, states = optimizer._members(), optimizer.state
        skipped = engine.outcome.skipped_steps.clone()
        header = {"optimizer": type(optimizer).__name__, "skipped_steps": skipped}
        draft = engine.transaction(members, states)
        saved = saving.save(members, draft, states, engine.parts, header, optimizer._modes.flag)
    return _through_hooks(optimizer, "state_dict_post", saved)


def load(optimizer: BaseOptimizer, given: dict[str, Any], strict: bool) -> loading.LeftOut:
    saved = _through_hooks(optimizer, "load_state_dict_pre", given.copy())
    with (engine := optimizer._engine).on_state():
        groups, name = optimizer.param_groups, type(optimizer).__name__
        install, skipped, left_out = loading.load(
            engine.parts, groups, optimizer.state, saved, name, strict, engine.was_captured
        )
        run_atomically([partial(_install, optimizer, install, skipped)])
    for hook in torch_private.hooks(optimizer, "load_state_dict_post"):
        hook(optimizer)
    return left_out


def _install(optimizer: BaseOptimizer, install: Callable[[], None], skipped_steps: int) -> None:
    install()
    (engine := optimizer._engine).look_for_wrapper()
    engine.outcome.skipped_steps.fill_(skipped_steps)
    for each in (engine, engine.outcome, optimizer._modes, optimizer._pitfalls):
        each.forget()
    optimizer._show(engine.members(optimizer.param_groups))


def _through_hooks(optimizer: BaseOptimizer, kind: str, saved: dict[str, Any]) -> dict[str, Any]:
    for hook in torch_private.hooks(optimizer, kind):
        result = hook(optimizer, saved)
        saved = saved if result is None else result
    return saved


def pickled(optimizer: BaseOptimizer) -> dict[str, Any]:
    engine = optimizer._engine
    return torch.optim.Optimizer.__getstate__(optimizer) | {
        "_kept": (engine.process_group, engine.outcome.skipped_steps),
        "_rules": [(x.rule, x.defaults) for x in engine.parts],
        "_given_keys": optimizer._given_keys,
    }


def unpickle(optimizer: BaseOptimizer, state: dict[str, Any]) -> None:
    torch.optim.Optimizer.__setstate__(optimizer, state)
    if "_kept" not in state:
        return
    upgrade.unpickled(type(optimizer), own := vars(optimizer))
    process_group, skipped_steps = own.pop("_kept")
    optimizer._start(parts := [Part(*fields) for fields in own.pop("_rules")], process_group)
    groups = optimizer.param_groups
    groups[:] = [as_group(x, parts[x.get(PART, 0)].unset) for x in groups]
    optimizer._engine.outcome.skipped_steps = skipped_steps
    optimizer._keep_state_in(optimizer.state)
    optimizer._show(optimizer._engine.members(groups))
