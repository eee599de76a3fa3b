"""What a trace collects beside its graph, and how its errors find the rule's line."""

from __future__ import annotations

import inspect
import math
import os
import traceback
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch

from fusestep.language.branches import Question, constants_in, evaluate
from fusestep.language.graph import F64, Buffer, Extent, Fact, Node, Role, Sides, in_order, load

E = TypeVar("E", bound=Exception)

MAX_OPERATIONS = 10_000

_LANGUAGE = Path(__file__).parent
_COMPILER = f"{_LANGUAGE.parent / 'compiler'}{os.sep}"
_LIBRARIES = (_LANGUAGE, Path(torch.__file__).parent, Path(np.__file__).parent)
_NOT_THE_RULE = (_COMPILER, *(f"{folder}{os.sep}" for folder in _LIBRARIES))


class RuleError(ValueError):
    """A rule's `update` does something that cannot be compiled."""


@dataclass(frozen=True)
class Input:
    """A float field as a trace sees it. `value` is None for a tensor that only a GPU may read."""

    slot: int
    value: float | None
    lowest: float
    is_tensor: bool


@dataclass
class Trace:
    dtype: torch.dtype  # in which elements are computed
    inputs: Mapping[Node, Input]
    given_dtypes: tuple[torch.dtype, ...]  # of the parameter and its gradient
    traits: Mapping[str, Any]  # of the parameter; the graph depends on those that are `asked` for
    stacked: bool = False  # the rule sees a stack of matrices over the last two dimensions
    step: Node | None = None  # the count, in an update
    seed: Sequence[Node] = ()
    asked: dict[str, Any] = field(default_factory=dict)
    answers: dict[Question, bool] = field(default_factory=dict)  # at the count among the traits
    limits: set[int] = field(default_factory=set)  # that sizes were compared with
    # The graph holds only while each (slot, constant) is equal, or unequal, as noted here.
    # A field that is given as a tensor also equals None.
    assumptions: dict[tuple[int, Any], bool] = field(default_factory=dict)
    totals: dict[Buffer, Node] = field(default_factory=dict)
    reports: dict[str, Node] = field(default_factory=dict)
    reduces_rows: bool = False
    needs_matrix: bool = False  # a matrix function takes nothing but a value like p
    reads_positions: bool = False
    draws: int = 0  # of random numbers
    _refusal: tuple[Exception, str] | None = None
    _calls: Counter[str] = field(default_factory=Counter)
    _operations: int = 0

    def ask(self, trait: str) -> Any:
        return self.asked.setdefault(trait, self.traits[trait])

    @property
    def ndim(self) -> int:
        """A vector that reaches a matrix function is refused later, where its name is known."""
        return max(int(self.ask("ndim")), 2 * self.needs_matrix)

    @property
    def sides(self) -> tuple[int, int]:
        return stack_shape(self.ask("shape"), self.stacked)[1:]

    @property
    def stack_dims(self) -> tuple[int, ...]:
        """The sizes that come before those of a matrix."""
        return tuple(self.ask("shape")[:-2]) if self.stacked and self.ndim > 2 else ()

    def in_memory(self, extent: Extent, sides: Sides = None) -> Extent:
        """In a stack of 1 by 1 matrices, each element is a row, a column and a matrix."""
        is_in_stack = self.stacked and extent > Extent.TENSOR and not sides
        return Extent.ELEMENT if is_in_stack and self.ask("unit_matrices") else extent

    def refusal(self, error: E) -> E:
        """Notes an error, so that the rule fails even if `hasattr` or an `except` swallows it."""
        if self._refusal is None:
            self._refusal = error, _place(traceback.extract_stack())
        return error

    def fields_in(self, value: Node) -> list[Input]:
        return [self.inputs[x] for x in in_order([value]) if x in self.inputs]

    def is_tensor(self, number: Node) -> bool:
        """Whether a value that is made of fields is a tensor, since one of them is."""
        fields = self.fields_in(number)
        self.assumptions |= {(x.slot, None): x.is_tensor for x in fields}
        return any(x.is_tensor for x in fields)

    def count(self, operations: int) -> None:
        """Stops a runaway loop while it runs, long before its graph could be measured."""
        self._operations += operations
        if self._operations > MAX_OPERATIONS:
            raise ValueError(
                f"too many operations; the limit is {MAX_OPERATIONS}. Loops are unrolled, and an "
                "operation on a window counts once for each of its values"
            )

    def number(self, value: Node) -> float | None:
        """The value of what is made of constants and sizes."""
        found = evaluate(value, self._sizes_in(value))
        return None if found is None else float(found)

    def _sizes_in(self, value: Node) -> dict[Node, float]:
        sizes = {}
        for node in in_order([value]):
            if node.op == "load" and node.attr[0].role == Role.FACT:
                matrices, (rows, width) = math.prod(self.stack_dims), node.sides or self.sides
                width *= 1 + self.traits["is_complex"]
                known = {Fact.MATRICES: matrices, Fact.HEIGHT: rows, Fact.WIDTH: width}
                sizes[node] = {**known, Fact.NUMEL: matrices * rows * width}.get(node.attr[1])
        return {node: float(size) for node, size in sizes.items() if size is not None}

    def decide(self, condition: Node) -> bool | None:
        """The truth of a condition on sizes and the count, or that a field equals a constant."""
        if (known := self.number(condition)) is not None:
            self.limits |= constants_in(condition)
            return bool(known)
        sizes = self._sizes_in(condition)
        if self.step and evaluate(condition, {**sizes, self.step: 1.0}) is not None:
            question = Question(condition, self.step, tuple(sizes.items()))
            return self.answers.setdefault(question, question.at(self.traits["count"]))
        if condition.op not in ("eq", "ne", "lt", "le"):
            return self._differs(condition, 0.0)
        left, right = condition.args
        if condition.op == "lt":
            return self._exceeds(right, left)
        if condition.op == "le":
            exceeds = self._exceeds(left, right)
            return None if exceeds is None else not exceeds
        constant, other = (left, right) if left.op == "const" else (right, left)
        differs = self._differs(other, constant.attr) if constant.op == "const" else None
        return None if differs is None else differs == (condition.op == "ne")

    def _exceeds(self, value: Node, bound: Node) -> bool | None:
        """What is never negative exceeds zero whenever it differs from it."""
        never_negative = all(x and x.lowest >= 0 for x in self._factors(value))
        is_zero = bound.op == "const" and bound.attr == 0
        return self._differs(value, 0.0) if is_zero and never_negative else None

    def _factors(self, value: Node) -> list[Input | None]:
        # `lr` reaches the rule as a product when `lr_factor` is set.
        nodes = in_order([value], stop=lambda node: node.op != "mul")
        return [self.inputs.get(node) for node in nodes if node.op != "mul"]

    def _differs(self, value: Node, constant: float) -> bool | None:
        factors = self._factors(value)
        known = [factor for factor in factors if factor]
        if len(known) < len(factors) or (value.op == "mul" and constant != 0):
            return None
        self.assumptions |= {(x.slot, constant): x.value == constant for x in known}
        return all(x.value != constant for x in known)

    def total(self, value: Node, name: str) -> Node:
        buffer = Buffer(Role.TOTAL, name, Extent.SHARED, F64)
        self.totals[buffer] = value
        return load(buffer)

    def call_site(self) -> str:
        """A name for this call that is the same in every trace of the rule and on every rank."""
        places = []
        frame = inspect.currentframe()
        while frame and not frame.f_code.co_filename.startswith(_COMPILER):
            if not frame.f_code.co_filename.startswith(_NOT_THE_RULE):
                # Not the bytecode offset, which moves as the interpreter specialises a call.
                where = inspect.getframeinfo(frame, context=0).positions
                assert where
                line = frame.f_lineno - frame.f_code.co_firstlineno
                places.append(f"{frame.f_code.co_qualname}+{line}:{where.end_col_offset}")
            frame = frame.f_back
        site = " ".join(places)
        self._calls[site] += 1
        return f"{site} #{self._calls[site]}"


