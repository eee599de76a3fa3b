"""Notices any change to the tensors whose addresses a bucket has handed to its kernels.

This runs for every tensor at every step, so its loops are left to `map` and to C++.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from fusestep import torch_private
from fusestep.language.graph import Buffer, Role
from fusestep.runtime.shards import is_sharded, local
from fusestep.runtime.state import Entry


class Watch:
    def __init__(self, columns: Mapping[Buffer, Sequence[Tensor]], grads: Sequence[Tensor]) -> None:
        """`columns` has the parameters and each state, as the user sees them."""
        self._states = [
            (operator.itemgetter(buffer.name), tensors)
            for buffer, tensors in columns.items()
            if buffer.role == Role.STATE
        ]
        self._wrappers = list(filter(is_sharded, chain(*columns.values())))
        self._shards = list(map(torch_private.local_shard, self._wrappers))
        self._written = list(map(local, chain(*columns.values())))
        self._addresses = list(map(Tensor.data_ptr, self._written))
        self._is_sparse = grads[0].is_sparse
        self._grad_forms = self._forms(grads)
        self._same_metadata = torch_private.metadata_check(self._written)
        self._same_grad_metadata = torch_private.metadata_check(self._memory(grads))

    def sees_no_change(self, grads: Sequence[Any], entries: Sequence[Entry]) -> bool:
        """Gradients may be new tensors at new addresses, as long as they are alike."""
        try:
            return (
                all(_same(map(find, entries), tensors) for find, tensors in self._states)
                and _same(map(torch_private.local_shard, self._wrappers), self._shards)
                and self._forms(grads) == self._grad_forms
                and self._same_metadata(*self._written)
                and self._same_grad_metadata(*self._memory(grads))
                and list(map(Tensor.data_ptr, self._written)) == self._addresses
            )
        except (KeyError, AttributeError):  # a state or a gradient is gone
            return False

    def tell_autograd(self) -> None:
        torch.autograd.graph.increment_version(self._written + self._wrappers)

    def _forms(self, grads: Sequence[Tensor]) -> list[Any]:
        """What matters in gradients that are more than a block of memory."""
        if self._is_sparse:
            return [(x.layout, x.dtype, x.device, x.shape, x.sparse_dim()) for x in grads]
        return list(map(torch_private.shard_layout, grads)) if self._wrappers else []

    def _memory(self, grads: Sequence[Tensor]) -> Sequence[Tensor]:
        if self._is_sparse:
            return ()
        return list(map(torch_private.local_shard, grads)) if self._wrappers else grads


def _same(these: Iterable[object], those: Iterable[object]) -> bool:
    return all(map(operator.is_, these, those))
