"""The eager back end: a program in plain PyTorch operations, and so the meaning of each."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fusestep.backends.launcher import Call, Launcher, Matrix, Shapes, SparseEntries
from fusestep.compiler.program import Program, Stage, Store, Walk
from fusestep.language.graph import BLOCK, F32, F64, I32, Buffer, Extent, Node, Role

_PIECE = 1 << 18  # elements at a time, which bounds the temporaries


def _shift_zeros_in(x: Tensor, bits: Tensor) -> Tensor:
    return (x >> bits) & ((1 << (8 * x.itemsize - bits)) - 1)


def _of_blocks(op: str, x: Tensor) -> Tensor:
    blocks = torch.nn.functional.pad(x, (0, -x.shape[1] % BLOCK)).reshape(len(x), -1, BLOCK)
    found = blocks.amax(2) if op == "block_max" else (blocks - 1 & 0x7FFF).amin(2) + 1 & 0x7FFF
    return found.repeat_interleave(BLOCK, 1)[:, : x.shape[1]]


_SAME_NAME = "add sub mul div fmod sqrt abs lt le eq ne exp expm1 log log1p pow sin cos tanh atan2"
_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME.split()},
    **{name: getattr(torch, f"bitwise_{name}") for name in ("and", "or", "xor")},
    "short_nan": lambda x: x.view(F32).masked_fill(x.view(F32).isnan(), torch.nan).view(x.dtype),
    "fma": lambda a, b, c: (a.double() * b.double() + c.double()).float(),
    "gate": lambda x, guide: x * (guide != 0),
    "low_product": lambda a, b: (a * b) & 0xFFFF,
    "select": torch.where,
    "shl": torch.bitwise_left_shift,
    "shr": _shift_zeros_in,
}


class _Piece(NamedTuple):
    """Some rows and columns of one tensor. Walked flat, a tensor is a single row."""

    shape: Matrix  # of the whole
    rows: Tensor | slice
    columns: slice
    positions: Tensor | slice  # of the rows in a listing
    size: tuple[int, int]


class _Listing(NamedTuple):
    ids: Tensor  # sorted
    places: Tensor  # of each id's gradient in the values
    values: Tensor


def _listing(entries: SparseEntries, rows: int, is_summed: bool, every_row: bool) -> _Listing:
    ids, values = entries.one_by_one()
    is_row = (ids >= 0) & (ids < rows)
    ids, values = ids[is_row], values[is_row]
    places = torch.arange(len(ids), device=ids.device)
    ids, places = ids.unique(return_inverse=True) if is_summed else (ids, places)
    sums = values.new_zeros(len(ids) + 1, values.shape[1], dtype=F64)  # the last stays zero
    sums.index_put_((places,), values.double(), accumulate=True)
    if every_row:
        is_unnamed = torch.ones(rows, dtype=torch.bool, device=ids.device)
        is_unnamed[ids] = False
        ids = torch.cat([ids, is_unnamed.nonzero()[:, 0]])
    ids, order = ids.sort(stable=True)
    return _Listing(ids, order.clamp(max=len(sums) - 1), sums.to(entries.sum_dtype))


class EagerLauncher(Launcher):
    name = "eager"

    def __init__(
        self, program: Program, device: torch.device, shapes: Shapes, scratch: Tensor | None = None
    ) -> None:
        self._tensors: dict[Buffer, Sequence[Tensor]] = {}
        self._listings: Sequence[_Listing] = ()
        self._constants: dict[Node, Tensor] = {}
        self._shapes = [Matrix(*shape) for shape in np.asarray(shapes).tolist()]
        super().__init__(program, device, shapes, scratch)

    def attach(self, buffer: Buffer, tensors: Sequence[Tensor]) -> None:
        self._tensors[buffer] = tensors

    def attach_at(self, buffer: Buffer, memory: Tensor, offsets: NDArray[np.int64]) -> None:
        self._tensors[buffer] = [memory.view(-1)[offset:] for offset in offsets.tolist()]

    def attach_entries(
        self, gradients: Sequence[SparseEntries], every_row: bool
    ) -> NDArray[np.int64]:
        is_summed = self.program.walk == Walk.SUMMED_ROWS
        pairs = zip(gradients, self._shapes, strict=True)
        self._listings = [_listing(x, shape.rows, is_summed, every_row) for x, shape in pairs]
        return np.array([len(listing.ids) for listing in self._listings])

    def release(self) -> None:
        borrowed = (Role.PARAM, Role.GRAD, Role.STATE)
        self._tensors = {x: its for x, its in self._tensors.items() if x.role not in borrowed}
        self._listings = ()

    def calls(self, index: int) -> list[Call]:
        return [functools.partial(self._interpret, index)]

    def _interpret(self, index: int) -> None:
        stage = self.program.stages[index]
        for tensor in range(len(self.shapes)):
            for store in stage.folds(Extent.TENSOR):
                self.scratch[tensor, store.slot].fill_(store.neutral)
            for store in stage.folds(Extent.COLUMN):
                self._columns(store.buffer, tensor).fill_(store.neutral)
            for piece in self._pieces(tensor) if stage.is_pass else [None]:
                values = self._evaluate(stage, tensor, piece)
                skip = values[stage.skip] if stage.skip else None
                for store in stage.stores:
                    self._store(store, values[store.value], skip, tensor, piece)

    def _pieces(self, tensor: int) -> Iterator[_Piece]:
        shape, everything = self._shapes[tensor], slice(None)
        if self.program.walk == Walk.FLAT:
            shape = Matrix(1, shape.rows * shape.width)
            for start in range(0, shape.width, _PIECE):
                size = (1, min(_PIECE, shape.width - start))
                yield _Piece(shape, everything, slice(start, start + size[1]), everything, size)
        else:
            columns, many = slice(0, shape.width), max(_PIECE // max(shape.width, 1), 1)
            for rows, positions in self._rounds(tensor):
                for some, places in zip(rows.split(many), positions.split(many), strict=True):
                    if len(some):
                        yield _Piece(shape, some, columns, places, (len(some), shape.width))

    def _rounds(self, tensor: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Rows, and their positions, in rounds within which no row comes twice."""
        if not self.program.walk.is_sparse:
            rows = torch.arange(self._shapes[tensor].rows, device=self.device)
            yield rows, rows
            return
        ids = self._listings[tensor].ids
        first, end = torch.searchsorted(ids, ids), torch.searchsorted(ids, ids, right=True)
        positions = first.unique()
        while len(positions):
            yield ids[positions], positions
            positions = (positions + 1)[positions + 1 < end[positions]]

    def _evaluate(self, stage: Stage, tensor: int, piece: _Piece | None) -> dict[Node, Tensor]:
        values: dict[Node, Tensor] = {}
        for node in stage.nodes:
            args = [values[arg] for arg in node.args]
            match node.op:
                case "const":
                    value = self._constant(node)
                case "load":
                    buffer, slot = node.attr
                    value = self._load(buffer, slot, tensor, piece).to(node.dtype, copy=True)
                case "cast":
                    value = args[0].to(node.dtype)
                case "bitcast":
                    value = args[0].view(node.dtype)
                case "ramp":
                    assert piece
                    value = args[0] + args[1] * self._index(piece)
                case "block_max_below":
                    assert piece
                    below = args[0] * (args[0] < args[1])
                    value = _of_blocks("block_max", below.expand(piece.size))
                case "block_max" | "block_min":
                    assert piece
                    value = _of_blocks(node.op, args[0].expand(piece.size))
                case _:
                    value = _OPERATIONS[node.op](*args)
            values[node] = value
        return values

    def _constant(self, node: Node) -> Tensor:
        if node not in self._constants:
            self._constants[node] = torch.full((), node.attr, dtype=node.dtype, device=self.device)
        return self._constants[node]

    def _index(self, piece: _Piece) -> Tensor:
        columns = torch.arange(piece.columns.start, piece.columns.stop, device=self.device)
        rows = 0 if isinstance(piece.rows, slice) else piece.rows[:, None]
        return (rows * piece.shape.width + columns).to(I32)

    def _columns(self, buffer: Buffer, tensor: int) -> Tensor:
        _, width, matrices = self._shapes[tensor]
        return _flat(self._tensors[buffer][tensor])[: matrices * width].view(matrices, width)

    def _place(
        self, buffer: Buffer, slot: int, tensor: int, piece: _Piece | None
    ) -> tuple[Tensor, tuple[Tensor | slice | int, ...]]:
        """The buffer's memory, and the index of the piece in it."""
        memory = _flat(self._tensors[buffer][tensor])
        if piece is None or buffer.extent <= Extent.TENSOR:
            return memory, (slot,)
        if buffer.extent == Extent.ROW:
            rows = piece.positions if buffer.role == Role.SCRATCH else piece.rows
            return memory[:, None], (rows,)
        count, width, matrices = piece.shape
        if buffer.extent in (Extent.MATRIX, Extent.COLUMN):
            assert isinstance(piece.rows, Tensor)
            own = (
                memory[:, None] if buffer.extent == Extent.MATRIX else self._columns(buffer, tensor)
            )
            return own, (piece.rows // (count // matrices),)
        columns = piece.columns
        if buffer.extent == Extent.BLOCK:
            columns = slice(columns.start // BLOCK, -(-columns.stop // BLOCK))
            width = -(-width // BLOCK)
        return memory[: count * width].view(count, width), (piece.rows, columns)

    def _load(self, buffer: Buffer, slot: int, tensor: int, piece: _Piece | None) -> Tensor:
        if piece and buffer.role == Role.GRAD and self.program.walk.is_sparse:
            listing = self._listings[tensor]
            return listing.values[listing.places[piece.positions]]
        memory, at = self._place(buffer, slot, tensor, piece)
        if piece and buffer.extent == Extent.BLOCK:
            return memory[at].repeat_interleave(BLOCK, 1)[:, : piece.size[1]]
        return memory[at]

    def _store(
        self, store: Store, value: Tensor, skip: Tensor | None, tensor: int, piece: _Piece | None
    ) -> None:
        memory, at = self._place(store.buffer, store.slot, tensor, piece)
        if piece and store.buffer.extent == Extent.COLUMN:  # only reductions are stored so
            (matrices,), terms = at, value.expand(piece.size)
            assert isinstance(matrices, Tensor)
            if store.fold == "sum":
                memory.index_put_((matrices,), terms, accumulate=True)
            else:
                memory.scatter_reduce_(0, matrices[:, None].expand(piece.size), terms, "amax")
            return
        if piece and store.fold:
            fold = functools.partial(torch.sum if store.fold == "sum" else torch.amax, keepdim=True)
            padded = torch.nn.functional.pad(value.expand(piece.size), (0, 1), value=store.neutral)
            value = fold(padded, 1)
            if store.buffer.extent == Extent.TENSOR:
                value = fold(torch.cat([value[:, 0], memory[at][None]]), 0)[0]
        elif piece and store.buffer.extent == Extent.BLOCK:
            value = value.expand(piece.size)[:, ::BLOCK]
        value = value.to(memory.dtype)
        memory[at] = value if skip is None else torch.where(skip, memory[at], value)

    @classmethod
    def code(cls, program: Program, index: int) -> str:
        stage = program.stages[index]
        names = {node: f"v{i}" for i, node in enumerate(stage.nodes)}

        def place(buffer: Buffer, slot: int) -> str:
            return f"{buffer.role.value}[{buffer.name!r}, {slot}]"

        def text(node: Node) -> str:
            if node.op in ("const", "load"):
                return place(*node.attr) if node.op == "load" else repr(node.attr)
            return f"{node.op}({', '.join(names[arg] for arg in node.args)})"

        lines = [f"{names[node]}: {node.dtype} = {text(node)}" for node in stage.nodes]
        lines += [
            f"{place(x.buffer, x.slot)} = {x.fold or ''}({names[x.value]})" for x in stage.stores
        ]
        return "\n".join(lines)


def _flat(tensor: Tensor) -> Tensor:
    """A dense tensor's numbers in the order of its memory, with bfloat16 as bits."""
    tensor = tensor.detach()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    return tensor.view(-1).view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor.view(-1)
