"""Reads a distributed checkpoint's large tensors straight into their places."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.futures import Future

from fusestep.host import torch_private
from fusestep.parameters.allocation import LARGE


class StreamingReader(FileSystemReader):
    """PyTorch's own holds each stored tensor in memory, and that may be most of the state."""

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        others = [item for item in plan.items if not self._read_rows(item, planner)]
        return super().read_data(replace(plan, items=others), planner)

    def _read_rows(self, item: ReadItem, planner: LoadPlanner) -> bool:
        """False unless its bytes lie in the file as they are to lie in memory."""
        place: Any = self.storage_data[item.storage_index]
        is_plain = item.type == LoadItemType.TENSOR and not place.transform_descriptors
        if not (is_plain and item.lengths and place.length >= LARGE):
            return False
        target = planner.resolve_tensor(item).detach()
        if not (target.is_cpu and target.is_contiguous()):
            return False
        with Path(self.path, place.relative_path).open("rb") as file:
            stored, start = torch_private.stored_tensor(file, place.offset, place.length)
            is_alike = (stored.dtype, stored.shape[1:]) == (target.dtype, target.shape[1:])
            if not (is_alike and stored.is_contiguous()):
                return False
            file.seek(
                start + item.storage_offsets[0] * math.prod(stored.shape[1:]) * stored.itemsize
            )
            if file.readinto(target.view(-1).view(torch.uint8).numpy().data) != target.nbytes:
                raise ValueError(f"{file.name} has been cut short")
        planner.commit_tensor(item, target)
        return True
