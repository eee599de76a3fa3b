"""The `.grad` of fused lookups: a sparse tensor that is filled only when it is used."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusestep.backends.launcher import SparseEntries
from fusestep.host import torch_private
from fusestep.parameters.sparse import Deferred, Gradient, Rows


def is_bound_for_grad(weight: Tensor, node: Any) -> bool:
    """In a lookup's backward: whether the weight's node will put it into `.grad` as it is."""
    is_trained = weight.requires_grad and torch_private.will_accumulate(node)
    return is_trained and not torch.is_grad_enabled() and weight.grad_dtype == weight.dtype


def as_coo(entries: SparseEntries, shape: torch.Size) -> Tensor:
    """The gradient that PyTorch's own backward gives."""
    ids, values = entries.one_by_one()
    ids, values = ids[None, ids >= 0], values[ids >= 0]
    return torch.sparse_coo_tensor(ids, values, shape, check_invariants=False)


@functools.lru_cache(1024)
def _empty(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Its aliases get entries of their own before anything uses them, so one serves all."""
    with torch.inference_mode(False):
        ids = torch.empty(1, 0, dtype=torch.long, device=device)
        values = torch.empty(0, *shape[1:], dtype=dtype, device=device)
        return torch.sparse_coo_tensor(ids, values, shape, check_invariants=False)


class LookupGradient(Deferred, Tensor):
    """Its value is its own entries, and those of the lookups in `parts`.

    Our step reads the parts as they are. Any other use first adds them to its own entries.
    """

    __torch_function__ = torch_private.no_torch_function
    parts: list[SparseEntries]
    _has_entries: bool

    @classmethod
    def accumulate(cls, weight: Tensor, entries: SparseEntries) -> bool:
        """False if `.grad` is a tensor of another kind, to which autograd has to add."""
        if (grad := weight.grad) is None:
            empty = _empty(weight.shape, weight.dtype, weight.device)
            weight.grad = grad = torch_private.as_subclass(empty, cls)
            vars(grad).update(parts=[], _has_entries=False)
        if isinstance(grad, cls):
            grad.parts.append(entries)
        return isinstance(grad, cls)

    def resolved(self) -> Gradient:
        if self._has_entries or not self.parts:
            return self.detach()
        return Rows(SparseEntries.joined(self.parts), self.shape[0], None)

    def _fill(self) -> None:
        with torch_private.without_subclasses(), torch.no_grad():
            for part in self.parts:
                (self.add_ if self._has_entries else self.copy_)(as_coo(part, self.shape))
                self._has_entries = True
        self.parts, self._has_entries = [], True

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.ops.aten.zero_.default:
            args[0].parts, args[0]._has_entries = [], False
        else:
            torch_private.map_only(cls, cls._fill, (args, kwargs))
        with torch_private.without_subclasses():
            return function(*args, **kwargs or {})

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":  # which goes past the dispatcher
            self._fill()
            value = value.detach()
        super().__setattr__(name, value)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(self.detach(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.detach())
