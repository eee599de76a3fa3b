"""Watches an optimizer's first step for code that reaches tensors where no mode can see it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import PurePath
from types import FrameType
from typing import Any

import numpy as np

from fusestep.fusing.recorder import Recorder

_KNOWN_PACKAGES = {"torch", "numpy", *sys.stdlib_module_names}
# By a function's name and the stem of its file.
_UNSEEN = {
    ("compile_wrapper", "eval_frame"): "torch.compile",
    ("start", "threading"): "another thread",
    ("submit", "thread"): "another thread",
    ("apply_async", "pool"): "another thread",
    ("_map_async", "pool"): "another thread",
    ("put", "queue"): "another thread",
    ("set_stream", "__init__"): "another stream",
}
_NAMES = {name for name, _ in _UNSEEN}


@contextmanager
def audited(recorder: Recorder, found: Callable[[str], None]) -> Iterator[None]:
    """Before such code runs, the recorded work is done, and the recording stops."""
    usual = sys.getprofile()

    def watch(frame: FrameType, event: str, function: Any) -> None:
        if recorder.is_idle or recorder.is_stopped:
            return
        cause, code = None, frame.f_code
        if event == "c_call":
            package = (getattr(function, "__module__", None) or "torch").partition(".")[0]
            cause = None if package in _KNOWN_PACKAGES else f"the extension {package}"
        elif event == "call" and code.co_name in _NAMES:
            cause = _UNSEEN.get((code.co_name, PurePath(code.co_filename).stem))
            frame = frame.f_back or frame
        if cause:
            recorder.stop(cause)
            found(f"it uses {cause}, at {frame.f_code.co_filename}:{frame.f_lineno}")

    sys.setprofile(watch)
    try:
        yield
    finally:
        if usual is None or callable(usual):
            sys.setprofile(usual)
        else:  # cProfile's, which is not a function
            usual.enable()


def keeps_arrays(value: Any, depth: int = 3) -> bool:
    """Whether it holds a NumPy array that is a view of other memory, which may be a tensor's."""
    if isinstance(value, np.ndarray):
        return value.base is not None
    inner = (
        value.values()
        if isinstance(value, Mapping)
        else value
        if isinstance(value, list | tuple)
        else ()
    )
    return depth > 0 and any(keeps_arrays(x, depth - 1) for x in inner)
