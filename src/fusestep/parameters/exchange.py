"""Brings each sharded tensor of a batch together on one rank, its owner, and back again.

A mesh dimension that cuts the matrices takes one all-to-all each way, for the whole batch. Tensors
lie in scratch memory in the order of their owners, so what a pass writes is ready to be sent.
Tensors that are not sharded are the case of no such dimension.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from fusestep.host import torch_private
from fusestep.language.graph import Sides
from fusestep.language.shapes import Axes
from fusestep.language.trace import stack_shape
from fusestep.parameters import shards
from fusestep.parameters.layout import Layout

Shape = tuple[int, ...]


class _Cut(NamedTuple):
    """How one mesh dimension divides what the earlier ones have left of a tensor."""

    shape: Shape
    dim: int
    spans: tuple[tuple[range, ...], ...]  # for each rank; strided sharding gives it several

    def part(self, rank: int) -> Shape:
        return (
            *self.shape[: self.dim],
            sum(map(len, self.spans[rank])),
            *self.shape[self.dim + 1 :],
        )


class _Hop(NamedTuple):
    """One all-to-all towards the owners. Slices are of scratch memory."""

    group: Any
    parts: slice
    sent: list[int]  # elements, for each rank
    received: list[int]
    wholes: slice
    cuts: list[_Cut]  # of the tensors that come here


class Held(NamedTuple):
    """A tensor whose matrices this rank has whole."""

    member: int  # its place in the batch
    start: int
    stack: tuple[int, int, int]


def groups_of(layout: Layout) -> list[Any]:
    """Those that cut its matrices. One that deals out whole matrices needs no exchange."""
    return [group for axis, group in layout.groups if axis != Axes.MATRICES]


class Exchange:
    """Scratch memory starts with this rank's shards, at `offsets`, and has `size` elements."""

    def __init__(self, layouts: Sequence[Layout], sides: Sides) -> None:
        """For the parameters' matrices of these sides. All of a parameter's have one owner."""
        groups, stacked = groups_of(layouts[0]), layouts[0].compiled.stacked
        owners = _owners(layouts, groups)
        here = sorted(range(len(layouts)), key=lambda i: (owners[i][::-1], _sides(layouts[i])))
        layouts = [layout.with_sides(sides) for layout in layouts]
        cuts = list(map(_cuts, layouts))
        shapes = {i: layouts[i].form.shape for i in here}
        starts, self._hops = _starts(shapes, 0), list[_Hop]()
        self.offsets = np.array([starts[i] for i in range(len(layouts))], np.int64)
        parts = slice(0, _elements(shapes))
        for level, group in reversed(list(enumerate(groups))):
            ranks, sent = range(group.size()), [0] * group.size()
            for i, shape in shapes.items():
                sent[owners[i][level]] += math.prod(shape)
            mine = {i: cuts[i][level] for i in shapes if owners[i][level] == group.rank()}
            received = [sum(math.prod(x.part(rank)) for x in mine.values()) for rank in ranks]
            shapes = {i: cut.shape for i, cut in mine.items()}
            starts = _starts(shapes, parts.stop)
            wholes = slice(parts.stop, parts.stop + sum(received))
            self._hops.append(_Hop(group, parts, sent, received, wholes, list(mine.values())))
            parts = wholes
        self._inbox = parts.stop
        self.size = self._inbox + max((sum(hop.received) for hop in self._hops), default=0)
        self.held = [Held(i, starts[i], stack_shape(x, stacked)) for i, x in shapes.items()]

    def gather(self, memory: Tensor) -> None:
        for hop in self._hops:
            inbox = memory[self._inbox :][: sum(hop.received)]
            _all_to_all(inbox, memory[hop.parts], hop.received, hop.sent, hop.group)
            for in_whole, in_inbox in _pieces(hop, memory, inbox):
                in_whole.copy_(in_inbox)

    def scatter(self, memory: Tensor) -> None:
        for hop in reversed(self._hops):
            inbox = memory[self._inbox :][: sum(hop.received)]
            for in_whole, in_inbox in _pieces(hop, memory, inbox):
                in_inbox.copy_(in_whole)
            _all_to_all(memory[hop.parts], inbox, hop.sent, hop.received, hop.group)


