"""Follows a rule's code as it runs, for what no stand-in gets to hear of.

That is which tensor it has, and whatever gives another result at each call. Python has one tracer
for each thread, and debuggers need it, so only a rule with a suspect name in its code is followed.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

from fusestep.language import advice
from fusestep.language.introspection import line_of
from fusestep.language.libraries import module_of, objection
from fusestep.language.paths import Operands, Path, Root, operands_in
from fusestep.language.reads import UNKNOWN, Reads, is_computed
from fusestep.language.symbolic import Given, Traced
from fusestep.language.trace import refuse


@contextmanager
def screened(reads: Reads) -> Iterator[None]:
    if not (reads.is_suspect or reads.iterators or reads.has_tensors):
        yield
        return
    places = {id(code): {x.offset: x for x in operands_in(code)} for code in reads.code}

    def follow(frame: FrameType, event: str, _: Any) -> Any:
        if (its := places.get(id(frame.f_code))) is None:
            return None
        frame.f_trace, frame.f_trace_opcodes = follow, True
        if event == "opcode" and frame.f_lasti in its:
            _screen(its[frame.f_lasti], frame, reads)
        return follow

    usual = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # Python 3.12 needs to know beforehand
    try:
        sys.settrace(follow)
        yield
    finally:
        if sys.gettrace() in (follow, None):  # or else `breakpoint()` has set its own
            sys.settrace(usual)


def _screen(operands: Operands, frame: FrameType, reads: Reads) -> None:
    paths = operands.paths
    values = [_value(path, frame) for path in paths]
    for path, value in zip(paths, values, strict=True):
        if reason := objection(value):
            refuse(reason)
        if any(value is x for x in reads.iterators):
            refuse(f"{advice.RUNS_ONCE} take values from an iterator: {advice.USE_A_FIELD}")
        if isinstance(value, Traced) and "__class__" in path.links:
            refuse(advice.NO_TYPE)
    for function, argument in pairwise(values):
        if isinstance(argument, Traced) and (function is id or function is type):
            refuse(advice.NO_IDENTITY if function is id else advice.NO_TYPE)
    if operands.instruction.opname == "IS_OP" and reads.has_tensors:
        compared = _compared(operands, frame.f_code)
        has_constant = any(x.is_constant for x in paths[-1:])
        tensors = (x for x in compared if x.links in ((), ("data",)))
        if not has_constant and any(isinstance(_value(x, frame), Given) for x in tensors):
            refuse(advice.NO_IDENTITY)


def _compared(test: Operands, code: CodeType) -> list[Path]:
    """The last two paths. If the right side is computed, the left may be any on its line."""
    line = line_of(test.instruction)
    on_line = (x for x in operands_in(code) if line_of(x.instruction) == line)
    return test.paths[-2:] or [path for x in on_line for path in x.paths]


def _value(path: Path, frame: FrameType) -> Any:
    """A path that reaches a stand-in ends there, since any question would be the rule's."""
    value = path.name if path.root == Root.CONSTANT else UNKNOWN
    if path.root == Root.VARIABLE:
        value = frame.f_locals.get(path.name, UNKNOWN)
    elif path.root == Root.GLOBAL:
        value = frame.f_globals.get(path.name, frame.f_builtins.get(path.name, UNKNOWN))
    with suppress(Exception):
        for link in path.links:
            if value is UNKNOWN or module_of(value).startswith("fusestep.language."):
                break
            if not isinstance(link, str):
                key = _value(link, frame)
                is_plain = type(value) in (tuple, list, dict) and type(key) in (int, str)
                value = value[key] if is_plain else UNKNOWN
            elif is_computed(inspect.getattr_static(value, link, None)):
                return UNKNOWN
            else:
                value = getattr(value, link)
        return value
    return UNKNOWN
