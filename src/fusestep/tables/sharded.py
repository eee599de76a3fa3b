"""Embedding tables whose rows are spread over ranks, each of which feeds its own batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch import Tensor, nn

from fusestep.host import torch_private
from fusestep.parameters.shards import Sharding, is_sharded, local
from fusestep.tables import exchange
from fusestep.tables.bags import Pooling
from fusestep.tables.embedding_bags import EmbeddingBags
from fusestep.tables.inputs import check_ids
from fusestep.tables.lookups import replace_forward, unpickled

Table = TypeVar("Table", nn.Embedding, nn.EmbeddingBag, EmbeddingBags)
_LookUp = Callable[[Tensor, Tensor, int | None], Tensor]  # of ids in a table with a padding row


def shard_table(module: Table, mesh: Any) -> Table:
    """Split an `nn.Embedding`, an `nn.EmbeddingBag` or `EmbeddingBags` by rows over a 1-D mesh.

    Call it on every rank, before building the optimizer. The weight becomes a DTensor with rank 0's
    values; one on the meta device stays there, for `to_empty`. Every rank then has to make the same
    sequence of lookups and backward calls, each with its own ids. Gradients are averaged over the
    ranks, as DDP's are. Returns the module, which is changed in place.
    """
    _check(module, mesh)
    if isinstance(module, EmbeddingBags):
        for i, weight in enumerate(list(module.weights)):
            module.weights[i] = _sharded(weight, mesh)
    else:
        module.weight = _sharded(module.weight, mesh)
        replace_forward(module, _replacement_for(module))
    return module


def _sharded(old: Tensor, mesh: Any) -> nn.Parameter:
    from torch.distributed.tensor import Shard, distribute_tensor

    if not isinstance(old, _Replaced):
        weight: Tensor = distribute_tensor(old.detach(), mesh, [Shard(0)])
        if (shard := local(weight)).untyped_storage().nbytes() > shard.nbytes:
            weight = weight.clone()  # a view would keep more than this rank's rows alive
        old = _Replaced.by(old, nn.Parameter(weight, old.requires_grad))
    return old.successor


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
    if not isinstance(module, nn.Embedding | nn.EmbeddingBag | EmbeddingBags):
        raise TypeError(
            "shard_table takes an nn.Embedding, an nn.EmbeddingBag or EmbeddingBags, got "
            f"{type(module).__name__}"
        )
    for weight in module.weights if isinstance(module, EmbeddingBags) else [module.weight]:
        is_elsewhere = isinstance(weight, _Replaced) and Sharding.of(weight.successor)[0] != mesh  # type: ignore[index]
        if not isinstance(weight, nn.Parameter) or is_sharded(weight) or is_elsewhere:
            raise ValueError(
                "shard_table needs a weight that is a plain parameter, not sharded yet"
            )
    if getattr(mesh, "ndim", None) != 1 or mesh.get_coordinate() is None:
        raise ValueError(
            f"shard_table needs a one-dimensional DeviceMesh that has this rank, got {mesh!r}"
        )
    has_max_norm = getattr(module, "max_norm", None) is not None
    if has_max_norm or getattr(module, "scale_grad_by_freq", False):
        raise ValueError("shard_table cannot go with max_norm or scale_grad_by_freq")


class _ShardedEmbedding(nn.Embedding):
    __reduce_ex__ = _reduced

    @torch_private.hidden_from_dynamo
    def forward(self, input: Tensor) -> Tensor:
        return _looked_up(self, input, nn.functional.embedding)

    def reset_parameters(self) -> None:
        exchange.reset(self.weight, Pooling.of(self).padding_idx)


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
        exchange.reset(self.weight, Pooling.of(self).padding_idx)


def _looked_up(module: nn.Embedding | nn.EmbeddingBag, ids: Tensor, look_up: _LookUp) -> Tensor:
    """Fetches a small table of the rows that are named, and looks up their places in that."""
    weight = module.weight
    named = _fault_in(ids, weight, look_up) or [ids]
    ((rows, places, padding),) = exchange.fetch([weight], [Pooling.of(module)], named)
    return look_up(places, rows, padding).to(weight.dtype)


@torch.no_grad()
def _fault_in(ids: Any, weight: Tensor, look_up: _LookUp) -> Exception | None:
    """Tries the lookup on a table of one number, since the other ranks have to hear of a fault."""
    device = local(weight).device
    is_readable = type(ids) is Tensor and not ids.is_nested and ids.device == device
    if not (is_readable and ids.dtype in (torch.int32, torch.int64)):
        return TypeError("ids that are not an int32 or int64 tensor on its table's device")
    try:
        look_up(torch.zeros_like(ids, dtype=torch.long), torch.zeros(1, 1, device=device), None)
    except Exception as error:
        return ValueError(f"bags that PyTorch refuses: {error}")
    try:
        check_ids(ids, len(weight), "a sharded table")
    except IndexError as error:
        return error
    return None
