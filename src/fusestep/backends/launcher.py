"""What the runtime asks of a back end: one program, run over a fixed number of tensors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fusestep.compiler.program import SCRATCH, Program, Walk
from fusestep.language.graph import F64, Buffer


class Matrix(NamedTuple):
    """A tensor's real numbers as rows."""

    rows: int
    width: int
    matrices: int = 1  # that the rows are divided among


Shapes = Sequence[Matrix] | NDArray[np.int64]  # one row of the array for each tensor
Call = partial[Any]


class SparseEntries(NamedTuple):
    """A sparse gradient: entry i adds `weights[i] * values[places[i]]` to the row `ids[i]`.

    An entry whose id is not a row is left out. A boolean mask in place of the ids names rows of a
    dense gradient. A launcher takes contiguous tensors, with the values as a real matrix that is
    float64 if and only if the program's gradient is, and with weights in `sum_dtype`.
    """

    ids: Tensor
    values: Tensor
    places: Tensor | None = None  # if there are none, entry i has row i of the values
    weights: Tensor | None = None
    is_coalesced: bool = False  # the ids rise

    @property
    def is_mask(self) -> bool:
        return self.ids.dtype == torch.bool

    @property
    def sum_dtype(self) -> torch.dtype:
        return torch.promote_types(self.values.dtype, torch.float32)

    @classmethod
    def joined(cls, parts: Sequence[SparseEntries]) -> SparseEntries:
        if len(parts) == 1:
            return parts[0]
        places, weights, start = [], [], 0
        for x in parts:
            own = torch.arange(len(x.ids), device=x.ids.device) if x.places is None else x.places
            places.append(own + start)
            weights.append(x.values.new_ones(len(x.ids)) if x.weights is None else x.weights)
            start += len(x.values)
        has_weights = any(x.weights is not None for x in parts)
        ids, values = torch.cat([x.ids for x in parts]), torch.cat([x.values for x in parts])
        return cls(ids, values, torch.cat(places), torch.cat(weights) if has_weights else None)

    def one_by_one(self) -> tuple[Tensor, Tensor]:
        """The ids, each with a row of values of its own."""
        if self.is_mask:
            return self.ids.nonzero()[:, 0], self.values[self.ids]
        values = self.values if self.places is None else self.values[self.places]
        return self.ids, values if self.weights is None else values * self.weights[:, None]


class Launcher(ABC):
    """Building one compiles its kernels, and nothing is written before its calls are made.

    The caller keeps what it attaches alive and unmoved for as long as it runs stages.
    """

    name: ClassVar[str]
    takes_addresses: ClassVar[bool] = False
    tiled_walks: ClassVar[tuple[Walk, ...]] = (Walk.TILES,)

    def __init__(
        self, program: Program, device: torch.device, shapes: Shapes, scratch: Tensor | None = None
    ) -> None:
        self.program, self.device, self.shapes = program, device, shapes
        size = len(shapes), max(program.scratch_slots, 1)
        self.scratch = torch.zeros(size, dtype=F64, device=device) if scratch is None else scratch
        self.attach_at(SCRATCH, self.scratch, np.arange(size[0]) * size[1])

    @abstractmethod
    def attach(self, buffer: Buffer, tensors: Sequence[Tensor]) -> None:
        """Sets the buffer's memory for each tensor."""

    @abstractmethod
    def attach_at(self, buffer: Buffer, memory: Tensor, offsets: NDArray[np.int64]) -> None:
        """The same, where each tensor's begins so many elements into one contiguous tensor."""

    def address_calls(self, addresses: Mapping[Buffer, NDArray[np.int64]]) -> list[Call]:
        """What attaches its addresses to each buffer, if it `takes_addresses`.

        The calls can be kept: each time, they read what the arrays then hold.
        """
        raise NotImplementedError

    @abstractmethod
    def attach_entries(
        self, gradients: Sequence[SparseEntries], every_row: bool
    ) -> NDArray[np.int64]:
        """Sets each tensor's sparse gradient. With `every_row`, rows not named get zeros.

        Returns how many results a reduction over rows leaves for each tensor.
        """

    def release(self) -> None:  # noqa: B027
        """Lets go of parameters, gradients and state, if it holds more than their addresses."""

    @abstractmethod
    def calls(self, index: int) -> list[Call]:
        """What runs one stage for all tensors. Where these are C functions, a step is atomic."""

    def run(self, index: int) -> None:
        for call in self.calls(index):
            call()

    @classmethod
    def code(cls, program: Program, index: int) -> str:
        """What runs for one stage, as text."""
        raise NotImplementedError
