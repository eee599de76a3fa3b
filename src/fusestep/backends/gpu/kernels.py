"""Writes a stage as the source of a Triton kernel. Only numbers go into it, never names.

Elements are handled in tiles of 32 x 32: flat memory fills a tile line by line, and a walk over
rows puts one row on each line. Either way a line is a block.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count

import torch

from fusestep.backends.table import Column, column_of, row_length
from fusestep.compiler.elementary import expanded
from fusestep.compiler.program import Program, Stage, Store, Walk
from fusestep.language.graph import BITS_OF, BLOCK, BOOL, F32, Buffer, Extent, Node, Role

LINES = 32
TENSORS = 128  # that one program of a scalar stage handles

_INFIX = {"add": "+", "sub": "-", "mul": "*", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_TEMPLATES = {
    **{op: f"{{}} {sign} {{}}" for op, sign in _INFIX.items()},
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "shl": "{} << {}",
    "div": "{} / {}",
    "sqrt": "tl.sqrt({})",
    "abs": "tl.abs({})",
    "fmod": "fmod({}, {})",
    "select": "tl.where({}, {}, {})",
}
_FLOAT32_TEMPLATES = {"div": "tl.div_rn({}, {})", "sqrt": "tl.sqrt_rn({})"}  # else approximate


def source(program: Program, stage: Stage) -> str:
    writer = _Pass if stage.is_pass else _ScalarStage
    return writer(program, expanded(stage)).source()


def _type(dtype: torch.dtype) -> str:
    special = {BOOL: "int1", torch.bfloat16: "int16"}
    return "tl." + special.get(dtype, str(dtype).removeprefix("torch."))


def _constant(value: float, dtype: torch.dtype) -> str:
    if not dtype.is_floating_point:
        return f"tl.full((), {int(value)}, {_type(dtype)})"
    # Through its bits, since a literal is float32 and loses the sign of zero.
    (bits,) = struct.unpack(
        "i" if dtype == F32 else "q", struct.pack("f" if dtype == F32 else "d", value)
    )
    return f"{_constant(bits, BITS_OF[dtype])}.to({_type(dtype)}, bitcast=True)"


class _Writer:
    def __init__(self, program: Program, stage: Stage) -> None:
        self.program, self.stage = program, stage
        self.names: dict[Node, str] = {}
        self._lines: list[str] = []
        self._depth = 0
        self._numbers = count()

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def let(self, expression: str) -> str:
        """A name of its own for each value, since Triton's variables cannot change type."""
        name = f"v{next(self._numbers)}"
        self.line(f"{name} = {expression}")
        return name

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1

    def text(self) -> str:
        return "\n".join(self._lines) + "\n"

    def compute(self, extents: tuple[Extent, ...], special: Callable[[Node], str]) -> None:
        for node in self.stage.nodes:
            if node.extent in extents:
                is_special = node.op in ("load", "ramp", "block_max")
                self.names[node] = self.let(special(node) if is_special else self._expression(node))

    def _expression(self, node: Node) -> str:
        args, type = [self.names[arg] for arg in node.args], _type(node.dtype)
        if node.op == "const":
            return _constant(node.attr, node.dtype)
        if node.op in ("cast", "bitcast"):
            return f"{args[0]}.to({type}, bitcast={node.op == 'bitcast'})"
        if node.op == "shr":
            unsigned = type.replace("int", "uint")
            return f"({args[0]}.to({unsigned}) >> {args[1]}.to({unsigned})).to({type})"
        template = _FLOAT32_TEMPLATES.get(node.op) if node.dtype == F32 else None
        expression = (template or _TEMPLATES[node.op]).format(*args)
        if node.dtype == BOOL and node.extent <= Extent.TENSOR:
            # The interpreter would spread a scalar comparison in the type of its operands.
            return f"tl.where({expression}, True, False)"
        return expression


