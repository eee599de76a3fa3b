"""What the runtime asks of a back end: one program, run over a fixed number of tensors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from fusestep.compiler.program import SCRATCH, Program
from fusestep.language.graph import F64, Buffer


class Matrix(NamedTuple):
    """A tensor's real numbers as rows."""

    rows: int
    width: int


class Listing(NamedTuple):
    """The rows of a sparse gradient. A pass ignores ids that are not rows of the tensor."""

    ids: Tensor  # sorted
    sources: Tensor  # for each id, where its gradient is, in the back end's own terms
    zero: int  # the source of a row of zeros
    memory: tuple[Tensor, ...]  # what the sources point into


class Launcher(ABC):
    """Building one compiles its kernels, and nothing is written before `run`.

    The caller keeps what it attaches alive and unmoved for as long as it runs stages.
    """

    name: ClassVar[str]

    def __init__(self, program: Program, device: torch.device, shapes: Sequence[Matrix]) -> None:
        self.program, self.device, self.shapes = program, device, shapes
        slots = max(program.scratch_slots, 1)
        self.scratch = torch.zeros(len(shapes), slots, dtype=F64, device=device)
        self.attach(SCRATCH, self.scratch.unbind())

    @abstractmethod
    def attach(self, buffer: Buffer, tensors: Sequence[Tensor]) -> None:
        """Sets the buffer's memory for each tensor."""

    @abstractmethod
    def attach_listings(self, listings: Sequence[Listing]) -> None:
        """Sets the sparse gradient of each tensor."""

    @abstractmethod
    def release(self) -> bool:
        """Lets go of parameters, gradients and state. Returns whether it kept their addresses."""

    @abstractmethod
    def gather(self, values: Tensor, ids: Tensor, order: Tensor, summed: bool) -> Listing:
        """Lists `values[order]`. If `summed`, the first of equal ids stands for their sum."""

    @abstractmethod
    def run(self, index: int) -> None:
        """Runs one stage for all tensors."""

    @classmethod
    @abstractmethod
    def code(cls, program: Program, index: int) -> str:
        """What runs for one stage, as text."""
