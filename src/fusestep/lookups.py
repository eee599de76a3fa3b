"""Bags whose backward hands the optimizer its ids and the output's gradient, as they are."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from fusestep import pending, torch_private
from fusestep.backends.launcher import Entries
from fusestep.runtime.memory import Form


class FusedLookups:
    """Undoes `fuse_lookups`, with `remove()` or at the end of a `with` block."""

    def __init__(self, model: nn.Module, params: Iterable[Tensor]) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"fuse_lookups takes a module, got {type(model).__name__}")
        own, modules = set(map(id, params)), list(model.modules())
        bags = (x for x in modules if isinstance(x, nn.EmbeddingBag) and x.sparse)
        self.modules = [x for x in bags if id(x.weight) in own and not isinstance(x, _FusedBag)]
        for module in self.modules:
            module.__class__ = with_forward(type(module), _FusedBag)

    def remove(self) -> None:
        """Gradients that already wait are still applied by the next step."""
        for module in self.modules:
            if isinstance(module, _FusedBag):
                module.__class__ = module.plain_class
        self.modules = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


@functools.cache
def with_forward(plain: type, replacement: type) -> type:
    """A subclass in which the replacement stands in for PyTorch's class, below the user's."""
    bases = (replacement,) if issubclass(replacement, plain) else (plain, replacement)
    return type(plain.__name__, bases, {"plain_class": plain, "__module__": plain.__module__})


class _FusedBag(nn.EmbeddingBag):
    plain_class: type

    @torch_private.hidden_from_dynamo
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        look_up = functools.partial(super().forward, input, offsets, per_sample_weights)
        if not self._can_fuse(input, offsets):
            return look_up()
        bags = _Bags(self, input, offsets, per_sample_weights)
        if per_sample_weights is None or not per_sample_weights.requires_grad:
            fused: Tensor = _Lookup.apply(self.weight, bags, look_up)  # type: ignore[no-untyped-call]
            return fused
        # PyTorch's own backward serves the samples' weights, and a term of zero the table.
        output = self._from(self.weight.detach(), input, offsets, per_sample_weights)
        zeros = functools.partial(torch.full_like, output, -0.0)
        return torch.add(output, _Lookup.apply(self.weight, bags, zeros))  # type: ignore[no-untyped-call]

    def _from(self, weight: Tensor, ids: Tensor, offsets: Tensor | None, scales: Tensor) -> Tensor:
        options = {"include_last_offset": self.include_last_offset, "padding_idx": self.padding_idx}
        return nn.functional.embedding_bag(
            ids,
            weight,
            offsets,
            self.max_norm,
            self.norm_type,
            False,
            self.mode,
            False,
            scales,
            **options,
        )

    def _can_fuse(self, ids: Tensor, offsets: Tensor | None) -> bool:
        weight = self.weight
        is_trained = torch.is_grad_enabled() and weight.requires_grad and weight.is_leaf
        is_linear = self.mode in ("sum", "mean") and not self.scale_grad_by_freq
        if not (is_trained and is_linear and self.sparse and type(ids) is Tensor):
            return False
        if ids.is_nested or not ids.numel() or not Form.of(weight).is_plain:
            return False
        if torch_private.is_transformed() or torch_private.is_inside_ddp():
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


class _Bags:
    """Copies what one lookup's backward needs, since a loader may fill the same memory again."""

    def __init__(
        self, module: nn.EmbeddingBag, ids: Tensor, offsets: Tensor | None, weights: Tensor | None
    ) -> None:
        self._ids, self._is_mean = ids.to(torch.int64, copy=True).flatten(), module.mode == "mean"
        self._weights = None if weights is None else weights.detach().flatten().clone()
        self._starts, self._padding = None, module.padding_idx
        if offsets is not None:
            self._starts = offsets[1 : len(offsets) - module.include_last_offset].clone()

    def entries(self, grad: Tensor) -> Entries:
        ids, bags = self._ids, grad.shape[0]
        if self._padding is not None:
            ids = ids.masked_fill(ids == self._padding, -1)
        if self._starts is None:
            places = torch.arange(bags, device=ids.device)[:, None].expand(-1, len(ids) // bags)
            places = places.flatten()
        else:
            ones = ids.new_ones(len(self._starts))
            places = ids.new_zeros(len(ids) + 1).index_add_(0, self._starts, ones).cumsum(0)[:-1]
        if not self._is_mean:
            return Entries(
                ids, grad.clone(memory_format=torch.contiguous_format), places, self._weights
            )
        sizes = ids.new_zeros(bags).index_add_(0, places, (ids >= 0).long()).clamp_(min=1)
        return Entries(ids, grad * sizes.to(grad.dtype).reciprocal_()[:, None], places)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, bags: _Bags, look_up: Callable[[], Tensor]) -> Tensor:
        ctx.weight, ctx.shape, ctx.bags = weight, weight.shape, bags
        ctx.save_for_backward(weight)
        return look_up()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        _ = ctx.saved_tensors  # raises if the rows have moved since the lookup
        entries = ctx.bags.entries(grad)
        if ctx.weight.shape == ctx.shape and pending.hand_over(ctx.weight, entries, ctx):
            return None, None, None
        ids, values = entries.one_by_one()
        ids, values = ids[None, ids >= 0], values[ids >= 0]
        return torch.sparse_coo_tensor(ids, values, ctx.shape, check_invariants=False), None, None
