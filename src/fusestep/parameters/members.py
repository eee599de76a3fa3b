"""A parameter in its place in the optimizer, and what a step asks of it and of its gradient."""

from __future__ import annotations

import operator
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep.compiler.modes import AVERAGE
from fusestep.compiler.settings import Settings
from fusestep.host import torch_private
from fusestep.language.graph import F32, F64
from fusestep.parameters.memory import Form
from fusestep.parameters.shards import Sharding, local
from fusestep.parameters.sparse import Gradient, form_of, sharding_of

Groups = Sequence[Mapping[str, Any]]

_REAL_DTYPES = (F32, F64, torch.bfloat16, torch.float16)
DTYPES = (*_REAL_DTYPES, torch.complex64, torch.complex128, torch.complex32)

_gradient = operator.attrgetter("grad")


class Member(NamedTuple):
    param: Tensor
    group: int
    ordinal: int
    settings: Settings
    name: str | None = None
    is_placeholder: bool = False  # empty: joins the collectives, or steps the shared state

    @property
    def label(self) -> str:
        return f"parameter {self.ordinal if self.name is None else repr(self.name)}"

    @property
    def title(self) -> str:
        return f"{self.settings.rule.__name__}: {self.label}"

    def named_in_errors(self) -> _NamedInErrors:
        return _NamedInErrors(self)

    @property
    def can_have_state(self) -> bool:
        """False for a quantised weight, and for one that has no shape yet."""
        param = self.param
        is_dense = param.dtype in DTYPES and param.layout == torch.strided
        return is_dense and not torch.nn.parameter.is_lazy(param)

    @property
    def is_ready(self) -> bool:
        """Whether its state can be made now."""
        return self.can_have_state and not self.param.is_meta

    def has_average(self, states: Mapping[Tensor, Any]) -> bool:
        """Or is to get one, under `ema_decay`. What has never been trained is its own average."""
        is_averaged = self.param.requires_grad or AVERAGE in states.get(self.param, ())
        return self.is_ready and is_averaged

    def check(self) -> None:
        param = self.param
        if not self.is_ready or torch_private.is_zero_tensor(param):
            raise ValueError(
                "params must be dense floating-point or complex tensors with memory behind them, "
                f"got a {param.dtype} tensor with layout {param.layout} on {param.device}"
            )
        if self.settings["state_dir"] is not None and not local(param).is_cpu:
            raise ValueError(
                f"state_dir is for parameters on the CPU, and it is on {param.device}: set that "
                "option in their groups alone"
            )
        if sharding := Sharding.of(param):
            sharding.check()

    def check_gradient(self, grad: Gradient) -> None:
        param, sharding, its = self.param, Sharding.of(self.param), form_of(grad)
        if isinstance(grad, Tensor) and grad.layout not in (torch.strided, torch.sparse_coo):
            raise ValueError(f"its gradient has the layout {grad.layout}; use torch.sparse_coo")
        if isinstance(grad, Tensor) and grad.is_sparse and (sharding or not grad.sparse_dim()):
            raise ValueError(
                "a sparse gradient needs a sparse dimension, and a table that is not sharded, or "
                "sharded by shard_table"
            )
        if sharding_of(grad) != sharding:
            raise ValueError(
                f"it is placed as {sharding}, but its gradient as {sharding_of(grad)}; "
                "redistribute the gradient first"
            )
        if sharding and its.sparse_dims and not (its.is_masked or self.settings["sum_duplicates"]):
            raise ValueError(
                "sum_duplicates=False cannot go with shard_table, whose ranks sum them"
            )
        mine = Form.of(local(param))
        same_kind = its.dtype in DTYPES and its.dtype.is_complex == param.is_complex()
        if not same_kind or (mine.shape, mine.device) != (its.shape, its.device):
            raise ValueError(f"it is {_describe(mine)}, but its gradient is {_describe(its)}")


class _NamedInErrors(NamedTuple):
    """A class, since a generator's context manager would show in the time of a small step."""

    member: Member

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, ValueError):
            raise ValueError(f"{self.member.title}: {error}") from None


class Members:
    """All parameters by ordinal, and then the placeholders. Each `Member` is made on demand."""

    def __init__(
        self, groups: Groups, settings: Sequence[Settings], placeholders: Sequence[Tensor] = ()
    ) -> None:
        self.groups, self.settings, self.placeholders = groups, settings, placeholders
        self.params: list[Tensor] = []
        self.ends: list[int] = []
        for group in groups:
            self.params += group["params"]
            self.ends.append(len(self.params))
        self.count = len(self.params)
        self.params += placeholders

    def __getitem__(self, ordinal: int) -> Member:
        param = self.params[ordinal]
        if ordinal >= self.count:
            index = ordinal - self.count
            return Member(param, index, ordinal, self.settings[index], is_placeholder=True)
        index = bisect_right(self.ends, ordinal)
        names, place = self.groups[index].get("param_names", ()), ordinal - self._start(index)
        name = names[place] if place < len(names) else None
        return Member(param, index, ordinal, self.settings[index], name)

    def __iter__(self) -> Iterator[Member]:
        return map(self.__getitem__, range(self.count))

    def gradients(self) -> list[Any]:
        """As `.grad` has them. A placeholder has none."""
        return list(map(_gradient, self.params))

    def title(self, ordinal: int, operand: str = "") -> str:
        member = self[ordinal]
        return f"{member.settings.rule.__name__}: {operand}{member.label}"

    def of_part(self, part: int) -> list[int]:
        """Its groups."""
        return [i for i, settings in enumerate(self.settings) if settings.part == part]

    def of_group(self, index: int) -> range:
        return range(self._start(index), self.ends[index])

    def describe(self, ordinals: Sequence[int]) -> str:
        """How many these are of all, and the first few by name."""
        if not (ordinals := [i for i in ordinals if i < self.count]):
            return "nothing"
        names = ", ".join(self[i].label for i in ordinals[:10]) + ", ..." * (len(ordinals) > 10)
        return f"{len(ordinals)} of {self.count} parameters: {names}"

    def _start(self, index: int) -> int:
        return self.ends[index - 1] if index else 0


def is_trained(param: Tensor) -> bool:
    return param.requires_grad and not torch.nn.parameter.is_lazy(param)


def _describe(form: Form) -> str:
    return f"{form.dtype} of shape {tuple(form.shape)} on {form.device}"
