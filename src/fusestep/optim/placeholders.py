"""A placeholder is a group's empty tensor. It joins the collectives, or steps the shared state."""

from bisect import bisect_left
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from fusestep.parameters import shards
from fusestep.parameters.members import Groups, Members
from fusestep.runtime.plan import Ordinals


def for_groups(groups: Groups, kept: list[Tensor], process_group: Any | None) -> list[Tensor]:
    first = next((x for group in groups for x in group["params"] if not x.is_meta), None)
    usual = "cpu" if process_group is None else shards.usual_device(process_group)
    device = usual if first is None else first.device
    return kept[: len(groups)] + [torch.empty(0, device=device) for _ in groups[len(kept) :]]


def needed(
    members: Members, stepped: Ordinals, counting: Collection[int], process_group: Any | None
) -> list[int]:
    """A rank without gradients joins the collectives, and a group without any still counts."""
    if process_group is not None:
        return list(range(members.count, len(members.params)))
    watching = (i for i, x in enumerate(members.settings) if x.watches_spikes and stepped)
    spans = ((i, members.of_group(i)) for i in sorted({*counting, *watching}))
    return [
        members.count + index
        for index, span in spans
        if bisect_left(stepped, span.start) == bisect_left(stepped, span.stop)
    ]
