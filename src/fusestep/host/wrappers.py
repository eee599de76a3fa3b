"""Recognises code that stands between a model and its optimizer, and does not say so.

Only its private marks on the parameters show it, or its frames on the stack.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from itertools import takewhile
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor


class Wrapper(NamedTuple):
    name: str
    flattens: bool = False  # and cuts the result among the ranks
    has_copies: bool = False  # what the optimizer writes reaches the model only through a step
    pieces: int = 1  # its calls of `step()` for one step, each with other parameters
    cuts_groups: bool = False  # into several of those pieces


FSDP1 = Wrapper("FSDP1", flattens=True)
TORCH_ZERO = Wrapper("ZeRO", has_copies=True)
DEEPSPEED_ZERO = Wrapper("DeepSpeed's ZeRO", flattens=True, has_copies=True)
DEEPSPEED_16_BIT = Wrapper("DeepSpeed's 16-bit training", has_copies=True)


def flattener(param: Tensor) -> Wrapper | None:
    """What has taken this parameter's shape, if anything has."""
    if getattr(param, "_is_flat_param", False) or getattr(param, "_fsdp_flattened", False):
        return FSDP1
    if hasattr(param, "ds_shape"):  # a model's own, which stage 3 has emptied
        return DEEPSPEED_ZERO
    wrapper = calling_deepspeed()
    return wrapper if wrapper and wrapper.flattens else None


def ndim(param: Tensor) -> int:
    """That of the model's layer, also where ZeRO's stage 3 has emptied the parameter."""
    return len(getattr(param, "ds_shape", param.shape))


def calling_deepspeed() -> Wrapper | None:
    """DeepSpeed's optimizer that is stepping or loading ours. Its tensors have no mark."""
    for caller in _callers_in("deepspeed.runtime") if "deepspeed.runtime" in sys.modules else ():
        kinds = {kind.__name__ for kind in type(caller).__mro__}
        if "ZeROOptimizer" in kinds:
            groups = _groups_of_pieces(caller)
            return DEEPSPEED_ZERO._replace(
                pieces=len(groups), cuts_groups=len(set(groups)) < len(groups)
            )
        if "DeepSpeedOptimizer" in kinds:
            return DEEPSPEED_16_BIT
    return None


def _groups_of_pieces(zero: Any) -> list[int]:
    if hasattr(zero, "sub_group_to_group_id"):  # stage 3
        return list(zero.sub_group_to_group_id.values())
    if hasattr(zero, "single_partition_of_fp32_groups"):  # stages 1 and 2
        return list(range(len(zero.single_partition_of_fp32_groups)))
    return [0]


def is_rebuilding_adagrad() -> bool:
    """Whether the caller's caller is where ZeRO builds a `torch.optim.Adagrad` from `defaults`."""
    frame = sys._getframe(2)
    is_deepspeeds = frame.f_globals.get("__name__", "").startswith("deepspeed.")
    return bool(is_deepspeeds and "Adagrad" in frame.f_code.co_names)


def enclosing_zero_group() -> Any | None:
    """The process group of a `ZeroRedundancyOptimizer` that is building this optimizer.

    It keeps `process_group` for itself, and nothing else shows that parameters are missing.
    """
    callers = _callers_in("torch.distributed.optim.zero_redundancy_optimizer")
    return getattr(next(callers, None), "process_group", None)


def only_wants_state(lr: object) -> bool:
    """Whether this step is torchtitan's, with zero gradients and no rate, before a checkpoint.

    It wants the state to exist, and undoes the rest only for `torch.optim`'s Adam.
    """
    if isinstance(lr, float) and lr:
        return False
    return any(frame.f_code.co_name == "init_optim_state" for frame in _frames())


def warn_caller(message: str) -> None:
    """At the nearest line that is neither ours nor PyTorch's, however deep this is called."""
    packages = [x.f_globals.get("__name__", "").partition(".")[0] for x in list(_frames())]
    depth = len(list(takewhile({"fusestep", "torch", "contextlib"}.__contains__, packages)))
    warnings.warn(message, stacklevel=2 + depth)


def _callers_in(module: str) -> Iterator[Any]:
    """The objects whose methods, in this module or under it, are running. The nearest is first."""
    for frame in _frames() if module in sys.modules else ():
        if frame.f_globals.get("__name__", "").startswith(module):
            yield frame.f_locals.get("self")


def _frames() -> Iterator[FrameType]:
    frame = sys._getframe(1).f_back  # one that held itself would keep the optimizer alive
    while frame:
        yield frame
        frame = frame.f_back
