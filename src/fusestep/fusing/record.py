"""Work that has been written down and not yet done, and the tensors that it reads and writes."""

from __future__ import annotations

import weakref
from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from fusestep.backends.launcher import Matrix
from fusestep.fusing.operations import DTYPES, Operation
from fusestep.fusing.programs import Operand, Signature
from fusestep.fusing.reductions import Reduction
from fusestep.fusing.running import Programs, Work
from fusestep.host import torch_private
from fusestep.language.graph import BOOL, F64, Extent
from fusestep.parameters.memory import Form, dense_strides, is_backed

_MOST_OPERATIONS, _MOST_TENSORS = 300, 40  # in one kernel


class Order(NamedTuple):
    """How a tensor's elements lie. Work is done on flat memory, so its tensors must lie alike."""

    device: torch.device
    numel: int
    permuted: tuple[torch.Size, tuple[int, ...]] | None  # shape and strides, unless contiguous


class Value:
    """What an operation gives for earlier values and numbers, or with none what memory holds."""

    __slots__ = ("arguments", "extent", "memory", "operation")
    memory: Tensor
    extent: Extent

    def __init__(self, operation: Operation | None, arguments: Sequence[Any]) -> None:
        self.operation, self.arguments = operation, arguments

    @classmethod
    def held_in(cls, memory: Tensor, extent: Extent = Extent.ELEMENT) -> Value:
        value = cls(None, ())
        value.memory, value.extent = memory, extent
        return value


class Cell:
    """A tensor's elements, under all of its names. A result has no memory until it is needed."""

    __slots__ = ("component", "dtype", "end", "held", "stand_in", "start", "storage", "value")
    stand_in: weakref.ref[Tensor]  # of a result: the tensor that the step was given for it
    storage: torch.UntypedStorage  # and that one's, which all its aliases share

    def __init__(self, component: Component, value: Value, dtype: torch.dtype) -> None:
        self.component: Component | None = component  # until that has run
        self.value, self.dtype = value, dtype
        self.held: Any = None  # the value in its memory, if it has any
        self.start = self.end = 0
        component.cells.append(self)

    @property
    def is_pending(self) -> bool:
        return self.value is not self.held


class Component:
    """Cells whose work is connected, and so becomes one kernel."""

    __slots__ = ("cells", "operations", "order", "rows", "tensors")

    def __init__(self, order: Order) -> None:
        self.order, self.cells = order, list[Cell]()
        self.operations = self.tensors = 0
        self.rows = 0  # once a value for each row or column has fixed that


