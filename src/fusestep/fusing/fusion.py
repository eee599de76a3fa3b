"""`fuse`, `unfuse` and `explain`, and the choice of the steps that are worth recording."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from fusestep.backends.choice import missing_for_gpu
from fusestep.backends.transfer import is_capturing
from fusestep.fusing import audit, costs, report
from fusestep.fusing.recorder import Recorder
from fusestep.fusing.running import Programs
from fusestep.host import modes, torch_private
from fusestep.optim.base import BaseOptimizer
from fusestep.parameters.shards import local

T = TypeVar("T", bound=torch.optim.Optimizer)

_PATIENCE, _PLAIN_STEPS = 3, 200  # after so many steps without a gain, so many are not recorded
_NO_GAIN = "recording it costs more than fusing gains"

_fusions: Any = WeakIdKeyDictionary()


def fuse(optimizer: T, *, always: bool = False) -> T:
    """Makes any `torch.optim.Optimizer` run its element-wise work in one pass, and returns it.

        optimizer = fusestep.fuse(timm.optim.MADGRAD(model.parameters()))

    Its `step()` still runs in Python, but its operations on large tensors are recorded and then
    compiled. What cannot be recorded runs as it always did, so the result is the plain step's, to
    rounding. Copies and pickles come back unfused. With `always`, it also records tensors and steps
    that are too small to gain, and steps under another mode of PyTorch's, which is for tests.
    """
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"fuse takes a torch.optim.Optimizer, got {type(optimizer).__name__}")
    if isinstance(optimizer, BaseOptimizer) or optimizer in _fusions:
        return optimizer
    _fusions[optimizer] = Fusion(always)
    earlier, owner = vars(optimizer).get("step"), weakref.ref(optimizer)  # such as a scheduler's

    @functools.wraps(type(optimizer).step)
    def step(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        plain = earlier if earlier and self is owner() else MethodType(type(self).step, self)
        return torch_private.call_untraced(_step, self, plain, args, kwargs)

    vars(step).update(getattr(earlier, "__dict__", {}), __wrapped__=type(optimizer).step)
    vars(step)["before_fuse"] = earlier, weakref.ref(step)
    step.__name__ = "step"  # under which a pickle finds the class's own
    vars(optimizer)["step"] = MethodType(step, optimizer)
    return optimizer


def unfuse(optimizer: T) -> T:
    """Undoes `fuse`, and returns the optimizer."""
    if optimizer in _fusions:
        del _fusions[optimizer]
        step = getattr(vars(optimizer).get("step"), "__func__", None)
        earlier, ours = getattr(step, "before_fuse", (None, lambda: False))
        if step is ours():  # or something has wrapped it since, and it now only passes calls on
            del vars(optimizer)["step"]
            vars(optimizer).update({"step": earlier} if earlier else {})
    return optimizer


def explain(optimizer: torch.optim.Optimizer) -> str:
    """What its last step has fused, and the line of each call that it could not."""
    if isinstance(optimizer, BaseOptimizer):
        return optimizer.explain(code=False)
    name = type(optimizer).__name__
    if (fusion := _fusions.get(optimizer)) is None:
        return f"{name} is not fused: call fusestep.fuse(optimizer)"
    plain = [f"{name} takes its plain step: {fusion.reason}"] if fusion.reason else []
    is_telling = not fusion.reason or fusion.reason == _NO_GAIN
    return "\n".join(plain + (report.lines(name, fusion.programs, fusion.cuts) * is_telling))


def _step(optimizer: Any, plain: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    fusion = _fusions.get(optimizer)
    if fusion and fusion.plain_steps > 0:
        fusion.plain_steps -= 1
    elif fusion and not fusion.lock.locked():  # else its closure or another thread is calling
        with fusion.lock:
            return fusion.step(optimizer, plain, args, kwargs)
    return plain(*args, **kwargs)


class Fusion:
    """What one optimizer keeps from step to step. Its choices follow from counts, not times."""

    def __init__(self, always: bool) -> None:
        self._always, self.programs, self.lock = always, Programs(), threading.Lock()
        self.reason: str | None = "it has not stepped yet"  # why the last step was not recorded
        self.cuts: report.Cuts = {}
        self.plain_steps = 0  # that are still to be taken without another look
        self._obstacle: str | None = None
        self._is_searched = self._is_watched = False
        self._steps_without_gain = 0

    def step(self, optimizer: Any, plain: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        params = [local(x) for group in optimizer.param_groups for x in group["params"]]
        devices = {x.device for x in params if x.is_cpu or (x.is_cuda and not missing_for_gpu())}
        rates = costs.on(devices)
        least = 2 if self._always else rates.least_elements
        self.reason = self._reason_not_to_record(params, devices, least)
        if not (self.reason or self._is_searched):
            self.reason = self._obstacle = audit.obstacle_in(optimizer, plain, least)
            self._is_searched = True
        if self.reason:
            return plain(*args, **kwargs)

        recorder = Recorder(self.programs, devices, least)
        self.programs.begin_step()
        self.cuts = recorder.cuts
        args = [_outside(recorder, x, "the closure") for x in args]
        kwargs = {key: _outside(recorder, x, "the closure") for key, x in kwargs.items()}
        watching = nullcontext() if self._is_watched else audit.watched(recorder)
        try:
            with recorder.recording(), _hooks_outside(recorder, optimizer), watching:
                result = plain(*args, **kwargs)
        finally:
            self.reason = self._obstacle = recorder.obstacle
        self._is_watched |= recorder.calls.count > 0
        has_gained = self._always or rates.has_gained(recorder, self.programs)
        self._steps_without_gain = 0 if has_gained else self._steps_without_gain + 1
        if self._steps_without_gain >= _PATIENCE:
            self.reason, self.plain_steps = self.reason or _NO_GAIN, _PLAIN_STEPS
        return result

    def _reason_not_to_record(
        self, params: list[torch.Tensor], devices: set[torch.device], least: int
    ) -> str | None:
        if self._obstacle:
            return self._obstacle
        if modes.recording.get():
            return "it is part of the step of a wrapper, which is fused"
        if is_capturing():
            return "a CUDA graph is being captured"
        if torch_private.is_transformed() or (modes.is_any_active() and not self._always):
            return "a mode or a transform of PyTorch's has to see its operations"
        if not (self._is_watched or audit.can_watch()):
            return "a profiler that records Python's calls has run since its first step"
        if not devices or any(x.is_nested for x in params):
            return "there are no kernels for its tensors"
        if not any(x.numel() >= least for x in params if not is_lazy(x)):
            self.plain_steps = _PLAIN_STEPS
            return "its tensors are too small to gain"
        return None


def _outside(recorder: Recorder, function: Any, cause: str) -> Any:
    """A closure or a hook runs as it always did, on the weights as the step has left them."""
    if not isinstance(function, FunctionType | MethodType | functools.partial):
        return function
    return functools.wraps(function)(functools.partial(_call, recorder, function, cause))


def _call(recorder: Recorder, function: Any, cause: str, /, *args: Any, **kwargs: Any) -> Any:
    is_recording = modes.recording.get() == recorder.paused  # unless it was kept for later
    with recorder.paused(cause) if is_recording else nullcontext():
        return function(*args, **kwargs)


@contextmanager
def _hooks_outside(recorder: Recorder, optimizer: Any) -> Iterator[None]:
    hooks = [(x, *item) for x in modes.step_hook_tables(optimizer) for item in x.items()]
    for table, key, hook in hooks:
        table[key] = functools.partial(_call, recorder, hook, "a hook")
    try:
        yield
    finally:
        for table, key, hook in hooks:
            if key in table:  # unless it has removed itself
                table[key] = hook
