"""The time of `functional.update_` once it has its plan."""

import functools

import torch

from fusestep import functional
from fusestep.bench import timing
from fusestep.bench.entrant import Candidate
from fusestep.bench.results import Row
from fusestep.bench.session import Session
from fusestep.bench.trials import OneByOne


class RepeatedUpdate(OneByOne):
    def _measure_one(self, entry: Candidate, row: Row, session: Session) -> None:
        rule, (shape,) = entry.work.rule, entry.work.model.shapes
        param, grad = (torch.ones(shape, device=session.device) for _ in range(2))
        state = functional.init(rule, param)
        timed = timing.Timed(
            functools.partial(functional.update_, rule, param, grad, state, lr=1e-3)
        )
        (times,) = timing.take_turns({"": timed}, session.repeats, session.device).values()
        row.update({"seconds": times.median, "quartiles": [times.low, times.high]})
