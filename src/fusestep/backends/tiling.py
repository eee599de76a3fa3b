"""Cuts stacks of matrices into chunks: bands of rows by strips of columns, or whole matrices.

A chunk reduces its own part of each row and column. So a row has a partial result for each strip,
and a column one for each band. They lie part after part, each as long as the finished result.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Sizes = NDArray[np.int64]  # one for each tensor

# A column's partial results are float64, so with this they take 1/64 of a float32 tensor's memory.
LEAST_BAND = 128


class Tile(IntEnum):
    """The words that a walk by tiles adds to a tensor's row of the address table."""

    MATRICES = 0
    HEIGHT = 1
    GROUP = 2  # matrices in a chunk
    BAND = 3  # rows of each
    STRIP = 4  # columns of each: a whole number of blocks
    BANDS = 5
    STRIPS = 6
    FAN = 7  # a row's blocks are dealt out to so many lanes, each with a partial result


class Tiling(NamedTuple):
    """In the order of `Tile`. Chunks are numbered by group, then by band, then by strip."""

    matrices: Sizes
    height: Sizes
    group: Sizes
    band: Sizes
    strip: Sizes
    bands: Sizes
    strips: Sizes
    fan: Sizes

    @classmethod
    def of(
        cls, matrices: Sizes, height: Sizes, width: Sizes, rows: Sizes, strip: Sizes, fan: Sizes
    ) -> Tiling:
        """With about so many rows in a chunk."""
        group = np.maximum(rows // np.maximum(height, 1), 1)
        return cls(
            matrices, height, group, rows, strip, pieces(height, rows), pieces(width, strip), fan
        )

    @property
    def chunks(self) -> Sizes:
        return pieces(self.matrices, self.group) * self.bands * self.strips


def offsets_for(counts: Sizes) -> tuple[Sizes, int]:
    """Where arrays of these lengths start in one allocation, each aligned, and its length."""
    padded = -(-counts // 4) * 4
    return padded.cumsum() - padded, int(padded.sum())


def pieces(length: Sizes, size: Sizes | int) -> Sizes:
    """Nothing takes one piece too, which leaves the neutral result of each reduction."""
    return np.asarray(np.maximum(-(-length // size), 1))
