"""Many tables in one module, with one kernel and one autograd node for all."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from fusestep.backends.choice import requested
from fusestep.backends.cpu.pooling import can_pool, pool_bags
from fusestep.host import pages, torch_private
from fusestep.language.quoting import quoted
from fusestep.parameters.memory import check_backed
from fusestep.parameters.shards import Sharding, is_sharded, local
from fusestep.tables import exchange, inputs
from fusestep.tables.bags import BagInputs, Bags, Memory, Pooling, attached
from fusestep.tables.weights import Weights

_MODES = ("sum", "mean", "max")
_memories: WeakKeyDictionary[nn.Module, Memory] = WeakKeyDictionary()  # so that no copy has one


class EmbeddingBags(nn.Module):
    """An `nn.EmbeddingBag` for each `(rows, width)`, with their outputs side by side.

        tables = fusestep.EmbeddingBags([(1000, 16), (50, 8)])
        tables(torch.randint(50, (2, 32, 5)))  # 2 tables, 32 samples, bags of 5: (32, 24)

    `.weights` has a parameter for each table. The other arguments are `nn.EmbeddingBag`'s, but
    gradients are sparse by default. Only a single table needs `include_last_offset`.
    """

    def __init__(
        self,
        shapes: Iterable[Sequence[int]],
        mode: Literal["sum", "mean", "max"] = "sum",
        *,
        sparse: bool = True,
        padding_idx: int | None = None,
        include_last_offset: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if mode not in _MODES:
            raise ValueError(f"EmbeddingBags: mode must be one of {_MODES}, got {quoted(mode)}")
        sizes = _checked_shapes(shapes)
        paddings = [_padding_row(padding_idx, rows, i) for i, (rows, _) in enumerate(sizes)]
        self.poolings = [Pooling(mode, x, bool(sparse)) for x in paddings]
        self.include_last_offset = bool(include_last_offset)
        weights = (torch.empty(x, device=device, dtype=dtype) for x in sizes)
        self.weights: nn.ParameterList = Weights(weights, [bool(sparse)] * len(sizes))
        self.reset_parameters()

    @classmethod
    def from_modules(cls, bags: Iterable[nn.EmbeddingBag] | Mapping[Any, nn.EmbeddingBag]) -> Self:
        """It has these bags' very weights, and each one's `mode`, `padding_idx` and `sparse`."""
        listed = list(bags.values() if isinstance(bags, Mapping | nn.ModuleDict) else bags)
        for i, bag in enumerate(listed):
            _check_bag(bag, i)
        has_last = any(x.include_last_offset for x in listed)
        self = cls([x.weight.shape for x in listed], include_last_offset=has_last, device="meta")
        if len({Sharding.of(x.weight) for x in listed}) > 1:
            raise ValueError("EmbeddingBags: its tables must all be sharded over one mesh, or none")
        self.poolings = list(map(Pooling.of, listed))
        self.weights = Weights((x.weight for x in listed), (x.sparse for x in listed))
        return self

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for weight, (_, padding, _) in zip(self._tables(), self.poolings, strict=True):
            pages.prefer_huge(local(weight))  # rows are read at random
            if is_sharded(weight):
                exchange.reset(weight, padding)
                continue
            nn.init.normal_(weight)
            if padding is not None:
                weight[padding] = 0

    def extra_repr(self) -> str:
        shared = (set(x) for x in zip(*self.poolings, strict=True))
        pairs = zip(Pooling._fields, shared, strict=True)
        return ", ".join(f"{name}={x.pop()!r}" for name, x in pairs if len(x) == 1)

    def forward(
        self, ids: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """`ids` is `(tables, batch, bag)`, or flat with the start of each bag, table by table."""
        return torch_private.call_untraced(self._looked_up, ids, offsets, per_sample_weights)  # type: ignore[no-any-return]

    def _tables(self) -> list[Tensor]:
        weights = torch_private.listed_parameters(self.weights)
        if len(weights) != len(self.poolings):
            raise ValueError(
                f"EmbeddingBags has {len(self.poolings)} tables, but {len(weights)} weights"
            )
        return weights

    def _looked_up(self, *given: Any) -> Tensor:
        weights = self._tables()
        if is_sharded(weights[0]):
            return self._sharded(weights, given)
        with _named_in_errors():
            batch = self._batch(weights, given)
        dtype, scales = weights[0].dtype, batch.scales
        is_plain = _is_real(batch) and all(
            type(x) is nn.Parameter and x.dtype == dtype for x in weights
        )
        pairs = zip(weights, self.poolings, strict=True)
        has_own_backward = (x.mode == "max" or (w.requires_grad and not x.sparse) for w, x in pairs)
        if not is_plain or (any(has_own_backward) and torch.is_grad_enabled()):
            return self._one_by_one(weights, batch)
        batch = batch._replace(scales=None if scales is None else scales.to(dtype))
        memory = _memories.get(self) or _memories.setdefault(self, Memory())
        bags = Bags(batch, self.poolings, memory)
        if self._has_kernel(weights, batch):
            output = self._in_one_launch(weights, bags, memory)
        else:
            output = self._one_by_one([x.detach() for x in weights], batch)
        return attached(output, bags, weights)

    def _batch(self, weights: Sequence[Tensor], given: Sequence[Any]) -> BagInputs:
        (ids, offsets, scales), device = given, local(weights[0]).device
        return inputs.batch_of(
            ids, offsets, scales, self.poolings, device, self.include_last_offset
        )

    def _has_kernel(self, weights: Sequence[Tensor], batch: BagInputs) -> bool:
        if batch.scales is not None and batch.scales.requires_grad and torch.is_grad_enabled():
            return False
        is_linear = all(x.mode != "max" for x in self.poolings)
        is_compiled = requested.get() != "eager" and can_pool(weights[0].dtype)
        return is_linear and is_compiled and all(map(_is_in_plain_memory, weights))

    def _in_one_launch(self, weights: Sequence[Tensor], bags: Bags, memory: Memory) -> Tensor:
        batch, shape = bags.batch, (bags.batch.samples, sum(x.shape[1] for x in weights))
        output = memory.output.empty(shape, weights[0].dtype, batch.ids.device)
        tables = [
            (weight, -1 if padding is None else padding, mode == "mean")
            for weight, (mode, padding, _) in zip(weights, self.poolings, strict=True)
        ]
        if not pool_bags(tables, batch.ids, bags.edges, batch.scales, output):
            with _named_in_errors():
                _check_ids(weights, batch)
        return output

    def _one_by_one(self, weights: Sequence[Tensor], batch: BagInputs) -> Tensor:
        """By PyTorch's own lookups, which on a GPU check the ids themselves."""
        if batch.ids.is_cpu and _is_real(batch):
            for i, weight in enumerate(weights):
                check_backed(weight, f"EmbeddingBags: table {i}")
            with _named_in_errors():
                _check_ids(weights, batch)
        outputs = _pooled(weights, self.poolings, batch.by_table(batch.ids.long()), batch)
        return torch.cat(outputs, 1)

    def _sharded(self, weights: Sequence[Tensor], given: Sequence[Any]) -> Tensor:
        ids: Sequence[Tensor] | Exception
        try:
            _check_ids(weights, batch := self._batch(weights, given))
            ids = batch.by_table(batch.ids)
        except (TypeError, ValueError, IndexError) as error:
            ids = error
        rows, places, paddings = zip(*exchange.fetch(weights, self.poolings, ids), strict=True)
        poolings = [Pooling(x.mode, y, False) for x, y in zip(self.poolings, paddings, strict=True)]
        pairs = zip(_pooled(rows, poolings, places, batch), weights, strict=True)
        return torch.cat([output.to(weight.dtype) for output, weight in pairs], 1)


