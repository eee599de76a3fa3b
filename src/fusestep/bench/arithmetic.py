"""What a CPU kernel's arithmetic costs alone: its time on one thread, over tensors in the cache."""

from dataclasses import replace

import torch

from fusestep.bench import models, roof, timing
from fusestep.bench.check import Habits
from fusestep.bench.entrant import Candidate, Entrant
from fusestep.bench.results import Row
from fusestep.bench.session import Session
from fusestep.bench.trials import OneByOne
from fusestep.optim.optimizer import Optimizer

# The difference between the two leaves out what a launch costs. Both are large enough for int8.
SHORT, LONG = (models.Model(f"{rows} rows of 1,024", ((rows, 1024),)) for rows in (4, 20))
_LAUNCHES_IN_A_TURN = 100


class InCache(OneByOne):
    """Takes the least time, since other users of the core can only add to it."""

    def _measure_one(self, entry: Candidate, row: Row, session: Session) -> None:
        short, long = (_stepped(entry, model, session) for model in (SHORT, LONG))
        # The last step's launches again. The optimizers keep their tensors alive.
        launches = [timing.Timed(roof.launches_alone(x)) for x in (short, long)]
        times = [
            [timing.seconds(timed, session.device) for timed in launches]
            for _ in range(session.repeats * _LAUNCHES_IN_A_TURN)
        ]
        of_short, of_long = map(min, zip(*times, strict=True))
        seconds = max(of_long - of_short, 1e-9)
        moved = roof.bytes_moved(long) - roof.bytes_moved(short)
        row["seconds_per_element"] = seconds / (LONG.elements - SHORT.elements)
        row["gb_per_s"] = torch.get_num_threads() * moved / seconds / 1e9


def _stepped(entry: Candidate, model: models.Model, session: Session) -> Optimizer:
    work = replace(entry.work, model=model)
    tensors = session.tensors(work)
    tensors.reset_weights()
    optimizer = Entrant(entry._replace(work=work), tensors, Habits(False)).optimizer
    assert isinstance(optimizer, Optimizer)
    optimizer.step()
    return optimizer
