"""Lets ranks fail together, so that none waits in a collective for one that has raised."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fusestep.backends.transfer import flag_on
from fusestep.language.trace import RuleError
from fusestep.parameters import shards

_DIFFERENT_WORK = (
    "the ranks have gradients for different DTensors, so their collectives would not match. Give "
    "every rank a gradient for the same ones, if need be of zeros"
)


def agree(groups: Iterable[Any], error: Exception | None, work: Mapping[Any, int] = {}) -> None:
    """Raises on all ranks if one has an error, or if their `work` in a group has another hash.

    Its collectives are small, and run on the CPU where a group has a back end for that.
    """
    groups = list(groups)
    for group in groups + groups[-2::-1]:  # and back, so that the first hear what the last find
        has_cpu = "cpu" in dist.get_backend_config(group)
        device = "cpu" if has_cpu else shards.usual_device(group)
        mine = torch.tensor([error is not None, work.get(group, 0)], device=device)
        everyones = mine.new_empty(group.size(), len(mine))
        dist.all_gather(list(everyones), mine, group)
        failed, hashes = everyones.T.tolist()
        if any(failed):
            first = errors_of(error, group)[rank := failed.index(1)]
            if error is None:
                error = first
                error.add_note(f"This came from rank {dist.get_global_rank(group, rank)}.")
        elif len(set(hashes)) > 1:
            error = ValueError(_DIFFERENT_WORK)
    if error is not None:
        raise error


def errors_of(error: Exception | None, group: Any) -> list[Exception]:
    """Each rank's. Only their text travels, since an exception may not pickle."""
    kind = next(x for x in type(error or Exception()).__mro__ if x.__name__ in _KINDS)
    found: list[Any] = [None] * group.size()
    dist.all_gather_object(found, (kind.__name__, str(error)), group)
    return [_KINDS[name](text) for name, text in found]


_KINDS: dict[str, type[Exception]] = {
    x.__name__: x
    for x in (
        *(RuleError, vars(torch.linalg)["LinAlgError"], torch.OutOfMemoryError, ArithmeticError),
        *(ValueError, TypeError, IndexError, RuntimeError, AssertionError, OSError, Exception),
    )
}


def are_several() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def on_any(flag: Tensor) -> Tensor:
    """Whether it is set on any rank of the job, with no sync."""
    if not are_several():
        return flag
    # On one device, whichever each rank's flag is on, so that all use the same back end.
    values = flag_on(flag, shards.usual_device(dist.group.WORLD)).float()[None]
    shards.complete([shards.Partial(values, "max", (dist.group.WORLD,))])
    return values[0] != 0
