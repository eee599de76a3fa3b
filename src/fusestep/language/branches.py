"""Conditions on a tensor's sizes and count, which the host can answer, so that an `if` may ask."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fusestep.language.graph import Node, in_order

MAX_BRANCHES = 32

_AT_ONCE = 1024  # counts
_SAME_NAME = "add fmod sqrt abs exp expm1 log log1p pow sin cos tanh"
_OPERATIONS: dict[str, Any] = {
    **{name: getattr(np, name, np.power) for name in _SAME_NAME.split()},
    **{name: getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor")},
    **{"sub": np.subtract, "mul": np.multiply, "div": np.divide, "atan2": np.arctan2},
    **{"lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal, "select": np.where},
}


def evaluate(root: Node, known: Mapping[Node, Any]) -> Any:
    """None if it needs more than these values, which may be arrays."""
    values = dict(known)
    for node in in_order([root], stop=known.__contains__):
        dtype = str(node.dtype).removeprefix("torch.")
        if node in values:
            continue
        args = [np.asarray(values[x]) for x in node.args]
        if node.op in ("const", "cast"):
            values[node] = np.asarray(args[0] if args else node.attr).astype(dtype)
        elif node.op == "bitcast":
            values[node] = args[0].view(dtype)
        elif node.op in _OPERATIONS:
            with np.errstate(all="ignore"):
                values[node] = _OPERATIONS[node.op](*args)
        else:
            return None
    return values[root]


def constants_in(root: Node) -> set[int]:
    numbers = (abs(x.attr) for x in in_order([root]) if x.op == "const")
    return {int(x) for x in numbers if 1 <= x < 2**48}


class Question(NamedTuple):
    """A condition on the count."""

    condition: Node
    step: Node
    sizes: tuple[tuple[Node, float], ...]  # that it also uses

    def at(self, count: int) -> bool:
        return _answers_from(self, count - count % _AT_ONCE)[count % _AT_ONCE]

    def answers(self, counts: NDArray[np.int64]) -> NDArray[np.bool_]:
        known = {**dict(self.sizes), self.step: counts.astype(np.float64)}
        return np.asarray(evaluate(self.condition, known)) != 0  # type: ignore[no-any-return]


Answers = Mapping[Question, bool]  # they name one branch


@functools.lru_cache(256)
def _answers_from(question: Question, first: int) -> list[bool]:
    return list(question.answers(np.arange(first, first + _AT_ONCE)).tolist())


def first_count_outside(branches: Sequence[Answers]) -> int | None:
    """It looks at the counts after each constant, and after the sums and multiples of two."""
    questions = {question for answers in branches for question in answers}
    numbers = {0}.union(*(constants_in(x.condition) for x in questions))
    numbers |= {int(size) for x in questions for _, size in x.sizes}
    pairs = list(product(sorted(numbers)[-16:], repeat=2))
    numbers |= {x for a, b in pairs if b for x in (a + b, a // b * b + b, math.lcm(a, b) % 2**52)}
    counts = np.unique(np.add.outer(sorted(numbers), np.arange(-2, _AT_ONCE)).clip(1))
    for answers in branches:
        differ = [question.answers(counts) != answer for question, answer in answers.items()]
        counts = counts[np.any(differ, axis=0)] if differ else counts[:0]
    return int(counts[0]) if len(counts) else None
