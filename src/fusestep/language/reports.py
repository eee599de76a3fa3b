"""Values that a step measures for each tensor, and that nothing in the step depends on."""

from __future__ import annotations

from typing import Any

from fusestep.language.graph import F64, Extent
from fusestep.language.quoting import quoted
from fusestep.language.symbolic import lift
from fusestep.language.trace import current_trace, is_tracing, refuse

NORMS = GRAD_NORM, WEIGHT_NORM, UPDATE_NORM = "grad_norm", "weight_norm", "update_norm"


def report(name: str, value: Any) -> None:
    """In a rule: adds one value for each tensor to `optimizer.statistics`, while that is on."""
    if not is_tracing():
        return
    trace = current_trace()
    if type(name) is not str or name in (*NORMS, *trace.reports):
        refuse(f"report needs a string that names no other statistic, got {quoted(name)}")
    if (number := lift(value)).extent > Extent.TENSOR:
        refuse("report needs one value per tensor: reduce it first, as with x.norm()")
    trace.reports[name] = number.node.cast(F64)