class Record:
    def __init__(self, programs: Programs) -> None:
        self._programs = programs
        self.components: dict[Component, None] = {}
        self._by_id: dict[int, tuple[weakref.ref[Tensor], Cell]] = {}
        self._by_address: dict[int, Cell] = {}
        self._results: dict[int, Cell] = {}  # by the address of their stand-ins
        self._addresses: list[int] = []  # sorted; the cells' memory never overlaps
        self.runs = 0

    def known(self, tensor: Tensor) -> Cell | None:
        found = self._by_id.get(id(tensor))
        return found[1] if found and found[0]() is tensor and found[1].component else None

    def is_stand_in(self, tensor: Tensor) -> bool:
        return tensor.layout == torch.strided and tensor.data_ptr() in self._results

    def meeting(self, tensor: Tensor) -> list[Cell]:
        """The cells that a plain, strided tensor may share elements with."""
        if known := self.known(tensor):
            return [known]
        start, found = tensor.data_ptr(), []
        if result := self._results.get(start):
            return [result]
        end = start + (tensor.nbytes if tensor.is_contiguous() else Form.of(tensor).span)
        index = bisect_left(self._addresses, end) - 1
        while index >= 0 and (cell := self._by_address[self._addresses[index]]).end > start:
            found.append(cell)
            index -= 1
        return found

    def cell_of(self, tensor: Tensor) -> Cell | None:
        """None for one that kernels cannot take. It runs the work on any that overlap this one."""
        if cell := self.known(tensor):
            return cell
        if (order := order_of(tensor)) is None:
            return None
        start, others = tensor.data_ptr(), self.meeting(tensor)
        cell = self._results.get(start) or self._by_address.get(start)
        if not (
            cell and cell.component and (cell.component.order, cell.dtype) == (order, tensor.dtype)
        ):
            self.run(x.component for x in others)
            if not is_backed(tensor):
                return None
            start = tensor.data_ptr()
            # An alias, since the tensor itself may be given other memory, or be dropped.
            memory = tensor.data.as_strided_((order.numel,), (1,))
            cell = Cell(self.new_component(order), Value.held_in(memory), tensor.dtype)
            cell.held, cell.start, cell.end = cell.value, start, start + memory.nbytes
            cell.component.tensors = 1  # type: ignore[union-attr]
            self._by_address[start] = cell
            insort(self._addresses, start)
        self._by_id[id(tensor)] = weakref.ref(tensor), cell
        return cell

    def new_component(self, order: Order) -> Component:
        self.components[component := Component(order)] = None
        return component

    def joined(self, components: Sequence[Component], rows: int = 0) -> Component | None:
        """One for a new operation on all of these. If they do not fit one kernel, they are run."""
        first = components[0]
        others = dict.fromkeys(x for x in components if x is not first) if components[1:] else ()
        operations, tensors, rows = first.operations, first.tensors, rows or first.rows
        fits = first.rows in (0, rows)
        for other in others:
            operations, tensors = operations + other.operations, tensors + other.tensors
            rows = rows or other.rows
            fits &= other.rows in (0, rows)
        if not fits or operations > _MOST_OPERATIONS or tensors > _MOST_TENSORS:
            self.run(components)
            return None
        for other in others:
            del self.components[other]
            for cell in other.cells:
                cell.component = first
            first.cells += other.cells
        first.operations, first.tensors, first.rows = operations + 1, tensors, rows
        return first

    def stand_in(
        self, component: Component, value: Value, dtype: torch.dtype, shape: Any
    ) -> Tensor:
        """A plain tensor whose storage is too small. That grows if anything outlives the record."""
        device, _, permuted = component.order
        strides = permuted[1] if permuted else dense_strides(shape)
        tensor = torch_private.unbacked(
            torch.empty(1, dtype=dtype, device=device), shape, strides, 0
        )
        cell = self._results[start := tensor.data_ptr()] = Cell(component, value, dtype)
        cell.stand_in, cell.storage, cell.start = (
            weakref.ref(tensor),
            tensor.untyped_storage(),
            start,
        )
        self._by_id[id(tensor)] = cell.stand_in, cell
        return tensor

    def reduced(self, cell: Cell, reduction: Reduction, rows: int) -> Tensor | None:
        """In float64. The work stays recorded, since storing its temporaries would cost more."""
        assert cell.component
        order, own_rows = cell.component.order, cell.component.rows
        if rows and own_rows not in (0, rows):
            return None
        rows = rows or own_rows or 1
        count = {Extent.ROW: rows, Extent.COLUMN: order.numel // rows}.get(reduction.extent, 1)
        result = torch.empty(count, dtype=F64, device=order.device)
        target = Value.held_in(result, reduction.extent)
        work = _work_for([(target, cell.value)], Matrix(rows, order.numel // rows), reduction)
        return result if self._programs.run([work]) else None

    def run(self, components: Iterable[Component | None]) -> None:
        """Does their work. Results that something still refers to become real tensors."""
        chosen = [x for x in dict.fromkeys(components) if x and x in self.components]
        works = []
        for component in chosen:
            del self.components[component]
            if stores := _stores_of(component):
                rows = component.rows or 1
                works.append(_work_for(stores, Matrix(rows, component.order.numel // rows)))
            for cell in component.cells:
                if cell.held is None:
                    del self._results[cell.start], cell.storage
                else:
                    del self._by_address[cell.start]
                    del self._addresses[bisect_left(self._addresses, cell.start)]
                cell.component = cell.value = cell.held = None  # type: ignore[assignment]
        self.runs += bool(chosen)
        self._programs.run(works)

    def run_what_holds_memory(self) -> None:
        """Frees the temporaries that only the record keeps alive."""
        self.run([x for x in self.components if any(map(_is_abandoned, x.cells))])


def order_of(tensor: Tensor) -> Order | None:
    form = Form.of(tensor)
    if form.is_lazy or form.dtype not in DTYPES or form.sparse_dims is not None:
        return None
    if tensor.is_inference():
        return None
    if tensor.is_contiguous():
        return Order(form.device, tensor.numel(), None)
    is_dense = form.strides == dense_strides(form.shape, like=form.strides)
    return Order(form.device, tensor.numel(), (tensor.shape, form.strides)) if is_dense else None


def _is_abandoned(cell: Cell) -> bool:
    """Whether nothing else has its memory, which is PyTorch's own to give away."""
    if cell.held is None:
        return False
    if torch_private.users_of(storage := (memory := cell.held.memory).untyped_storage()) > 1:
        return False
    is_shared = memory.is_cpu and storage.is_shared()
    return bool(storage.resizable() and storage.nbytes() == memory.nbytes and not is_shared)


def _stores_of(component: Component) -> list[tuple[Value, Value]]:
    """Each memory that changes, with its value."""
    stores, spare, results = [], list[Cell](), []
    for cell in component.cells:
        if cell.held is None:
            results += [cell] if torch_private.users_of(cell.storage) else []
        elif _is_abandoned(cell):
            spare.append(cell)
        elif cell.is_pending:
            stores.append((cell.held, cell.value))
    homes = (_home_for(cell, component.order, spare) for cell in results)
    return stores + [
        (x, its.value) for x, its in zip(homes, results, strict=True) if its.value is not x
    ]


def _home_for(result: Cell, order: Order, spare: list[Cell]) -> Value:
    """State that is rebound at each step takes over the memory of the tensor that it replaces."""
    tensor, old = result.stand_in(), next((x for x in spare if x.dtype == result.dtype), None)
    if old and tensor is not None and torch_private.users_of(result.storage) == 1:
        spare.remove(old)
        tensor.data = old.held.memory.as_strided(tensor.shape, tensor.stride())
        return cast(Value, old.held)
    result.storage.resize_(order.numel * result.dtype.itemsize)
    return Value.held_in(
        torch.empty(0, dtype=result.dtype, device=order.device).set_(result.storage)
    )


class _Numbering:
    """Of the operands, values and numbers of some work, in the order in which they are needed."""

    def __init__(self) -> None:
        self.operands: dict[Value, int] = {}
        self.instructions, self.numbers = list[Any](), list[Any]()
        self._places: dict[Value, int] = {}

    def operand(self, value: Value) -> int:
        return self.operands.setdefault(value, len(self.operands))

    def place(self, value: Value) -> int:
        if (place := self._places.get(value)) is not None:
            return place
        if value.operation is None:
            self.instructions.append(self.operand(value))
        else:
            own = [self.place(x) if type(x) is Value else None for x in value.arguments]
            self.numbers += [x for x in value.arguments if x is not None and type(x) is not Value]
            self.instructions.append((value.operation, *own))
        place = self._places[value] = len(self.instructions) - 1
        return place


def _work_for(
    stores: Sequence[tuple[Value, Value]], matrix: Matrix, reduction: Reduction | None = None
) -> Work:
    found = _Numbering()
    places = [found.place(value) for _, value in stores]
    targets = [found.operand(target) for target, _ in stores]
    memories = [x.memory for x in found.operands]
    signature = Signature(
        tuple(Operand(x.memory.dtype, x.extent) for x in found.operands),
        tuple(found.instructions),
        tuple(zip(targets, places, strict=True)),
        reduction,
    )
    tensors = [x.view(torch.int8) if x.dtype == BOOL else x for x in memories]
    return Work(signature, tensors, found.numbers, matrix)
