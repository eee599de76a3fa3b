"""Work that has been written down and not yet done, and the tensors that it reads and writes."""

from __future__ import annotations

import weakref
from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from fusestep.backends.launcher import Matrix
from fusestep.fusing.operations import DTYPES
from fusestep.fusing.reductions import Reduction
from fusestep.fusing.running import Programs
from fusestep.fusing.values import Value, work_for
from fusestep.host import modes, torch_private
from fusestep.language.graph import F64, Extent
from fusestep.parameters.memory import Form, dense_strides, is_backed

_MOST_OPERATIONS, _MOST_TENSORS = 300, 40  # in one kernel


class Order(NamedTuple):
    """How a tensor's elements lie. Work is done on flat memory, so its tensors must lie alike."""

    device: torch.device
    numel: int
    permuted: tuple[torch.Size, tuple[int, ...]] | None  # shape and strides, unless contiguous


class Cell:
    """A tensor's elements, under all of its names. A result has no memory until it is needed."""

    __slots__ = ("component", "dtype", "end", "held", "stand_ins", "start", "storage", "value")
    stand_ins: list[weakref.ref[Tensor]]  # of a result: the tensors that the step has for it
    storage: torch.UntypedStorage  # which they share

    def __init__(self, component: Component, value: Value, dtype: torch.dtype, start: int) -> None:
        self.component: Component | None = component  # until that has run
        self.value, self.dtype = value, dtype
        self.held: Any = None  # the value in its memory, if it has any
        self.start = self.end = start
        component.cells.append(self)

    @property
    def is_pending(self) -> bool:
        return self.value is not self.held

    def live_stand_ins(self) -> list[Tensor]:
        tensors = {id(x): x for ref in self.stand_ins if (x := ref()) is not None}
        return [x for x in tensors.values() if x.untyped_storage() is self.storage]


class Component:
    """Cells whose work is connected, and so becomes one kernel."""

    __slots__ = ("cells", "operations", "order", "rows", "tensors")

    def __init__(self, order: Order) -> None:
        self.order = order
        self.cells: list[Cell] = []
        self.operations = self.tensors = 0
        self.rows = 0  # once a value for each row or column has fixed that

    def matrix(self, rows: int = 0) -> Matrix:
        rows = rows or self.rows or 1
        return Matrix(rows, self.order.numel // rows)


class Record:
    def __init__(self, programs: Programs, devices: set[torch.device]) -> None:
        """It takes only tensors on these devices."""
        self._programs, self._devices = programs, devices
        self.components: dict[Component, None] = {}
        self._by_id: dict[int, tuple[weakref.ref[Tensor], Cell]] = {}
        self._by_address: dict[int, Cell] = {}
        self._results: dict[int, Cell] = {}  # by the address of their stand-ins
        self._addresses: list[int] = []  # sorted; the cells' memory never overlaps

    def _known(self, tensor: Tensor) -> Cell | None:
        found = self._by_id.get(id(tensor))
        return found[1] if found and found[0]() is tensor and found[1].component else None

    def named(self, tensor: Tensor) -> Tensor:
        """Takes note of a tensor that has just become an alias of another."""
        self._by_id.pop(id(tensor), None)
        if self._results and (result := self._results.get(tensor.data_ptr())):
            result.stand_ins.append(weakref.ref(tensor))
        return tensor

    def meeting(self, tensor: Tensor) -> list[Cell]:
        """The cells that a plain, strided tensor may share elements with."""
        start, found = tensor.data_ptr(), []
        if result := self._results.get(start):
            return [result]
        end = start + (tensor.nbytes if tensor.is_contiguous() else Form.of(tensor).span)
        index = bisect_left(self._addresses, end) - 1
        while index >= 0 and (cell := self._by_address[self._addresses[index]]).end > start:
            found.append(cell)
            index -= 1
        return found

    def order_for(self, device: torch.device, shape: torch.Size) -> Order | None:
        return Order(device, shape.numel(), None) if device in self._devices else None

    def order_of(self, tensor: Tensor) -> Order | None:
        """None for one that kernels cannot take."""
        form = Form.of(tensor)
        if form.is_lazy or form.dtype not in DTYPES or form.sparse_dims is not None:
            return None
        order = self.order_for(form.device, tensor.shape)
        if order is None or tensor.is_contiguous():
            return order
        is_dense = form.strides == dense_strides(form.shape, like=form.strides)
        return order._replace(permuted=(tensor.shape, form.strides)) if is_dense else None

    def cell_of(self, tensor: Tensor) -> Cell | None:
        """None for one that kernels cannot take. It runs the work on any that overlap this one."""
        if cell := self._known(tensor):
            return cell
        if (order := self.order_of(tensor)) is None:
            return None
        if tensor.is_inference() and not torch.is_inference_mode_enabled():
            return None  # PyTorch refuses to write to it
        start = tensor.data_ptr()
        cell = self._results.get(start) or self._by_address.get(start)
        component = cell and cell.component
        if not (cell and component and (component.order, cell.dtype) == (order, tensor.dtype)):
            self.run([x.component for x in self.meeting(tensor)])
            if not is_backed(tensor):
                return None
            cell = self._new_cell(tensor, order)
        self._by_id[id(tensor)] = weakref.ref(tensor), cell
        return cell

    def _new_cell(self, tensor: Tensor, order: Order) -> Cell:
        # An alias, since the tensor itself may be given other memory, or be dropped.
        memory = tensor.data.as_strided_((order.numel,), (1,))
        component, start = self.new_component(order), memory.data_ptr()
        cell = self._by_address[start] = Cell(component, Value.held_in(memory), tensor.dtype, start)
        cell.held, cell.end, component.tensors = cell.value, start + memory.nbytes, 1
        insort(self._addresses, start)
        return cell

    def new_component(self, order: Order) -> Component:
        self.components[component := Component(order)] = None
        return component

    def joined(self, components: Sequence[Component], rows: int = 0) -> Component | None:
        """One for a new operation on all of these. If they do not fit one kernel, they are run."""
        first, *others = dict.fromkeys(components)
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
        self, component: Component, value: Value, dtype: torch.dtype, shape: Any, strides: Any
    ) -> Tensor:
        """A plain tensor whose storage is too small. That grows if anything outlives the record."""
        one = torch.empty(1, dtype=dtype, device=component.order.device)
        tensor, start = torch_private.unbacked(one, tuple(shape), strides, 0), one.data_ptr()
        cell = self._results[start] = Cell(component, value, dtype, start)
        cell.stand_ins, cell.storage = [weakref.ref(tensor)], tensor.untyped_storage()
        self._by_id[id(tensor)] = cell.stand_ins[0], cell
        return tensor

    def reduced(self, cell: Cell, reduction: Reduction, rows: int) -> Tensor | None:
        """In float64. The work stays recorded, since storing its temporaries would cost more."""
        assert cell.component
        if rows and cell.component.rows not in (0, rows):
            return None
        matrix = cell.component.matrix(rows)
        count = {Extent.ROW: matrix.rows, Extent.COLUMN: matrix.width}.get(reduction.extent, 1)
        with modes.plainly():
            result = torch.empty(count, dtype=F64, device=cell.component.order.device)
            store = Value.held_in(result, reduction.extent), cell.value
            return result if self._programs.run([work_for([store], matrix, reduction)]) else None

    def run(self, components: Iterable[Component | None]) -> None:
        """Does their work. Results that something still refers to become real tensors."""
        if not (chosen := [x for x in dict.fromkeys(components) if x and x in self.components]):
            return
        works, errors = [], list[Exception]()
        with modes.plainly():
            for component in chosen:
                if stores := _stores_of(component, errors):
                    works.append(work_for(stores, component.matrix()))
                self._forget(component)
            self._programs.run(works)
        if errors:
            raise errors.pop()

    def _forget(self, component: Component) -> None:
        del self.components[component]
        for cell in component.cells:
            if cell.held is None:
                del self._results[cell.start], cell.storage
            else:
                del self._by_address[cell.start]
                del self._addresses[bisect_left(self._addresses, cell.start)]
            cell.component = cell.value = cell.held = None  # type: ignore[assignment]

    def run_what_holds_memory(self) -> None:
        """Frees the temporaries that only the record keeps alive."""
        self.run([x for x in self.components if any(map(_is_abandoned, x.cells))])


