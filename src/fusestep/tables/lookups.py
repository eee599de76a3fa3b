"""Bags whose backward hands the optimizer its ids and the output's gradient, as they are."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from fusestep.backends.launcher import Entries
from fusestep.host import torch_private
from fusestep.tables.gradients import LookupGradient, as_coo, is_bound_for_grad

selections: Counter[int] = Counter()  # by a weight's id: a lookup's backward needs the same rows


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


def padding_row(module: nn.Embedding | nn.EmbeddingBag) -> int | None:
    """Only the constructor counts a negative one from the end."""
    index = module.padding_idx
    return index + module.weight.shape[0] if index is not None and index < 0 else index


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
        bags = _Bags(self, input, offsets, scales)
        table = weight.detach()  # for which PyTorch prepares no backward
        if bags.regular and scales is None and self.max_norm is None and self.padding_idx is None:
            # The usual case, without the checks and the new offsets that would cost as much again.
            mode = ("sum", "mean").index(self.mode)
            output = torch.embedding_bag(table, bags.ids, bags.regular.starts, False, mode)[0]
        else:
            output = self._look_up(table, input, offsets, scales)
        if not output.requires_grad:
            return _attached(weight, bags, [output])
        # PyTorch's own backward serves the samples' weights, and a term of zero the table.
        return output + _attached(weight, bags, [torch.full_like(output, -0.0)])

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


class _Bags:
    """Copies what one lookup's backward needs, since a loader may fill the same memory again."""

    def __init__(
        self, module: nn.EmbeddingBag, ids: Tensor, offsets: Tensor | None, weights: Tensor | None
    ) -> None:
        self.ids, self._is_mean = ids.flatten().clone(), module.mode == "mean"
        self.regular = _regular(ids) if offsets is None else None
        self._weights = None if weights is None else weights.detach().flatten().clone()
        self._starts, self._padding = None, padding_row(module)
        if offsets is not None:
            inner = offsets[1 : len(offsets) - module.include_last_offset]
            self._starts = inner.to(torch.long, copy=True)

    def entries(self, grad: Tensor) -> Entries:
        ids, bags = self.ids.long(), grad.shape[0]
        if self._padding is not None:
            ids = ids.masked_fill(ids == self._padding, -1)
        if self.regular:
            places = self.regular.places
        else:
            assert self._starts is not None
            ones = ids.new_ones(len(self._starts))
            places = ids.new_zeros(len(ids) + 1).index_add_(0, self._starts, ones).cumsum(0)[:-1]
        if not self._is_mean:
            return Entries(
                ids, grad.clone(memory_format=torch.contiguous_format), places, self._weights
            )
        sizes = ids.new_zeros(bags).index_add_(0, places, (ids >= 0).long()).clamp_(min=1)
        return Entries(ids, grad * sizes.to(grad.dtype).reciprocal_()[:, None], places)


class _Regular(NamedTuple):
    """Of bags that all have the same size."""

    starts: Tensor
    places: Tensor  # each id's bag


def _regular(ids: Tensor) -> _Regular:
    """Kept on the CPU, where no stream or graph has a claim on the memory."""
    make = _make_regular if ids.is_cpu else _make_regular.__wrapped__
    return make(*ids.shape, ids.dtype, ids.device)


@functools.lru_cache(32)
def _make_regular(bags: int, size: int, dtype: torch.dtype, device: torch.device) -> _Regular:
    numbers = torch.arange(bags, device=device)
    return _Regular((numbers * size).to(dtype), numbers[:, None].expand(bags, size).flatten())


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, bags: _Bags, output: list[Tensor]) -> Tensor:
        """The output comes in a list, since autograd would return an argument as a view."""
        ctx.weight, ctx.shape, ctx.bags = weight, weight.shape, bags
        ctx.selections = selections[id(weight)]
        return output[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        if selections[id(ctx.weight)] != ctx.selections:
            raise RuntimeError("select_rows() has moved a table's rows since it was looked up")
        entries = ctx.bags.entries(grad)
        weight = ctx.weight
        is_wanted = torch_private.has_gradient_hooks(weight) or not is_bound_for_grad(weight, ctx)
        if is_wanted or weight.shape != ctx.shape or not LookupGradient.accumulate(weight, entries):
            return as_coo(entries, ctx.shape), None, None
        return None, None, None


_attached: Callable[[Tensor, _Bags, list[Tensor]], Tensor] = _Lookup.apply
