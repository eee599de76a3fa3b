"""The tensors' counts as the host knows them, for rules that branch on `step`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusestep.backends.launcher import Call
from fusestep.compiler import settings
from fusestep.host import torch_private
from fusestep.parameters.members import Members
from fusestep.parameters.state import States


class Counts:
    """A GPU's are read once, and then followed, unless a step may have been skipped."""

    def __init__(self) -> None:
        # A tensor, its version, which any write raises, and its value then.
        self._known: dict[int, tuple[Tensor, int, int]] = {}
        self._last: dict[int, int] = {}

    def upcoming(self, ordinals: Sequence[int], counts: Sequence[Any]) -> list[int]:
        """What `step` will be for these parameters, whose entries have these counts."""
        values, unread, is_remote = list(counts), [], False
        for place, count in enumerate(counts):
            if isinstance(count, Tensor) and not settings.host_can_read(count):
                tensor, version, value = self._known.get(ordinals[place], (None, 0, 0))
                is_remote = True
                if tensor is count and version == torch_private.version(count):
                    values[place] = value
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
                self._known[ordinal] = tensor, torch_private.version(tensor), count
