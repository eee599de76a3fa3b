"""What a trace collects beside its graph, and how its errors find the rule's line."""

from __future__ import annotations

import inspect
import traceback
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

import torch

from fusestep.language.graph import F64, Buffer, Extent, Node, Role, load

_PACKAGE = Path(__file__).parent.parent
_NOT_THE_RULE = tuple(
    str(folder)
    for folder in (_PACKAGE / "language", _PACKAGE / "compiler", Path(torch.__file__).parent)
)


class RuleError(ValueError):
    """A rule's `update` does something that cannot be compiled."""


@dataclass(frozen=True)
class Input:
    """A float field as a trace sees it. `value` is None for a tensor, which is never read."""

    slot: int
    value: float | None
    lowest: float


@dataclass
class Trace:
    dtype: torch.dtype  # in which elements are computed
    inputs: Mapping[Node, Input]
    # The graph holds only while each (slot, constant) is equal, or unequal, as noted here.
    guards: dict[tuple[int, float], bool] = field(default_factory=dict)
    totals: dict[Buffer, Node] = field(default_factory=dict)
    reduces_tensor: bool = False
    reduces_rows: bool = False
    _calls: Counter[str] = field(default_factory=Counter)

    def decide(self, condition: Node) -> bool | None:
        """The truth of a condition, if it only asks whether a field equals a constant."""
        if condition.op == "const":
            return bool(condition.attr)
        if condition.op not in ("eq", "ne", "lt"):
            return self._differs(condition, 0.0)
        left, right = condition.args
        if condition.op == "lt":
            never_negative = all(x and x.lowest >= 0 for x in self._factors(right))
            is_zero = left.op == "const" and left.attr == 0
            return self._differs(right, 0.0) if is_zero and never_negative else None
        constant, other = (left, right) if left.op == "const" else (right, left)
        differs = self._differs(other, constant.attr) if constant.op == "const" else None
        return None if differs is None else differs == (condition.op == "ne")

    def _factors(self, value: Node) -> list[Input | None]:
        # `lr` reaches the rule as a product when `lr_factor` is set.
        if value.op == "mul":
            return [factor for arg in value.args for factor in self._factors(arg)]
        return [self.inputs.get(value)]

    def _differs(self, value: Node, constant: float) -> bool | None:
        factors = self._factors(value)
        known = [factor for factor in factors if factor]
        if len(known) < len(factors) or (len(known) > 1 and constant != 0):
            return None
        self.guards |= {(x.slot, constant): x.value == constant for x in known}
        return all(x.value != constant for x in known)

    def total(self, value: Node, name: str) -> Node:
        buffer = Buffer(Role.TOTAL, name, Extent.SHARED, F64)
        self.totals[buffer] = value
        return load(buffer)

    def call_site(self) -> str:
        """A name for this call that is the same in every variant of the rule and on every rank."""
        places = []
        frame = inspect.currentframe()
        while frame and not frame.f_code.co_filename.startswith(str(_PACKAGE / "compiler")):
            if not frame.f_code.co_filename.startswith(_NOT_THE_RULE):
                places.append(f"{frame.f_code.co_qualname}+{frame.f_lasti}")
            frame = frame.f_back
        site = " ".join(places)
        self._calls[site] += 1
        return f"{site} #{self._calls[site]}"


_current: ContextVar[Trace] = ContextVar("trace")


def current_trace() -> Trace:
    return _current.get()


@contextmanager
def tracing(trace: Trace, rule_name: str) -> Iterator[None]:
    token = _current.set(trace)
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_RULE)]
        place = "".join(f"\n  {f.filename}:{f.lineno}, in {f.name}\n    {f.line}" for f in own[-1:])
        raise RuleError(f"{rule_name}: {error}{place}") from error
    finally:
        _current.reset(token)
