"""Holds back Python's signal handlers, around code that an exception must not cut short."""

from __future__ import annotations

import inspect
import signal
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_SIGNALS = [x for x in signal.Signals if x.name != "SIGCHLD"]


@contextmanager
def signals_deferred(can_hang: bool = False) -> Iterator[None]:
    """Where the code `can_hang`, a second Ctrl-C is handled at once, so that it still ends it."""
    is_main = threading.current_thread() is threading.main_thread()
    found: dict[int, Any] = {x: signal.getsignal(x) for x in _SIGNALS if is_main}
    handlers = {x: its for x, its in found.items() if callable(its)}
    waiting: list[int] = []  # and not their frames, whose variables would outlive the block

    def defer(number: int, frame: Any) -> None:
        if number not in waiting:
            waiting.append(number)
        elif can_hang and number == signal.SIGINT:
            waiting.remove(number)
            handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, defer)
        yield
    finally:
        try:
            deque(map(signal.signal, handlers, handlers.values()), 0)
        finally:
            for number in waiting:
                handlers[number](number, inspect.currentframe())
