"""`lazy="catch_up"`: a row first gets the decoupled decay of the steps that it has missed.

A tensor sums the logarithms of its steps' factors, and each row keeps that sum as of its own last
step. The difference is what the row has missed. A product would underflow in a long run.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fusestep.compiler.options import Options, clamped, decay_of
from fusestep.language.graph import F64, Extent, Node, select
from fusestep.language.states import State
from fusestep.language.symbolic import Symbolic, lift

CATCH_UP = "catch_up"  # the option's value, and the method that brings every row up to date
# The lowest bit of a sum says whether the product is negative. All three are float64.
SUM, REST, ROW_SUMS = "param:log_decay", "param:log_decay_rest", "param:row_log_decay"
STATES = {SUM: State(per="tensor"), REST: State(per="tensor"), ROW_SUMS: State(per="row")}
_LOG_OF_ZERO = -2000.0  # finite, and yet no weight survives it
_NEAR_ZERO = 1e-300  # whose lowest bit, unlike that of zero, is not flushed away


def refuse_own_decay(rule: Any) -> None:
    if "weight_decay" in rule._fields and rule.weight_decay:
        raise ValueError(
            f'{type(rule).__name__}: lazy="catch_up" cannot go with weight_decay, which is part of '
            "the rule and so reaches only the rows that are named. Pass weight_decay=0, and "
            "decoupled_decay instead"
        )


def catch_up(rule: Options, p: Any, states: Mapping[str, Any], is_step: bool) -> None:
    """Brings `p` up to the last step. A new one is counted in, and applies its own decay."""
    total, rest, rows = (states[name] for name in STATES)
    so_far = total.node
    if is_step and rule.lazy == CATCH_UP:  # once it is switched off, rows only pay what they owe
        refuse_own_decay(rule)
        if (decay := decay_of(rule)) is not None:
            total.node, rest.node = _with_factor(so_far, rest.node, lift(decay).node.cast(F64))
    factor = (so_far - rows.node).cast(p.node.dtype).apply("exp")
    factor = select(_is_negative(so_far) ^ _is_negative(rows.node), -factor, factor)
    if not rule.sum_duplicates:  # the row's earlier entry in this step has caught up
        factor = select(rows.node.eq(total.node), 1, factor)
    decayed = Symbolic(p.node * factor, Extent.ELEMENT)
    bounded = clamped(decayed, rule.param_bounds).node
    p.node = bounded if rule.param_bounds is None else select(factor.eq(1), p.node, bounded)
    rows.node = total.node


def _with_factor(total: Node, rest: Node, decay: Node) -> tuple[Node, Node]:
    """Kahan's sum, in which a small term counts however long the run has been."""
    flips = decay > 1
    log = select(flips, decay - 2, -decay).apply("log1p")
    term = log.maximum(_LOG_OF_ZERO) + rest
    new = total + term
    even = select(new.eq(0), _NEAR_ZERO, new).bits() & -2
    new = select(_is_negative(total) ^ flips, even | 1, even).bitcast(F64)
    return new, term - (new - total)


def _is_negative(total: Node) -> Node:
    return (total.bits() & 1).ne(0)
