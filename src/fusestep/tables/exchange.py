"""Fetches the rows of sharded tables from their owners. All tables share each collective."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fusestep.backends.launcher import SparseEntries
from fusestep.host import torch_private
from fusestep.parameters import ranks
from fusestep.parameters.shards import local
from fusestep.tables.bags import Pooling
from fusestep.tables.gradients import is_bound_for_grad

_Counts = list[list[int]]  # for each table, those for each rank


class Fetched(NamedTuple):
    """A small table of the rows that are named, in at least float32."""

    rows: Tensor
    places: Tensor  # of the ids in it
    padding_idx: int | None


def fetch(
    weights: Sequence[Tensor], poolings: Sequence[Pooling], ids: Sequence[Tensor] | Exception
) -> list[Fetched]:
    """A rank whose ids are at fault gives the error in their place, and all ranks raise it."""
    exchange = _Exchange(weights, poolings, ids)
    rows = _Fetch.apply(exchange, *weights)  # type: ignore[no-untyped-call]
    return list(map(Fetched, rows, exchange.places, exchange.padding_places))


@torch.no_grad()
def reset(weight: Tensor, padding: int | None) -> None:
    """Ranks that were seeded alike still draw different rows."""
    shard, (first, _) = local(weight), _first_row(weight)
    seed = int(torch.randint(1 << 62, (), device="cpu")) + first
    if not shard.is_meta:
        shard.normal_(generator=torch.Generator(shard.device).manual_seed(seed))
    if padding is not None and 0 <= padding - first < len(shard):
        shard[padding - first] = 0


def _first_row(weight: Any) -> tuple[int, int]:
    """This rank's, and how many rows further the next rank's is."""
    mesh = weight.device_mesh
    per_rank = -(-len(weight) // mesh.size())
    return per_rank * mesh.get_local_rank(), per_rank


class _Exchange:
    """Tells each rank which of its rows the others want. Each distinct id travels once."""

    def __init__(
        self, weights: Sequence[Any], poolings: Sequence[Pooling], ids: Sequence[Tensor] | Exception
    ) -> None:
        self.group, self.poolings = weights[0].device_mesh.get_group(), poolings
        self.places, self.padding_places, wanted = list[Tensor](), list[int | None](), []
        firsts, spans = zip(*map(_first_row, weights), strict=True)
        owners = torch.arange(self.group.size() + 1, device=local(weights[0]).device)
        named = [owners[:0]] * len(weights) if isinstance(ids, Exception) else ids
        for its, (_, padding, _) in zip(named, poolings, strict=True):
            extra = owners.new_tensor([] if padding is None else [padding])
            distinct, places = torch.cat([its.flatten().long(), extra]).unique(return_inverse=True)
            wanted.append(distinct)
            self.places.append(places[: its.numel()].view(its.shape))
            self.padding_places.append(None if padding is None else int(places[-1]))
        pairs = zip(wanted, spans, strict=True)
        counts = torch.stack([torch.searchsorted(x, owners * span).diff() for x, span in pairs])
        self._agree(counts, ids if isinstance(ids, Exception) else None)
        asked = self.to_owners(dict(enumerate(wanted))).values()
        self.asked = [x - first for x, first in zip(asked, firsts, strict=True)]
        self.firsts = firsts

    def _agree(self, counts: Tensor, fault: Exception | None) -> None:
        """The counts travel with any fault, so that all ranks raise together and none waits."""
        mine = torch.cat([counts.flatten(), counts.new_tensor([fault is not None])])
        everyones = mine.new_empty(self.group.size(), len(mine))
        dist.all_gather(list(everyones), mine, self.group)
        everyones, rank = everyones.cpu(), self.group.rank()
        if faulty := everyones[:, -1].nonzero().flatten().tolist():
            error = ranks.errors_of(fault, self.group)[faulty[0]]
            raise type(error)(f"rank {faulty[0]} looks up {error}") from fault
        by_rank = everyones[:, :-1].unflatten(1, counts.shape)
        self._wanted: _Counts = by_rank[rank].tolist()
        self._asked: _Counts = by_rank[:, :, rank].T.tolist()

    def to_owners(self, tensors: dict[int, Tensor]) -> dict[int, Tensor]:
        return self._send(tensors, self._wanted, self._asked)

    def from_owners(self, tensors: dict[int, Tensor]) -> dict[int, Tensor]:
        return self._send(tensors, self._asked, self._wanted)

    def _send(self, tensors: dict[int, Tensor], sent: _Counts, got: _Counts) -> dict[int, Tensor]:
        """For some of the tables, rows that come rank by rank."""
        widths = {i: math.prod(x.shape[1:]) for i, x in tensors.items()}
        parts = zip(*(x.split(sent[i]) for i, x in tensors.items()), strict=True)
        packed = torch.cat([x.flatten() for for_a_rank in parts for x in for_a_rank])
        sizes, wanted = (
            [[counts[i][rank] * widths[i] for i in tensors] for rank in range(self.group.size())]
            for counts in (sent, got)
        )
        result = packed.new_empty(sum(map(sum, wanted)))
        dist.all_to_all_single(result, packed, [*map(sum, wanted)], [*map(sum, sizes)], self.group)
        pieces = result.split([size for from_a_rank in wanted for size in from_a_rank])
        return {
            i: torch.cat(pieces[place :: len(tensors)]).view(sum(got[i]), *x.shape[1:]).to(x.dtype)
            for place, (i, x) in enumerate(tensors.items())
        }


class _Fetch(torch.autograd.Function):
    """Narrow rows are widened, so that their gradients are summed in float32."""

    @staticmethod
    def forward(ctx: Any, exchange: _Exchange, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.weights, ctx.exchange = weights, exchange
        own = {i: local(x).index_select(0, exchange.asked[i]) for i, x in enumerate(weights)}
        rows = exchange.from_owners(own).values()
        wide = [x.to(torch.promote_types(x.dtype, torch.float32)).detach() for x in rows]
        ctx.mark_non_differentiable(
            *(x for i, x in enumerate(wide) if not weights[i].requires_grad)
        )
        return tuple(wide)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        exchange, nodes = ctx.exchange, [node for node, _ in ctx.next_functions]
        results: list[Tensor | None] = [None] * len(grads)
        wanted = {i: x for i, x in enumerate(grads) if nodes[i]}
        for i, values in exchange.to_owners(wanted).items():
            ids, (_, padding, is_sparse) = exchange.asked[i], exchange.poolings[i]
            if padding is not None:
                ids = ids.masked_fill(ids == padding - exchange.firsts[i], -1)
            entries = SparseEntries(ids, values.div_(exchange.group.size()))
            results[i] = _gradient(ctx.weights[i], entries, is_sparse, nodes[i])
        return None, *results


def _gradient(weight: Tensor, entries: SparseEntries, is_sparse: bool, node: Any) -> Tensor | None:
    from fusestep.tables.sharded_gradients import ShardedGradient, as_dense  # imports DTensor

    if is_sparse and is_bound_for_grad(weight, node):
        if torch_private.has_gradient_hooks(weight):
            raise RuntimeError(
                "a hook on a sharded table's weight needs a dense gradient, which would update "
                "every row: use register_post_accumulate_grad_hook, or sparse=False"
            )
        if ShardedGradient.accumulate(weight, entries):
            return None
    return as_dense(weight, [entries])