class _ScalarStage(_Writer):
    def source(self) -> str:
        with self.block("def kernel(table, tensors)"):
            self.line(f"tensor = tl.program_id(0) * {TENSORS} + tl.arange(0, {TENSORS})")
            self.line("inside = tensor < tensors")
            self.line(f"entry = table + tensor.to(tl.int64) * {row_length(self.program)}")
            bases = {
                buffer: self.let(
                    f"tl.load(entry + {column_of(self.program, buffer)}, inside, other=0)"
                    ".to(tl.pointer_type(tl.float64))"
                )
                for buffer in self.stage.buffers
            }
            self.compute(
                (Extent.SHARED, Extent.TENSOR),
                lambda node: f"tl.load({bases[node.attr[0]]} + {node.attr[1]}, inside, other=1)",
            )
            for store in self.stage.stores:
                value = self.names[store.value]
                self.line(f"tl.store({bases[store.buffer]} + {store.slot}, {value}, inside)")
        return self.text()


class _Pass(_Writer):
    def source(self) -> str:
        stage = self.stage
        self.elements = [x for x in stage.buffers if x.extent == Extent.ELEMENT]
        self.folds = stage.folds(Extent.TENSOR)
        with self.block("def kernel(table, owners, partials, BACKWARDS: tl.constexpr)"):
            self.line("chunk = tl.program_id(0).to(tl.int64)")
            with self.block("if BACKWARDS"):
                self.line("chunk = tl.num_programs(0) - 1 - chunk")
            length = row_length(self.program)
            self.line(f"entry = table + tl.load(owners + chunk).to(tl.int64) * {length}")
            for column in Column:
                self.line(f"{column.name.lower()} = tl.load(entry + {column.value})")
            self.line(f"line = tl.arange(0, {LINES})[:, None]")
            self.line(f"lane = tl.arange(0, {BLOCK})[None, :]")
            self.addresses = {
                x: self.let(f"tl.load(entry + {column_of(self.program, x)})") for x in stage.buffers
            }
            self.compute(
                (Extent.SHARED, Extent.TENSOR),
                lambda node: f"tl.load({self._pointer(node.attr[0])} + {node.attr[1]})",
            )
            if stage.skip:
                self.line(f"count = tl.where({self.names[stage.skip]}, 0, count)")
            self._flat() if self.program.walk == Walk.FLAT else self._rows()
        return self.text()

    def _pointer(self, buffer: Buffer, aligned: bool = False, address: str | None = None) -> str:
        pointer = f"{address or self.addresses[buffer]}.to(tl.pointer_type({_type(buffer.dtype)}))"
        return f"tl.multiple_of({pointer}, {'[16, 16]' if address else 16})" if aligned else pointer

    def _is_listed(self, buffer: Buffer) -> bool:
        return buffer.role == Role.GRAD and self.program.walk.is_sparse

    def _all_aligned(self) -> str:
        addresses = [self.addresses[x] for x in self.elements if not self._is_listed(x)]
        return f"(({' | '.join([*addresses, 'chunk * 0'])}) % 16 == 0)"

    def _flat(self) -> None:
        size = LINES * BLOCK
        self.line(f"start = (chunk - first) * {size}")
        self.line(f"offset = line * {BLOCK} + lane")
        # Only unmasked loads from addresses declared aligned become 16 bytes wide.
        for whole in (True, False):
            header = f"if (start + {size} <= count) & {self._all_aligned()}" if whole else "else"
            with self.block(header):
                places = {
                    x: self.let(f"{self._pointer(x, whole)} + start + offset")
                    for x in self.elements
                }
                mask = "None" if whole else self.let("start + offset < count")
                lines = "None" if whole else self.let(f"start + line * {BLOCK} < count")
                self._tile(places, mask, lines, "start + offset", f"start // {BLOCK} + line")
                for i, store in enumerate(self.folds):
                    self._leave_partial(i, self._term(store.value, store.neutral, mask))

    def _rows(self) -> None:
        self.line(f"position = (chunk - first) * {LINES} + line")
        self.line("active = position < count")
        if not self.program.walk.is_sparse:
            self.line("row = position")
        else:
            self.line("listed = ids.to(tl.pointer_type(tl.int64))")
            self.line("row = tl.load(listed + position, active, other=-1)")
            self.line("before = tl.load(listed + position - 1, active & (position > 0), other=-1)")
            # The first position of an id does all the work of that row.
            self.line("active = active & (row != before) & (row >= 0) & (row < rows)")
        if self.program.walk != Walk.EACH_ENTRY:
            self._row()
            return
        with self.block("while tl.max(active.to(tl.int32)) > 0"):
            self._row()
            self.line("tl.debug_barrier()")
            self.line("position += 1")
            self.line("active = active & (position < count)")
            self.line("active = active & (tl.load(listed + position, active, other=-1) == row)")

    def _row(self) -> None:
        def place(buffer: Buffer) -> str:
            return (
                f"{self._pointer(buffer)} + {'position' if buffer.role == Role.SCRATCH else 'row'}"
            )

        self.compute((Extent.ROW,), lambda x: f"tl.load({place(x.attr[0])}, active, other=0)")
        running = {
            store: self.let(f"neutral({store.fold!r}, {LINES}, {BLOCK})")
            for store in self.stage.stores
            if store.fold
        }
        aligned, gradient = f"(width % {BLOCK} == 0) & {self._all_aligned()}", None
        if any(map(self._is_listed, self.elements)):
            listed = "sources.to(tl.pointer_type(tl.int64)) + position"
            gradient = self.let(f"tl.load({listed}, active, other=0)")
            aligned += f" & (tl.max({gradient} % 16) == 0)"
        self.line(f"blocks = (width + {BLOCK - 1}) // {BLOCK}")
        for whole in (True, False):
            with self.block(f"if {aligned}" if whole else "else"):
                self._columns(whole, gradient, running)
        if stores := self.stage.plain_stores(Extent.ROW):
            self.line("tl.debug_barrier()")  # many threads load a row's value, and one stores it
        for store in stores:
            self.line(f"tl.store({place(store.buffer)}, {self.names[store.value]}, active)")
        for store in self.stage.folds(Extent.ROW):
            folded = f"fold({store.fold!r}, {running[store]}, 1)[:, None]"
            self.line(f"tl.store({place(store.buffer)}, {folded}, active)")
        for i, store in enumerate(self.folds):
            self._leave_partial(i, running[store])

    def _columns(self, whole: bool, gradient: str | None, running: dict[Store, str]) -> None:
        """Goes along the rows, a block at a time. `whole` rows are aligned and end with a block."""
        first = self.let(f"row * blocks * {BLOCK}" if whole else "row * width")
        self.line("block = blocks * 0")  # Triton 3.6 cannot interpret a range up to a value
        with self.block("while block < blocks"):
            column = self.let(f"block * {BLOCK} + lane")
            mask = "active" if whole else self.let(f"active & ({column} < width)")
            places = {
                x: self.let(
                    f"{self._pointer(x, whole, gradient)} + {column}"
                    if self._is_listed(x)
                    else f"{self._pointer(x, whole)} + {first} + {column}"
                )
                for x in self.elements
            }
            self._tile(places, mask, "active", f"{first} + {column}", "row * blocks + block")
            for store, name in running.items():
                term = self._term(store.value, store.neutral, mask)
                self.line(f"{name} = combine({store.fold!r}, {name}, {term})")
            self.line("block += 1")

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
            if node.op == "block_max":
                return f"tl.max({self._term(node.args[0], 0, mask)}, 1)[:, None]"
            buffer = node.attr[0]
            masking = "" if masks[buffer] == "None" else f", {masks[buffer]}, other=0"
            return f"tl.load({places[buffer]}{masking}).to({_type(node.dtype)})"

        self.compute((Extent.BLOCK, Extent.ELEMENT), special)
        if self.stage.plain_stores(Extent.BLOCK):
            self.line("tl.debug_barrier()")  # many threads load a block's value, and one stores it
        for store in self.stage.plain_stores(Extent.BLOCK, Extent.ELEMENT):
            value = f"{self.names[store.value]}.to({_type(store.buffer.dtype)})"
            self.line(f"tl.store({places[store.buffer]}, {value}, {masks[store.buffer]})")

    def _term(self, node: Node, neutral: float, mask: str) -> str:
        """A whole tile of the node, neutral where the mask is off."""
        value = self.names[node]
        if mask != "None":
            value = self.let(f"tl.where({mask}, {value}, {_constant(neutral, node.dtype)})")
        return f"tl.broadcast_to({value}, ({LINES}, {BLOCK}))"

    def _leave_partial(self, i: int, tile: str) -> None:
        place = f"partials + chunk * {len(self.folds)} + {i}"
        self.line(f"tl.store({place}, fold({self.folds[i].fold!r}, {tile}, None))")
