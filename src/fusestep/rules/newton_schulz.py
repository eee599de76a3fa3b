"""Newton-Schulz orthogonalisation, the matrix function of Muon."""

import functools
import math
import operator
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import is_tensor_like

from fusestep.language.matrices import matrix_function
from fusestep.language.symmetric import symmetric_product

Triple = tuple[float, float, float]

_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)

_CPU_HAS_BFLOAT16 = torch.backends.mkldnn.is_available() and any(
    map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16"))
)

# Amsel et al., "The Polar Express" (2025). Its steps tend to the classical quintic.
_POLAR_EXPRESS = (
    (8.28721202, -23.59588652, 17.30038731),
    (4.10705911, -2.94784992, 0.54484311),
    (3.94869085, -2.90890212, 0.55181914),
    (3.31841966, -2.48848802, 0.51004894),
    (2.30065202, -1.66890398, 0.41880731),
)
_CLASSICAL = (15 / 8, -10 / 8, 3 / 8)
_USUAL_NORM = 1e10  # up to which, and down to its inverse, every square that matters is in range
_LEAST_NORM = 1e-18  # which only zeros are below, once they are scaled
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
        dtype: Of the products. By default bfloat16 where the hardware multiplies it, and float32
            elsewhere. For a float64 tensor, float64.
        split: Cuts the rows into so many equal pieces, each a matrix of its own. A pair cuts the
            rows and the columns.
    """
    if not is_tensor_like(x):
        raise TypeError(f"orthogonalize takes a tensor, got {type(x).__name__}")
    if dtype is None:
        dtype = x.dtype if x.dtype == torch.float64 else fastest_dtype(x.device)
    pieces = tuple(map(operator.index, split if isinstance(split, Sequence) else (split, 1)))
    if dtype not in _DTYPES or not x.dtype.is_floating_point:
        raise ValueError(f"orthogonalize takes real floats, and computes in one of {_DTYPES}")
    if len(pieces) != 2 or min(pieces) < 1:
        raise ValueError(f"split must be a positive integer or a pair of them, got {split!r:.80}")
    triples, is_in_step = _for_each_step(coefficients, steps), not issubclass(type(x), Tensor)
    return newton_schulz(x, triples, eps, dtype, pieces, is_in_step)


def fastest_dtype(device: torch.device) -> torch.dtype:
    is_native = device.type == "cuda" or (device.type in ("cpu", "meta") and _CPU_HAS_BFLOAT16)
    return torch.bfloat16 if is_native else torch.float32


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
            f"{steps} steps, got {coefficients!r:.200}"
        )
    return triples


@matrix_function
def newton_schulz(
    x: Tensor,
    triples: Sequence[Triple],
    eps: Any,
    dtype: torch.dtype,
    pieces: Sequence[int],
    is_in_step: bool,
) -> Tensor:
    """In a step, nothing traces it or autocasts, so it may read values and overwrite X."""
    (count, rows, columns), (down, across) = x.shape, pieces
    if rows % down or columns % across:
        raise ValueError(
            f"{rows} by {columns} cannot be split into {down} by {across} equal pieces"
        )
    if not x.numel():
        return x
    is_wide = dtype.itemsize >= 4 and bool(triples)
    steps = functools.partial(_steps_on_gram, is_in_step=is_in_step) if is_wide else _steps

    def iterated(stack: Tensor) -> Tensor:
        padded = _aligned(stack) if is_in_step and stack.is_cpu else stack
        return steps(padded, triples, eps, dtype)[:, : stack.shape[1], : stack.shape[2]]

    if down * across == 1:
        return iterated(x)
    blocks = x.reshape(count, down, rows // down, across, columns // across).transpose(2, 3)
    each = iterated(blocks.flatten(0, 2))
    return each.reshape(blocks.shape).transpose(2, 3).reshape(count, rows, columns)


def _aligned(x: Tensor) -> Tensor:
    """Padded with zeros, which stay zeros, to sides that are multiples of 4.

    Some CPUs round a product by its operands' alignment, and so by a matrix's place in the stack.
    """
    rows, columns = (-side % 4 for side in x.shape[1:])
    return torch.nn.functional.pad(x, (0, columns, 0, rows)) if rows or columns else x


def _steps(x: Tensor, triples: Sequence[Triple], eps: float, dtype: torch.dtype) -> Tensor:
    x = _normalized(x, eps).to(dtype)
    for a, b, c in triples:
        gram = _gram(x)
        factor = symmetric_product(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, *_operands(x, factor), beta=a)
    return x


def _largest(x: Tensor) -> Tensor:
    both = (1, 2)
    return torch.maximum(x.amax(both, True), -x.amin(both, True)).clamp(torch.finfo(x.dtype).tiny)


def _normalized(x: Tensor, eps: float) -> Tensor:
    """No square overflows, and no sum's order depends on the other matrices of the stack."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    x = x / (largest := _largest(x))
    norm = x.norm(dim=2, keepdim=True).norm(dim=1, keepdim=True)
    norm = torch.maximum(norm, eps / largest).clamp(min=torch.finfo(x.dtype).tiny)
    return x / norm if x.requires_grad else x.div_(norm)


