"""What all trials of one run share."""

from dataclasses import dataclass, field

import torch

from fusestep.bench.contenders import Work
from fusestep.bench.models import Model, Tensors


@dataclass
class Session:
    device: torch.device
    scale: float
    repeats: int
    _kept: dict[tuple[Model, torch.dtype], Tensors] = field(default_factory=dict)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def tensors(self, work: Work) -> Tensors:
        """Kept from one trial to the next, since fresh memory can cost more than the steps."""
        key = work.model, work.dtype
        if key not in self._kept:
            self._kept[key] = Tensors(*key, self.device)
        return self._kept[key]

    def drop_tables(self) -> None:
        """They are the largest tensors by far, and no two trials use the same one."""
        self._kept = {key: x for key, x in self._kept.items() if not x.model.ids}
