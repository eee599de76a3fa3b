"""Newton-Schulz orthogonalisation, the matrix function of Muon."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from fusestep.language.matrices import matrix_function

Triple = tuple[float, float, float]

_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)

# Amsel et al., "The Polar Express" (2025). Its steps tend to the classical quintic.
_POLAR_EXPRESS = (
    (8.28721202, -23.59588652, 17.30038731),
    (4.10705911, -2.94784992, 0.54484311),
    (3.94869085, -2.90890212, 0.55181914),
    (3.31841966, -2.48848802, 0.51004894),
    (2.30065202, -1.66890398, 0.41880731),
)
_CLASSICAL = (15 / 8, -10 / 8, 3 / 8)
_SAFETY = 1.01  # leaves room for a singular value that rounding has pushed past its bound


def orthogonalize(
    x: Tensor,
    *,
    steps: int = 5,
    coefficients: Triple | Sequence[Triple] | Literal["polar_express"] = (3.4445, -4.775, 2.0315),
    eps: float | Tensor = 1e-7,
    dtype: torch.dtype | None = None,
    split: int | tuple[int, int] = 1,
) -> Tensor:
    """Brings the singular values of each matrix near 1, in a rule or on a real tensor.

        X ← X / max(‖X‖, eps), and then `steps` times:  A = X·Xᵀ;  X ← a·X + (b·A + c·A²)·X

    Args:
        coefficients: One (a, b, c) for all steps, one for each step, or `"polar_express"`.
        dtype: Of the products. By default bfloat16 on a GPU and float32 elsewhere, and float64 for
            a float64 tensor.
        split: Cuts the rows into so many equal pieces, each a matrix of its own. A pair cuts the
            rows and the columns.
    """
    if dtype is None:
        usual = torch.bfloat16 if x.device.type == "cuda" else torch.float32
        dtype = x.dtype if x.dtype == torch.float64 else usual
    pieces = tuple(map(operator.index, split if isinstance(split, Sequence) else (split, 1)))
    if dtype not in _DTYPES or x.dtype.is_complex:
        raise ValueError(f"orthogonalize takes real numbers, and computes in one of {_DTYPES}")
    if len(pieces) != 2 or min(pieces) < 1:
        raise ValueError(f"split must be a positive integer or a pair of them, got {split!r}")
    return newton_schulz(x, _for_each_step(coefficients, steps), eps, dtype, pieces)


def _for_each_step(coefficients: Any, steps: int) -> tuple[Triple, ...]:
    if not 0 <= steps < 100:
        raise ValueError(f"orthogonalize takes 0 to 99 steps, got {steps}")
    if coefficients == "polar_express":
        safe = [(a / _SAFETY, b / _SAFETY**3, c / _SAFETY**5) for a, b, c in _POLAR_EXPRESS]
        return (*safe, *[_CLASSICAL] * steps)[:steps]
    is_one = not any(isinstance(x, Sequence) for x in coefficients)
    triples = tuple(map(tuple, [coefficients] * steps if is_one else coefficients))
    if len(triples) != steps or any(len(x) != 3 for x in triples):
        raise ValueError(
            "the coefficients must be 'polar_express', one triple, or a triple for each of the "
            f"{steps} steps, got {coefficients!r}"
        )
    return triples


@matrix_function
def newton_schulz(
    x: Tensor, triples: Sequence[Triple], eps: Any, dtype: torch.dtype, pieces: Sequence[int]
) -> Tensor:
    (count, rows, columns), (down, across) = x.shape, pieces
    if rows % down or columns % across:
        raise ValueError(
            f"{rows} by {columns} cannot be split into {down} by {across} equal pieces"
        )
    if not x.numel():
        return x
    blocks = x.reshape(count, down, rows // down, across, columns // across).transpose(2, 3)
    x = _normalized(blocks.flatten(0, 2), eps).to(dtype)
    short, long = sorted(x.shape[1:])
    if dtype.itemsize >= 4 and 2 * long > 3 * short:
        # Rounding gives the Gram matrix negative eigenvalues, which every step multiplies by a².
        # So it is taken afresh from X after two steps, and then after every three.
        for start in range(-1, len(triples), 3) if triples else ():
            x = _steps_on_gram(x, triples[max(start, 0) : start + 3])
    else:
        for triple in triples:
            x = _step(x, *triple)
    return x.reshape(blocks.shape).transpose(2, 3).reshape(count, rows, columns)


def _normalized(x: Tensor, eps: float) -> Tensor:
    """No square overflows, and no sum's order depends on the other matrices of the stack."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    tiny, both = torch.finfo(x.dtype).tiny, (1, 2)
    largest = torch.maximum(x.amax(both, True), -x.amin(both, True)).clamp_(min=tiny)
    x = x / largest
    norm = x.norm(dim=2, keepdim=True).norm(dim=1, keepdim=True)
    return x.div_(torch.maximum(norm, eps / largest).clamp_(min=tiny))


def _is_tall(x: Tensor) -> bool:
    return x.shape[1] > x.shape[2]


def _gram(x: Tensor) -> Tensor:
    """The smaller of the two. A tall X is multiplied from the right, and so never transposed."""
    return torch.bmm(x.mT, x) if _is_tall(x) else torch.bmm(x, x.mT)


def _step(x: Tensor, a: float, b: float, c: float) -> Tensor:
    gram = _gram(x)
    factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    return torch.baddbmm(x, *((x, factor.mT) if _is_tall(x) else (factor, x)), beta=a)


def _steps_on_gram(x: Tensor, triples: Sequence[Triple]) -> Tensor:
    """Several steps for two products with X. All the others are between small squares."""
    gram, factors = _gram(x), list[Tensor]()
    for a, b, c in triples:
        if factors:
            gram = torch.bmm(torch.bmm(factors[-1], gram), factors[-1].mT)
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        factors.append(factor)
    product = functools.reduce(torch.bmm, reversed(factors))
    return torch.bmm(x, product.mT) if _is_tall(x) else torch.bmm(product, x)
