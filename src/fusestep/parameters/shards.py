"""DTensors: their local shards, and reductions across the ranks that hold the rest."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fusestep.host import torch_private

_USUAL = frozenset([Tensor, torch.nn.Parameter])


def _dtensor_module() -> Any:
    """None until someone else has imported it, which they must have to own a DTensor."""
    return sys.modules.get("torch.distributed.tensor")


def is_sharded(tensor: object) -> bool:
    module = None if type(tensor) in _USUAL else _dtensor_module()
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    if type(tensor) in _USUAL or not is_sharded(tensor):
        return tensor
    shard: Tensor = getattr(tensor, torch_private.LOCAL_SHARD)
    return shard if type(shard) is Tensor else torch_private.arrived(shard)


def local_shards(tensors: Sequence[Any]) -> list[Any]:
    """`local`, but quick."""
    shards = list(map(getattr, tensors, repeat(torch_private.LOCAL_SHARD), tensors))
    return shards if set(map(type, shards)) == {Tensor} else list(map(local, tensors))


class Placements:
    """The mesh, placements and whole shape that each of some DTensors has to have."""

    def __init__(self, expected: list[Any]) -> None:
        self._expected = expected
        self._passed: list[Any] = [object()] * len(expected)

    def hold_for(self, tensors: Sequence[Any]) -> bool:
        # PyTorch replaces a DTensor's description when it changes, so a known one is still right.
        specs = list(map(getattr, tensors, repeat(torch_private.SPEC), repeat(None)))
        if not all(map(operator.is_, specs, self._passed)):
            are_sharded = all(map(isinstance, tensors, repeat(_dtensor_module().DTensor)))
            if not are_sharded or list(map(torch_private.placement, specs)) != self._expected:
                return False
            self._passed = specs
        return True


class Sharding(NamedTuple):
    mesh: Any
    placements: tuple[Any, ...]

    @classmethod
    def of(cls, tensor: Any) -> Sharding | None:
        return cls(tensor.device_mesh, tuple(tensor.placements)) if is_sharded(tensor) else None

    @property
    def splits(self) -> list[tuple[int, int]]:
        """Each mesh dimension that splits the tensor, with the tensor dimension that it splits."""
        return [(i, x.dim) for i, x in enumerate(self.placements) if hasattr(x, "dim")]

    def check(self) -> None:
        if any(not (x.is_replicate() or hasattr(x, "dim")) for x in self.placements):
            raise ValueError(f"its placements {self.placements} are not all Shard or Replicate")
        if self.mesh.get_coordinate() is None:
            raise ValueError("this rank is not in its mesh; give each rank only its own parameters")

    @property
    def groups(self) -> list[tuple[int, Any]]:
        """Each tensor dimension that is spread over several ranks, with their process group."""
        return [(dim, self.mesh.get_group(i)) for i, dim in self.splits if self.mesh.size(i) > 1]

    def offset(self, shape: Sequence[int]) -> int:
        """Numbers the shards' elements apart. Split by rows, that is their place in the whole."""
        sizes, offset = list(shape), 0
        for i, dim in self.splits:
            chunk = -(-sizes[dim] // self.mesh.size(i))
            start = min(chunk * self.mesh.get_coordinate()[i], sizes[dim])
            offset += start * math.prod(sizes[:dim] + sizes[dim + 1 :])
            sizes[dim] = min(chunk, sizes[dim] - start)
        return offset

    def box(self, shape: Sequence[int]) -> list[range] | None:
        """The indices that this rank has of each dimension, unless some are not neighbours."""
        ranges = []
        for dim, size in enumerate(shape):
            indices = torch.arange(size, device="cpu").view(*[1] * dim, size)
            for i in (i for i, its in self.splits if its == dim):
                parts = torch_private.split(indices, self.placements[i], self.mesh.size(i))
                indices = parts[self.mesh.get_coordinate()[i]]
            first = int(indices.min()) if indices.numel() else 0
            ranges.append(range(first, first + indices.numel()))
            if not indices.flatten().equal(first + torch.arange(indices.numel(), device="cpu")):
                return None
        return ranges

    def reduced(self, kept: Mapping[int, int]) -> Sharding:
        """For a state with only some dimensions, at these places. Other shards hold it alike."""
        placements = list(self.placements)
        for i, dim in self.splits:
            if dim not in kept:
                placements[i] = _dtensor_module().Replicate()
            elif kept[dim] != dim:
                old = placements[i]
                stride = {"split_factor": old.split_factor} if hasattr(old, "split_factor") else {}
                placements[i] = type(old)(kept[dim], **stride)
        return Sharding(self.mesh, tuple(placements))

    def wrap(self, shard: Tensor, shape: Sequence[int]) -> Tensor:
        whole = torch.empty(shape, device="meta")
        return torch_private.as_dtensor(shard, self.mesh, self.placements, whole)

    def shard_of(self, tensor: Tensor) -> Tensor:
        """This rank's part of a DTensor placed like this one, or of a whole plain tensor."""
        if is_sharded(tensor):
            if (found := Sharding.of(tensor)) != self:
                raise ValueError(f"it is placed as {found}, and needs to be {self}")
            return local(tensor)
        for i, _ in self.splits:
            parts = torch_private.split(tensor, self.placements[i], self.mesh.size(i))
            tensor = parts[self.mesh.get_coordinate()[i]]
        return tensor

    def __str__(self) -> str:
        return f"{self.placements} on {self.mesh}"


class Partial(NamedTuple):
    """This rank's part of some reductions, and the groups that have the other parts."""

    values: Tensor
    fold: str | None
    groups: tuple[Any, ...]


def shares_ranks(group: Any, other: Any) -> bool:
    """Whether two of this rank's process groups have another rank in common."""
    mine, others = map(dist.get_process_group_ranks, (group, other))
    return len(set(mine) & set(others)) > 1


def usual_device(group: Any) -> torch.device:
    """Where the other ranks' tensors are, as far as a rank without any can tell."""
    return torch.device("cuda" if "nccl" in dist.get_backend_config(group) else "cpu")


def complete(partials: Sequence[Partial]) -> None:
    """Reduces in place, with one collective for each process group.

    A gather serves sums and maxima at once, keeps NaN, and leaves every rank the same bits.
    """
    for group in dict.fromkeys(group for partial in partials for group in partial.groups):
        mine = [partial for partial in partials if group in partial.groups]
        device = next((x.values.device for x in mine if not x.values.is_cpu), torch.device("cpu"))
        if device.type not in dist.get_backend_config(group):
            device = usual_device(group)
        packed = torch.cat([partial.values.to(device) for partial in mine])
        gathered = packed.new_empty(group.size(), len(packed))
        dist.all_gather(list(gathered), packed, group)
        parts = gathered.split([len(partial.values) for partial in mine], 1)
        for partial, part in zip(mine, parts, strict=True):
            partial.values.copy_(part.sum(0) if partial.fold == "sum" else part.amax(0))
