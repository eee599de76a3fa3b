"""Finds code in a step that reaches tensors where no mode can see it. Such a step stays plain.

A search of the step's code finds what only later steps use. Watching the first step finds what the
search cannot, such as an extension that is imported on the way.
"""

from __future__ import annotations

import functools
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import contextmanager
from itertools import islice
from multiprocessing.pool import ThreadPool
from pathlib import PurePath
from queue import Queue, SimpleQueue
from threading import Thread
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusestep.fusing.recorder import RAW_MEMORY, Recorder
from fusestep.host import modes, torch_private
from fusestep.optim.base import BaseOptimizer

_KNOWN_PACKAGES = {"fusestep", "torch", "numpy", *sys.stdlib_module_names}
_THREAD, _STREAM = "another thread", "a stream, an event or a CUDA graph"
_BY_CLASS: dict[Any, str] = {
    (Thread, Executor, ThreadPool, Queue, SimpleQueue): _THREAD,
    (torch.Stream, torch.Event, torch.cuda.Event, torch.cuda.CUDAGraph): _STREAM,
    torch.UntypedStorage: RAW_MEMORY,
}
_BY_FUNCTION = {  # its name, and the stem of its file
    ("compile_wrapper", "eval_frame"): "torch.compile",
    ("start", "threading"): _THREAD,
    ("submit", "thread"): _THREAD,
    ("apply_async", "pool"): _THREAD,
    ("_map_async", "pool"): _THREAD,
    ("put", "queue"): _THREAD,
    ("set_stream", "__init__"): _STREAM,
    ("record", "streams"): _STREAM,
    ("replay", "graphs"): _STREAM,
}
_FUNCTION_NAMES = {name for name, _ in _BY_FUNCTION}
_SHARING_MEMORY = {"from_numpy", "frombuffer", "from_dlpack", "to_dlpack"}
_PARTS = {
    MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    functools.partial: ("func", "args", "keywords"),
}
_MOST_ITEMS = 10_000  # of a container, which may be a data set


def can_watch() -> bool:
    """A profiler that is written in C cannot be put back afterwards, unless it is cProfile."""
    usual = sys.getprofile()
    return usual is None or callable(usual) or hasattr(usual, "enable")


@contextmanager
def watched(recorder: Recorder) -> Iterator[None]:
    """Stops the recording just before such code runs."""
    usual = sys.getprofile()

    def watch(frame: FrameType, event: str, function: Any) -> None:
        if recorder.is_idle or recorder.obstacle:
            return
        cause, code = None, frame.f_code
        if event == "c_call":
            cause = _extension_of(function)
        elif event == "call" and code.co_name in _FUNCTION_NAMES:
            cause = _BY_FUNCTION.get((code.co_name, PurePath(code.co_filename).stem))
        if cause:
            recorder.stop(cause)

    sys.setprofile(watch)
    try:
        yield
    finally:
        if usual is None or callable(usual):
            sys.setprofile(usual)
        else:
            usual.enable()


def obstacle_in(optimizer: Any, step: Any, least: int) -> str | None:
    for value in _reachable(optimizer, step):
        if cause := _obstacle(value, least):
            return f"it uses {cause}"
    return None


def _obstacle(value: Any, least: int) -> str | None:
    """It goes by types, since `isinstance` may run an object's own code."""
    kind = value if issubclass(type(value), type) else type(value)
    if type(value) is FunctionType:
        if not _is_known(value) and _names_in(value.__code__) & _SHARING_MEMORY:
            return RAW_MEMORY
        return "torch.compile" if torch_private.is_compiled(value) else None
    if type(value) is BuiltinFunctionType:
        return _extension_of(value)
    if type(value) is np.ndarray and (isinstance(value.base, Tensor) or value.size >= least):
        return "a NumPy array that may share a tensor's memory"
    if kind.__name__ == "ScriptFunction":  # whose fused kernels are no operations
        return "TorchScript"
    return next((cause for kinds, cause in _BY_CLASS.items() if issubclass(kind, kinds)), None)


def _reachable(optimizer: Any, step: Any) -> Iterator[Any]:
    """The attributes and globals that its step names, what their code names, and so on."""
    names, scopes, waiting = {"step"}, list[Mapping[str, Any]](), [optimizer, step]
    wrapped = vars(optimizer).get("step")  # whose own code is around the record
    seen = {id(wrapped): wrapped}
    while waiting:
        if id(value := waiting.pop()) not in seen:
            yield seen.setdefault(id(value), value)
            waiting += _contents(value)
            scopes += _scopes(value)
            if type(value) is FunctionType and not _is_known(value):
                names |= (own := _names_in(value.__code__))
                waiting += map(value.__globals__.get, own)
            elif issubclass(type(value), torch.optim.Optimizer) and value is not optimizer:
                waiting += modes.step_hook_tables(value)
        if not waiting:
            named = (scope[name] for scope in scopes for name in names & scope.keys())
            waiting = [x for x in named if id(x) not in seen]


def _contents(value: Any) -> Iterable[Any]:
    """What can be taken from it without a name."""
    kind = type(value)
    if issubclass(kind, dict | list | tuple | deque):
        return islice(dict.values(value) if issubclass(kind, dict) else value, _MOST_ITEMS)
    if kind is FunctionType:  # a decorator has the function in its closure
        return [x.cell_contents for x in value.__closure__ or () if _is_filled(x)]
    return [getattr(value, name) for name in _PARTS.get(kind, ())]


def _scopes(value: Any) -> list[Mapping[str, Any]]:
    """Where its attributes are. Those of ours are safe, since they pause the recording."""
    kind = type(value)
    if issubclass(kind, ModuleType):
        if not _is_known(value):
            return [vars(value)]
        return [{k: x for k, x in vars(value).items() if issubclass(type(x), ModuleType | type)}]
    own = [vars(x) for x in (value if issubclass(kind, type) else kind).__mro__ if not _is_known(x)]
    if issubclass(kind, BaseOptimizer) or not (own or issubclass(kind, torch.optim.Optimizer)):
        return []
    return [*own, vars(value)] if kind.__dictoffset__ else own


def _is_filled(cell: Any) -> bool:
    try:
        return cell.cell_contents is not None
    except ValueError:
        return False


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(x) for x in code.co_consts if isinstance(x, CodeType))
    return set(code.co_names).union(*inner)


def _package(value: Any) -> str:
    """Of a function, a class or a module. A decorator's `__module__` is not its own."""
    if type(value) is FunctionType or issubclass(type(value), ModuleType):
        name = (value.__globals__ if type(value) is FunctionType else vars(value)).get("__name__")
    else:
        name = value.__module__
    return str(name or "builtins").partition(".")[0]


def _is_known(value: Any) -> bool:
    return _package(value) in _KNOWN_PACKAGES


def _extension_of(function: Any) -> str | None:
    return None if _is_known(function) else f"the extension {_package(function)}"