def _is_abandoned(cell: Cell) -> bool:
    """Whether nothing else has its memory, which is PyTorch's own to give away."""
    if cell.held is None:
        return False
    if torch_private.users_of(storage := (memory := cell.held.memory).untyped_storage()) > 1:
        return False
    is_shared = memory.is_cpu and storage.is_shared()
    return bool(storage.resizable() and storage.nbytes() == memory.nbytes and not is_shared)


def _stores_of(component: Component, errors: list[Exception]) -> list[tuple[Value, Value]]:
    """Each memory that changes, with its value."""
    stores, spare, results = [], list[Cell](), []
    for cell in component.cells:
        if cell.held is None:
            results += [cell] if torch_private.users_of(cell.storage) else []
        elif _is_abandoned(cell):
            spare.append(cell)
        elif cell.is_pending:
            stores.append((cell.held, cell.value))
    for result in results:
        try:
            stores.append((_home_for(result, component.order, spare), result.value))
        except (RuntimeError, MemoryError) as error:  # out of memory: no stand-in may stay
            errors.append(error)
            for tensor in result.live_stand_ins():
                tensor.data = tensor.new_empty(0)
    return stores


def _home_for(result: Cell, order: Order, spare: list[Cell]) -> Value:
    """State that is rebound at each step takes over the memory of the tensor that it replaces."""
    tensors = result.live_stand_ins()
    old = next((x for x in spare if x.dtype == result.dtype), None)
    can_move = old and len(tensors) == torch_private.users_of(result.storage)
    if old and can_move and not any(map(Tensor.is_inference, [old.held.memory, *tensors])):
        spare.remove(old)
        for tensor in tensors:
            tensor.data = old.held.memory.as_strided(tensor.shape, tensor.stride())
        return cast(Value, old.held)
    result.storage.resize_(order.numel * result.dtype.itemsize)
    empty = torch.empty(0, dtype=result.dtype, device=order.device)
    return Value.held_in(empty.set_(result.storage))
