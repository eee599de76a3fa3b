"""What a CPU kernel's arithmetic costs alone: its time on one thread, over tensors in the cache."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch

from fusestep.cli.bench import models, roof, sharding, timing
from fusestep.cli.bench.check import Habits
from fusestep.cli.bench.entrant import Entrant, Entry, failure_noted_in
from fusestep.cli.bench.results import Row
from fusestep.cli.bench.session import Session
from fusestep.cli.bench.trials import Trial
from fusestep.optimizer import Optimizer

# The difference between the two leaves out what a launch costs. Both are large enough for int8.
SHORT, LONG = (models.Model(f"{rows} rows of 1,024", ((rows, 1024),)) for rows in (4, 20))
_LAUNCHES_IN_A_TURN = 100


@dataclass
class InCache(Trial):
    """Takes the least time, since other users of the core can only add to it."""

    def _measure(
        self, rows: dict[str, Row], places: Mapping[str, sharding.Placer], session: Session
    ) -> None:
        for label, entry in self.entries.items():
            if entry.admit(rows[label], session.device):
                with failure_noted_in(rows[label]):
                    _measure_entry(entry, rows[label], session)


def _measure_entry(entry: Entry, row: Row, session: Session) -> None:
    short, long = (_stepped(entry, model, session) for model in (SHORT, LONG))
    least = dict.fromkeys((_kernels(short), _kernels(long)), math.inf)
    for _ in range(session.repeats * _LAUNCHES_IN_A_TURN):
        for run in least:
            least[run] = min(least[run], timing.seconds(timing.Timed(run), session.device))
    of_short, of_long = least.values()
    seconds = max(of_long - of_short, 1e-9)
    moved = roof.bytes_moved(long) - roof.bytes_moved(short)
    row["seconds_per_element"] = seconds / (LONG.elements - SHORT.elements)
    row["gb_per_s"] = torch.get_num_threads() * moved / seconds / 1e9


def _stepped(entry: Entry, model: models.Model, session: Session) -> Optimizer:
    work = replace(entry.work, model=model)
    tensors = session.tensors(work)
    tensors.reset_weights()
    optimizer = Entrant(entry._replace(work=work), tensors, Habits(False)).optimizer
    assert isinstance(optimizer, Optimizer)
    optimizer.step()
    return optimizer


def _kernels(optimizer: Optimizer) -> Callable[[], None]:
    """The last step's launches again. The optimizer keeps their tensors alive."""
    assert optimizer._engine.plan
    return optimizer._engine.plan.lockstep.run
