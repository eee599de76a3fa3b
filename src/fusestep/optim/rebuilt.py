"""DeepSpeed's ZeRO replaces any instance of `torch.optim.Adagrad` by a new one of that class."""

import inspect
from typing import Any

import torch

from fusestep.compiler.options import Options
from fusestep.host import wrappers


class AdagradDefaults:
    """`defaults`, which it passes as keywords. It gets them if the replacement steps the same."""

    def __get__(self, optimizer: Any, owner: type) -> Any:
        if optimizer is None or "defaults" not in vars(optimizer):
            raise AttributeError("defaults")
        defaults = vars(optimizer)["defaults"]
        if not wrappers.is_rebuilding_adagrad():
            return defaults
        known = inspect.signature(torch.optim.Adagrad).parameters
        options = {name: x.default for name, x in Options._fields.items() if name not in known}
        groups = optimizer.param_groups
        lost = [x for x, usual in options.items() if any(g.get(x, usual) != usual for g in groups)]
        lost += [] if torch.optim.Adagrad in owner.__bases__ else ["this class"]
        if lost:
            raise ValueError(
                f"{owner.__name__}: {wrappers.DEEPSPEED_ZERO.name} would replace it by "
                f"torch.optim.Adagrad, and lose {', '.join(lost)}: use FSDP2 (fully_shard)"
            )
        return {name: x for name, x in defaults.items() if name in known}

    def __set__(self, optimizer: Any, defaults: dict[str, Any]) -> None:
        vars(optimizer)["defaults"] = defaults
