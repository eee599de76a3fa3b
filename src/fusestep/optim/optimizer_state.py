"""`optimizer.state`, as distributed checkpoints need it before the first step."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import Tensor

from fusestep.checkpoint.saving import state_keys
from fusestep.host import torch_private


class OptimizerState(defaultdict[Tensor, Any]):
    owner: Callable[[], Any] = staticmethod(lambda: None)  # a weak reference to the optimizer

    def __bool__(self) -> bool:
        """They take a fake step on an optimizer whose state is falsy."""
        return True

    def __missing__(self, param: Tensor) -> Any:
        if torch_private.is_unflattening() and (optimizer := self.owner()):
            member = next(x for x in optimizer._members() if x.param is param)
            return dict.fromkeys(state_keys(member))
        return super().__missing__(param)
