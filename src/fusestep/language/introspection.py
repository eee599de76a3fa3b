"""Reads a rule's bytecode, for the questions that Python does not put to the values themselves."""

from __future__ import annotations

import abc
import dis
import functools
import inspect
from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

import torch

from fusestep.language.trace import is_in_rule, is_tracing, refuse

_IS_TENSOR = torch.is_tensor.__code__
_IS_ABSTRACT = abc.ABCMeta.__instancecheck__.__code__
_IS_PARAMETER = type(torch.nn.Parameter).__instancecheck__.__code__


def tests_type(frame: FrameType) -> bool:
    """Whether this frame, or the one that it works for, is a rule that calls `isinstance`."""
    if frame.f_code is _IS_PARAMETER and is_tracing():
        refuse("a rule cannot tell a Parameter from another tensor")
    if frame.f_code in (_IS_TENSOR, _IS_ABSTRACT):
        return frame.f_back is not None and is_in_rule(frame.f_back)
    return is_in_rule(frame) and _callee(frame) == "isinstance"


def probes_attribute(frame: FrameType) -> bool:
    return is_in_rule(frame) and _callee(frame) in ("getattr", "hasattr")


def _callee(frame: FrameType) -> str | None:
    """The global function that the frame is calling."""
    offsets, names = _callees(frame.f_code)
    return names[bisect_right(offsets, frame.f_lasti) - 1]


@functools.lru_cache(256)
def _callees(code: CodeType) -> tuple[list[int], list[str | None]]:
    """Each instruction's offset, and what it calls. A call starts where its function is named."""
    offsets, names, loaded = [], list[str | None](), dict[Any, str]()
    for x in dis.get_instructions(code):
        if x.opname == "LOAD_GLOBAL" and start_of(x):
            loaded.setdefault(start_of(x), x.argval)
        name = loaded.get(start_of(x)) if "CALL" in x.opname else None
        offsets.append(x.offset)
        names.append("isinstance" if x.opname == "MATCH_CLASS" else name)
    return offsets, names


def start_of(instruction: dis.Instruction) -> tuple[int | None, int] | None:
    where = instruction.positions
    return None if not where or where.col_offset is None else (where.lineno, where.col_offset)


def _instructions(function: Callable[..., Any]) -> list[dis.Instruction]:
    return list(dis.get_instructions(inspect.unwrap(function)))


def line_of(instruction: dis.Instruction) -> int | None:
    return instruction.positions and instruction.positions.lineno


def rebound(function: Callable[..., Any]) -> Iterator[tuple[str, int | None]]:
    """The local names that get a plain assignment, not an augmented one such as `+=`."""
    for previous, store in pairwise(_instructions(function)):
        if store.opname.startswith(("STORE_FAST", "STORE_DEREF")) and previous.argrepr[-1:] != "=":
            yield store.argval if isinstance(store.argval, str) else store.argval[0], line_of(store)
