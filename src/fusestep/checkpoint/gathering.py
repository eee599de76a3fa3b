"""Saved int16 shards, which gather into int32. Gloo has no collective for int16."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from fusestep.parameters.shards import Sharding, local


class _Int16Shards(DTensor):
    __slots__ = ()

    def redistribute(self, *args: Any, **kwargs: Any) -> Any:
        return _alias(self).int().redistribute(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _alias(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return _alias(self).clone()


def gatherable(state: Tensor) -> Tensor:
    """It has the same memory."""
    alias: Tensor = _alias(state)
    alias.__class__ = _Int16Shards
    return alias


def _alias(shards: Any) -> Any:
    sharding = Sharding.of(shards)
    assert sharding
    return sharding.wrap(local(shards), shards.shape)