def stack_shape(shape: Sequence[int], stacked: bool) -> tuple[int, int, int]:
    """The numbers of matrices, rows and columns in a tensor of this shape."""
    if stacked:
        return math.prod(shape[:-2]), math.prod(shape[-2:-1]), math.prod(shape[-1:])
    return 1, math.prod(shape[:1]), math.prod(shape[1:])


_current: ContextVar[Trace | None] = ContextVar("trace", default=None)


def current_trace() -> Trace:
    if (trace := _current.get()) is None:
        raise LookupError("this value stands for a tensor only while its rule is compiled")
    return trace


def is_tracing() -> bool:
    return _current.get() is not None


@contextmanager
def untraced() -> Iterator[None]:
    token = _current.set(None)
    try:
        yield
    finally:
        _current.reset(token)


def refuse(message: str) -> NoReturn:
    error = TypeError(message)
    raise current_trace().refusal(error) if is_tracing() else error


def is_in_rule(frame: FrameType) -> bool:
    return is_tracing() and not frame.f_code.co_filename.startswith(_NOT_THE_RULE)


def _place(frames: traceback.StackSummary) -> str:
    own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_RULE)]
    return "".join(f"\n  {f.filename}:{f.lineno}, in {f.name}\n    {f.line}" for f in own[-1:])


@contextmanager
def tracing(trace: Trace, rule_name: str) -> Iterator[None]:
    token = _current.set(trace)
    try:
        yield
        if trace._refusal:
            raise trace._refusal[0]
    except Exception as error:
        cause, place = trace._refusal or (error, _place(traceback.extract_tb(error.__traceback__)))
        raise RuleError(f"{rule_name}: {cause}{place}") from cause
    finally:
        _current.reset(token)
