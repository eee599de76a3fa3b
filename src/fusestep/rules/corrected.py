"""Weight decay that falls with the square of the rate, as timm's rules offer it.

Defazio, "Why gradients rapidly increase near the end of training" (2025).
"""

from dataclasses import KW_ONLY
from typing import Any

from fusestep.language.fields import Float, NonNegative
from fusestep.optim.optimizer import Optimizer


class _CorrectsDecay(Optimizer):
    _: KW_ONLY
    max_lr_snapshot: NonNegative | None = 0.0  # for the constructor's lr

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not self.defaults["max_lr_snapshot"]:  # before a scheduler can lower the rate
            self.defaults["max_lr_snapshot"] = float(self.defaults["lr"])
        super().add_param_group(param_group)

    def _correction(self, lr: Float, is_wanted: bool) -> Float:
        return lr / self.max_lr_snapshot if is_wanted and self.max_lr_snapshot else 1