def _pooled(
    weights: Sequence[Tensor], poolings: Sequence[Pooling], ids: Sequence[Tensor], batch: BagInputs
) -> list[Tensor]:
    count = len(weights)
    if batch.starts is None:
        size = batch.bounds[1] // max(batch.samples, 1)
        starts = [torch.arange(batch.samples, device=batch.ids.device) * size] * count
    else:
        each = batch.starts.view(count, batch.samples)
        starts = list(each - each[:, :1])
    scales = [None] * count if batch.scales is None else batch.by_table(batch.scales)
    return list(map(_pooled_table, weights, poolings, ids, starts, scales))


def _pooled_table(
    weight: Tensor, pooling: Pooling, ids: Tensor, starts: Tensor, scales: Tensor | None
) -> Tensor:
    mode, padding, is_sparse = pooling
    if mode == "max" and is_sparse:  # for which PyTorch has no backward
        extra = ids.new_tensor([] if padding is None else [padding])
        named, places = torch.cat([ids, extra]).unique(return_inverse=True)
        weight = nn.functional.embedding(named, weight, padding, sparse=True)
        ids = places[: len(ids)]
        padding, is_sparse = None if padding is None else int(places[-1]), False
    scales = None if scales is None else scales.to(weight.dtype)
    return nn.functional.embedding_bag(
        ids,
        weight,
        starts,
        mode=mode,
        sparse=is_sparse,
        per_sample_weights=scales,
        padding_idx=padding,
    )


