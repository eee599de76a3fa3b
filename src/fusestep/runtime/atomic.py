"""Makes a step's writes, so that no signal handler runs between two of them."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Sequence
from types import FunctionType, MethodType

import numpy as np

from fusestep.backends.launcher import Call
from fusestep.host.modes import is_python_in_calls
from fusestep.host.signals import signals_deferred

_IN_PYTHON = frozenset([FunctionType, MethodType])
_function = operator.attrgetter("func")


def run_atomically(calls: Sequence[Call], has_numpy: bool = False) -> None:
    """Handlers run between bytecodes, and one C loop over C functions has none."""
    if has_numpy:  # whose warnings would run Python, or raise
        with np.errstate(all="ignore"):
            run_atomically(calls)
    elif _IN_PYTHON.isdisjoint(map(type, map(_function, calls))) and not is_python_in_calls():
        deque(map(operator.call, calls), 0)  # the kernels run here
    else:
        with signals_deferred(can_hang=True):
            deque(map(operator.call, calls), 0)
