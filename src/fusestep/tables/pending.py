"""Gradients that lookups hand to the optimizer directly, and that wait here for its step."""

from __future__ import annotations

import operator
import warnings
import weakref
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain, repeat
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fusestep.backends.launcher import Entries
from fusestep.host import torch_private
from fusestep.parameters.members import Members
from fusestep.parameters.shards import local
from fusestep.parameters.sparse import Gradient, Rows, of_coo
from fusestep.runtime.engine import Scaling


class _Waiting(NamedTuple):
    weight: weakref.ref[Tensor]  # which removes this when the weight goes
    parts: list[Rows]  # one for each lookup


_SUSPICIOUS = 256  # lookups of one table without a step

_params = operator.itemgetter("params")
_waiting: dict[int, _Waiting] = {}  # by the weight's id
_optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def register(optimizer: torch.optim.Optimizer) -> None:
    """Says that this optimizer takes what waits for its parameters."""
    _optimizers[id(optimizer)] = optimizer


def hand_over(weight: Tensor, entries: Entries, context: Any) -> bool:
    """Called in the weight's backward. False if somebody needs its gradient as a tensor."""
    is_trained = weight.requires_grad and torch_private.will_accumulate(context)
    if torch.is_grad_enabled() or not is_trained:
        return False
    takers, hooks = takers_of(weight), torch_private.count_gradient_hooks(weight)
    if not takers or (hooks and hooks > sum(x._is_in_backward for x in takers)):
        return False
    key = id(weight)
    new = _Waiting(weakref.ref(weight, lambda _: _waiting.pop(key, None)), [])
    (parts := _waiting.setdefault(key, new).parts).append(Rows.of(weight, entries))
    if len(parts) == _SUSPICIOUS:
        warnings.warn(
            f"{len(parts)} fused lookups of a table wait for a step of {type(takers[0]).__name__}. "
            "If another optimizer is to train it, remove() the fusion: .grad stays None until then",
            stacklevel=1,
        )
    return True


def takers_of(weight: Tensor) -> list[Any]:
    takers = []
    for optimizer in map(operator.call, _optimizers.valuerefs()):
        params = chain.from_iterable(map(_params, getattr(optimizer, "param_groups", ())))
        if any(map(operator.is_, params, repeat(weight))):
            takers.append(optimizer)
    return takers


def waits_for(param: Tensor) -> bool:
    return id(param) in _waiting


def among(params: Iterable[Tensor]) -> list[tuple[int, Tensor]]:
    """Those for which something waits, with their positions."""
    return [(i, x) for i, x in enumerate(params) if id(x) in _waiting] if _waiting else []


def clear(params: Iterable[Tensor]) -> None:
    for param in params if _waiting else ():
        _waiting.pop(id(param), None)


def gradients(members: Members) -> list[Any]:
    """Each parameter's `.grad`, together with what waits for it."""
    grads: list[Any] = members.gradients()
    for ordinal, param in among(members.params):
        parts = _waiting[id(param)].parts
        if len(parts) == 1 and grads[ordinal] is None:
            grads[ordinal] = parts[0]
            continue
        with members[ordinal].named_in_errors():
            for part in [*parts, *([] if grads[ordinal] is None else [grads[ordinal]])]:
                members[ordinal].check_gradient(part)
            grads[ordinal] = _sum(param, grads[ordinal], [x.entries for x in parts])
    return grads


@torch.no_grad()
def _sum(param: Tensor, grad: Tensor | None, parts: Sequence[Entries]) -> Gradient:
    if grad is None:
        return Rows.of(param, _joined(parts))
    if not grad.is_sparse or grad.sparse_dim() > 1:
        total = grad.to_dense() if grad.is_sparse else grad.clone()
        for part in parts:
            add_to(local(total), part)
        return total
    entries, out_of_range = of_coo(grad)
    return Rows.of(param, _joined([entries, *parts]))._replace(out_of_range=out_of_range)


def _joined(parts: Sequence[Entries]) -> Entries:
    places, weights = [], []
    for x, start in zip(parts, accumulate((len(x.values) for x in parts), initial=0), strict=False):
        own = torch.arange(len(x.ids), device=x.ids.device) if x.places is None else x.places
        places.append(own + start)
        weights.append(x.values.new_ones(len(x.ids)) if x.weights is None else x.weights)
    has_weights = any(x.weights is not None for x in parts)
    ids, values = torch.cat([x.ids for x in parts]), torch.cat([x.values for x in parts])
    return Entries(ids, values, torch.cat(places), torch.cat(weights) if has_weights else None)


def add_to(dense: Tensor, entries: Entries) -> Tensor:
    """The entries' ids are rows, or negative."""
    ids, values = entries.one_by_one()
    values = values.masked_fill(ids[:, None] < 0, 0).to(dense.dtype)
    return dense.index_put_((ids.clamp(min=0),), values, accumulate=True)


def with_overflows(optimizer: torch.optim.Optimizer, members: Members, scaling: Scaling) -> Scaling:
    """`GradScaler` sees only `.grad`, so what waits is checked here, and reported to it."""
    if not (found := among(members.params)):
        return scaling
    if scaling.found_inf is None and not torch_private.was_unscaled(optimizer):
        return scaling
    if scaling.found_inf is None or scaling.grad_scale is None:
        raise ValueError(
            f"{members[found[0][0]].title}: GradScaler.unscale_() cannot reach the gradient of its "
            "fused lookups. Leave that call out: scaler.step(optimizer) unscales, and "
            "max_grad_norm clips"
        )
    parts = [x for _, param in found for x in _waiting[id(param)].parts]
    flags = [~_is_finite(x.entries).to(scaling.grad_scale.device) for x in parts]
    groups = dict.fromkeys(group for x in parts if x.sharding for _, group in x.sharding.groups)
    overflow = torch.stack(flags).any().float()
    for group in groups:
        dist.all_reduce(overflow, dist.ReduceOp.MAX, group)
    torch_private.report_overflow(optimizer, overflow)
    return scaling._replace(found_inf=overflow + scaling.found_inf)


def _is_finite(entries: Entries) -> Tensor:
    """What reaches no row does not count, such as the gradient of an empty bag."""
    is_finite = entries.values.isfinite().flatten(1).all(1)
    is_finite = is_finite if entries.places is None else is_finite[entries.places]
    is_finite = is_finite if entries.weights is None else is_finite & entries.weights.isfinite()
    return (is_finite | (entries.ids < 0)).all()
