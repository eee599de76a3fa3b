"""`load_distributed`: loads whatever `load_state_dict` would, from a distributed checkpoint."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from torch import nn

from fusestep.checkpoint.loading import LeftOut
from fusestep.optim.base import BaseOptimizer

_Values = Mapping[str, dict[str, Any]]  # for each parameter's name, those of its saved group


def load_distributed(
    model: nn.Module,
    optimizer: BaseOptimizer,
    path: str | os.PathLike[str],
    *,
    model_key: str | None = "model",
    optimizer_key: str = "optimizer",
    strict: bool = True,
) -> LeftOut | None:
    """Loads the model and its optimizer from a checkpoint of `torch.distributed.checkpoint`.

    `dcp.load` wants the reader's keys. This reads the checkpoint's own, flattened or not, so it
    also takes older formats, other options, other storage, and a reference package's. Call it on
    every rank. A checkpoint that does not fit raises `ValueError`, and changes nothing.

    Args:
        model_key: Where the weights were saved, with dots between nested keys. None leaves them.
        optimizer_key: Likewise, for the optimizer.
        strict: As in `load_state_dict`, whose result this returns.
    """
    from torch.distributed.checkpoint import state_dict as helpers

    from fusestep.checkpoint.distributed import Reader  # imports torch.distributed.checkpoint

    if not isinstance(optimizer, BaseOptimizer):
        raise TypeError(f"load_distributed takes an optimizer of fusestep, got {type(optimizer)}")
    reader, weights = Reader(path), helpers.get_model_state_dict(model) if model_key else {}
    if model_key:
        reader.check_weights(model_key, weights)
    own: Any = helpers.get_optimizer_state_dict(model, optimizer)["param_groups"]
    names = list(chain.from_iterable(group["params"] for group in own))
    entries, values = reader.read_optimizer(optimizer_key, optimizer._members(), names)
    if strict and (missing := [name for name in names if name not in values]):
        raise ValueError(
            f"the checkpoint has no group for {missing[0]}; strict=False leaves it out"
        )
    groups = [_like(group, values) for group in own]
    if strict and (mixed := [x for x in own if len(_as_saved(x["params"], values)) > 1]):
        if not optimizer._chosen:
            raise ValueError(
                f"the parameters in the group of {mixed[0]['params'][0]} were saved in groups with "
                "different values: build the groups as they were, or pass strict=False"
            )
        groups = _as_saved(names, values)
    left_out = optimizer.load_state_dict({"state": entries, "param_groups": groups}, strict)  # type: ignore[call-overload]
    if model_key:
        reader.read_weights(model_key, weights)
        helpers.set_model_state_dict(model, weights)
    return left_out  # type: ignore[no-any-return]


def _like(group: dict[str, Any], values: _Values) -> dict[str, Any]:
    """A saved group in the form of one of the reader's. One that is new keeps its values."""
    found = next((values[name] for name in group["params"] if name in values), group)
    return found | {key: group[key] for key in ("params", "param_names") if key in group}


def _as_saved(names: Sequence[str], values: _Values) -> list[dict[str, Any]]:
    groups: list[tuple[dict[str, Any], list[str]]] = []
    for name in names:
        if not (its := next((x for first, x in groups if _are_equal(first, values[name])), None)):
            groups.append((values[name], its := []))
        its.append(name)
    return [first | {"params": its} for first, its in groups]


def _are_equal(a: dict[str, Any], b: dict[str, Any]) -> bool:
    return a is b or (a.keys() == b.keys() and all(repr(a[key]) == repr(b[key]) for key in a))
