"""Compares a contender's steps on a few small tensors with the oracle's."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fusestep.bench.contenders import Contender, Work
from fusestep.bench.models import sparse_gradient
from fusestep.bench.sharding import Placer, unsharded
from fusestep.check.comparison import lazy_rows
from fusestep.check.oracle import Oracle, wide
from fusestep.parameters.shards import local

_SHAPES = ((64, 128), (33, 70), (257,))  # one that takes 8-bit state, and two with tails
_TABLE, _IDS = (300, 64), 200
_GRADIENT_SIZES = (1.0, 8.0, 0.25)  # unequal, or Adam would not notice that clipping is missing


class WrongResult(Exception):
    pass


class Habits(NamedTuple):
    spoils_gradients: bool


def check(
    contender: Contender, work: Work, device: torch.device, place: Placer = unsharded
) -> Habits:
    """Raises `WrongResult` unless the contender moves every tensor as the reference does."""
    start, steps = _problem(work)
    work = _with_visible_rate(work, start, steps)
    expected = _reference(work, start, steps)

    def given(tensor: Tensor) -> Tensor:
        return place(tensor.to(device, work.dtype, copy=True))

    params = [given(x).requires_grad_() for x in start]
    step = contender.build(work, params).step
    for gradients in steps:
        for param, gradient in zip(params, gradients, strict=True):
            param.grad = given(gradient)
        step()

    allowed = _tolerance(contender, work)
    for param, before, after in zip(params, start, expected, strict=True):
        error = _distance(wide(local(param)), after) / max(_distance(before, after), math.ulp(0))
        if not error <= allowed:
            raise WrongResult(
                f"its update is {error:.2%} off the float64 one; {allowed:.2%} is fair"
            )
    kept = (
        param.grad is not None and wide(local(param.grad)).equal(gradient.to_dense())
        for param, gradient in zip(params, steps[-1], strict=True)
    )
    return Habits(spoils_gradients=not all(kept))


def _tolerance(contender: Contender, work: Work) -> float:
    """The mean error that rounding explains, as a share of the mean update."""
    if contender.eight_bit or work.storage.get("state_dtype") == torch.int8:
        return 0.05
    return 1e-4 if work.dtype == torch.float32 else 0.02


def _problem(work: Work) -> tuple[list[Tensor], list[list[Tensor]]]:
    """The weights and each step's gradients: float64, but exact in the work's dtype."""
    generator = torch.Generator().manual_seed(0)

    def drawn(shape: Sequence[int], size: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=generator) * size).to(work.dtype).double()

    if work.model.ids:
        rows = [drawn((_IDS, _TABLE[1]), size) for size in _GRADIENT_SIZES]
        return [drawn(_TABLE)], [[sparse_gradient(x, _TABLE, 4, generator)] for x in rows]
    steps = [[drawn(shape, size) for shape in _SHAPES] for size in _GRADIENT_SIZES]
    return [drawn(shape) for shape in _SHAPES], steps


def _with_visible_rate(work: Work, start: list[Tensor], steps: list[list[Tensor]]) -> Work:
    """At a usual rate, a bfloat16 weight's rounding error would hide the whole update."""
    if "relative_step" in work.rule._fields:  # or the rule would choose the rate
        work = replace(work, arguments={"lr": 1e-2, "relative_step": False, **work.arguments})
    if (rate := work.arguments.get("lr", getattr(work.rule, "lr", None))) is None:
        return work
    moved = min(map(_distance, start, _reference(work, start, steps)))
    return replace(work, arguments={**work.arguments, "lr": rate / moved if moved else rate})


def _reference(work: Work, start: list[Tensor], steps: list[list[Tensor]]) -> list[Tensor]:
    params = [x.clone() for x in start]
    oracle = Oracle(optimizer := work.rule(params, **work.options))
    for gradients in steps:
        for param, gradient in zip(params, gradients, strict=True):
            param.grad = gradient
        oracle.step(lazy_rows(optimizer))
    return [oracle[param] for param in params]


def _distance(a: Tensor, b: Tensor) -> float:
    return float((a - b).abs().mean())
