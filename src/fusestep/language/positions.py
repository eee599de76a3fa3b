"""Where an element lies in its tensor, for rules that treat elements in a pattern."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fusestep.language.graph import F64, FACTS, I32, I64, Extent, Fact, Node, const, load, node
from fusestep.language.quoting import quoted
from fusestep.language.symbolic import Temporary, dtype_at, lift
from fusestep.language.trace import current_trace, is_tracing, refuse

MAX_MODULO = 2**24  # float32 holds every position below it
MAX_ELEMENTS = 2**31  # on one rank, since kernels count them in int32

# In this rank's part. It is marked, since rounding's ramps may take the elements in any order.
INDEX: Node = node("ramp", (const(0, I32), const(1, I32)), I32, "index", Extent.ELEMENT)


def positions(x: Tensor, modulo: int) -> Tensor:
    """Each element's position in `x.flatten()`, modulo an integer. `x` is shaped like `p`.

    So `positions(p, 4) == 0` is true for the elements of `p.flatten()[::4]`.
    """
    if not is_tracing():
        return torch.arange(x.numel(), device=x.device).view_as(x) % modulo
    if lift(x).extent != Extent.ELEMENT or lift(x).sides:
        refuse("only what is shaped like p has positions: ask p")
    if type(modulo) is not int or not 1 <= modulo <= MAX_MODULO:
        refuse(f"modulo must be an integer from 1 to {MAX_MODULO}, got {quoted(modulo)}")
    current_trace().count(1)
    current_trace().reads_positions = True
    position = INDEX.cast(F64) + load(FACTS, Fact.OFFSET).apply("fmod", modulo)
    # A product is quicker than a quotient, and the half keeps it clear of whole numbers.
    cycles = ((position + 0.5) * (1 / modulo)).cast(I32).cast(F64)
    rest = (position - cycles * modulo).cast(dtype_at(Extent.ELEMENT))
    result: Any = Temporary(rest, Extent.ELEMENT, I64, rank=lift(x).rank)
    return result  # type: ignore[no-any-return]
