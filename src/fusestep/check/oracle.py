"""The reference: a rule's own `update`, run by PyTorch on float64 tensors on the CPU.

It knows nothing of graphs or kernels, so the options are written out again here.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep.check.semantics import AsInARule, UnknownTotal
from fusestep.language.states import State
from fusestep.optim.optimizer import Optimizer


def wide(tensor: Tensor) -> Tensor:
    """A copy in float64, in which a complex number is two."""
    tensor = tensor.detach().cpu()
    tensor = tensor.to_dense() if tensor.is_sparse else tensor.resolve_conj().resolve_neg()
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.to(torch.float64, memory_format=torch.contiguous_format, copy=True)


class _Work(NamedTuple):
    param: Tensor
    ordinal: int
    values: dict[str, Any]  # of its group's fields
    grad: Tensor


class Oracle:
    """Follows an optimizer: call `step()` beside each of its steps. `oracle[param]` is a weight."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self.rule = optimizer, type(optimizer)
        self.params: dict[Tensor, Tensor] = {}
        self.states: dict[Tensor, dict[str, Tensor]] = {}
        self.grad_norm: float | None = None
        self._counts: dict[Tensor, int] = {}

    def __getitem__(self, param: Tensor) -> Tensor:
        if param not in self.params:
            self.params[param] = wide(param)
        return self.params[param]

    def step(self, lazy_rows: Mapping[Tensor, Tensor] | None = None) -> None:
        """Before the optimizer's. `lazy_rows` maps a parameter to the only rows that change."""
        work, ordinals, groups = [], count(), self.optimizer.param_groups
        for group in groups:
            values = {name: _number(group[name]) for name in self.rule._fields}
            scale = values["rescale_grad"] * (-1 if values["maximize"] else 1)
            for param, ordinal in zip(group["params"], ordinals, strict=False):
                self[param]
                if param.grad is not None:
                    work.append(_Work(param, ordinal, values, wide(param.grad) * scale))
        is_watched = any(group["skip_nonfinite"] for group in groups)
        if is_watched and not all(x.grad.isfinite().all() for x in work):
            return
        clipped = (x for x in work if x.values["max_grad_norm"])
        squares = (x.grad.square().sum() for x in clipped if x.values["norm_scope"] == "global")
        self.grad_norm = math.sqrt(sum(squares))
        for each, (weight, states) in zip(work, self._with_totals(work), strict=True):
            self._keep(each, weight, states, (lazy_rows or {}).get(each.param))

    def _with_totals(self, work: Sequence[_Work]) -> list[tuple[Tensor, dict[str, Tensor]]]:
        """Runs every update up to its first unknown total, and again once that is known."""
        totals: list[Any] = []
        while True:
            results, terms = [], []
            for each in work:
                try:
                    results.append(self._updated(each, totals))
                except UnknownTotal as unknown:
                    terms.append(unknown.term)
            if not terms:
                return results
            totals.append(sum(terms))

    def _updated(self, work: _Work, totals: Sequence[Any]) -> tuple[Tensor, dict[str, Tensor]]:
        param, ordinal, values, g = work
        is_stack = getattr(self.rule._bind(values), "matrix_view", None) == "stack"
        rows = param.shape[:-1] if is_stack else (math.prod(param.shape[:1]),)
        width = math.prod(param.shape[len(rows) :]) * (1 + param.is_complex())
        p, g = self[param].clone().view(*rows, width), g.view(*rows, width)
        markers = self.rule._states
        starts = {name: self._start(marker, p, param, values) for name, marker in markers.items()}
        old = self.states.get(param, starts)
        states = {name: old[name].clone().view(x.shape) for name, x in starts.items()}
        if limit := values["max_grad_norm"]:
            norm = self.grad_norm if values["norm_scope"] == "global" else g.norm()
            g = g * torch.as_tensor(limit / (norm + 1e-6), dtype=g.dtype).clamp(max=1)  # type: ignore[operator]
        g = _clamped(g, values["grad_bounds"]) + values["l1_penalty"] * p.sign()
        if values.get("lr") is not None:
            values = values | {"lr": values["lr"] * values["lr_factor"]}
        if (decay := values["decoupled_decay"]) is not True and decay:
            p *= 1 - decay * (values["lr"] if values["decay_with_lr"] else 1)
        if "step" in states:
            states["step"] += 1
        shaped = [states[name] for name, marker in markers.items() if _has_sides(marker, param)]
        key = values["seed"], ordinal, self._counts.get(param, 0) + 1
        rule: Any = self.rule._bind(values)
        with AsInARule(p, param, shaped, totals, key):
            rule.update(p, g, **states)
        return _clamped(p, values["param_bounds"]), states

    def _keep(
        self, work: _Work, weight: Tensor, states: dict[str, Tensor], rows: Tensor | None
    ) -> None:
        param, _, values, _ = work
        self._counts[param] = self._counts.get(param, 0) + 1
        own = self[param].view(weight.shape)
        if rows is not None:
            resting = torch.ones(len(own), dtype=torch.bool).index_fill(0, rows.cpu(), False)
            weight[resting] = own[resting]
            for name, state in states.items():
                start = self._start(self.rule._states[name], own, param, values)
                if state.dim() == 2 and len(state) == len(own):
                    old = self.states.get(param, {}).get(name, start)
                    state[resting] = old.view_as(state)[resting]
        own.copy_(weight)
        for name, marker in self.rule._states.items():
            if not marker.keepdim:
                dim = -1 if marker.per == "row" else max(-2, -own.dim())
                states[name] = states[name].squeeze(dim)
        self.states.setdefault(param, {}).update(states)

    def _start(self, marker: State, p: Tensor, param: Tensor, values: Mapping[str, Any]) -> Tensor:
        """As `update` sees it."""
        if marker.weights:
            return p.clone()
        rows, columns = (1, *p.shape)[-2:]
        named = {**values, "rows": rows, "columns": columns}

        def resolved(reference: Any) -> Any:
            return _number(named[reference]) if isinstance(reference, str) else reference

        column = (*p.shape[:-2], 1, columns)[-p.dim() :]
        shapes = {"element": p.shape, "row": (*p.shape[:-1], 1), "column": column}
        shape = (resolved(marker.window),) if marker.window else shapes.get(marker.per, ())
        if (given := marker.shape) and _has_sides(marker, param):
            sides: Any = given(self.rule._bind(values), rows, columns) if callable(given) else given
            sides = tuple(resolved(x) or 0 for x in sides)
            shape = (*p.shape[:-2], *sides)
        if marker.is_identity:
            return (
                torch.eye(*(*sides, 1)[:2], dtype=p.dtype)
                .expand(*p.shape[:-2], -1, -1)
                .reshape(shape)
            )
        return p.new_full(shape, resolved(marker.start))


def _has_sides(marker: State, param: Tensor) -> bool:
    return bool(marker.shape) and (param.dim() > 1 or not callable(marker.shape))


def _number(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_number, value))
    return value.item() if isinstance(value, Tensor) else value


def _clamped(x: Tensor, bounds: tuple[Any, Any] | None) -> Tensor:
    return x if bounds in (None, (None, None)) else x.clamp(*bounds or ())
