"""The Triton kernels, around the arithmetic of a stage.

Elements are handled in tiles of 32 x 32: flat memory fills a tile line by line, and a walk over
rows puts one row on each line, or on several if there are few. Either way a line is a block. Only a
whole tile at aligned addresses gets 16-byte loads. Any other is done a few lines at a time: it
needs an address for each element, and the registers that it takes would keep whole tiles from
filling the device.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from fusestep.backends.gpu.vectors import vectorized
from fusestep.backends.gpu.writer import Writer, constant, type_of
from fusestep.backends.table import Column, column_of, row_length, tile_column
from fusestep.backends.tiling import Tile
from fusestep.compiler.elementary import expanded, function_calls
from fusestep.compiler.program import ALONG_ROWS, Program, Stage, Store, Walk
from fusestep.language.graph import BLOCK, F32, Buffer, Extent, Node, Role

LINES = 32
_FEW_LINES = 8
MAX_FUNCTIONS = 300  # elementary ones in a stage: Triton spells each out, and would take minutes


class Strip(NamedTuple):
    """The blocks of each row that a program takes, as names or expressions of the kernel."""

    first: str = "blocks * 0"
    end: str = "blocks"
    turn: str | None = None  # where a row has several lines, each line's place among them
    results: str = "0"  # where its partial results for the rows start


def source(
    program: Program, stage: Stage, own_pass: Callable[[Program, Stage], Pass] | None = None
) -> str:
    if (calls := function_calls(stage)) > MAX_FUNCTIONS:
        raise ValueError(
            f"a stage of the rule calls exp, log, pow, tanh and their kin {calls} times; on a GPU "
            f"the limit is {MAX_FUNCTIONS}"
        )
    if stage.is_pass:
        return (own_pass or Pass)(program, expanded(stage)).source()
    return _ScalarStage(program, expanded(vectorized(stage))).source()


def can_fan_out(program: Program) -> bool:
    """Whether a row may take several lines. To reduce columns, all lines need the same ones."""
    return not any(stage.folds(Extent.COLUMN) for stage in program.stages)


def _squared(program: Program, store: Store) -> Node | None:
    """The float32 value of which this sums the squares over a tensor, as a norm does."""
    value = store.value
    is_sum = (store.fold, store.buffer.extent, value.op) == ("sum", Extent.TENSOR, "mul")
    if not (is_sum and program.has_rough_norms):
        return None
    left, right = value.args
    is_widened = left.op == "cast" and left.args[0].dtype == F32
    return left.args[0] if left is right and is_widened else None


class _ScalarStage(Writer):
    def source(self) -> str:
        with self.block("def kernel(table, tensors)"):
            self.line("tensor = own_tensors()")
            self.line("inside = tensor < tensors")
            self.line(f"entry = table + tensor.to(tl.int64) * {row_length(self.program)}")
            bases = {
                buffer: self.let(
                    f"tl.load(entry + {column_of(self.program, self.stage, buffer)}, inside, "
                    "other=0).to(tl.pointer_type(tl.float64))"
                )
                for buffer in self.stage.buffers
            }

            def load(node: Node) -> str:
                slot = self.names[node.args[0]] if node.args else node.attr[1]
                return f"tl.load({bases[node.attr[0]]} + {slot}, inside, other=1)"

            self.compute((Extent.SHARED, Extent.TENSOR), load)
            self.line("tl.debug_barrier()")  # many threads load a scalar, and one stores it
            for store in self.stage.stores:
                value, slot, mask = self.names[store.value], str(store.slot), "inside"
                if store.value.op == "scatter":
                    slot, lanes = (self.names[arg] for arg in store.value.args[1:])
                    mask += f" & {lanes}"
                self.line(f"tl.store({bases[store.buffer]} + {slot}, {value}, {mask})")
        return self.text()


class Pass(Writer):
    def __init__(self, program: Program, stage: Stage) -> None:
        super().__init__(program, stage)
        self.elements = [x for x in stage.buffers if x.extent in ALONG_ROWS]
        self.folds = stage.folds(Extent.TENSOR)

    def source(self) -> str:
        stage = self.stage
        with self.block("def kernel(table, owners, partials, BACKWARDS: tl.constexpr)"):
            self.line("chunk = tl.program_id(0).to(tl.int64)")
            with self.block("if BACKWARDS"):
                self.line("chunk = tl.num_programs(0) - 1 - chunk")
            length = row_length(self.program)
            self.line(f"entry = table + tl.load(owners + chunk).to(tl.int64) * {length}")
            for column in Column:
                self.line(f"{column.name.lower()} = tl.load(entry + {column.value})")
            self.line(f"lane = tl.arange(0, {BLOCK})[None, :]")
            self.addresses = {
                x: self.let(f"tl.load(entry + {column_of(self.program, stage, x)})")
                for x in stage.buffers
            }
            self.compute(
                (Extent.SHARED, Extent.TENSOR),
                lambda node: f"tl.load({self._pointer(node.attr[0])} + {node.attr[1]})",
            )
            if stage.skip:
                self.line(f"count = tl.where({self.names[stage.skip]}, 0, count)")
            self._walk()
        return self.text()

    def _walk(self) -> None:
        (self._flat if self.program.walk == Walk.FLAT else self._tiles)()

    def _pointer(self, buffer: Buffer, aligned: bool = False) -> str:
        pointer = f"{self.addresses[buffer]}.to(tl.pointer_type({type_of(buffer.dtype)}))"
        return f"tl.multiple_of({pointer}, 16)" if aligned else pointer

    def _all_aligned(self) -> str:
        addresses = [self.addresses[x] for x in self.elements]
        return f"(({' | '.join([*addresses, 'chunk * 0'])}) % 16 == 0)"

    def _branches(self, is_whole: str, lines_left: str | None) -> Iterator[tuple[bool, str]]:
        """Writes the code for a whole tile, and for any other. Both leave the chunk's partials.

        Yields which of them is being written, and the name of a column of its lines' numbers.
        Without `lines_left`, the caller goes on from those lines to the next itself.
        """
        for whole, height in ((True, LINES), (False, _FEW_LINES)):
            with self.block(f"if {is_whole} & {self._all_aligned()}" if whole else "else"):
                self.height, numbers = height, f"tl.arange(0, {height})[:, None]"
                self.running = {x: self._neutral(x) for x in self.folds}
                if whole or lines_left is None:
                    yield whole, self.let(numbers)
                else:
                    done = self.let("0")
                    with self.block(f"while ({done} < {LINES}) & ({done} < {lines_left})"):
                        yield whole, self.let(f"{done} + {numbers}")
                        self.line(f"{done} += {height}")
                for i, store in enumerate(self.folds):
                    folded = f"fold({store.fold!r}, {self.running[store]}, None)"
                    self.line(f"tl.store(partials + chunk * {len(self.folds)} + {i}, {folded})")

    def _neutral(self, store: Store) -> str:
        lanes = 1 if _squared(self.program, store) else BLOCK
        return self.let(f"neutral({store.fold!r}, {self.height}, {lanes})")

    def _flat(self) -> None:
        self.line(f"start = (chunk - first) * {LINES * BLOCK}")
        self.line(f"left = tl.minimum(tl.maximum(count - start, 0), {LINES * BLOCK}).to(tl.int32)")
        for whole, line in self._branches(f"(left == {LINES * BLOCK})", f"tl.cdiv(left, {BLOCK})"):
            offset = self.let(f"{line} * {BLOCK} + lane")
            places = {
                x: self.let(f"{self._pointer(x, whole)} + start + {offset}") for x in self.elements
            }
            mask = "None" if whole else self.let(f"{offset} < left")
            active = "None" if whole else self.let(f"{line} * {BLOCK} < left")
            block = f"start // {BLOCK} + {line}"
            self._tile(places, mask, active, f"start + {offset}", block)

    def _tiles(self) -> None:
        for word in Tile:
            self.line(f"{word.name.lower()} = tl.load(entry + {tile_column(self.program, word)})")
        self.line("number = chunk - first")
        self.line("which_strip, which_band = number % strips, number // strips % bands")
        self.line("start = number // (strips * bands) * group")
        self.line("end = tl.where(count > 0, tl.minimum(start + group, matrices), 0)")
        self.line("top = which_band * band")
        self.line("lines = tl.minimum(band, height - top) * fan")
        self.line(f"blocks = tl.cdiv(width, {BLOCK})")
        self.line(f"left = which_strip * (strip // {BLOCK})")
        self.line(f"right = tl.minimum(left + strip // {BLOCK}, blocks)")
        for whole, numbers in self._branches(f"(width % {BLOCK} == 0)", None):
            self.matrix = matrix = self.let("start + 0")
            with self.block(f"while {matrix} < end"):
                self.compute(
                    (Extent.MATRIX,),
                    lambda x: f"tl.load({self._pointer(x.attr[0])} + {self.matrix})",
                )
                self.done = done = self.let("lines * 0")
                # Once even without rows, to leave the columns' neutral results.
                with self.block(f"while ({done} == 0) | ({done} < lines)"):
                    line = row = self.let(f"{done} + {numbers}")
                    strip = Strip("left + 0", "right", None, "which_strip * rows")
                    if can_fan_out(self.program):
                        row = self.let(f"{line}.to(tl.int32) // fan.to(tl.int32)")
                        turn = self.let(f"{line} - {row} * fan")
                        strip = strip._replace(
                            turn=turn, results=f"(which_strip * fan + {turn}) * rows"
                        )
                    row = self.let(f"{matrix} * height + top + {row}")
                    self._row(whole, row, row, self.let(f"{line} < lines"), strip)
                    self.line(f"{done} += {self.height}")
                self.line(f"{matrix} += 1")

    def _row(self, whole: bool, row: str, position: str, active: str, strip: Strip) -> None:
        """Goes along the rows, a block at a time."""

        def place(buffer: Buffer) -> str:
            return f"{self._pointer(buffer)} + {position if buffer.role == Role.SCRATCH else row}"

        def first_of(row: str) -> str:
            return f"{row} * blocks * {BLOCK}" if whole else f"{row} * width"

        def start_of(buffer: Buffer) -> str:
            if buffer.extent == Extent.COLUMN:
                matrix = f"{self.matrix} + {row} * 0"
                if buffer in self.stage.writes:
                    matrix = f"which_band * matrices + {self.matrix}"
                return f"{self._pointer(buffer, whole)} + {first_of(f'({matrix})')}"
            return f"{self._pointer(buffer, whole)} + {first}"

        self.compute((Extent.ROW,), lambda x: f"tl.load({place(x.attr[0])}, {active}, other=0)")
        self.running |= {x: self._neutral(x) for x in self.stage.folds(Extent.ROW)}
        first = self.let(first_of(row))
        starts = {x: self.let(start_of(x)) for x in self.elements}
        counter = self.let(strip.first)  # Triton 3.6 cannot interpret a range up to a value
        with self.block(f"while {counter} < {strip.end}"):
            block, lines = counter, active
            if strip.turn:
                block = self.let(f"{counter} + {strip.turn}")
                lines = self.let(f"{active} & ({block} < {strip.end})")
            self.column = column = self.let(f"{block} * {BLOCK} + lane")
            mask = lines if whole else self.let(f"{lines} & ({column} < width)")
            places = {x: self.let(f"{start} + {column}") for x, start in starts.items()}
            self._tile(places, mask, lines, f"{first} + {column}", f"{row} * blocks + {block}")
            for store in self.stage.folds(Extent.COLUMN):
                self._fold_columns(store, places[store.buffer], mask, f"({column} < width)")
            self.line(f"{counter} += {'fan' if strip.turn else 1}")
        if stores := self.stage.plain_stores(Extent.ROW):
            self.line("tl.debug_barrier()")  # many threads load a row's value, and one stores it
        for store in stores:
            self.line(f"tl.store({place(store.buffer)}, {self.names[store.value]}, {active})")
        for store in self.stage.folds(Extent.ROW):
            folded = f"fold({store.fold!r}, {self.running[store]}, 1)[:, None]"
            self.line(f"tl.store({place(store.buffer)} + {strip.results}, {folded}, {active})")

    def _fold_columns(self, store: Store, place: str, mask: str, inside: str) -> None:
        """Adds a tile to what the lines above it have left in memory."""
        term, kind = self._term(store.value, store.neutral, mask), repr(store.fold)
        folded = self.let(f"fold({kind}, {term}, 0)[None, :]")
        self.line("tl.debug_barrier()")  # many threads load a column's result, and one stores it
        goes_on = self.let(f"{inside} & (lane * 0 + {self.done} > 0)")
        above = self.let(f"tl.load({place}, {goes_on}, other=0)")
        both = self.let(f"tl.where({goes_on}, combine({kind}, {above}, {folded}), {folded})")
        self.line("tl.debug_barrier()")
        self.line(f"tl.store({place}, {both}, {inside})")

    def _tile(
        self, places: dict[Buffer, str], mask: str, lines: str, index: str, block: str
    ) -> None:
        masks = dict.fromkeys(places, mask)
        for buffer in self.stage.buffers:
            if buffer.extent == Extent.BLOCK:
                places[buffer] = self.let(f"{self._pointer(buffer)} + ({block})")
                masks[buffer] = lines

        def special(node: Node) -> str:
            if node.op == "ramp":
                start, slope = (self.names[arg] for arg in node.args)
                return f"{start} + {slope} * ({index}).to(tl.int32)"
            if node.op in ("block_max", "block_min"):
                return f"{node.op}({self._term(node.args[0], 0, mask)})"
            buffer = node.attr[0]
            loaded = self._load(buffer, places.get(buffer), masks.get(buffer, mask))
            return f"{loaded}.to({type_of(node.dtype)})"

        self.compute((Extent.BLOCK, Extent.ELEMENT), special)
        if self.stage.plain_stores(Extent.BLOCK):
            self.line("tl.debug_barrier()")  # many threads load a block's value, and one stores it
        for store in self.stage.plain_stores(Extent.BLOCK, Extent.ELEMENT):
            value = f"{self.names[store.value]}.to({type_of(store.buffer.dtype)})"
            self.line(f"tl.store({places[store.buffer]}, {value}, {masks[store.buffer]})")
        for store, name in self.running.items():
            term = self._term(_squared(self.program, store) or store.value, store.neutral, mask)
            term = f"line_squares({term})" if _squared(self.program, store) else term
            self.line(f"{name} = combine({store.fold!r}, {name}, {term})")

    def _load(self, buffer: Buffer, place: str | None, mask: str) -> str:
        """A buffer has no place if it is not among the `elements`."""
        return f"tl.load({place})" if mask == "None" else f"tl.load({place}, {mask}, other=0)"

    def _term(self, node: Node, neutral: float, mask: str) -> str:
        """A whole tile of the node, neutral where the mask is off."""
        value = self.names[node]
        if mask != "None":
            value = self.let(f"tl.where({mask}, {value}, {constant(neutral, node.dtype)})")
        return f"tl.broadcast_to({value}, ({self.height}, {BLOCK}))"
