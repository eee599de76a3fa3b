"""One lookup's bags in one table or several, and the autograd node that hands on their gradient."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusestep.backends.launcher import SparseEntries
from fusestep.host import torch_private
from fusestep.host.recycling import Recycler
from fusestep.tables.gradients import LookupGradient, as_coo, is_bound_for_grad

selections: Counter[int] = Counter()  # by a weight's id: a lookup's backward needs the same rows


class Pooling(NamedTuple):
    """How a table treats its bags."""

    mode: str
    padding_idx: int | None
    sparse: bool

    @classmethod
    def of(cls, module: Any) -> Pooling:
        """Only the constructor counts a negative padding from the end."""
        index = module.padding_idx
        index = index + module.weight.shape[0] if index is not None and index < 0 else index
        return cls(getattr(module, "mode", "sum"), index, module.sparse)


class BagInputs(NamedTuple):
    """Bags that come table by table."""

    ids: Tensor  # flat
    bounds: Sequence[int]  # where each table's ids start, and where the last one's end
    samples: int
    starts: Tensor | None  # of each bag, unless all have one size
    scales: Tensor | None

    def by_table(self, flat: Tensor) -> Sequence[Tensor]:
        if len(self.bounds) == 2:
            return [flat]
        return flat.split_with_sizes([end - start for start, end in pairwise(self.bounds)])


class Memory:
    """For what each lookup in several tables makes. One table's are too small to gain."""

    def __init__(self) -> None:
        self.ids, self.places, self.output, self.grad = (Recycler() for _ in range(4))


class Bags:
    """Copies what a lookup's backward needs, since a loader may fill the same memory again."""

    def __init__(
        self, batch: BagInputs, poolings: Sequence[Pooling], memory: Memory | None = None
    ) -> None:
        ids, bounds, samples, starts, scales = batch
        if memory:
            ids = memory.ids.empty(ids.shape, torch.long, ids.device).copy_(ids)
        else:
            ids = ids.to(torch.long, copy=True)
        scales = None if scales is None else scales.detach().clone()
        self.batch = BagInputs(ids, bounds, samples, None, scales)
        self.poolings, self._memory = poolings, memory
        self._places: Tensor | None = None  # where all tables have the same
        if starts is None:
            make = _regular if ids.is_cpu else _regular.__wrapped__
            self.edges, self._places = make(len(poolings), samples, bounds[-1], ids.device)
        else:
            self.edges = nn.functional.pad(starts.long(), (0, 1), value=bounds[-1])

    def entries(self, grad: Tensor, widths: Sequence[int]) -> list[SparseEntries]:
        """For each table."""
        batch, count = self.batch, len(widths)
        places = [self._places] * count if self._places is not None else self._ragged_places()
        scales = [None] * count if batch.scales is None else batch.by_table(batch.scales)
        found = map(
            SparseEntries, batch.by_table(batch.ids), self._parted(grad, widths), places, scales
        )
        return list(map(_pooled, found, self.poolings))

    def _parted(self, grad: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        """Copies, since the gradient's memory may be the user's."""
        if grad.requires_grad or not (self._memory and grad.is_cpu):
            parts = grad.split(widths, 1) if widths[1:] else [grad]
            return [x.clone(memory_format=torch.contiguous_format) for x in parts]
        empty = self._memory.grad.empty
        if len(set(widths)) == 1:
            by_table = grad.unflatten(1, (len(widths), widths[0])).transpose(0, 1)
            return empty(by_table.shape, grad.dtype, grad.device).copy_(by_table).unbind()
        rooms = empty([grad.numel()], grad.dtype, grad.device).split(
            [len(grad) * x for x in widths]
        )
        pairs = zip(rooms, grad.split(widths, 1), strict=True)
        return [room.view(its.shape).copy_(its) for room, its in pairs]

    def _ragged_places(self) -> Sequence[Tensor]:
        """Each id's sample, which rises with each bag and falls back to zero with each table."""
        batch, starts = self.batch, self.edges[1:-1]
        rises = torch.ones_like(starts)
        rises[batch.samples - 1 :: batch.samples or 1].sub_(batch.samples)
        empty = self._memory.places.empty if self._memory else torch.empty
        places = empty([len(batch.ids) + 1], dtype=torch.long, device=starts.device)
        return batch.by_table(places.zero_().index_add_(0, starts, rises).cumsum_(0)[:-1])


@functools.lru_cache(32)
def _regular(tables: int, samples: int, ids: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The edges of the bags, and the sample of each of a table's ids.

    They are kept on the CPU alone, where no stream or graph has a claim on the memory.
    """
    size = ids // max(tables * samples, 1)
    with torch.inference_mode(False):
        places = torch.arange(samples, device=device)[:, None].expand(samples, size).flatten()
        return torch.arange(tables * samples + 1, device=device) * size, places


def _pooled(entries: SparseEntries, pooling: Pooling) -> SparseEntries:
    ids, values, places = entries[:3]
    if pooling.padding_idx is not None:
        entries = entries._replace(ids=(ids := ids.masked_fill(ids == pooling.padding_idx, -1)))
    if pooling.mode != "mean":
        return entries
    assert places is not None
    sizes = ids.new_zeros(len(values)).index_add_(0, places, (ids >= 0).long()).clamp_(min=1)
    return entries._replace(values=values.mul_(sizes.to(values.dtype).reciprocal_()[:, None]))


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bags: Bags, output: list[Tensor], *weights: Tensor) -> Tensor:
        """The output comes in a list, since autograd would return an argument as a view."""
        ctx.bags, ctx.weights, ctx.shapes = bags, weights, [x.shape for x in weights]
        ctx.selections = [selections[id(x)] for x in weights]
        return output[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.selections != [selections[id(x)] for x in ctx.weights]:
            raise RuntimeError("select_rows() has moved a table's rows since it was looked up")
        entries = ctx.bags.entries(grad, [width for _, width in ctx.shapes])
        nodes = (node for node, _ in ctx.next_functions)
        return None, None, *map(_gradient, ctx.weights, ctx.shapes, entries, nodes)


def _gradient(
    weight: Tensor, shape: torch.Size, entries: SparseEntries, node: Any
) -> Tensor | None:
    """What autograd has to be given, which is nothing if the entries can go to `.grad`."""
    if node is None:  # it was frozen
        return None
    is_wanted = torch_private.has_gradient_hooks(weight) or not is_bound_for_grad(weight, node)
    if is_wanted or weight.shape != shape or not LookupGradient.accumulate(weight, entries):
        return as_coo(entries, shape)
    return None


# Callers have ruled out `torch.func`, which is all that `Function.apply` adds.
_apply: Callable[..., Tensor] = super(torch.autograd.Function, _Lookup).apply


def attached(output: Tensor, bags: Bags, weights: Sequence[Tensor]) -> Tensor:
    """The output of a lookup in the detached weights, as a result of the weights themselves."""
    if not output.requires_grad:
        return _apply(bags, [output], *weights)
    # PyTorch's own backward serves the samples' weights, and a term of zero the tables.
    return output + _apply(bags, [torch.full_like(output, -0.0)], *weights)
