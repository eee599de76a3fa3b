"""One contender at one piece of work: checked, built on the shared tensors, and ready to step."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle
from typing import Any, NamedTuple

import torch

from fusestep.bench.check import Habits, WrongResult, check
from fusestep.bench.contenders import Contender, Work
from fusestep.bench.models import Tensors
from fusestep.bench.results import Row
from fusestep.bench.sharding import Placer, unsharded
from fusestep.bench.timing import Timed
from fusestep.optim.reports import dtype_name


class Candidate(NamedTuple):
    contender: Contender
    work: Work

    def row(self, label: str) -> Row:
        work = self.work
        return Row(
            label=label,
            contender=self.contender.name,
            status="ok",
            rule=work.rule.__name__,
            options={key: str(value) for key, value in work.options.items()},
            model=work.model.name,
            dtype=dtype_name(work.dtype),
            tensors=len(work.model.shapes),
            elements=work.model.elements,
        )

    def admit(self, row: Row, device: torch.device, place: Placer = unsharded) -> Habits | None:
        """None if it may not be timed, and then the row says why."""
        if obstacle := self.contender.obstacle(device):
            row["status"], row["note"] = "skipped", obstacle
            return None
        with failure_noted_in(row):
            return check(self.contender, self.work, device, place)
        return None


@contextmanager
def failure_noted_in(row: Row) -> Iterator[None]:
    """Other people's code may raise anything, and the rest of the run is still worth having."""
    try:
        yield
    except WrongResult as error:
        row["status"], row["note"] = "wrong", str(error)
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        row["status"], row["note"] = "failed", f"{type(error).__name__}: {first_line}"


class Entrant:
    def __init__(
        self, entry: Candidate, tensors: Tensors, habits: Habits, place: Placer = unsharded
    ) -> None:
        self._work, self._tensors, self._habits, self._place = entry.work, tensors, habits, place
        # Parameters of its own on the shared memory, since peers may change their attributes.
        self.params: list[torch.Tensor] = [torch.nn.Parameter(place(x)) for x in tensors.weights]
        self._chance = random.Random(0)
        self._hand_out_gradients()
        self.optimizer, step = entry.contender.build(entry.work, self.params)
        self._renews_gradients = bool(
            habits.spoils_gradients or entry.work.churn or entry.work.model.ids
        )
        self.timed = Timed(step, self.ready_next_step if self._renews_gradients else None)
        self._rate_factors = cycle((0.99, 1 / 0.99))

    def adopt(self, states: list[dict[str, Any]]) -> None:
        """Keeps each parameter's state in these dicts, and goes on with what they hold."""
        self.optimizer.state.update(zip(self.params, states, strict=True))

    def _hand_out_gradients(self) -> None:
        gradients = self._tensors.gradients()
        if self._work.churn:  # while the last ones are alive, so that every address changes
            gradients = [gradient.clone() for gradient in gradients]
        for param, gradient in zip(self.params, gradients, strict=True):
            param.grad = self._place(gradient)

    def ready_next_step(self) -> None:
        if self._habits.spoils_gradients:
            self._tensors.reset_gradients()
        if self._renews_gradients:
            self._hand_out_gradients()
        for param in self.params if self._work.missing else ():
            if self._chance.random() < self._work.missing:
                param.grad = None
        if self._work.churn:
            self.optimizer.param_groups[0]["lr"] *= next(self._rate_factors)
