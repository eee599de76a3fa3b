"""Bags whose backward hands the optimizer its ids and the output's gradient, as they are."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from fusestep.host import torch_private
from fusestep.tables.bags import BagInputs, Bags, Pooling, attached


class FusedLookups:
    """Undoes `fuse_lookups`, with `remove()` or at the end of a `with` block."""

    def __init__(self, model: nn.Module, params: Iterable[Tensor]) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"fuse_lookups takes a module, got {type(model).__name__}")
        own, modules = set(map(id, params)), list(model.modules())
        bags = (x for x in modules if isinstance(x, nn.EmbeddingBag) and x.sparse)
        plain = (x for x in bags if not hasattr(x, "plain_class"))  # neither fused nor sharded yet
        self.modules = [x for x in plain if id(x.weight) in own]
        for module in self.modules:
            replace_forward(module, _FusedBag)

    def remove(self) -> None:
        for module in self.modules:
            if isinstance(module, _FusedBag):
                module.__class__ = module.plain_class
        self.modules = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def replace_forward(module: Any, replacement: type) -> None:
    """The replacement stands in for PyTorch's class, below any subclass of the user's."""
    module.__class__ = _subclass(getattr(module, "plain_class", module.__class__), replacement)


@functools.cache
def _subclass(plain: type, replacement: type) -> type:
    bases = (replacement,) if issubclass(replacement, plain) else (plain, replacement)
    return type(plain.__name__, bases, {"plain_class": plain, "__module__": plain.__module__})


def unpickled(plain: type, replacement: type) -> object:
    """Pickle cannot find such a class by its name."""
    return object.__new__(_subclass(plain, replacement))


class _FusedBag(nn.EmbeddingBag):
    plain_class: type

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        run = _hidden_forward if torch_private.is_dynamo_watching() else _FusedBag._fused_forward
        return run(self, input, offsets, per_sample_weights)

    def _fused_forward(
        self, input: Tensor, offsets: Tensor | None, scales: Tensor | None
    ) -> Tensor:
        weight = self.weight
        if not self._can_fuse(weight, input, offsets):
            return super().forward(input, offsets, scales)
        ids = input.flatten()
        starts = None if offsets is None else offsets[: len(offsets) - self.include_last_offset]
        samples = (input if starts is None else starts).shape[0]
        flat = None if scales is None else scales.flatten()
        bags = Bags(BagInputs(ids, (0, ids.numel()), samples, starts, flat), [Pooling.of(self)])
        table = weight.detach()  # for which PyTorch prepares no backward
        is_usual = offsets is None and scales is None and input.dtype in (torch.int32, torch.int64)
        if is_usual and self.max_norm is None and self.padding_idx is None:
            # Without the checks and the new offsets, which would cost as much again.
            mode = ("sum", "mean").index(self.mode)
            given = table, bags.batch.ids, bags.edges
            output = torch.embedding_bag(*given, mode=mode, include_last_offset=True)[0]
        else:
            output = self._look_up(table, input, offsets, scales)
        return attached(output, bags, [weight])

    def _look_up(
        self, weight: Tensor, ids: Tensor, offsets: Tensor | None, scales: Tensor | None
    ) -> Tensor:
        return nn.functional.embedding_bag(
            ids,
            weight,
            offsets,
            self.max_norm,
            self.norm_type,
            mode=self.mode,
            per_sample_weights=scales,
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
        )

    def _can_fuse(self, weight: Tensor, ids: Tensor, offsets: Tensor | None) -> bool:
        is_trained = torch.is_grad_enabled() and weight.requires_grad and weight.is_leaf
        is_linear = self.mode in ("sum", "mean") and not self.scale_grad_by_freq
        if not (is_trained and is_linear and self.sparse and type(ids) is Tensor):
            return False
        if ids.is_nested or not ids.numel() or type(weight) is not nn.Parameter:
            return False
        if torch_private.is_transformed():
            return False
        if offsets is None or ids.dim() != 1:
            return offsets is None and ids.dim() == 2
        if offsets.dim() != 1 or len(offsets) <= self.include_last_offset:
            return False
        # On the CPU, what becomes of ids beyond the last offset depends on PyTorch's code path.
        return not (self.include_last_offset and ids.is_cpu and int(offsets[-1]) != len(ids))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy has other weights, for which nobody has asked this."""
        return object.__new__, (self.plain_class,), self.__getstate__()  # type: ignore[no-untyped-call]


_hidden_forward = torch_private.hidden_from_dynamo(_FusedBag._fused_forward)