def _sides(layout: Layout) -> Shape:
    return stack_shape(layout.shape, layout.compiled.stacked)[1:]


def _elements(shapes: dict[int, Shape]) -> int:
    return sum(map(math.prod, shapes.values()))


def _starts(shapes: dict[int, Shape], first: int) -> dict[int, int]:
    return dict(
        zip(shapes, accumulate(map(math.prod, shapes.values()), initial=first), strict=False)
    )


def _owners(layouts: Sequence[Layout], groups: Sequence[Any]) -> list[Shape]:
    """Each tensor's owner, by its rank in each group. The costliest go first, to the least busy."""
    ranks = list(np.ndindex(*(group.size() for group in groups)))
    costs = [math.prod(x.shape) * min(_sides(x)) for x in layouts]
    work, owners = dict.fromkeys(ranks, 0), [ranks[0]] * len(layouts)
    for i in sorted(range(len(layouts)), key=lambda i: -costs[i]):
        owners[i] = min(work, key=work.__getitem__)
        work[owners[i]] += costs[i]
    return owners


def _cuts(layout: Layout) -> list[_Cut]:
    if not (sharding := layout.sharding):
        return []
    splits = [(i, dim) for i, dim in sharding.splits if sharding.mesh.size(i) > 1]
    pairs = sorted(zip(splits, layout.groups, strict=True), key=lambda x: x[1][0] != Axes.MATRICES)
    shape, cuts = layout.shape, []
    for (i, dim), (axis, group) in pairs:
        cut = _Cut(shape, dim, _spans(sharding.placements[i], shape[dim], group.size()))
        cuts += [] if axis == Axes.MATRICES else [cut]
        shape = cut.part(group.rank())
    if shape != tuple(layout.form.shape):
        raise ValueError(
            f"a DTensor of shape {layout.shape} that is placed as {sharding} should have a shard "
            f"of shape {shape} here, and has one of {tuple(layout.form.shape)}"
        )
    return cuts


@functools.lru_cache(256)
def _spans(placement: Any, length: int, ranks: int) -> tuple[tuple[range, ...], ...]:
    """Found by splitting the indices, as PyTorch splits the tensor."""
    indices = torch.arange(length, device="cpu").view(*[1] * placement.dim, length)

    def spans(part: Tensor) -> Iterator[range]:
        for _, pairs in groupby(enumerate(part.flatten().tolist()), lambda x: x[1] - x[0]):
            run = [index for _, index in pairs]
            yield range(run[0], run[-1] + 1)

    return tuple(tuple(spans(part)) for part in torch_private.split(indices, placement, ranks))


def _pieces(hop: _Hop, memory: Tensor, inbox: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each piece that another rank has of a tensor: its place in the whole, and in the message."""
    wholes = _views(memory[hop.wholes], [cut.shape for cut in hop.cuts])
    for rank, message in enumerate(inbox.split(hop.received)):
        parts = _views(message, [cut.part(rank) for cut in hop.cuts])
        for cut, whole, part in zip(hop.cuts, wholes, parts, strict=True):
            start = 0
            for span in cut.spans[rank]:
                length = len(span)
                yield whole.narrow(cut.dim, span.start, length), part.narrow(cut.dim, start, length)
                start += length


def _views(memory: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
    flat = memory.split(list(map(math.prod, shapes))) if shapes else ()
    return [x.view(shape) for x, shape in zip(flat, shapes, strict=True)]


def _all_to_all(
    target: Tensor, source: Tensor, received: list[int], sent: list[int], group: Any
) -> None:
    if source.device.type in dist.get_backend_config(group):
        dist.all_to_all_single(target, source, received, sent, group)
        return
    device = shards.usual_device(group)  # FSDP2 has offloaded the shards to the CPU
    arrived = torch.empty_like(target, device=device)
    dist.all_to_all_single(arrived, source.to(device), received, sent, group)
    target.copy_(arrived)
