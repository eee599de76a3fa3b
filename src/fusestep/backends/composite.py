"""Runs a program that has stages over rows, columns or matrices, with a launcher for each part."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fusestep.backends.launcher import Call, Entries, Launcher, Shapes
from fusestep.compiler.parts import parts_of, seen_from
from fusestep.compiler.program import Program
from fusestep.language.graph import Buffer, Extent


def build_launcher(
    backend: type[Launcher], program: Program, device: torch.device, shapes: Shapes, scratch: Tensor
) -> Launcher:
    """A back end itself takes only scalar stages and passes."""
    parts = parts_of(program, backend.tiled_walks)
    if len(parts.programs) == 1 and not program.matrix_stages:
        return backend(parts.programs[Extent.ELEMENT], device, shapes, scratch)
    return _Composite(backend, program, device, shapes, scratch)


def code_of(backend: type[Launcher], program: Program, index: int) -> str:
    """What runs for one stage, as text."""
    parts = parts_of(program, backend.tiled_walks)
    return "\n".join(backend.code(parts.programs[x], i) for x, i in parts.stages[index])


def counts_of(extent: Extent, shapes: Shapes) -> NDArray[np.int64]:
    """How many values of this extent each tensor has."""
    rows, width, _ = _shapes_of(extent, shapes).T
    return np.asarray(rows * width)


def _shapes_of(extent: Extent, shapes: Shapes) -> NDArray[np.int64]:
    """The matrices that the values of this extent make."""
    rows, width, matrices = np.asarray(shapes, np.int64).T
    one = np.ones_like(rows)
    sides = {
        Extent.MATRIX: (one, matrices, one),
        Extent.ROW: (matrices, rows // np.maximum(matrices, 1), one),
        Extent.COLUMN: (matrices, width, one),
        Extent.ELEMENT: (rows, width, matrices),
    }
    return np.stack(sides[extent], 1)


class _Composite(Launcher):
    def __init__(
        self,
        backend: type[Launcher],
        program: Program,
        device: torch.device,
        shapes: Shapes,
        scratch: Tensor,
    ) -> None:
        programs, self._stages = parts_of(program, backend.tiled_walks)
        self._parts = {
            extent: backend(part, device, _shapes_of(extent, shapes), scratch)
            for extent, part in programs.items()
        }
        self._elements = self._parts[Extent.ELEMENT]
        vars(self).update(name=backend.name, takes_addresses=backend.takes_addresses)
        super().__init__(program, device, shapes, scratch)

    def _users(self, buffer: Buffer) -> Iterator[tuple[Launcher, Buffer]]:
        for extent, part in self._parts.items():
            if (seen := seen_from(extent, buffer)) and seen in part.program.buffers:
                yield part, seen

    def attach(self, buffer: Buffer, tensors: Sequence[Tensor]) -> None:
        for part, seen in self._users(buffer):
            part.attach(seen, tensors)

    def attach_at(self, buffer: Buffer, memory: Tensor, offsets: NDArray[np.int64]) -> None:
        for part, seen in self._users(buffer):
            part.attach_at(seen, memory, offsets)

    def address_calls(self, buffers: Sequence[Buffer], addresses: NDArray[np.int64]) -> list[Call]:
        calls = []
        for buffer, its in zip(buffers, addresses, strict=True):
            for part, seen in self._users(buffer):
                calls += part.address_calls([seen], its[None])
        return calls

    def attach_entries(self, gradients: Sequence[Entries], every_row: bool) -> NDArray[np.int64]:
        return self._elements.attach_entries(gradients, every_row)

    def release(self) -> None:
        for part in self._parts.values():
            part.release()

    def calls(self, index: int) -> list[Call]:
        return [call for x, i in self._stages[index] for call in self._parts[x].calls(i)]