def _is_real(batch: BagInputs) -> bool:
    """Whether its tensors are just their memory, unlike those of a tracer or a transform."""
    tensors = [x for x in (batch.ids, batch.starts, batch.scales) if x is not None]
    if torch_private.is_transformed() or not {*map(type, tensors)} <= {Tensor, nn.Parameter}:
        return False
    return batch.scales is None or forward_ad.unpack_dual(batch.scales).tangent is None


def _is_in_plain_memory(weight: Tensor) -> bool:
    if not (weight.is_cpu and weight.dim() == 2 and weight.is_contiguous()) or weight.is_neg():
        return False
    end = weight.storage_offset() * weight.itemsize + weight.nbytes
    return bool(weight.data_ptr() and end <= weight.untyped_storage().nbytes())


def _check_ids(weights: Sequence[Tensor], batch: BagInputs) -> None:
    for i, ids in enumerate(batch.by_table(batch.ids)):
        inputs.check_ids(ids, len(weights[i]), f"table {i}")


@contextmanager
def _named_in_errors() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, IndexError) as error:
        raise type(error)(f"EmbeddingBags looks up {error}") from None


def _checked_shapes(shapes: Any) -> list[tuple[int, int]]:
    try:
        sizes = [(operator.index(rows), operator.index(width)) for rows, width in shapes]
    except (TypeError, ValueError):
        sizes = []
    if not sizes or min(rows for rows, _ in sizes) < 0 or min(width for _, width in sizes) < 1:
        raise ValueError(
            "EmbeddingBags takes a pair of integers, (rows, width), for each of one or more "
            f"tables, and from_modules takes existing bags. Got {quoted(shapes)}"
        )
    return sizes


def _padding_row(index: int | None, rows: int, table: int) -> int | None:
    if index is not None and not -rows <= operator.index(index) < rows:
        raise ValueError(
            f"EmbeddingBags: padding_idx={index} is out of range for table {table} of {rows} rows"
        )
    return None if index is None else operator.index(index) % rows


def _check_bag(bag: Any, table: int) -> None:
    title = f"EmbeddingBags.from_modules: table {table}"
    if not isinstance(bag, nn.EmbeddingBag):
        raise TypeError(f"{title} is a {type(bag).__name__}, not an nn.EmbeddingBag")
    own_forward = getattr(bag, "plain_class", type(bag)).forward is not nn.EmbeddingBag.forward
    lost = {
        "max_norm": bag.max_norm is not None,
        "scale_grad_by_freq": bag.scale_grad_by_freq,
        "a forward of its own": own_forward or "forward" in vars(bag),
        "a weight that is computed": not isinstance(bag.weight, nn.Parameter),
        "hooks": torch_private.has_module_hooks(bag),
    }
    if reason := next(filter(lost.get, lost), None):
        raise ValueError(f"{title} has {reason}, which would be lost")
