"""Products that are known to be symmetric, of which a CPU computes only a part."""

from itertools import pairwise

import torch
from torch import Tensor

from fusestep.host import torch_private

# Below these, the smaller products lose what they save.
_LEAST_SIDE, _LEAST_INNER, _BAND = 512, 256, 192


def symmetric_product(
    left: Tensor,
    right: Tensor,
    add: Tensor | None = None,
    *,
    beta: float = 1,
    alpha: float = 1,
    out: Tensor | None = None,
) -> Tensor:
    """`left @ right`, or `beta * add + alpha * left @ right`, of stacks whose result is symmetric.

    It is for matrix functions. On a CPU, each band of a large result's rows is computed from the
    diagonal on, and then mirrored.
    """
    count, side, inner = left.shape
    is_small = side < _LEAST_SIDE or inner < _LEAST_INNER
    if is_small or not left.is_cpu or _is_observed(left, right, add):
        if add is None:
            return torch.bmm(left, right, out=out)
        return torch.baddbmm(add, left, right, beta=beta, alpha=alpha, out=out)
    out = left.new_empty(count, side, side) if out is None else out
    bands = min(round(side / _BAND), 4)
    edges = [*(side * i // bands // 16 * 16 for i in range(bands)), side]
    for i, product in enumerate(out):
        for start, end in pairwise(edges):
            a, b, band = left[i, start:end], right[i, :, start:], product[start:end, start:]
            if add is None:
                torch.mm(a, b, out=band)
            else:
                torch.addmm(add[i, start:end, start:], a, b, beta=beta, alpha=alpha, out=band)
            product[end:, start:end] = product[start:end, end:].mT
    return out


def _is_observed(*tensors: Tensor | None) -> bool:
    """By anything that `out=` would hide the products from."""
    if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return True
    are_plain = all(x is None or (type(x) is Tensor and not x.requires_grad) for x in tensors)
    return not are_plain or torch_private.is_transformed()
