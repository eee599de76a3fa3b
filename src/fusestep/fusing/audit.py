"""Watches an optimizer's first step for code that reaches tensors where no mode can see it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import PurePath
from types import FrameType
from typing import Any

import numpy as np

from fusestep.fusing.recorder import Recorder
from fusestep.host import torch_private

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


def obstacle_in(optimizer: Any) -> str | None:
    """What it holds that it may use only in a later step, or that no call would show."""
    modules = (sys.modules.get(kind.__module__) for kind in type(optimizer).__mro__)
    scopes = [
        *map(vars, type(optimizer).__mro__),
        *(vars(x) for x in modules if x),
        vars(optimizer),
    ]
    if any(map(torch_private.is_compiled, (x for scope in scopes for x in scope.values()))):
        return "it uses torch.compile"
    if _keeps_arrays(vars(optimizer)):
        return "it keeps NumPy arrays that may share memory with its tensors"
    return None


def _keeps_arrays(value: Any, depth: int = 4) -> bool:
    if isinstance(value, np.ndarray):
        return value.base is not None
    inner: Iterable[Any] = value if isinstance(value, list | tuple) else ()
    inner = value.values() if isinstance(value, Mapping) else inner
    return depth > 0 and any(_keeps_arrays(x, depth - 1) for x in inner)
