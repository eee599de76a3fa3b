"""Ctrl-C at a chosen moment: a tracer sends the signal where a handler could run."""

import contextlib
import linecache
import signal
import sys


def interrupted(action, moment):
    """Runs it with SIGINT at that line, call or return. True if it lasted so long."""
    usual = sys.gettrace()

    def trace(frame, event, _):
        nonlocal moment
        # Python runs no handler between the end of a block and a lock's release, but a tracer.
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
        if not (event == "line" and line.lstrip().startswith("with ")):
            moment -= 1
            if moment == 0:
                signal.raise_signal(signal.SIGINT)
        return trace if moment > 0 else None

    with contextlib.suppress(KeyboardInterrupt):
        try:
            sys.settrace(trace)
            action()
        finally:
            sys.settrace(usual)
    return moment <= 0
