"""What other code finds in place of a gradient that is taken, or a weight that is updated."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor

from fusestep.host import torch_private
from fusestep.parameters.shards import Sharding, local

_ONE_BACKWARD = (
    "Call backward() once in the block and accumulate before it, and checkpoint a shared weight "
    "with use_reentrant=False"
)


class TakenGradient(Tensor):
    """It has no value, and any use of it raises."""

    __torch_function__ = torch_private.no_torch_function
    title: str  # of its parameter

    @classmethod
    def of(cls, param: Tensor, title: str) -> Tensor:
        taken, sharding = torch_private.without_memory(local(param), cls), Sharding.of(param)
        taken.title = title
        return sharding.wrap(taken, param.shape) if sharding else taken

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> NoReturn:
        found: list[TakenGradient] = []
        torch_private.map_only(cls, found.append, (args, kwargs))
        if function is torch.ops.aten.add_.Tensor:
            refuse_second(found[0].title)
        found[0]._refuse()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":  # which goes past the dispatcher
            self._refuse()
        super().__setattr__(name, value)

    def _refuse(self) -> NoReturn:
        raise RuntimeError(
            f"{self.title}: step_in_backward() has taken its gradient, so nothing else can "
            'read or change that. Clip with max_grad_norm and norm_scope="tensor", read grad_norm '
            "after the block, or call step() after backward()"
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a gradient that step_in_backward() has taken>"


def refuse_second(title: str) -> NoReturn:
    raise RuntimeError(
        f"{title} got a second gradient inside step_in_backward(), and is not updated twice. "
        + _ONE_BACKWARD
    )


def mark_updated(param: Tensor, title: Callable[[], str]) -> None:
    """Until `unmark`, reading it raises: the separate step would not have changed it yet."""
    _titles[id(param)] = title
    param.__class__ = _updated(type(param))


def unmark(params: Iterable[Tensor]) -> None:
    for param in params:
        if _titles.pop(id(param), None):
            param.__class__ = vars(type(param)).get("before_the_step", type(param))


_titles: dict[int, Callable[[], str]] = {}  # of the marked weights


@functools.cache
def _updated(kind: type) -> type:
    def watch(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Its shape and its attributes can be had without any operation.
        with torch_private.without_torch_function(), _RefusingReads():  # type: ignore[no-untyped-call]
            return function(*args, **kwargs or {})

    own = {"__slots__": (), "__torch_function__": classmethod(watch), "before_the_step": kind}
    return type(kind.__name__, (kind,), own)


class _RefusingReads(torch_private.DispatchMode):
    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        torch_private.map_only(Tensor, _refuse_updated, (args, kwargs))
        return function(*args, **kwargs or {})


def _refuse_updated(tensor: Tensor) -> None:
    if title := _titles.get(id(tensor)):
        raise RuntimeError(
            f"{title()} got a second gradient, or is read again, after step_in_backward() has "
            "updated it. Read weights after the block, and keep one that is detached or under "
            f"no_grad out of checkpointed regions. {_ONE_BACKWARD}"
        )
