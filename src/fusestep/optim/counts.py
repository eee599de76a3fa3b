"""The tensors' counts as the host knows them, for rules that branch on `step`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep.backends.launcher import Call
from fusestep.compiler import settings
from fusestep.host import torch_private
from fusestep.parameters.members import Members
from fusestep.parameters.state import States


class _Known(NamedTuple):
    tensor: Tensor
    version: int  # any write, ours or the user's, raises it
    value: int


class Counts:
    """A GPU's are read once, and then followed, unless a step may have been skipped."""

    def __init__(self) -> None:
        self._known: dict[int, _Known] = {}
        self._last: dict[int, int] = {}

    def upcoming(self, ordinals: Sequence[int], counts: Sequence[Any]) -> list[int]:
        """What `step` will be for these parameters, whose entries have these counts."""
        values, unread, is_remote = list(counts), [], False
        for place, count in enumerate(counts):
            if isinstance(count, Tensor) and not settings.host_can_read(count):
                known, is_remote = self._known.get(ordinals[place]), True
                if (
                    known
                    and known.tensor is count
                    and known.version == torch_private.version(count)
                ):
                    values[place] = known.value
                else:
                    unread.append(place)
        if unread:
            device = counts[unread[0]].device
            read = torch.stack([counts[i].to(device, torch.float64).reshape(()) for i in unread])
            for place, value in zip(unread, read.tolist(), strict=True):
                values[place] = value
        upcoming = [int(x or 0) + 1 for x in values]
        self._last = dict(zip(ordinals, upcoming, strict=True)) if is_remote else {}
        return upcoming

    def following_calls(self, may_skip: bool, members: Members, states: States) -> list[Call]:
        """After the calls that raise the versions of the counts that were last asked for."""
        if may_skip or not self._last:
            return []
        return [partial(self._follow, self._last, members, states)]

    def _follow(self, counts: Mapping[int, int], members: Members, states: States) -> None:
        for ordinal, count in counts.items():
            if (tensor := states.get(members.params[ordinal], {}).get("step")) is not None:
                self._known[ordinal] = _Known(tensor, torch_private.version(tensor), count)
