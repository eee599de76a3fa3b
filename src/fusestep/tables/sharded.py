"""Embedding tables whose rows are spread over ranks, each of which feeds its own batch."""

from __future__ import annotations

import warnings
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fusestep.backends.launcher import Entries
from fusestep.host import torch_private
from fusestep.parameters.shards import Sharding, is_sharded, local
from fusestep.tables import pending
from fusestep.tables.lookups import padding_row, replace_forward, unpickled

Table = TypeVar("Table", nn.Embedding, nn.EmbeddingBag)

# What each weight has become, for as long as a module that is tied to it still has it.
_sharded = WeakIdKeyDictionary()


def shard_table(module: Table, mesh: Any) -> Table:
    """Split an `nn.Embedding` or `nn.EmbeddingBag` by rows over a one-dimensional device mesh.

    Call it on every rank, before building the optimizer. The weight becomes a DTensor with rank 0's
    values; one on the meta device stays there, for `to_empty`. Every rank then has to make the same
    sequence of lookups and backward calls, each with its own ids. Gradients are averaged over the
    ranks, as DDP's are. Returns the module, which is changed in place.
    """
    from torch.distributed.tensor import Shard, distribute_tensor

    _check(module, mesh)
    by_mesh = _sharded.setdefault(module.weight, {})
    if mesh not in by_mesh:
        weight: Tensor = distribute_tensor(module.weight.detach(), mesh, [Shard(0)])
        if (shard := local(weight)).untyped_storage().nbytes() > shard.nbytes:
            weight = weight.clone()  # a view would keep more than this rank's rows alive
        by_mesh[mesh] = nn.Parameter(weight, module.weight.requires_grad)
    module.weight = by_mesh[mesh]
    replace_forward(module, _replacement_for(module))
    return module


def _replacement_for(module: nn.Module) -> type:
    return _ShardedEmbedding if isinstance(module, nn.Embedding) else _ShardedBag


def _reduced(module: Any, protocol: Any) -> tuple[Any, ...]:
    return unpickled, (module.plain_class, _replacement_for(module)), module.__getstate__()


def _check(module: Any, mesh: Any) -> None:
    if not isinstance(module, nn.Embedding | nn.EmbeddingBag):
        raise TypeError(
            f"shard_table takes an nn.Embedding or nn.EmbeddingBag, got {type(module).__name__}"
        )
    if not isinstance(module.weight, nn.Parameter) or is_sharded(module.weight):
        raise ValueError("shard_table needs a weight that is a plain parameter, not sharded yet")
    if getattr(mesh, "ndim", None) != 1 or mesh.get_coordinate() is None:
        raise ValueError(
            f"shard_table needs a one-dimensional DeviceMesh that has this rank, got {mesh!r}"
        )
    if module.max_norm is not None or module.scale_grad_by_freq:
        raise ValueError("shard_table cannot go with max_norm or scale_grad_by_freq")
    if pending.takers_of(module.weight):
        raise ValueError(
            "shard_table replaces the weight, which an optimizer already has: call it first"
        )


class _ShardedEmbedding(nn.Embedding):
    __reduce_ex__ = _reduced

    @torch_private.hidden_from_dynamo
    def forward(self, input: Tensor) -> Tensor:
        rows, places, padding = _fetched(self, input)
        return nn.functional.embedding(places, rows, padding).to(self.weight.dtype)

    def reset_parameters(self) -> None:
        _reset(self)


class _ShardedBag(nn.EmbeddingBag):
    __reduce_ex__ = _reduced

    @torch_private.hidden_from_dynamo
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        rows, places, padding = _fetched(self, input)
        return nn.functional.embedding_bag(
            places,
            rows,
            None if offsets is None else offsets.long(),
            mode=self.mode,
            per_sample_weights=None
            if per_sample_weights is None
            else per_sample_weights.to(rows.dtype),
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        ).to(self.weight.dtype)

    def reset_parameters(self) -> None:
        _reset(self)


@torch.no_grad()
def _reset(module: nn.Embedding | nn.EmbeddingBag) -> None:
    """Ranks that were seeded alike still draw different rows."""
    shard, (first, _) = local(module.weight), _first_row(module.weight)
    seed = int(torch.randint(1 << 62, (), device="cpu")) + first
    if not shard.is_meta:
        shard.normal_(generator=torch.Generator(shard.device).manual_seed(seed))
    if (padding := padding_row(module)) is not None and 0 <= padding - first < len(shard):
        shard[padding - first] = 0


