"""Holds back Python's signal handlers, around code that an exception must not cut short."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in slow Python
import ctypes
import inspect
import operator
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

# A data loader's handler of SIGCHLD raises when a worker dies, which ends a wait for it.
_SIGNALS = [int(x) for x in signal.valid_signals() if x != getattr(signal, "SIGCHLD", None)]

if sys.platform == "win32":
    _get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    _set = ctypes.PYFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p)(("PyOS_setsig", ctypes.pythonapi))

    def _saved_action(number: int) -> Callable[[], object]:
        return partial(_set, number, _get(number))

else:
    _sigaction = ctypes.PyDLL(None).sigaction
    _Action = ctypes.c_int64 * 64  # more than any system's `struct sigaction`

    def _saved_action(number: int) -> Callable[[], object]:
        action = _Action()
        _sigaction(number, None, action)
        return partial(_sigaction, number, action, None)


def _install(handlers: Mapping[int, Any]) -> None:
    """`signal.signal` also replaces the system's action, which is put back.

    That holds `siginterrupt`'s flag, and any handler in C, such as `faulthandler.register`'s.
    """
    calls: list[Callable[[], object]] = []
    for number, handler in handlers.items():
        calls += [partial(_signal.signal, number, handler), _saved_action(number)]
    deque(map(operator.call, calls), 0)


@contextmanager
def signals_deferred(can_hang: bool = False) -> Iterator[None]:
    """Where the code `can_hang`, a second Ctrl-C is handled at once, so that it still ends it."""
    is_main = threading.current_thread() is threading.main_thread()
    found = zip(_SIGNALS, map(_signal.getsignal, _SIGNALS), strict=True) if is_main else ()
    handlers = {x: its for x, its in found if callable(its)}
    waiting: list[int] = []  # and not their frames, whose variables would outlive the block
    is_over = False

    def defer(number: int, frame: Any) -> None:
        if is_over:  # but it was kept by another handler, or one raised before it was replaced
            handlers[number](number, frame)
        elif number not in waiting:
            waiting.append(number)
        elif can_hang and number == signal.SIGINT:
            waiting.remove(number)
            handlers[number](number, frame)

    try:
        _install(dict.fromkeys(handlers, defer))
        yield
    finally:
        try:
            _install({x: its for x, its in handlers.items() if _signal.getsignal(x) is defer})
        finally:
            is_over = True
            with ExitStack() as each:  # also after one that raises
                for number in reversed(waiting):
                    each.callback(handlers[number], number, inspect.currentframe())
