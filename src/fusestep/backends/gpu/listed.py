"""The pass over the rows that a sparse gradient lists, with a row on each line of a tile."""

from __future__ import annotations

import torch

from fusestep.backends.gpu.kernels import LINES, Pass, Strip
from fusestep.backends.gpu.writer import type_of
from fusestep.backends.table import FAN_IN, Listed, tile_column
from fusestep.compiler.program import Program, Stage, Walk
from fusestep.language.graph import BLOCK, F32, F64, Buffer, Role


class ListedPass(Pass):
    """Its units are sorted entries, of which the first of an id does that row, or else all rows."""

    def __init__(self, program: Program, stage: Stage, values: torch.dtype) -> None:
        super().__init__(program, stage)
        self._values, self._sums = type_of(values), type_of(F64 if values == F64 else F32)
        self.elements = [x for x in self.elements if x.role != Role.GRAD]

    def _all_aligned(self) -> str:
        return f"{super()._all_aligned()} & ((values | sums) % 16 == 0)"

    def _walk(self) -> None:
        for word in Listed:
            self.line(f"{word.name.lower()} = tl.load(entry + {tile_column(self.program, word)})")
        # The interpreter would spread a scalar comparison in the type of its operands.
        self.line("is_lazy = tl.where(every_row == 0, True, False)")
        self.line("has_sums = tl.where(sums != 0, True, False)")
        self.line("has_weights = tl.where(weights != 0, True, False)")
        self.line(f"start = (chunk - first) * {LINES}")
        self.line(f"blocks = tl.cdiv(width, {BLOCK})")
        self.line("listed = ids.to(tl.pointer_type(tl.int64))")
        for whole, line in self._branches(f"(width % {BLOCK} == 0)", "count - start"):
            unit, self._is_whole = self.let(f"start + {line}"), whole
            active = self.let(f"{unit} < count")
            own = self.let(f"id_at(listed, length, {unit}, {active} & is_lazy)")
            before = f"id_at(listed, length, {unit} - 1, {active} & is_lazy)"
            row = self.let(f"tl.where(is_lazy, {own}, {unit})")
            self.line(f"{active} &= ({row} != {before}) & ({row} >= 0) & ({row} < rows)")
            found = f"search(listed, tl.where(is_lazy, 0, length), {row})"
            self._position = position = self.let(f"tl.where(is_lazy, {unit}, {found})")
            if self.program.walk == Walk.SUMMED_ROWS:
                self._find_run(row, active)
                self._row(whole, row, unit, active, Strip())
                continue
            with self.block(f"while tl.max({active}.to(tl.int32)) > 0"):
                is_named = f"id_at(listed, length, {position}, {active}) == {row}"
                self._many = self.let(f"({active} & ({is_named})).to(tl.int32)")
                self._row(whole, row, unit, active, Strip())
                self.line("tl.debug_barrier()")
                self.line(f"{position} += 1")
                self.line(f"{active} &= id_at(listed, length, {position}, {active}) == {row}")

    def _find_run(self, row: str, active: str) -> None:
        """A run that leaves its span has been summed already. Any other is counted."""
        position = self._position
        beyond = f"id_at(listed, length, ({position} | {FAN_IN - 1}) + 1, {active} & has_sums)"
        self._is_summed = self.let(f"{active} & ({beyond} == {row})")
        is_short = self.let(f"{active} & ({self._is_summed} == 0)")
        ahead = f"id_at(listed, length, {position} + tl.arange(0, {FAN_IN})[None, :], {is_short})"
        self._many = self.let(f"tl.sum(({is_short} & ({ahead} == {row})).to(tl.int32), 1)[:, None]")

    def _load(self, buffer: Buffer, place: str | None, mask: str) -> str:
        if place:
            return super()._load(buffer, place, mask)

        def row_at(address: str, type: str, row: str) -> str:
            pointer = f"{address}.to(tl.pointer_type({type}))"
            if self._is_whole:
                return f"tl.multiple_of({pointer}, 16) + {row} * blocks * {BLOCK} + {self.column}"
            return f"{pointer} + {row} * width + {self.column}"

        position, sum = self._position, f"tl.zeros(({self.height}, {BLOCK}), {self._sums})"
        if self.program.walk == Walk.SUMMED_ROWS:
            own = self.let(f"{position} // {FAN_IN} * 2 + tl.minimum({position} % {FAN_IN}, 1)")
            sum = f"tl.load({row_at('sums', self._sums, own)}, {mask} & {self._is_summed}, other=0)"
        sum, most, i = self.let(sum), self.let(f"tl.max({self._many})"), self.let("0")
        with self.block(f"while {i} < {most}"):
            has = self.let(f"{i} < {self._many}")
            row = (
                f"tl.load(places.to(tl.pointer_type(tl.int64)) + {position} + {i}, {has}, other=0)"
            )
            weight = f"weights.to(tl.pointer_type({self._sums})) + {position} + {i}"
            weight = self.let(f"tl.load({weight}, {has} & has_weights, other=1)")
            term = (
                f"tl.load({row_at('values', self._values, self.let(row))}, {mask} & {has}, other=0)"
            )
            self.line(f"{sum} += widened({term}) * {weight}")
            self.line(f"{i} += 1")
        return sum
