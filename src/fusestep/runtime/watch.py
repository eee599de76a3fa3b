"""A bucket's tensors as one step finds them, and whether they are still what was planned for.

This runs for every tensor at every step, so its loops are left to `map` and to C++.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusestep import torch_private
from fusestep.compiler.compilation import CompiledRule
from fusestep.language.graph import Buffer
from fusestep.runtime.memory import GRADIENT, Written, byte_span, check_backed
from fusestep.runtime.shards import local_shards
from fusestep.runtime.state import Entry
from fusestep.runtime.survey import survey_of


class Operands:
    """Lives for one step. A plan keeps no state or gradient alive, so users can offload them."""

    def __init__(
        self,
        variant: CompiledRule,
        params: Sequence[Tensor],
        grads: Sequence[Any],
        entries: Sequence[Entry],
        is_sharded: bool,
    ) -> None:
        """Raises KeyError or AttributeError if a state or a gradient is gone."""
        self.columns: dict[Buffer, Sequence[Tensor]] = {variant.param.buffer: params}
        for buffer in variant.state_buffers:
            self.columns[buffer] = list(map(operator.itemgetter(buffer.name), entries))
        self.grads = self.dense_grads = grads
        self._seen_by_autograd = list(map(self.columns.__getitem__, variant.large_buffers))
        self.forms: list[object] = []  # what matters in tensors that are more than their memory
        if variant.program.walk.is_sparse:
            self.dense_grads = ()
            self.forms = [(x.layout, x.dtype, x.device, x.shape, x.sparse_dim()) for x in grads]
        elif is_sharded:
            self.forms = list(map(torch_private.shard_layout, grads))
            self.grads = self.dense_grads = local_shards(grads)
            for buffer in variant.large_buffers:
                self.columns[buffer] = list(map(torch_private.local_shard, self.columns[buffer]))
            self._seen_by_autograd.append(self.columns[variant.param.buffer])
        self.memory = list(chain(*self.columns.values(), self.dense_grads))

    def tell_autograd(self, pick: Callable[[Sequence[Tensor]], Sequence[Tensor]]) -> None:
        torch.autograd.graph.increment_version(list(chain(*map(pick, self._seen_by_autograd))))


class Watch:
    def __init__(self, operands: Operands, owners: Sequence[str]) -> None:
        self._forms, self._owners = operands.forms, owners
        self._spans = np.array(list(map(byte_span, operands.dense_grads)), np.int64)
        self._negated = list(map(Tensor.is_neg, operands.dense_grads))
        self._survey = survey_of(operands.memory)
        places = self._survey(operands.memory)
        assert places is not None
        self._first_grad = len(places) - len(self._spans)
        self._written = places[: self._first_grad].tobytes()
        self._places, self._seen = places, places.tobytes()
        self._gradients_moved = True

    def sees_no_change(self, operands: Operands) -> bool:
        """Gradients may be in new places, as long as they are alike."""
        places = self._survey(operands.memory) if operands.forms == self._forms else None
        if places is None or list(map(Tensor.is_neg, operands.dense_grads)) != self._negated:
            return False
        seen = places.tobytes()
        if seen != self._seen:
            self._places, self._seen, self._gradients_moved = places, seen, True
        return seen.startswith(self._written)

    def check_moved_gradients(
        self, grads: Sequence[Tensor], written: Written, active: list[int]
    ) -> bool:
        """Returns whether any had moved since the last step."""
        if not self._gradients_moved:
            return False
        starts, offsets, sizes = self._places[self._first_grad :].T
        for i in (offsets * grads[0].itemsize + self._spans > sizes).nonzero()[0].tolist():
            check_backed(grads[i], GRADIENT + self._owners[i])
        ends = starts + self._spans
        if len(active) < len(grads):  # the others are not read, so they end before all memory
            ends[np.isin(np.arange(len(grads)), active, invert=True)] = 0
        written.check_gradients(grads, starts, ends, self._owners)
        self._gradients_moved = False
        return True
