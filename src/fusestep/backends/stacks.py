"""Runs a matrix stage on stacks of matrices. On every device, the products are PyTorch's."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep.compiler.program import MatrixStage
from fusestep.language.graph import Buffer, Node
from fusestep.language.matrices import MatrixCall, listed
from fusestep.language.stacking import Product
from fusestep.language.trace import RuleError

Stacks = Mapping[Buffer, Tensor]  # of the same matrices
Calls = Mapping[Any, Callable[..., Any]]  # for each of a user's functions, it with its fields

# Bytes of scratch memory for one batch, on each rank, unless one tensor needs more.
_BUDGETS = {"cpu": 16 << 20}
_GPU_BUDGET = 256 << 20
_SMALL = 1 << 17  # elements of a matrix that one thread multiplies better than several
_FOR_A_THREAD = 1 << 18  # elements of small matrices at a time, which stay in its cache
_ALIGNMENT = 16  # bytes; on some CPUs, a product of less aligned operands rounds differently


def budget_on(device: torch.device) -> int:
    return _BUDGETS.get(device.type, _GPU_BUDGET)


def keep_alignment(sides: Iterable[Sequence[int]]) -> bool:
    """Whether matrices of these sides have the same bits at any place in a stack."""
    return not any(math.prod(x) * 4 % _ALIGNMENT for x in sides)


def calls_of(stage: MatrixStage, floats: Sequence[float]) -> Calls:
    return {x.attr: x.attr.given(floats) for x in stage.calls if type(x.attr) is MatrixCall}


def apply(stage: MatrixStage, work: Sequence[tuple[Calls, Stacks]]) -> None:
    for calls, stacks in work:
        device = stacks[stage.buffers[0]].device
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            _apply(stage, calls, stacks)


def _apply(stage: MatrixStage, calls: Calls, stacks: Stacks) -> None:
    """On a CPU, a product rounds differently when its threads outnumber its matrices.

    So a large matrix always goes alone, and small ones in multiples of the threads, filled up with
    copies. A matrix then has the same bits whatever else is stepped with it.
    """
    first, multiple = stacks[stage.buffers[0]], 1
    size = max(x.numel() for x in stacks.values()) // len(first)
    if not first.is_cpu:
        most = max(budget_on(first.device) // (size * first.itemsize), 1)
    elif size > _SMALL:
        most = 1
    else:
        multiple = torch.get_num_threads()
        most = multiple * (_FOR_A_THREAD // size)
    for start in range(0, len(first), most):
        some = stacks if len(first) <= most else {x: y[start:][:most] for x, y in stacks.items()}
        count = min(most, len(first) - start)
        spare = -count % multiple
        if spare or (first.is_cpu and any(x.data_ptr() % _ALIGNMENT for x in some.values())):
            padded = {x: torch.cat([its, *[its[:1]] * spare]) for x, its in some.items()}
            results = [x[:count] for x in evaluate(stage, calls, padded)]
        else:
            results = evaluate(stage, calls, some)
        _store([some[store.buffer] for store in stage.stores], results, stage)


def evaluate(stage: MatrixStage, calls: Calls, stacks: Stacks) -> list[Tensor]:
    """The value of each of its stores."""
    values: dict[Node, Any] = {}
    homes = {store.value.args[0]: stacks[store.buffer] for store in stage.stores}
    for node in stage.nodes:
        args = [values[x] for x in node.args]
        if node.op == "load":
            values[node] = stacks[node.attr[0]]
        elif node.op == "argument":
            values[node] = node.attr.of(args[0])
        elif node.op == "result":
            result = listed(args[0])[node.attr]
            values[node] = result[(..., *[None] * (3 - result.dim()))]
        elif type(node.attr) is Product:
            values[node] = node.attr(*(_as(x, node.dtype) for x in args), out=homes.get(node))
        elif type(node.attr) is MatrixCall:
            # It may overwrite its arguments, or change their strides.
            is_last_use = len(stage.calls) == len(args) == len(stage.buffers) == 1
            own = (x[:] if is_last_use else x.to(node.dtype, copy=True) for x in args)
            values[node] = calls[node.attr](*own)
        else:
            values[node] = node.attr(*args)
    return [values[store.value] for store in stage.stores]


def _as(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)  # `to` takes microseconds to do nothing


def _store(targets: Sequence[Tensor], results: Sequence[Tensor], stage: MatrixStage) -> None:
    """A result may be a view of what another is about to replace."""
    copies = []
    for target, result in zip(targets, results, strict=True):
        if result.shape[1:] != target.shape[1:]:
            raise RuleError(
                f"the matrix function {stage.name} returned matrices of {tuple(result.shape[1:])}, "
                f"but of {tuple(target.shape[1:])} when it was compiled"
            )
        if result.untyped_storage().data_ptr() != target.untyped_storage().data_ptr():
            copies.append((target, result))
        elif not (result.is_set_to(target) and result.dtype == target.dtype):
            copies.append((target, result.clone()))
    for target, result in copies:
        target.copy_(result)
