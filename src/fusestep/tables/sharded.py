"""Embedding tables whose rows are spread over ranks, each of which feeds its own batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fusestep.backends.launcher import Entries
from fusestep.host import torch_private
from fusestep.parameters import ranks
from fusestep.parameters.shards import Sharding, is_sharded, local
from fusestep.tables.gradients import is_bound_for_grad
from fusestep.tables.lookups import padding_row, replace_forward, unpickled

Table = TypeVar("Table", nn.Embedding, nn.EmbeddingBag)
_LookUp = Callable[[Tensor, Tensor, int | None], Tensor]  # of ids in a table with a padding row


def shard_table(module: Table, mesh: Any) -> Table:
    """Split an `nn.Embedding` or `nn.EmbeddingBag` by rows over a one-dimensional device mesh.

    Call it on every rank, before building the optimizer. The weight becomes a DTensor with rank 0's
    values; one on the meta device stays there, for `to_empty`. Every rank then has to make the same
    sequence of lookups and backward calls, each with its own ids. Gradients are averaged over the
    ranks, as DDP's are. Returns the module, which is changed in place.
    """
    from torch.distributed.tensor import Shard, distribute_tensor

    _check(module, mesh)
    if not isinstance(old := module.weight, _Replaced):
        weight: Tensor = distribute_tensor(old.detach(), mesh, [Shard(0)])
        if (shard := local(weight)).untyped_storage().nbytes() > shard.nbytes:
            weight = weight.clone()  # a view would keep more than this rank's rows alive
        old = _Replaced.by(old, nn.Parameter(weight, old.requires_grad))
    module.weight = old.successor
    replace_forward(module, _replacement_for(module))
    return module


class _Replaced(nn.Parameter):
    """The old weight. A layer that was tied to it, or an earlier optimizer, cannot train it."""

    successor: nn.Parameter

    @classmethod
    def by(cls, weight: Any, successor: nn.Parameter) -> _Replaced:
        if weight.requires_grad:
            weight.register_hook(cls._refuse)
        weight.__class__, weight.successor = cls, successor
        return cast(_Replaced, weight)

    @staticmethod
    def _refuse(*_: Any) -> NoReturn:
        raise ValueError(
            "shard_table has replaced a weight that a tied layer or an optimizer still has. Only "
            "other tables can stay tied, if each is sharded; as for the optimizer, call it first"
        )

    def __getattribute__(self, name: str) -> Any:
        if name == "grad" and self.requires_grad:
            self._refuse()
        return super().__getattribute__(name)


def _replacement_for(module: nn.Module) -> type:
    return _ShardedEmbedding if isinstance(module, nn.Embedding) else _ShardedBag


def _reduced(module: Any, protocol: Any) -> tuple[Any, ...]:
    return unpickled, (module.plain_class, _replacement_for(module)), module.__getstate__()


def _check(module: Any, mesh: Any) -> None:
    if not isinstance(module, nn.Embedding | nn.EmbeddingBag):
        raise TypeError(
            f"shard_table takes an nn.Embedding or nn.EmbeddingBag, got {type(module).__name__}"
        )
    weight = module.weight
    is_elsewhere = isinstance(weight, _Replaced) and Sharding.of(weight.successor)[0] != mesh  # type: ignore[index]
    if not isinstance(weight, nn.Parameter) or is_sharded(weight) or is_elsewhere:
        raise ValueError("shard_table needs a weight that is a plain parameter, not sharded yet")
    if getattr(mesh, "ndim", None) != 1 or mesh.get_coordinate() is None:
        raise ValueError(
            f"shard_table needs a one-dimensional DeviceMesh that has this rank, got {mesh!r}"
        )
    if module.max_norm is not None or module.scale_grad_by_freq:
        raise ValueError("shard_table cannot go with max_norm or scale_grad_by_freq")


class _ShardedEmbedding(nn.Embedding):
    __reduce_ex__ = _reduced

    @torch_private.hidden_from_dynamo
    def forward(self, input: Tensor) -> Tensor:
        return _looked_up(self, input, nn.functional.embedding)

    def reset_parameters(self) -> None:
        _reset(self)


class _ShardedBag(nn.EmbeddingBag):
    __reduce_ex__ = _reduced

    @torch_private.hidden_from_dynamo
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        def look_up(places: Tensor, rows: Tensor, padding: int | None) -> Tensor:
            scales = per_sample_weights
            return nn.functional.embedding_bag(
                places,
                rows,
                None if offsets is None else offsets.long(),
                mode=self.mode,
                per_sample_weights=None if scales is None else scales.to(rows.dtype),
                include_last_offset=self.include_last_offset,
                padding_idx=padding,
            )

        return _looked_up(self, input, look_up)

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


def _looked_up(module: nn.Embedding | nn.EmbeddingBag, ids: Tensor, look_up: _LookUp) -> Tensor:
    """Fetches a small table of the rows that are named, and looks up their places in that."""
    exchange = _Exchange(module.weight, ids, padding_row(module), look_up)
    rows = _Fetch.apply(module.weight, exchange, module.sparse)  # type: ignore[no-untyped-call]
    return look_up(exchange.places, rows, exchange.padding_place).to(module.weight.dtype)


@torch.no_grad()
def _fault_in(ids: Any, device: torch.device, look_up: _LookUp) -> Exception | None:
    """Tries the lookup on a table of one number, since the other ranks have to hear of a fault."""
    is_readable = type(ids) is Tensor and not ids.is_nested and ids.device == device
    if not (is_readable and ids.dtype in (torch.int32, torch.int64)):
        return TypeError("ids that are not an int32 or int64 tensor on its table's device")
    try:
        look_up(torch.zeros_like(ids, dtype=torch.long), torch.zeros(1, 1, device=device), None)
    except Exception as error:
        return ValueError(f"bags that PyTorch refuses: {error}")
    return None


class _Exchange:
    """Tells each rank which of its rows the others want. Each distinct id travels once."""

    def __init__(self, weight: Any, ids: Any, padding: int | None, look_up: _LookUp) -> None:
        self.group, device = weight.device_mesh.get_group(), local(weight).device
        fault = _fault_in(ids, device, look_up)
        named = torch.zeros(0, dtype=torch.long, device=device) if fault else ids.flatten().long()
        extra = named.new_tensor([] if padding is None else [padding])
        wanted, places = torch.cat([named, extra]).unique(return_inverse=True)
        first, per_rank = _first_row(weight)
        self._agree(wanted, per_rank, len(weight), fault)
        self.places = places[: len(named)].view(ids.shape)
        self.padding_place = None if padding is None else int(places[-1])
        self.asked = self.to_owners(wanted) - first
        self.padding = None if padding is None else padding - first

    def _agree(self, wanted: Tensor, per_rank: int, rows: int, fault: Exception | None) -> None:
        """The counts travel with any fault, so that all ranks raise together and none waits."""
        size = self.group.size()
        bounds = torch.searchsorted(wanted, torch.arange(size + 1, device=wanted.device) * per_rank)
        ends = wanted[[0, -1]] if len(wanted) else wanted.new_zeros(2)
        mine = torch.cat([bounds.diff(), ends, wanted.new_tensor([len(wanted), bool(fault)])])
        everyones = mine.new_empty(size, len(mine))
        dist.all_gather(list(everyones), mine, self.group)
        reports = everyones.tolist()
        if faulty := [rank for rank, report in enumerate(reports) if report[-1]]:
            error = ranks.errors_of(fault, self.group)[faulty[0]]
            raise type(error)(f"rank {faulty[0]} looks up {error}") from fault
        for rank, (*_, lowest, highest, count, _) in enumerate(reports):
            if count and (lowest < 0 or highest >= rows):
                raise IndexError(
                    f"rank {rank} looks up the id {lowest if lowest < 0 else highest}, out of "
                    f"range for a sharded table of {rows} rows"
                )
        self._wanted_counts = reports[self.group.rank()][:size]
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
        from fusestep.tables.sharded_gradients import ShardedGradient, as_dense  # imports DTensor

        weight, exchange, ids = ctx.weight, ctx.exchange, ctx.exchange.asked
        if exchange.padding is not None:
            ids = ids.masked_fill(ids == exchange.padding, -1)
        entries = Entries(ids, exchange.to_owners(grad).div_(exchange.group.size()))
        if ctx.is_sparse and is_bound_for_grad(weight, ctx):
            if torch_private.has_gradient_hooks(weight):
                raise RuntimeError(
                    "a hook on a sharded table's weight needs a dense gradient, which would update "
                    "every row: use register_post_accumulate_grad_hook, or sparse=False"
                )
            if ShardedGradient.accumulate(weight, entries):
                return None, None, None
        return as_dense(weight, [entries]), None, None