def _gram(x: Tensor) -> Tensor:
    """The smaller of the two."""
    return symmetric_product(x, x.mT) if x.shape[1] < x.shape[2] else symmetric_product(x.mT, x)


def _operands(x: Tensor, factor: Tensor) -> tuple[Tensor, Tensor]:
    """On a CPU, a product takes half as long again if its second operand is transposed."""
    return (factor.mT, x) if x.shape[1] < x.shape[2] else (x, factor)


def _steps_on_gram(
    x: Tensor, triples: Sequence[Triple], eps: float, dtype: torch.dtype, is_in_step: bool
) -> Tensor:
    """A long X takes several steps for two products with it."""
    short, long = sorted(x.shape[1:])
    # Rounding gives the Gram matrix negative eigenvalues, which every step multiplies by a².
    # So it is taken afresh from X after two steps, and then after every three.
    starts = [0, *range(2, len(triples), 3)] if 2 * long > 3 * short else range(len(triples))
    if is_in_step and x.is_cpu and x.dtype == dtype:
        gram, scale = _normalized_gram(x, eps)
    else:
        gram, scale = _gram(x := _normalized(x, eps).to(dtype)), None
    spare = torch.empty_like(x) if is_in_step else None
    for start, end in pairwise([*starts, len(triples)]):
        gram = _gram(x) if start else gram
        factors: list[Tensor] = []
        for a, b, c in triples[start:end]:
            if factors:
                gram = symmetric_product(factors[-1].mT, torch.bmm(gram, factors[-1]))
            factors.append(symmetric_product(gram, gram, gram, beta=b, alpha=c))
            factors[-1].diagonal(dim1=1, dim2=2).add_(a)
        product = functools.reduce(torch.bmm, factors)
        product = product if start or scale is None else product.mul_(scale)
        x, spare = torch.bmm(*_operands(x, product), out=spare), x if is_in_step else None
    return x


def _normalized_gram(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """That of X times a scale, and the scale. The norm comes from the trace, in no pass over X.

    Where squares would leave the dtype's range, X is first multiplied by a power of two.
    """

    def norms_from(gram: Tensor) -> list[float]:
        return [math.sqrt(sum(squares)) for squares in gram.diagonal(dim1=1, dim2=2).tolist()]

    norms, factors = norms_from(gram := _gram(x)), [1.0] * len(x)
    if odd := [i for i, norm in enumerate(norms) if not 1 / _USUAL_NORM < norm < _USUAL_NORM]:
        for i, largest in zip(odd, _largest(x[odd]).flatten().tolist(), strict=True):
            factors[i] = max(2.0 ** -math.frexp(largest)[1], torch.finfo(x.dtype).tiny)
        norms = norms_from(gram := _gram(x.mul_(x.new_tensor(factors).view(-1, 1, 1))))
    pairs = zip(norms, factors, strict=True)
    scales = [1 / max(norm, eps * factor, _LEAST_NORM) for norm, factor in pairs]
    scale = x.new_tensor(scales).view(-1, 1, 1)
    return gram.mul_(scale * scale), scale
