"""Runs a matrix function on stacks of matrices. On every device, the products are PyTorch's."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from fusestep.language.matrices import MatrixCall

# Bytes of scratch memory for the arguments of one wave, on each rank, unless one tensor needs more.
_BUDGETS = {"cpu": 16 << 20}
_GPU_BUDGET = 256 << 20
_SMALL = 1 << 17  # elements of a matrix that one thread multiplies better than several
_FOR_A_THREAD = 1 << 18  # elements of small matrices at a time, which stay in its cache
_ALIGNMENT = 16  # bytes; on some CPUs, a product of less aligned operands rounds differently


def budget_on(device: torch.device) -> int:
    return _BUDGETS.get(device.type, _GPU_BUDGET)


def apply(stacks: Iterable[tuple[MatrixCall, Tensor]], device: torch.device) -> None:
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        for call, stack in stacks:
            _apply(call, stack)


def _apply(call: MatrixCall, stack: Tensor) -> None:
    """Replaces the matrices by the function's result.

    On a CPU, a product rounds differently when its threads outnumber its matrices. So a large
    matrix always goes alone, and small ones in multiples of the threads, filled up with copies.
    A matrix then has the same bits whatever else is stepped with it.
    """
    size, multiple = math.prod(stack.shape[1:]), 1
    if not stack.is_cpu:
        most = max(budget_on(stack.device) // (size * stack.itemsize), 1)
    elif size > _SMALL:
        most = 1
    else:
        multiple = torch.get_num_threads()
        most = multiple * (_FOR_A_THREAD // size)
    for some in stack.split(most) if len(stack) > most else [stack]:
        spare = -len(some) % multiple
        if spare or (stack.is_cpu and some.data_ptr() % _ALIGNMENT):
            result = call(torch.cat([some, *[some[:1]] * spare]))[: len(some)]
        else:
            result = call(some[:])  # a view of its own, since the function may change its strides
        if result.untyped_storage().data_ptr() != some.untyped_storage().data_ptr():
            some.copy_(result)
        elif not (result.is_set_to(some) and result.dtype == some.dtype):
            some.copy_(result.clone())
