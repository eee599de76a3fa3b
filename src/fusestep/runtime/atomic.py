"""Makes a step's writes, so that no signal handler runs between two of them."""

from __future__ import annotations

import operator
import signal
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from fusestep.backends.launcher import Call

_IN_PYTHON = frozenset([FunctionType, MethodType])
_SIGNALS = [x for x in signal.Signals if x.name != "SIGCHLD"]
_function = operator.attrgetter("func")


def run_atomically(calls: Sequence[Call], has_numpy: bool = False) -> None:
    """Handlers run between bytecodes, and one C loop over C functions has none."""
    if has_numpy:  # whose warnings would run Python, or raise
        with np.errstate(all="ignore"):
            run_atomically(calls)
    elif _IN_PYTHON.isdisjoint(map(type, map(_function, calls))):
        deque(map(operator.call, calls), 0)
    else:
        with _signals_deferred():
            deque(map(operator.call, calls), 0)


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """A signal that comes twice is handled at once, so that Ctrl-C still ends a step that hangs."""
    is_main = threading.current_thread() is threading.main_thread()
    found: dict[int, Any] = {x: signal.getsignal(x) for x in _SIGNALS if is_main}
    handlers = {x: its for x, its in found.items() if callable(its)}
    waiting: dict[int, Any] = {}

    def defer(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in waiting:
            handlers[number](number, waiting.pop(number))
        else:
            waiting[number] = frame

    try:
        for number in handlers:
            signal.signal(number, defer)
        yield
    finally:
        try:
            deque(map(signal.signal, handlers, handlers.values()), 0)
        finally:
            for number, frame in waiting.items():
                handlers[number](number, frame)