def _first_row(weight: Any) -> tuple[int, int]:
    """This rank's, and how many rows further the next rank's is."""
    mesh = weight.device_mesh
    per_rank = -(-len(weight) // mesh.size())
    return per_rank * mesh.get_local_rank(), per_rank


def _fetched(
    module: nn.Embedding | nn.EmbeddingBag, ids: Tensor
) -> tuple[Tensor, Tensor, int | None]:
    """A small table of the rows that are named, with the ids' and the padding's places in it."""
    exchange = _Exchange(module.weight, ids, padding_row(module))
    rows = _Fetch.apply(module.weight, exchange, module.sparse)  # type: ignore[no-untyped-call]
    return rows, exchange.places, exchange.padding_place


class _Exchange:
    """Tells each rank which of its rows the others want. Each distinct id travels once."""

    def __init__(self, weight: Any, ids: Any, padding: int | None) -> None:
        self.group, device = weight.device_mesh.get_group(), local(weight).device
        is_readable = type(ids) is Tensor and not ids.is_nested and ids.device == device
        is_readable = is_readable and ids.dtype in (torch.int32, torch.int64)
        named = (
            ids.flatten().long() if is_readable else torch.zeros(0, dtype=torch.long, device=device)
        )
        extra = named.new_tensor([] if padding is None else [padding])
        wanted, places = torch.cat([named, extra]).unique(return_inverse=True)
        first, per_rank = _first_row(weight)
        self._agree(wanted, per_rank, len(weight), is_readable)
        self.places = places[: len(named)].view(ids.shape)
        self.padding_place = None if padding is None else int(places[-1])
        self.asked = self.to_owners(wanted) - first
        self.padding = None if padding is None else padding - first

    def _agree(self, wanted: Tensor, per_rank: int, rows: int, is_readable: bool) -> None:
        """The counts travel with any fault, so that all ranks raise together and none waits."""
        ranks = self.group.size()
        bounds = torch.searchsorted(
            wanted, torch.arange(ranks + 1, device=wanted.device) * per_rank
        )
        ends = wanted[[0, -1]] if len(wanted) else wanted.new_zeros(2)
        mine = torch.cat([bounds.diff(), ends, wanted.new_tensor([len(wanted), is_readable])])
        everyones = mine.new_empty(ranks, len(mine))
        dist.all_gather(list(everyones), mine, self.group)
        reports = everyones.tolist()
        for rank, (*_, lowest, highest, count, was_readable) in enumerate(reports):
            if not was_readable:
                raise TypeError(
                    f"rank {rank} looks up ids that are not an int32 or int64 tensor on its "
                    "table's device"
                )
            if count and (lowest < 0 or highest >= rows):
                raise IndexError(
                    f"rank {rank} looks up the id {lowest if lowest < 0 else highest}, out of "
                    f"range for a sharded table of {rows} rows"
                )
        self._wanted_counts = reports[self.group.rank()][:ranks]
        self._asked_counts = [report[self.group.rank()] for report in reports]

    def to_owners(self, tensor: Tensor) -> Tensor:
        return self._send(tensor, self._wanted_counts, self._asked_counts)

    def from_owners(self, tensor: Tensor) -> Tensor:
        return self._send(tensor, self._asked_counts, self._wanted_counts)

    def _send(self, tensor: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result = tensor.new_empty(sum(received), *tensor.shape[1:])
        dist.all_to_all_single(result, tensor.contiguous(), received, sent, self.group)
        return result


class _Fetch(torch.autograd.Function):
    """Narrow rows are widened, so that their gradients are summed in float32."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, exchange: _Exchange, is_sparse: bool) -> Tensor:
        ctx.weight, ctx.exchange, ctx.is_sparse = weight, exchange, is_sparse
        rows = exchange.from_owners(local(weight).index_select(0, exchange.asked))
        return rows.to(torch.promote_types(rows.dtype, torch.float32))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        weight, exchange, ids = ctx.weight, ctx.exchange, ctx.exchange.asked
        if exchange.padding is not None:
            ids = ids.masked_fill(ids == exchange.padding, -1)
        entries = Entries(ids, exchange.to_owners(grad).div_(exchange.group.size()))
        if ctx.is_sparse and pending.hand_over(weight, entries, ctx):
            return None, None, None
        if ctx.is_sparse and torch_private.count_gradient_hooks(weight):
            warnings.warn(
                "a hook on a sharded table's weight makes its gradient dense, so every row is "
                "updated: remove the hook for lazy steps, or build the table with sparse=False",
                stacklevel=1,
            )
        shard, sharding = local(weight), Sharding.of(weight)
        assert sharding
        dense = pending.add_to(entries.values.new_zeros(shard.shape), entries)
        return sharding.wrap(dense.to(shard.dtype), weight.shape), None, None
