"""A bucket's tensors as one step finds them, and whether they are still what was planned for.

This runs for every tensor at every step, so its loops are left to `map` and to C++.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from fusestep import torch_private
from fusestep.compiler.variants import Variant
from fusestep.language.graph import Buffer, Extent
from fusestep.runtime.memory import storage_sizes
from fusestep.runtime.shards import local_shards
from fusestep.runtime.state import Entry


class Operands:
    """Lives for one step. A plan keeps no state or gradient alive, so users can offload them."""

    def __init__(
        self,
        variant: Variant,
        params: Sequence[Tensor],
        grads: Sequence[Any],
        entries: Sequence[Entry],
        is_sharded: bool,
    ) -> None:
        """Raises KeyError or AttributeError if a state or a gradient is gone."""
        self.columns: dict[Buffer, Sequence[Tensor]] = {variant.param.buffer: params}
        for buffer in variant.state_buffers:
            self.columns[buffer] = list(map(operator.itemgetter(buffer.name), entries))
        self.grads = grads
        self.wrappers: list[Tensor] = []
        self.dense_grads = () if variant.program.walk.is_sparse else grads
        # What matters in tensors that are more than a block of memory.
        self.forms: list[object] = []
        if variant.program.walk.is_sparse:
            self.forms = [(x.layout, x.dtype, x.device, x.shape, x.sparse_dim()) for x in grads]
        if is_sharded:
            split = {x: tensors for x, tensors in self.columns.items() if x.extent > Extent.TENSOR}
            self.wrappers = list(chain(*split.values()))
            self.forms = list(map(torch_private.shard_layout, chain(self.wrappers, grads)))
            self.columns |= {x: local_shards(tensors) for x, tensors in split.items()}
            self.grads = self.dense_grads = local_shards(grads)
        self.written = list(chain(*self.columns.values()))

    def tell_autograd(self) -> None:
        torch.autograd.graph.increment_version(self.written + self.wrappers)


class Watch:
    def __init__(self, operands: Operands) -> None:
        self._forms = operands.forms
        self._same_metadata = torch_private.metadata_check(operands.written)
        self._same_grad_metadata = torch_private.metadata_check(operands.dense_grads)
        self._memory = _memory(operands)

    def sees_no_change(self, operands: Operands) -> bool:
        """Gradients may be at new addresses, as long as they are alike."""
        return (
            operands.forms == self._forms
            and self._same_metadata(*operands.written)
            and self._same_grad_metadata(*operands.dense_grads)
            and _memory(operands) == self._memory
        )


def _memory(operands: Operands) -> tuple[list[int], list[int]]:
    return list(map(Tensor.data_ptr, operands.written)), storage_sizes(operands.written)
