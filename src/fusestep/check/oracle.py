"""The reference: a rule's own `update`, run by PyTorch on float64 tensors on the CPU.

It knows nothing of graphs or kernels, so the options are written out again here.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusestep.language.states import State
from fusestep.optim.optimizer import Optimizer

_ABOUT_THE_SHAPE = (
    *(vars(Tensor.__base__)[name].__get__ for name in ("ndim", "shape")),
    *(Tensor.dim, Tensor.ndimension, Tensor.size),
)


def widened(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().to(torch.float64, copy=True).to_dense()


class Oracle:
    """Follows an optimizer of one group. `fusestep.total` sees one tensor at a time."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._rule, (self._group,) = type(optimizer), optimizer.param_groups
        self.weights = list(map(widened, self._group["params"]))
        self._states: list[dict[str, Tensor]] = [{} for _ in self.weights]

    def step(self, grads: Sequence[Tensor], lazy: bool) -> None:
        """If `lazy`, only the rows that a sparse gradient lists are changed."""
        names = self._rule._fields
        values = {name: _number(self._group[name]) for name in names}
        scale = values["rescale_grad"] * (-1 if values["maximize"] else 1)
        scaled = [widened(grad) * scale for grad in grads]
        norms = [float(grad.norm()) for grad in scaled]
        if values["norm_scope"] == "global":
            norms = [math.hypot(*norms)] * len(norms)
        for i, (weight, states) in enumerate(zip(self.weights, self._states, strict=True)):
            p = weight.view(self._matrix_shape(weight, values))
            for name, marker in self._rule._states.items():
                states.setdefault(name, _start(marker, p, values))
            by_row = [x for x in (p, *states.values()) if x.dim() == p.dim() and len(x) == len(p)]
            before = [x.clone() for x in by_row]
            clipping = min((values["max_grad_norm"] or math.inf) / (norms[i] + 1e-6), 1)
            g = scaled[i].view(p.shape) * clipping
            with _RealShape(p, weight):
                self._update(values, p, g, states)
            if lazy:
                unlisted = torch.ones(len(p), dtype=torch.bool)
                unlisted[grads[i].coalesce().indices()[0]] = False
                for new, old in zip(by_row, before, strict=True):
                    new[unlisted] = old[unlisted]

    def _matrix_shape(self, weight: Tensor, values: Mapping[str, Any]) -> tuple[int, ...]:
        if getattr(self._rule._bind(values), "matrix_view", None) == "stack":
            return weight.shape
        return len(weight), weight.numel() // len(weight)

    def _update(
        self, values: dict[str, Any], p: Tensor, g: Tensor, states: dict[str, Tensor]
    ) -> None:
        g = _clamped(g, values["grad_bounds"]) + values["l1_penalty"] * p.sign()
        if values.get("lr") is not None:
            values = values | {"lr": values["lr"] * values["lr_factor"]}
        if (decay := values["decoupled_decay"]) is not True and decay:
            p *= 1 - decay * (values["lr"] if values["decay_with_lr"] else 1)
        if "step" in states:
            states["step"] += 1
        rule: Any = self._rule._bind(values)
        rule.update(p, g, **states)
        p.copy_(_clamped(p, values["param_bounds"]))


class _RealShape(TorchFunctionMode):
    """A rule computes on a tensor flattened to a matrix, but is told its real dimensions."""

    def __init__(self, matrix: Tensor, real: Tensor) -> None:
        self._shape, self._real = matrix.shape, real

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _ABOUT_THE_SHAPE and args[0].shape == self._shape:
            args = (self._real, *args[1:])
        return function(*args, **(kwargs or {}))


def _start(marker: State, p: Tensor, values: Mapping[str, Any]) -> Tensor:
    if marker.weights:
        return p.clone()
    window = values[marker.window] if isinstance(marker.window, str) else marker.window
    start = values[marker.start] if isinstance(marker.start, str) else marker.start
    column = (*p.shape[:-2], 1, p.shape[-1])[-p.dim() :]
    shapes = {"element": p.shape, "row": (*p.shape[:-1], 1), "column": column}
    return p.new_full((window,) if window else shapes.get(marker.per, ()), start)


def _number(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_number, value))
    return value.item() if isinstance(value, Tensor) else value


def _clamped(x: Tensor, bounds: tuple[Any, Any] | None) -> Tensor:
    return x if bounds in (None, (None, None)) else x.clamp(*bounds or ())
