"""The `.grad` of a sharded table with `sparse=True`: a DTensor that knows which rows it names."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from fusestep.backends.launcher import SparseEntries
from fusestep.host import torch_private
from fusestep.parameters.shards import Sharding, local
from fusestep.parameters.sparse import Deferred, Gradient, Rows

_aten = torch.ops.aten


def as_dense(weight: Tensor, parts: list[SparseEntries]) -> Tensor:
    """Narrow rows are summed in float32."""
    shard, sharding = local(weight), Sharding.of(weight)
    total = shard.new_zeros(shard.shape, dtype=torch.promote_types(shard.dtype, torch.float32))
    for ids, values in map(SparseEntries.one_by_one, parts):
        total.index_put_((ids[ids >= 0],), values[ids >= 0], accumulate=True)
    assert sharding
    return sharding.wrap(total.to(shard.dtype), weight.shape)


@dataclass
class _Value:
    """What a gradient has in common with its aliases."""

    weight: Tensor
    parts: list[SparseEntries] = field(default_factory=list)  # one for each lookup
    dense: Tensor | None = None  # once it has been used. The parts then only name the rows
    is_sparse: bool = True  # until a dense gradient is added


class ShardedGradient(Deferred, DTensor):
    """It takes the memory of a shard only once other code uses it, and stays sparse to our step."""

    _value: _Value

    def __new__(cls, value: _Value) -> ShardedGradient:
        self = torch_private.without_memory(value.weight, cls)
        self._value = value
        return self

    def __init__(self, value: _Value) -> None:
        pass

    @classmethod
    def accumulate(cls, weight: Tensor, entries: SparseEntries) -> bool:
        """False if `.grad` is a tensor of another kind, to which autograd has to add."""
        if weight.grad is None:
            weight.grad = cls(_Value(weight.detach()))
        if not isinstance(grad := weight.grad, cls):
            return False
        grad._value.parts.append(entries)
        if grad._value.dense is not None:
            grad._value.dense += as_dense(weight, [entries])
        return True

    def resolved(self) -> Gradient:
        value, shard = self._value, local(self._value.weight)
        if not value.is_sparse:
            return self._dense()
        none = SparseEntries(shard.new_zeros(0, dtype=torch.long), shard[:0])
        entries = SparseEntries.joined(value.parts or [none])
        if value.dense is not None:
            named = (values := local(value.dense)).any(1)
            named[entries.ids[entries.ids >= 0]] = True
            entries = SparseEntries(named.nonzero()[:, 0], values[named])
        # A program is compiled for the dtype of the entries, which has to be every rank's.
        return Rows.of(value.weight, entries._replace(values=entries.values.to(entries.sum_dtype)))

    def _dense(self) -> Tensor:
        if (value := self._value).dense is None:
            value.dense = as_dense(value.weight, value.parts)
        return value.dense

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """PyTorch 2.11 takes any subclass for a plain DTensor, but it lets a mode come first."""
        with torch_private.without_torch_function(), _ToSubclass():  # type: ignore[no-untyped-call]
            return function(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is _aten.detach.default:
            return cls(args[0]._value)
        if function is _aten.zero_.default:
            vars(args[0]._value).update(vars(_Value(args[0]._value.weight)))
            return args[0]
        if function is torch_private.unscale:
            return _unscale(function, *args)
        dense_args, dense_kwargs = torch_private.map_only(cls, cls._dense, (args, kwargs or {}))
        result = function(*dense_args, **dense_kwargs)
        is_pointwise = torch.Tag.pointwise in function.tags and isinstance(args[0], cls)
        if not is_pointwise:
            return result
        value, others = args[0]._value, [x for x in args[1:] if isinstance(x, Tensor) and x.dim()]
        is_sparse = value.is_sparse and not (others and function.overloadpacket in _SUMS)
        if result is value.dense:
            value.is_sparse = is_sparse
            return args[0]
        like = value.weight
        if is_sparse and isinstance(result, DTensor):
            is_alike = (result.dtype, result.shape) == (like.dtype, like.shape)
            return cls(_Value(like, [*value.parts], result)) if is_alike else result
        return result

    def __getattr__(self, name: str) -> Any:
        """What a DTensor keeps in its slots."""
        if name not in DTensor.__slots__:
            raise AttributeError(name)
        return getattr(self._value.weight if name == torch_private.SPEC else self._dense(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":  # which would replace only the wrapper's metadata
            self.copy_(value)
        else:
            super().__setattr__(name, value)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(self._dense(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._dense().__reduce_ex__(protocol)


class _ToSubclass(torch_private.DispatchMode):
    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if ShardedGradient in types:
            return ShardedGradient.__torch_dispatch__(function, types, args, kwargs)
        return function(*args, **(kwargs or {}))


_SUMS = (_aten.add, _aten.add_, _aten.sub, _aten.sub_)


def _unscale(
    function: Callable[..., Any], grads: list[Tensor], found_inf: Tensor, factor: Tensor
) -> None:
    """`GradScaler`'s, on a list that mixes tables and other layers. All ranks find the same."""
    tensors, groups = list[Tensor](), dict[Any, None]()
    for grad in grads:
        if isinstance(grad, ShardedGradient) and grad._value.dense is None:
            tensors += [part.values for part in grad._value.parts]
        else:
            tensors.append(local(grad))
        if sharding := Sharding.of(grad):
            groups |= {group: None for _, group in sharding.groups}
    for tensor in tensors:
        function([tensor], found_inf, factor)
    for group in groups:
        dist.all_reduce(found_inf, dist.ReduceOp.MAX, group)
