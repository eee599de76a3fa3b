"""`fuse`, `unfuse` and `explain`, and the choice of the steps that are worth recording."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, TypeVar

import torch

from fusestep.backends.choice import missing_for_gpu
from fusestep.backends.transfer import is_capturing
from fusestep.fusing import audit, report
from fusestep.fusing.recorder import Recorder
from fusestep.fusing.running import Programs
from fusestep.host import modes, torch_private
from fusestep.optim.base import BaseOptimizer
from fusestep.parameters.shards import local

T = TypeVar("T", bound=torch.optim.Optimizer)

# Recording a call costs about what PyTorch takes for a tensor of so many elements.
_LEAST_ELEMENTS = 1 << 15
_ELEMENTS_FOR_A_STEP = 1 << 18
# What a step's overheads are worth, in bytes that could have been moved meanwhile.
_BYTES_FOR_A_CALL, _BYTES_FOR_A_LAUNCH = 50_000, 1_500_000
_PATIENCE, _PLAIN_STEPS = 3, 200  # after so many steps without a gain, so many are not recorded

_fusions: weakref.WeakKeyDictionary[Any, Fusion] = weakref.WeakKeyDictionary()


def fuse(optimizer: T, *, always: bool = False) -> T:
    """Makes any `torch.optim.Optimizer` run its element-wise work in one pass, and returns it.

        optimizer = fusestep.fuse(timm.optim.MADGRAD(model.parameters()))

    Its `step()` still runs in Python, but its operations on large tensors are recorded and then
    compiled. What cannot be recorded runs as it always did, so the result is the plain step's, to
    rounding. Copies and pickles come back unfused. With `always`, it also records tensors and steps
    that are too small to gain, which is for tests.
    """
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"fuse takes a torch.optim.Optimizer, got {type(optimizer).__name__}")
    if isinstance(optimizer, BaseOptimizer) or optimizer in _fusions:
        return optimizer
    _fusions[optimizer] = Fusion(always)
    earlier, owner = vars(optimizer).get("step"), weakref.ref(optimizer)  # such as a scheduler's

    @functools.wraps(type(optimizer).step)
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        plain = earlier if earlier and self is owner() else MethodType(type(self).step, self)
        if (fusion := _fusions.get(self)) is None:
            return plain(*args, **kwargs)
        return torch_private.call_untraced(fusion.step, self, plain, args, kwargs)

    vars(step).update(getattr(earlier, "__dict__", {}), __wrapped__=type(optimizer).step)
    vars(step)["before_fuse"] = earlier, weakref.ref(step)
    step.__name__ = "step"  # under which a pickle finds the class's own
    vars(optimizer)["step"] = MethodType(step, optimizer)
    return optimizer


def unfuse(optimizer: T) -> T:
    """Undoes `fuse`, and returns the optimizer."""
    if _fusions.pop(optimizer, None):
        step = getattr(vars(optimizer).get("step"), "__func__", None)
        earlier, ours = getattr(step, "before_fuse", (None, lambda: False))
        if step is ours():  # or something has wrapped it since, and it now only passes calls on
            del vars(optimizer)["step"]
            vars(optimizer).update({"step": earlier} if earlier else {})
    return optimizer


def explain(optimizer: torch.optim.Optimizer) -> str:
    """What its last step has fused, and the line of each call that cut the record short."""
    if isinstance(optimizer, BaseOptimizer):
        return optimizer.explain(code=False)
    name = type(optimizer).__name__
    if (fusion := _fusions.get(optimizer)) is None:
        return f"{name} is not fused: call fusestep.fuse(optimizer)"
    if fusion.reason:
        return f"{name} takes its plain step: {fusion.reason}"
    return report.of_step(name, fusion.programs, fusion.cuts)


class Fusion:
    """What one optimizer keeps from step to step. Its choices follow from counts, not times."""

    def __init__(self, always: bool) -> None:
        self._always, self.programs = always, Programs()
        self.reason: str | None = "it has not stepped yet"  # why the last step was not recorded
        self.cuts: dict[tuple[str, int, str], int] = {}
        self._obstacle: str | None = None
        self._is_audited, self._steps_without_gain, self._plain_steps = False, 0, 0

    def step(self, optimizer: Any, plain: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if modes.recording.get():  # inside a wrapper that is fused too
            self.reason = "it is part of the step of a wrapper, which is fused"
            return plain(*args, **kwargs)
        params = [local(x) for group in optimizer.param_groups for x in group["params"]]
        self.reason = self._reason_not_to_record(params)
        if not (self.reason or self._is_audited) and (obstacle := audit.obstacle_in(optimizer)):
            self._give_up(obstacle)
        if self.reason:
            return plain(*args, **kwargs)
        devices = {x.device for x in params if x.is_cpu or (x.is_cuda and not missing_for_gpu())}
        recorder = Recorder(self.programs, devices, 2 if self._always else _LEAST_ELEMENTS)
        self.programs.used.clear()
        self.programs.launches, self.cuts = 0, recorder.cuts
        args = [_outside(recorder, x) for x in args]
        kwargs = {key: _outside(recorder, x) for key, x in kwargs.items()}
        with recorder.recording(), contextlib.ExitStack() as stack:
            if not self._is_audited:
                stack.enter_context(audit.audited(recorder, self._give_up))
            result = plain(*args, **kwargs)
        self._is_audited |= recorder.calls.plain_bytes > 0
        self._weigh(recorder)
        return result

    def _reason_not_to_record(self, params: list[torch.Tensor]) -> str | None:
        if self._obstacle:
            return self._obstacle
        if is_capturing():
            return "a CUDA graph is being captured"
        if self._always:
            return None
        sizes = [x.numel() for x in params if x.requires_grad or x.grad is not None]
        large = sum(size for size in sizes if size >= _LEAST_ELEMENTS)
        if large < _ELEMENTS_FOR_A_STEP + _LEAST_ELEMENTS * len(sizes):
            return "its tensors are too small to gain"
        self._plain_steps -= 1
        return "too little of it can be fused to gain" if self._plain_steps >= 0 else None

    def _give_up(self, obstacle: str) -> None:
        self.reason = self._obstacle = obstacle

    def _weigh(self, recorder: Recorder) -> None:
        cost = report.bytes_moved(self.programs) + _BYTES_FOR_A_CALL * recorder.seen
        cost += _BYTES_FOR_A_LAUNCH * self.programs.launches
        has_gained = cost < recorder.calls.plain_bytes
        self._steps_without_gain = 0 if has_gained else self._steps_without_gain + 1
        self._plain_steps = _PLAIN_STEPS if self._steps_without_gain >= _PATIENCE else 0


def _outside(recorder: Recorder, argument: Any) -> Any:
    """A closure runs the model, on the weights as the step has left them so far."""
    if not isinstance(argument, FunctionType | MethodType | functools.partial):
        return argument

    @functools.wraps(argument)
    def closure(*args: Any, **kwargs: Any) -> Any:
        if modes.recording.get() != recorder.paused:  # it was kept for later
            return argument(*args, **kwargs)
        with recorder.paused("the closure"):
            return argument(*args, **kwargs)

    return closure
