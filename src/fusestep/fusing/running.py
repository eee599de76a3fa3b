"""Runs recorded work on the runtime, and keeps its programs and runners from step to step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fusestep.backends.choice import launcher_for, requested
from fusestep.backends.launcher import Call, Matrix
from fusestep.compiler.program import Program
from fusestep.compiler.settings import FIRST_FIELD, Live
from fusestep.fusing.programs import Compiled, Signature, compiled, replay
from fusestep.language.graph import Role
from fusestep.parameters.memory import Form
from fusestep.runtime.atomic import run_atomically
from fusestep.runtime.plan import BucketKey, Plan, Task
from fusestep.runtime.runner import Runner
from fusestep.runtime.schedule import Schedule

MOST_PROGRAMS = 64  # for one optimizer: a record that never repeats must not compile without end
_MOST_RUNNERS = 1024
_BYTES_WITHOUT_KERNEL = 1000  # for each element: more than the plain step's, whatever that moves


class Work(NamedTuple):
    signature: Signature
    tensors: list[Tensor]  # flat, in the order of the signature's operands
    numbers: list[Any]
    matrix: Matrix


class _Floats:
    live: dict[int, Live] = {}  # noqa: RUF012
    remote = live

    def __init__(self, numbers: list[Any]) -> None:
        self.floats = [0.0] * FIRST_FIELD + numbers


class _Names:
    def title(self, ordinal: int, operand: str = "") -> str:
        return f"fuse: {operand}record {ordinal}"

    def describe(self, ordinals: Sequence[int]) -> str:
        return f"records {ordinals}"


class Programs:
    """Those of one optimizer."""

    def __init__(self) -> None:
        self._known: dict[Signature, Compiled | None] = {}
        self._runners: dict[Any, Runner] = {}
        self.used: Counter[tuple[Program | None, Matrix]] = Counter()  # in this step
        self.launches = 0

    def begin_step(self) -> None:
        self.used.clear()
        self.launches = 0

    @property
    def bytes_moved(self) -> float:
        return sum(
            count * rows * width * (x.bytes_per_element if x else _BYTES_WITHOUT_KERNEL)
            for (x, (rows, width, _)), count in self.used.items()
        )

    def _compiled(self, signature: Signature) -> Compiled | None:
        if (found := self._known.get(signature)) or signature in self._known:
            return found
        if len(self._known) < MOST_PROGRAMS:
            found = self._known[signature] = compiled(signature)
        return found

    def run(self, works: Sequence[Work]) -> bool:
        """They share no tensor that is written. False for a reduction that it has no kernel for."""
        left = works
        try:
            pairs = [(self._compiled(work.signature), work) for work in works]
            runner, calls = self._prepared([(x, work) for x, work in pairs if x])
            left = [work for x, work in pairs if not x]
            self.used.update((x and x.program, work.matrix) for x, work in pairs)
            if runner:
                try:
                    run_atomically(calls, runner.has_folds)
                finally:
                    runner.release()
        finally:  # also if compiling is interrupted, since the step takes this work for done
            for signature, tensors, numbers, matrix in left:
                if not signature.reduction:
                    replay(signature, tensors, numbers, matrix.rows)
        return not any(work.signature.reduction for work in left)

    def _prepared(self, pairs: Sequence[tuple[Compiled, Work]]) -> tuple[Runner | None, list[Call]]:
        if not pairs:
            return None, []
        floats = [_Floats(work.numbers) for _, work in pairs]
        entries: list[Any] = [
            dict(zip(its.names, work.tensors, strict=True)) for its, work in pairs
        ]
        kinds = ((its.program, work.matrix, work.tensors[0].device) for its, work in pairs)
        if (runner := self._runners.get(key := (requested.get(), *kinds))) is None:
            if len(self._runners) >= _MOST_RUNNERS:
                self._runners.clear()
            plan = Plan({i: _task(i, *pair) for i, pair in enumerate(pairs)})
            runner = self._runners[key] = Runner(Schedule(plan, range(len(pairs))), floats)
        self.launches += 1
        if not runner.take(entries, entries, entries):
            runner.refuse_unbacked(_Names())
            raise RuntimeError("fuse: a tensor was changed while its step was recorded")
        return runner, runner.load(floats, _Names())


def _task(index: int, its: Compiled, work: Work) -> Task:
    order = sorted(range(len(its.buffers)), key=lambda i: its.buffers[i].role == Role.GRAD)
    device, (rows, width, _) = work.tensors[0].device, work.matrix
    key = BucketKey(its.program, tuple(its.buffers[i] for i in order), launcher_for(device), device)
    forms = tuple(Form.of(work.tensors[i]) for i in order)
    return Task(key, index, work.matrix, (rows * width, width, 0, 0, rows, 1), forms)
